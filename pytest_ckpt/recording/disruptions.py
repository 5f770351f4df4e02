"""What a cluster does to a run: a kill, a full disk or a signal, at a point that is the same in every run.

Routes and scripts are disrupted alike. A rehearsal lists the changes that a save makes to its folder, each
disruption names one of them or a moment of a step, and a `Disruptor` in the rank carries it out.
"""

import ctypes
import enum
import errno
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_ckpt.core.events import FileOperation, Launch
from pytest_ckpt.core.order import FILLS

ACROSS_DISKS = "copying across disks to"
_HANDLED = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP, signal.SIGXCPU)


class Blow(enum.Enum):
    KILL = enum.auto()
    KILL_WHILE_WRITING = enum.auto()
    KILL_AFTER = enum.auto()
    KILL_OF_ONE = enum.auto()
    FULL_DISK = enum.auto()
    SIGNAL = enum.auto()


class Phase(enum.StrEnum):
    """The moments of a step, in their order."""

    FORWARD = "before the forward pass of"
    GRADIENTS = "between the backward pass and the update of"
    UPDATED = "right after the update of"


@dataclass(frozen=True)
class Disruption:
    """It strikes `rank` at the `point`: a phase of `step`, or the number of a change in the save after it.

    A write is stopped once it has written `limit` bytes. A signal goes to every rank, and reaches all but
    `rank` as many steps later as its `lag` says.
    """

    kind: Blow
    description: str
    rank: int = 0
    point: int | Phase = 0
    step: int = 0
    limit: int = 0
    signal: int = 0
    lag: int = 0
    file: str = ""
    """The path that a write which meets a full disk would have come to."""


@dataclass(frozen=True)
class FolderChange:
    """One that a run made to its folder after `step` steps."""

    operation: FileOperation
    step: int = 0


@dataclass(frozen=True)
class Handles:
    """The signals for which the run has set a handler. It may handle SIGINT `by_except` instead."""

    signals: tuple[int, ...]
    by_except: bool = False

    @classmethod
    def now(cls, catches_interrupts: bool = False) -> "Handles":
        handlers = {int(number): signal.getsignal(number) for number in _HANDLED}
        by_except = catches_interrupts and handlers[signal.SIGINT] is signal.default_int_handler
        own = (
            number
            for number, handler in handlers.items()
            if callable(handler) and (by_except or handler is not signal.default_int_handler)
        )
        return cls(tuple(own), by_except)


@dataclass(frozen=True)
class Struck:
    """The disruption has come."""


class Disruptor:
    """Hears each point of a run on one rank. Without a disruption, the run is a rehearsal."""

    def __init__(
        self, disruption: Disruption | None, folder: Path, rank: int, emit: Callable[[object], None]
    ) -> None:
        self._disruption, self._folder, self._rank, self._emit = disruption, folder, rank, emit
        self._step, self._changes = 0, 0
        self._has_struck = False

    @property
    def has_filled_the_disk(self) -> bool:
        return self._has_struck and self._disruption is not None and self._disruption.kind is Blow.FULL_DISK

    def before(self, operation: FileOperation, step: int = 0) -> None:
        if operation.changes and Path(operation.path).is_relative_to(self._folder):
            self._changes = self._changes + 1 if step == self._step else 1
            self._step = step
            if self._disruption is None:
                self._emit(FolderChange(operation, step))
            self.reach(step, self._changes - 1)
            if self.has_filled_the_disk and operation.moves_into(self._folder):
                raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))  # `shutil.move` then copies.

    def reach(self, step: int, point: int | Phase) -> None:
        if (planned := self._disruption) is None or self._has_struck:
            return
        if self._rank == planned.rank:
            is_due = (step, point) == (planned.step, planned.point)
        else:  # A rank that does not save gets the signal of a save as it begins the next step.
            its = (
                (planned.step + planned.lag, planned.point)
                if isinstance(planned.point, Phase)
                else (planned.step + 1, Phase.FORWARD)
            )
            is_due = planned.kind is Blow.SIGNAL and (step, point) == its
        if is_due:
            self._has_struck = True
            self._emit(Struck())
            strike(planned)


def strike(disruption: Disruption) -> None:
    def die(*_: object) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    if disruption.kind is Blow.SIGNAL:
        signal.raise_signal(disruption.signal)
    elif disruption.kind is Blow.KILL:
        die()
    elif disruption.kind is Blow.KILL_AFTER:  # An audit hook is not profiled, so the first event follows it.
        sys.setprofile(die)
    else:  # This limit stops native writers too. Python ignores its signal, and the write then fails.
        if disruption.kind is Blow.KILL_WHILE_WRITING:
            ctypes.CDLL(None).signal(int(signal.SIGXFSZ), None)  # Unlike `signal`, works on any thread.
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (disruption.limit, resource.getrlimit(resource.RLIMIT_FSIZE)[1])
        )


def disruptions_of(
    rehearsal: Launch,
    name_of: Callable[[str], str],
    size_of: Callable[[str], int],
    step: int = 0,
    disk: Path | None = None,
) -> Iterator[Disruption]:
    """Every kill and every full disk in the save after `step`.

    `size_of` gives that of a finished file. A move into `disk` can fill it too.
    """
    for rank in rehearsal.ranks:
        log = [change.operation for change in rank.of(FolderChange) if change.step == step]
        killed = f"rank {rank.index} is killed"
        for index, operation in enumerate(log):
            name = name_of(operation.path) + (
                "" if operation.line == "library code" else f" at {operation.line}"
            )
            at, file = (rank.index, index, step), final_path(operation.path, log[index + 1 :])
            yield Disruption(Blow.KILL, f"{killed} as it is about to {operation.verb} {name}", *at)
            if disk and operation.moves_into(disk):
                yield Disruption(Blow.FULL_DISK, f"the disk fills in {ACROSS_DISKS} {name}", *at, file=file)
            if operation.verb in FILLS:
                limit = size_of(file) // 2
                yield Disruption(
                    Blow.KILL_WHILE_WRITING, f"{killed} {limit} bytes into writing {name}", *at, limit
                )
                yield Disruption(
                    Blow.FULL_DISK, f"the disk fills {limit} bytes into writing {name}", *at, limit, file=file
                )
            elif operation.verb in ("rename to", "link") or operation is log[-1]:  # A file may still be open.
                yield Disruption(Blow.KILL_AFTER, f"{killed} right after the {operation.verb} {name}", *at)


def final_path(path: str, later: Sequence[FileOperation]) -> str:
    for operation in later:
        if operation.verb == "rename to" and Path(path).is_relative_to(operation.source):
            path = str(operation.path / Path(path).relative_to(operation.source))
    return path
