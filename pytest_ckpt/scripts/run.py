"""One rank of a script: make it small and harmless, watch it, and run it as `__main__`."""

import logging
import math
import os
import re
import runpy
import sys
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType, ModuleType
from typing import NoReturn

import torch

from pytest_ckpt.compat import native_writers
from pytest_ckpt.compat.cuda import deterministic_kernels
from pytest_ckpt.compat.deepspeed_engine import gathers_on_save
from pytest_ckpt.compat.node_paths import receive_paths_as_own
from pytest_ckpt.compat.transformers_models import model_type
from pytest_ckpt.core.events import (
    Awaited,
    Built,
    FileOperation,
    Note,
    Progress,
    Sharded,
    Signalled,
    Stage,
    Warned,
)
from pytest_ckpt.core.placement import torchrun_environment
from pytest_ckpt.core.script import Command, fill_in
from pytest_ckpt.recording.events import Step
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.recording.listening import listening_to_loaders
from pytest_ckpt.recording.watch import Watch
from pytest_ckpt.scripts.devices import adapt_cuda_to_cpu
from pytest_ckpt.scripts.events import Moment, OwnRanks, Refused, Weights
from pytest_ckpt.scripts.groups import adapt_groups, refuse_spawning
from pytest_ckpt.scripts.guard import Guard, is_own_work, own_work
from pytest_ckpt.scripts.lightning import adapt_lightning
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshots
from pytest_ckpt.scripts.steps import Steps
from pytest_ckpt.scripts.tiny import shrink_pretrained
from pytest_ckpt.scripts.uploads import hold_back_uploads
from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor
from pytest_ckpt.state.wrappers import held_parameters, sharded_by, unwrap
from pytest_ckpt.topologies.environment import settle_in
from pytest_ckpt.topologies.nodes import node_names
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.workers.rank import Rank

_MOST_STORED = 512 << 20  # Bytes of weights for each rank, beyond which only those near a save are kept.
_SAVING = re.compile(r"(?<!maybe_log)(^|_)save(_|$)")


@dataclass(frozen=True)
class Start:
    """One start of a script, with `resume` added to its arguments.

    It is stopped once it has taken `most_steps`. It `keeps_weights` to hold its files against, and with
    `every_operation` takes a snapshot before each file operation as well as between steps.
    """

    command: Command
    sandbox: Sandbox
    snapshots: Snapshots
    real_weights: bool = False
    resume: Sequence[str] = ()
    is_restart: bool = False
    most_steps: int | None = None
    keeps_weights: bool = False
    every_operation: bool = False

    def on_node(self, node: int, nodes: int) -> "Start":
        if nodes == 1:
            return self
        first, own = self.sandbox.node, node_names(nodes)[node]
        resume = [word.replace(first, own) for word in self.resume]
        return replace(self, sandbox=replace(self.sandbox, node=own), resume=resume)


def run_script(start: Start, rank: Rank) -> None:
    placement = rank.placement
    start = start.on_node(placement.node_of(rank.index), placement.nodes)
    sandbox = start.sandbox
    if placement.backend:  # The script starts a group of its own.
        rank.barrier()
        torch.distributed.destroy_process_group()
    watcher = _Watcher(start, rank)
    values = {"out": sandbox.out}
    os.environ.update(
        {name: fill_in(value, values) for name, value in _environment(start.command, rank).items()}
    )
    settle_in(placement, sandbox.temporary, note=watcher.note)
    adapt_lightning(rank, watcher.note)
    if placement.nodes > 1:
        receive_paths_as_own(sandbox.node, node_names(placement.nodes))
    guard = Guard(sandbox, watcher.refused)
    guard.enter()
    with own_work():
        hold_back_uploads(
            watcher.upload, watcher.refused, guard.before_command, sandbox.records / f"bin-{rank.index}"
        )
    adapt_groups(rank.index, placement, sandbox.temporary / "group", watcher.note, watcher.refuse_own_ranks)
    if not start.real_weights:
        shrink_pretrained(sandbox, watcher.note)
    if placement.device == "cpu":
        adapt_cuda_to_cpu(placement.ranks_per_node, watcher.note)
    else:
        rank.until_exit.enter_context(deterministic_kernels())
    torch.compiler.set_stance("force_eager")  # The wrapper stays, with the prefix that it gives each name.
    watcher.install()
    refuse_spawning(rank.emit, watcher.refuse_own_ranks)
    rank.until_exit.enter_context(native_writers.announcing(guard.before_opening))
    seed_everything(rank.index)
    rank.stage("load" if start.is_restart else "script")
    try:
        _run_as_main(start, rank.index, values)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            if _is_saving(traceback.walk_tb(error.__traceback__)):
                watcher.blame_the_save()
            raise


