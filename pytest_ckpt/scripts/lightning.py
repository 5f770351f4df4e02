"""Lightning is its own launcher and asks for GPUs by name. Fit Trainer and Fabric to the ranks at hand."""

import functools
import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_ckpt.compat.lightning_cpu import FABRICS, NEW_TRAINERS, TRAINERS
from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.job import Placement
from pytest_ckpt.core.script import Command, Starter
from pytest_ckpt.scripts.children import StartOver
from pytest_ckpt.scripts.events import EpochOverrun, StaleLast
from pytest_ckpt.scripts.launchers import count_devices
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.workers.rank import Rank

_NEW_FABRICS = [
    patch(f"{package}.connector:_Connector.__init__", "It chooses the devices, and so the count of ranks.")
    for package in FABRICS
]
_SPAWNING = ("ddp_spawn", "ddp_fork")
_BATCHES = [
    patch(
        f"{package}.loops.training_epoch_loop:_TrainingEpochLoop.advance", "It may overrun its epoch.", ">=2"
    )
    for package in TRAINERS
]
_SAVING_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end")
_SAVERS = {
    method: [
        patch(
            f"{name}.callbacks.model_checkpoint:ModelCheckpoint.{method}",
            "It may leave last.ckpt stale.",
            ">=1.6",
        )
        for name in TRAINERS
    ]
    for method in ("_save_checkpoint", "_save_topk_checkpoint", *_SAVING_HOOKS)
}


def adapt_lightning(rank: Rank, command: Command, placement: Placement) -> None:
    """For the rest of this process, and only once Lightning is imported."""

    def fit_to_the_ranks(given: dict[str, Any]) -> None:
        # Lightning 1 also takes its devices as `gpus`, and its strategy as the `accelerator`.
        devices = "gpus" if given.get("gpus") else "devices"
        strategy = "accelerator" if str(given.get("accelerator")).startswith("ddp") else "strategy"
        if given.get(strategy) in _SPAWNING:
            given[strategy] = "ddp"
        nodes = int(given.get("num_nodes", 1))
        asked = _asked(given.get(devices), nodes, given.get(strategy), bool(placement.backend))
        if asked is None and command.visible_gpus is not None and not placement.backend:
            asked = max(command.visible_gpus, 1) * nodes
        if asked != 1 and placement.backend is None:
            ranks = min(asked or command.most_ranks, command.most_ranks)
            wanted = replace(command, ranks=ranks, asked=asked, nodes=nodes, starter=Starter.LIGHTNING)
            rank.emit(StartOver(wanted))
            rank.stop_early()
        if asked != 1:
            given |= {devices: placement.ranks_per_node, "num_nodes": placement.nodes}
        elif placement.device == "cpu" and given.get(devices):
            given[devices] = 1  # And not the number of a GPU.

    for row in (*NEW_TRAINERS, *_NEW_FABRICS):
        row.with_arguments(fit_to_the_ranks)
    for row in _BATCHES:
        row.around(functools.partial(_notice_an_overrun, rank.emit))
    _watch_last(rank.emit)


class LaterRanks:
    """Lightning starts its other ranks only once the first needs them, with that one's environment.

    Under Hydra they also get arguments, so that they use the first one's folder and leave its files alone.
    For any other launcher this does nothing.
    """

    def __init__(self, rank: Rank, command: Command, file: Path) -> None:
        self._rank, self._file, self._environ = rank, file, dict(os.environ)
        self._is_due = command.starter is Starter.LIGHTNING

    def start(self) -> None:
        if self._is_due and self._rank.index == 0:
            self._is_due = False
            environ = {name: value for name, value in os.environ.items() if self._environ.get(name) != value}
            arguments = list(map(_hydra_arguments, range(self._rank.placement.world_size)))
            with own_work():
                self._file.write_text(json.dumps([environ, arguments]), encoding="utf-8")
            self._rank.barrier()

    def wait(self) -> list[str]:
        """Returns the arguments to add."""
        if not self._is_due or self._rank.index == 0:
            return []
        self._rank.barrier()
        with own_work():
            environ, arguments = json.loads(self._file.read_text(encoding="utf-8"))
        os.environ.update(environ)
        return list(arguments[self._rank.index])


def _hydra_arguments(index: int) -> list[str]:
    hydra = sys.modules.get("hydra.core.hydra_config")
    for name in FABRICS if hydra and hydra.HydraConfig.initialized() else ():
        if launcher := sys.modules.get(f"{name}.strategies.launchers.subprocess_script"):
            words = launcher._hydra_subprocess_cmd(index)[0]
            return [word for word in words if word.startswith("hydra.") and word not in sys.argv]
    return []


def _asked(devices: Any, nodes: int, strategy: Any, is_launched: bool) -> int | None:
    """How many ranks Lightning would start. None stands for one on each GPU."""
    if str(devices) in ("None", "auto", "-1"):
        is_parallel = strategy not in (None, "auto") and "single" not in str(strategy).lower()
        return None if is_launched or is_parallel or nodes > 1 or str(devices) == "-1" else 1
    return nodes * count_devices(devices)


def _notice_an_overrun(emit: Callable[[EpochOverrun], None], advance: Any, loop: Any, /, *args: Any) -> None:
    was_finished, batches = loop._num_ready_batches_reached(), loop.batch_progress.total.ready
    advance(loop, *args)
    if was_finished and loop.batch_progress.total.ready > batches:
        emit(EpochOverrun())


def _watch_last(emit: Callable[[StaleLast], None]) -> None:
    """Whenever a ModelCheckpoint has had its turn to save, its `last.ckpt` has to be of that step."""
    written, turns = dict[str, int](), dict[int, int]()

    def after(
        function: Callable[..., None], original: Any, saver: Any, /, trainer: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(saver, trainer, *args, **kwargs)
        function(saver, trainer.global_step, *args, *kwargs.values())

    def compare(saver: Any, step: int, *_: Any) -> None:
        held = written.get(os.path.realpath(saver.last_model_path), step)
        if saver.save_last and turns.get(id(saver)) == step and (held < step or _follows_the_best(saver)):
            emit(StaleLast(saver.last_model_path, held, step, saver.monitor))

    functions: dict[str, Callable[..., None]] = {
        "_save_checkpoint": lambda _, step, path: written.update({os.path.realpath(path): step}),
        "_save_topk_checkpoint": lambda saver, step, *_: turns.update({id(saver): step}),
    }
    for method, rows in _SAVERS.items():
        for row in rows:
            row.around(functools.partial(after, functions.get(method, compare)))


def _follows_the_best(saver: Any) -> bool:
    """Whether its `last.ckpt` will be stale after the first epoch whose score is not among the best."""
    packages = (sys.modules[name] for name in TRAINERS if name in sys.modules)
    version = next(each.__version__ for each in packages if isinstance(saver, each.callbacks.ModelCheckpoint))
    return bool(
        version.startswith("2.6.") and saver.monitor and saver.save_top_k > 0 and saver.every_n_epochs
    )
