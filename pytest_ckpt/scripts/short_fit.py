"""Shorten a fit of Lightning's Trainer, so that it still ends as the script has it end.

Lightning resumes in another way if it has `max_steps`, and does not validate an epoch that they cut off. So
a fit that counts epochs gets fewer epochs, and only one that counts steps gets fewer steps.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_leaves

from pytest_ckpt.compat.lightning_cpu import NEW_TRAINERS, TRAINERS
from pytest_ckpt.compat.patches import patch

_SAVERS = [
    patch(f"{package}.callbacks.model_checkpoint:ModelCheckpoint.__init__", "A long run has to save early.")
    for package in TRAINERS
]
FITS = [
    patch(f"{package}.loops.fit_loop:{name}.on_run_start", "Only here is an epoch's length known.", versions)
    for package in TRAINERS
    for name, versions in (("FitLoop", "<2"), ("_FitLoop", ">=2"))
]
_EPOCHS, _VALIDATED_BATCHES = 3, 2


@dataclass(frozen=True)
class ShortFit:
    """About `steps` steps, in epochs of `epoch` steps, with a save every `interval` steps or every epoch.

    If its real saves all end an epoch, which has `saved_epoch` steps, they go on doing so.

    An endless fit is left to be stopped, unless the run `ends_loops`. What follows it has never been run.
    """

    steps: int
    epoch: int
    interval: int
    saved_epoch: int
    ends_loops: bool
    say: Callable[[str], None]
    ends_at: Callable[[int], None]
    on_a_cut_validation: Callable[[], None] | None
    """Without it, validation stays whole."""
    accumulation_of: Callable[[dict[str, Any]], int]
    """Gets the arguments of a Trainer, and may change them."""

    def install(self) -> None:
        for trainer in NEW_TRAINERS:
            trainer.with_arguments(self._shorten)
        for saver in _SAVERS:
            saver.with_arguments(self._hasten)
        for fit in FITS:
            fit.around(self._limit_epochs)

    def _shorten(self, given: dict[str, Any]) -> None:
        accumulation = self.accumulation_of(given)
        if (given.get("max_steps") or 0) > self.steps:
            given["max_steps"] = self.steps
            self.say(f"Lightning got max_steps={self.steps}")
        if 0 < (given.get("max_epochs") or 0) < _EPOCHS:
            given["max_epochs"] = _EPOCHS
        limits = {"limit_train_batches": self.epoch * accumulation}
        if self.on_a_cut_validation:
            limits["limit_val_batches"] = _VALIDATED_BATCHES
            self.on_a_cut_validation()
            given["num_sanity_val_steps"] = int(given.get("num_sanity_val_steps") != 0)
        for name, most in limits.items():
            if (limit := given.get(name)) != 0:
                given[name] = min(limit, most) if type(limit) is int else most
        if given.get("val_check_interval") not in (None, 1.0):
            given["val_check_interval"] = min(self.interval * accumulation, given["limit_train_batches"])
            self.say(f"Lightning got val_check_interval={given['val_check_interval']}")
        if given.get("check_val_every_n_epoch"):
            given["check_val_every_n_epoch"] = 1
        self.say(f"Lightning got epochs of at most {self.epoch} steps")

    def _hasten(self, given: dict[str, Any]) -> None:
        if given.pop("train_time_interval", None) or given.get("every_n_train_steps"):
            given["every_n_train_steps"] = min(self.saved_epoch, self.epoch) or self.interval
        if given.get("every_n_epochs"):
            given["every_n_epochs"] = 1

    def _limit_epochs(self, start: Callable[[Any], None], fit: Any) -> None:
        start(fit)
        trainer, has_a_limit = fit.trainer, (fit.max_epochs or 0) > 0
        if trainer.max_steps > 0 or not (has_a_limit or self.ends_loops or _stops_by_itself(trainer)):
            return
        length = _steps_per_epoch(trainer)
        epochs = max(math.ceil(self.steps / length), _EPOCHS)
        if epochs < fit.max_epochs or not has_a_limit:
            fit.max_epochs = epochs
            self.say(f"Lightning got max_epochs={epochs}")
        self.ends_at(fit.max_epochs * length)


def _steps_per_epoch(trainer: Any) -> int:
    return max(math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches), 1)


def saved_epoch(trainer: Any) -> int:
    """The steps of an epoch, if each save that counts steps comes at the end of one, and else 0."""
    savers = trainer.checkpoint_callbacks
    if math.isinf(trainer.num_training_batches) or any(getattr(s, "_train_time_interval", 0) for s in savers):
        return 0
    length = _steps_per_epoch(trainer)
    return 0 if any(getattr(saver, "_every_n_train_steps", 0) % length for saver in savers) else length


def accumulation_in(trainer: Mapping[str, Any]) -> int:
    """By the arguments of Lightning's Trainer. Lightning 1 also takes a schedule."""
    return max(tree_leaves(trainer.get("accumulate_grad_batches") or 1))  # type: ignore[no-any-return]


def _stops_by_itself(trainer: Any) -> bool:
    kinds = {base.__name__ for callback in trainer.callbacks for base in type(callback).__mro__}
    return bool(kinds & {"EarlyStopping", "Timer"})