def _is_saving(stack: Iterable[tuple[FrameType, int]]) -> bool:
    return any(_SAVING.search(frame.f_code.co_name) for frame, _ in stack)


def _environment(command: Command, rank: Rank) -> dict[str, str]:
    environ = {
        name: value
        for name, value in command.environ.items()
        if name not in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
    }
    if command.ranks is None:
        return environ
    environ |= torchrun_environment(rank.placement, rank.index, port=29500)
    if "CROSS_RANK" in environ:  # DeepSpeed's launcher has names of its own.
        names = {
            "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
            "CROSS_RANK": "GROUP_RANK",
            "CROSS_SIZE": "GROUP_WORLD_SIZE",
        }
        environ |= {name: environ[same] for name, same in names.items()}
    return environ


def _run_as_main(start: Start, index: int, values: Mapping[str, object]) -> None:
    command, sandbox = start.command, start.sandbox
    words = [*(fill_in(word, values) for word in command.arguments), *start.resume]
    words = [os.path.expanduser(word) for word in words]
    if command.rank_argument:
        words.insert(0, f"{command.rank_argument}={os.environ['LOCAL_RANK']}")

    def in_view(path: str) -> str:
        real = command.project / os.path.normpath(
            path.replace("~", str(sandbox.real_home), path.startswith("~"))
        )
        is_of_project = real.is_relative_to(command.project) and not is_library_file(f"{real}/")
        return os.path.normpath(sandbox.work / real.relative_to(command.project) if is_of_project else real)

    # pytest has put the project's own folders on the path, where modules would see the real `__file__`.
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    first = sandbox.work if command.is_module else Path(in_view(command.target)).parent
    sys.path[:] = dict.fromkeys([str(first), *map(in_view, [*given, *sys.path])])
    sys.argv = [command.target, *words]
    if command.is_module:
        runpy.run_module(command.target, run_name="__main__", alter_sys=True)
    else:
        # Unlike runpy's, this module is still `__main__` when a save in the background pickles its classes.
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = in_view(command.target)
        exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))


