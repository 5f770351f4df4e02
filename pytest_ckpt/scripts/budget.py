"""Shorten a long run, so that within its budget of steps it ends an epoch and saves several times.

The first attempt measures the script's pace. Later ones get short epochs, short fits and lower intervals.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.events import Note
from pytest_ckpt.scripts.decays import DECAYS_BY_A_FORMULA, decay_early
from pytest_ckpt.scripts.events import EvaluationCut
from pytest_ckpt.scripts.insisting import Insistence
from pytest_ckpt.scripts.loops import Loops
from pytest_ckpt.scripts.pace import Pace
from pytest_ckpt.scripts.short_epochs import ShortEpochs
from pytest_ckpt.scripts.short_fit import ShortFit, accumulation_in
from pytest_ckpt.scripts.spec import Cut, epoch_within
from pytest_ckpt.scripts.stages import ends_in

_TRAINING_ARGUMENTS = patch(
    "transformers.training_args:TrainingArguments.__post_init__", "A long run has to end and save early."
)
_SCALER = patch("torch.amp:GradScaler.__init__", "Steps that it skips would use up the budget.")

_HIGH_SCALE, _ACCUMULATED = 1024, 2
_SLOW_STEP = 1.0  # Seconds.


@dataclass(frozen=True)
class Shortened:
    """The run was made shorter than its command asks for. `lowered` names a setting that was changed."""

    what: str
    is_of_data: bool = False
    lowered: str = ""


class Budget:
    """A run of about `steps` optimizer steps."""

    def __init__(
        self, steps: int, ranks: int, pace: Pace, emit: Callable[[object], None], ends_loops: bool = False
    ) -> None:
        self._steps, self._pace, self._emit, self._ends_loops = steps, pace, emit, ends_loops
        self._epoch, self._interval = epoch_within(steps), max(steps // 6, 1)
        self._epochs = ShortEpochs(self._epoch, ranks, pace, partial(self._say, is_of_data=True))
        self._loops = Loops(steps, self._interval, pace, ends_loops, self._say, emit)
        self._said: set[str] = set()
        self._cuts_data = False

    def install(
        self,
        bytecode: Path,
        cuts: Cut = Cut.EVERY_DATASET,
        ends_at: Callable[[int], None] = lambda _: None,
        insists: bool = False,
        could_insist: Callable[[], None] = lambda: None,
    ) -> None:
        """For the rest of this process. `bytecode` is the folder of `keep_bytecode`.

        `ends_at` hears of a step at which the run is known to end by itself.
        """
        self._loops.install(bytecode, ends_at)
        Insistence(
            insists, self._epoch, lambda: self._loops.step, self._say, self._emit, could_insist
        ).install()
        self._cuts_data = cuts is not Cut.NOTHING and not _has_one_loader_for_all_epochs(self._pace)
        if self._cuts_data:
            self._epochs.install(cuts is Cut.EVERY_DATASET, self._emit)
            self._loops.length, self._loops.samples = self._epochs.length, self._epochs.samples
            self._loops.cut_epoch = self._epochs.epoch
        if self._pace.is_a_stream:
            self._emit(Note("a stream is not cut, so the run may have reached no end of an epoch"))
        if not self._loops.any_file_has(DECAYS_BY_A_FORMULA):
            decay_early(self._say)
        _SCALER.with_arguments(self._lower_the_scale)
        _TRAINING_ARGUMENTS.around(self._shorten_trainer)
        sizes = self._steps, self._epoch, self._interval, self._pace.saved_epoch
        on_cut = None if cuts is Cut.THE_TRAININGS else partial(self._emit, EvaluationCut())
        ShortFit(*sizes, self._ends_loops, self._say, ends_at, on_cut, self._accumulation_of).install()

    def _say(self, what: str, is_of_data: bool = False, lowered: str = "") -> None:
        if what not in self._said:
            self._said.add(what)
            self._emit(Shortened(what, is_of_data, lowered))
            self._emit(Note(f"{what} (see --ckpt-steps)"))

    def _lower_the_scale(self, given: dict[str, Any]) -> None:
        """A low one may come from a checkpoint."""
        if given.get("enabled", True) and given.get("init_scale", _HIGH_SCALE) >= _HIGH_SCALE:
            given["init_scale"] = 1.0
            self._emit(Note("the loss scale began at 1, as a high one skips steps"))

    def _accumulation_of(self, given: dict[str, Any]) -> int:
        """A slow fit's is lowered, unless that lengthens a short epoch at whose end the real saves come."""
        real, pace = given.get("accumulate_grad_batches"), self._pace
        is_slow = pace.steps < 2 or pace.seconds > _SLOW_STEP
        may_lower = self._cuts_data and is_slow and not 0 < pace.saved_epoch < self._epoch
        if may_lower and isinstance(real, int) and real > _ACCUMULATED:
            given["accumulate_grad_batches"], self._epochs.real_accumulation = _ACCUMULATED, real
            self._say(f"Lightning accumulated {_ACCUMULATED} batches in place of {real}", is_of_data=True)
        self._epochs.accumulation = accumulation_in(given)
        return self._epochs.accumulation

    def _shorten_trainer(self, validate: Callable[[Any], None], arguments: Any) -> None:
        real = max(arguments.gradient_accumulation_steps, 1)
        if self._cuts_data and real > _ACCUMULATED and not _counts_on_its_accumulation(arguments):
            arguments.gradient_accumulation_steps, self._epochs.real_accumulation = _ACCUMULATED, real
            self._say(f"Trainer accumulated {_ACCUMULATED} batches in place of {real}", is_of_data=True)
        self._epochs.accumulation = max(arguments.gradient_accumulation_steps, 1)
        if not 0 < arguments.max_steps <= self._steps:
            arguments.max_steps = self._steps
        # Both alike, as `load_best_model_at_end` demands.
        arguments.save_steps = arguments.eval_steps = self._interval
        arguments.eval_delay = 0
        by_steps = getattr(arguments.save_strategy, "value", arguments.save_strategy) == "steps"
        self._say(
            f"Trainer got max_steps={arguments.max_steps}" + f" and save_steps={self._interval}" * by_steps
        )
        validate(arguments)


def _has_one_loader_for_all_epochs(pace: Pace) -> bool:
    """A cut would have the script make it anew, which a real run never does."""
    epochs = ends_in(pace.constants)[0]
    lengths = (value for name, value in pace.constants.items() if "_per_epoch" in name)
    return epochs > 1 and any(epochs * each * pace.batch_size == pace.samples > 0 for each in lengths)


def _counts_on_its_accumulation(arguments: Any) -> bool:
    """As TRL's groups of generations do, and a config of DeepSpeed that does not say `auto`."""
    config = arguments.deepspeed or {}
    text = str(config) if isinstance(config, dict) or not os.path.isfile(config) else Path(config).read_text()
    is_fixed = re.search(r"(gradient_accumulation_steps|train_batch_size)\W+\d", text)
    return bool(is_fixed) or any(hasattr(arguments, name) for name in ("num_generations", "num_mini_batches"))
