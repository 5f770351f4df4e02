"""Lightning is its own launcher and asks for GPUs by name. Fit Trainer and Fabric to the ranks at hand."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from pytest_ckpt.compat.cpython import when_imported
from pytest_ckpt.compat.lightning_cpu import TRAINERS, on_each_connector
from pytest_ckpt.scripts.events import StaleLast, WantsRanks
from pytest_ckpt.scripts.tiny import Note
from pytest_ckpt.workers.rank import Rank

_SAVING_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end")


def adapt_lightning(rank: Rank, note: Note) -> None:
    """For the rest of this process, and only once Lightning is imported."""
    on_each_connector(functools.partial(_fit_to_the_ranks, rank, note))
    for package in TRAINERS:
        when_imported(f"{package}.callbacks.model_checkpoint", functools.partial(_watch_last, rank.emit))


def _fit_to_the_ranks(rank: Rank, note: Note, connector: Any) -> None:
    construct, placement = connector.__init__, rank.placement

    @functools.wraps(construct)
    def construct_here(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(construct).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        if placement.device == "cpu" and given["accelerator"] in ("gpu", "cuda"):
            note('"cuda" meant the CPU')
            given["accelerator"] = "cpu"
        if given["strategy"] in ("ddp_spawn", "ddp_fork"):
            given["strategy"] = "ddp"
        asked = _asked(given["devices"], given["num_nodes"], given["strategy"], bool(placement.backend))
        if asked != 1 and placement.backend is None:
            rank.emit(WantsRanks(asked))
            rank.stop_early()
        if asked != 1:
            given |= {"devices": placement.ranks_per_node, "num_nodes": placement.nodes}
        elif placement.device == "cpu":
            given["devices"] = 1  # And not the number of a GPU.
        construct(*call.args, **call.kwargs)

    connector.__init__ = construct_here


def _asked(devices: Any, nodes: int, strategy: Any, is_launched: bool) -> int | None:
    """How many ranks Lightning would start. None stands for one on each GPU."""
    if str(devices) in ("auto", "-1"):
        is_parallel = strategy != "auto" and "single" not in str(strategy).lower()
        return None if is_launched or is_parallel or nodes > 1 or str(devices) == "-1" else 1
    if isinstance(devices, str):
        devices = [each for each in devices.split(",") if each] if "," in devices else int(devices)
    return int(nodes) * (devices if isinstance(devices, int) else len(devices))


def _watch_last(emit: Callable[[StaleLast], None], module: Any) -> None:
    """Whenever a ModelCheckpoint has had its turn to save, its `last.ckpt` has to be of that step."""
    callback, written, turns = module.ModelCheckpoint, dict[str, int](), dict[int, int]()

    def after(name: str, function: Callable[..., None]) -> None:
        original = getattr(callback, name)

        @functools.wraps(original)
        def watched(self: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
            original(self, trainer, *args, **kwargs)
            function(self, trainer.global_step, *args, *kwargs.values())

        setattr(callback, name, watched)

    def compare(self: Any, step: int, *_: Any) -> None:
        held = written.get(os.path.realpath(self.last_model_path), step)
        if self.save_last and turns.get(id(self)) == step and held < step:
            emit(StaleLast(self.last_model_path, held, step, self.monitor))

    after("_save_checkpoint", lambda self, step, path: written.update({os.path.realpath(path): step}))
    after("_save_topk_checkpoint", lambda self, step, *_: turns.update({id(self): step}))
    for hook in _SAVING_HOOKS:
        after(hook, compare)