class _Watcher:
    """Turns what the hooks see into events."""

    def __init__(self, start: Start, rank: Rank) -> None:
        self._start, self._rank, self._pid = start, rank, os.getpid()
        self._steps = Steps(self._on_step, self._on_weights, self._on_training)
        self._loading = ExitStack()
        self._notes: set[str] = set()
        self._has_stepped, self._has_written = False, True
        self._weights = _WeightLog(start.sandbox.records, rank)

    def install(self) -> None:
        self._steps.install()
        self._overhear_saves()
        self._rank.until_exit.callback(self._finish)  # After the watch has seen the background work end.
        self._watch = Watch(self._rank, self._on_operation)
        self._loading.enter_context(listening_to_loaders(self._rank.emit))

    def _overhear_saves(self) -> None:
        handle = logging.Logger.handle

        def overheard(logger: logging.Logger, record: logging.LogRecord) -> None:
            if (
                record.levelno >= logging.WARNING
                and self._steps.count
                and _is_saving(traceback.walk_stack(None))
            ):
                for event in (Stage("save"), Warned(str(record.msg)), Stage("script")):
                    self._rank.emit(event)
            handle(logger, record)

        logging.Logger.handle = overheard  # type: ignore[assignment, method-assign]

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._rank.emit(Note(text))

    def refused(self, place: str) -> None:
        self._rank.emit(Refused(place, users_line()))

    def upload(self, destination: str, sources: Sequence[str]) -> None:
        self.note(f"nothing was sent to {destination}")
        for source in map(os.path.realpath, sources):
            self._rank.emit(FileOperation("copy a folder to", destination, users_line(), source))

    def refuse_own_ranks(self) -> NoReturn:
        self._rank.emit(OwnRanks(users_line()))
        raise SystemExit("pytest-ckpt cannot watch ranks that the script starts itself")

    def blame_the_save(self) -> None:
        if self._steps.count:
            self._rank.stage("save")

    def _finish(self) -> None:
        self._loading.close()
        if self._steps.count:
            self._on_weights(self._steps.count, self._steps.state())
        self._snapshot()

    def _on_step(self, step: Step) -> None:
        if os.getpid() != self._pid:
            self.refuse_own_ranks()
        if step.number == 1:
            self._loading.close()
            self._rank.stage("script")
        if self._steps.is_shared:  # Its collectives are made in native code, where the watch sees none.
            self._rank.emit(Awaited(("step", step.number)))
        self._watch.after_step()
        self._has_stepped = True
        self._rank.emit(step)
        self._rank.emit(Progress(f"step {step.number}"))

    def _on_training(self) -> None:
        """The script has done whatever it does after a step, such as a save."""
        if self._has_stepped:
            self._watch.before_step()
            self._rank.emit(Signalled(("step", self._steps.count + 1)))
        if self._has_written or (self._has_stepped and self._rank.index == 0):
            self._snapshot()
        self._has_stepped = self._has_written = False
        if self._steps.count == self._start.most_steps:
            self._rank.stop_early()

    def _on_operation(self, operation: FileOperation) -> None:
        is_lasting = Path(operation.path).is_relative_to(self._start.sandbox.root)
        # A DataLoader forks its workers, and a command that was held back is replaced by `true`.
        is_command = operation.verb == "spawn" and operation.path not in ("a fork", "true")
        if is_own_work() or os.getpid() != self._pid or not (is_lasting or is_command):
            return
        if operation.changes or is_command:
            self._has_written = True
        if self._steps.count and operation.changes:
            if self._start.every_operation:
                self._snapshot(operation)
            if self._start.keeps_weights and operation.verb == "write":
                with own_work():
                    self._weights.notice_save(self._steps.count)
                # The script may have changed the model since the step. A sharded one may be in mid-gather.
                if not (operation.thread or any(map(sharded_by, self._steps.models))):
                    self._on_weights(self._steps.count, self._steps.state())
        self._rank.emit(operation)

    def _snapshot(self, operation: FileOperation | None = None) -> None:
        with own_work():
            self._rank.emit(
                Moment(self._steps.count, time.monotonic(), self._start.snapshots.take(), operation)
            )

    def _on_weights(self, step: int, state: State) -> None:
        if self._start.keeps_weights and self._steps.models:
            with own_work():
                self._weights.add(step, state, self._steps)


class _WeightLog:
    """Stores the live model's values, and emits where they are."""

    def __init__(self, folder: Path, rank: Rank) -> None:
        self._folder, self._rank = folder, rank
        self._first: list[LazyTensor] = []
        self._kept: dict[int, list[State]] = {}
        self._bytes = 0

    def add(self, step: int, state: State, steps: Steps) -> None:
        earlier = self._kept.setdefault(step, [])
        # The ranks' shares are put together in the order in which they come, so none may be left out.
        if not state.sharded_by and any(each.digests() == state.digests() for each in earlier):
            return
        if not self._first:
            self._describe(state, steps)
        known = [*self._first, *(tensor for each in earlier for tensor in each.tensors.values())]
        earlier.append(kept := state.stored(self._file(step), known))
        self._first = self._first or list(kept.tensors.values())
        self._rank.emit(Weights(step, kept, steps.trainable()))
        if step > 2 and step - 2 in self._kept:
            del self._kept[step - 2]
            if self._bytes > _MOST_STORED and not (self._folder / f"saved-{step - 2}").exists():
                self._file(step - 2).unlink()
            else:
                self._bytes += self._file(step - 2).stat().st_size

    def notice_save(self, step: int) -> None:
        """One rank writes, and every rank has to keep its share."""
        (self._folder / f"saved-{step}").touch()

    def _file(self, step: int) -> Path:
        return self._folder / f"weights-{os.getpid()}-{step}"

    def _describe(self, state: State, steps: Steps) -> None:
        pieces = {id(each): (name, each) for name, each in state.tensors.items()}.values()
        names = steps.parameters()
        sizes = [
            math.prod(state.regions[name].shape) if name in state.regions else each.numel
            for name, each in pieces
            if name in names
        ]
        dtype = next((each.dtype for name, each in pieces if name in names), None)
        self._rank.emit(
            Built(model_type(unwrap(steps.models[0])), sum(sizes), bool(state.ties.one_parameter), dtype)
        )
        held = sum(map(held_parameters, steps.models))
        self._rank.emit(Sharded(state.sharded_by, held, all(map(gathers_on_save, steps.models))))
