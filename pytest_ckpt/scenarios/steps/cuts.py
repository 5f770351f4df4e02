"""The points at which a save can be cut short, and the cutting."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_ckpt.core.events import FileOperation, Launch
from pytest_ckpt.workers.rank import Rank

_WRITES = ("write", "create", "update", "append to")


@dataclass(frozen=True)
class Cuttable:
    """A change to the folder that a rehearsal of the save made."""

    operation: FileOperation


@dataclass(frozen=True)
class Cut:
    """Stop `rank` at its `index`th change. A write is stopped once it has written `limit` bytes."""

    rank: int
    index: int
    description: str = ""
    when: Literal["before", "during", "disk full", "after"] = "before"
    limit: int = 0


def cuts_of(rehearsal: Launch, folder: Path) -> Iterator[Cut]:
    for rank in rehearsal.ranks:
        log = [each.operation for each in rank.of(Cuttable)]
        for index, operation in enumerate(log):
            name = str(Path(operation.path).relative_to(folder)).removeprefix("checkpoint/")
            name += "" if operation.line == "library code" else f" at {operation.line}"
            at, killed = Cut(rank.index, index), f"rank {rank.index} is killed"
            yield replace(at, description=f"{killed} as it is about to {operation.verb} {name}")
            if operation.verb in _WRITES:
                limit = _final_size(operation.path, log[index + 1 :]) // 2
                yield Cut(rank.index, index, f"{killed} {limit} bytes into writing {name}", "during", limit)
                yield Cut(
                    rank.index, index, f"the disk fills {limit} bytes into writing {name}", "disk full", limit
                )
            elif operation.verb in ("rename to", "link") or operation is log[-1]:  # A file may still be open.
                yield replace(
                    at, description=f"{killed} right after the {operation.verb} {name}", when="after"
                )


def _final_size(path: str, later: Sequence[FileOperation]) -> int:
    for operation in later:
        if operation.verb == "rename to" and Path(path).is_relative_to(operation.source):
            path = str(operation.path / Path(path).relative_to(operation.source))
    return os.path.getsize(path) if os.path.isfile(path) else 0


def cutting(cut: Cut | None, folder: Path, rank: Rank) -> Callable[[FileOperation], None]:
    """What to call before each file operation. Without a cut, this is the rehearsal."""
    count = -1

    def before(operation: FileOperation) -> None:
        nonlocal count
        if operation.changes and Path(operation.path).is_relative_to(folder):
            count += 1
            if cut is None:
                rank.emit(Cuttable(operation))
            elif (cut.rank, cut.index) == (rank.index, count):
                _make(cut)

    return before


def _make(cut: Cut) -> None:
    def die(*_: object) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    if cut.when == "before":
        die()
    elif cut.when == "after":  # An audit hook is not profiled, so the first event follows the operation.
        sys.setprofile(die)
    else:  # This limit stops native writers too. Python ignores its signal, and the write then fails.
        if cut.when == "during":
            ctypes.CDLL(None).signal(int(signal.SIGXFSZ), None)  # Unlike `signal`, works on any thread.
        resource.setrlimit(resource.RLIMIT_FSIZE, (cut.limit, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
