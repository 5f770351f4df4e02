"""Watch one rank of a script: its steps, its file operations and what it says while saving."""

import logging
import os
import re
import time
import traceback
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import NoReturn

from pytest_ckpt.core.events import (
    Awaited,
    FileOperation,
    Note,
    Progress,
    Signalled,
    Stage,
    Warned,
)
from pytest_ckpt.recording.events import Step
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.recording.listening import listening_to_loaders
from pytest_ckpt.recording.watch import Watch
from pytest_ckpt.scripts.events import Moment, OwnRanks, Refused
from pytest_ckpt.scripts.own_work import is_own_work, own_work
from pytest_ckpt.scripts.spec import RunSpec
from pytest_ckpt.scripts.steps import Steps
from pytest_ckpt.scripts.weight_log import WeightLog
from pytest_ckpt.state.state import State
from pytest_ckpt.state.wrappers import sharded_by
from pytest_ckpt.workers.rank import Rank

_SAVING = re.compile(r"(?<!maybe_log)(^|_)save(_|$)")


def is_saving(stack: Iterable[tuple[FrameType, int]]) -> bool:
    return any(_SAVING.search(frame.f_code.co_name) for frame, _ in stack)


class Watcher:
    """Turns what the hooks see into events."""

    def __init__(self, spec: RunSpec, rank: Rank) -> None:
        self._spec, self._rank, self._pid = spec, rank, os.getpid()
        self._steps = Steps(self._on_step, self._on_weights, self._on_training)
        self._loading = ExitStack()
        self._notes: set[str] = set()
        self._has_stepped, self._has_written = False, True
        self._weights = WeightLog(spec.sandbox.records, rank)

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
                and is_saving(traceback.walk_stack(None))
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
            self._on_weights(self._steps.count, self._steps.trained.state())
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
        if self._steps.count == self._spec.most_steps:
            self._rank.stop_early()

    def _on_operation(self, operation: FileOperation) -> None:
        is_lasting = Path(operation.path).is_relative_to(self._spec.sandbox.root)
        # A DataLoader forks its workers, and a command that was held back is replaced by `true`.
        is_command = operation.verb == "spawn" and operation.path not in ("a fork", "true")
        if is_own_work() or os.getpid() != self._pid or not (is_lasting or is_command):
            return
        if operation.changes or is_command:
            self._has_written = True
        if self._steps.count and operation.changes:
            if self._spec.every_operation:
                self._snapshot(operation)
            if self._spec.keeps_weights and operation.verb == "write":
                with own_work():
                    self._weights.notice_save(self._steps.count)
                # The script may have changed the model since the step. A sharded one may be in mid-gather.
                if not (operation.thread or any(map(sharded_by, self._steps.trained.models))):
                    self._on_weights(self._steps.count, self._steps.trained.state())
        self._rank.emit(operation)

    def _snapshot(self, operation: FileOperation | None = None) -> None:
        with own_work():
            self._rank.emit(
                Moment(self._steps.count, time.monotonic(), self._spec.snapshots.take(), operation)
            )

    def _on_weights(self, step: int, state: State) -> None:
        if self._spec.keeps_weights and state.tensors:
            with own_work():
                self._weights.add(step, state, self._steps.trained)
