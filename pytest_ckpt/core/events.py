"""What happens on a rank, as plain data. A `Launch` holds each rank's events in order."""

import threading
import time
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path, PurePath
from typing import Any, TypeVar

from pytest_ckpt.core.job import Placement

E = TypeVar("E")


@dataclass(frozen=True)
class Stage:
    """Says what runs from here on, such as `build`, `save` or `load`."""

    name: str


@dataclass(frozen=True)
class Note:
    """Something that the result should say, and that is no finding."""

    text: str


@dataclass(frozen=True)
class Progress:
    text: str


@dataclass(frozen=True)
class Built:
    type: str
    parameters: int
    tied: bool
    dtype: str | None


@dataclass(frozen=True)
class Probed:
    """The tensors that the known fault `key` would hit."""

    key: str
    names: list[str]


@dataclass(frozen=True)
class Sharded:
    """A wrapped model. `held` is how many of its parameters are on this rank."""

    library: str | None
    held: int
    gathers_on_save: bool = True
    """False for a ZeRO-3 engine that is set not to."""


@dataclass(frozen=True)
class Warned:
    text: str


@dataclass(frozen=True)
class LoaderKeys:
    """The keys that a load listed. `mismatched` has the shape in the file and that in the model, if known.

    `unfilled` are those that a `load_state_dict` did not find. Other code may have filled them since.
    """

    missing: set[str] = field(default_factory=set)
    unfilled: set[str] = field(default_factory=set)
    unexpected: set[str] = field(default_factory=set)
    mismatched: dict[str, list[list[int]]] = field(default_factory=dict)


def this_thread() -> int:
    return 0 if threading.get_ident() == threading.main_thread().ident else threading.get_native_id()


@dataclass(frozen=True, kw_only=True)
class Timed:
    """An event that has a place in the order between ranks and threads. The main `thread` is 0."""

    thread: int = field(default_factory=this_thread, compare=False)
    at: float = field(default_factory=time.monotonic, compare=False, repr=False)


@dataclass(frozen=True)
class FileOperation(Timed):
    """What `line` is about to do to the file system. For `spawn`, `path` is the command.

    `size` is that of the path so far, or None if there is no such path. A write `is_atomic` if its writer
    renames the file into place by itself, and `is_alike` if a library gives every rank the same bytes for it.
    A copy or a listing of a folder takes what matches a pattern of `only` and none of `but`.
    """

    verb: str
    path: str
    line: str
    source: str = ""
    size: int | None = field(default=None, compare=False)
    is_atomic: bool = field(default=False, compare=False)
    is_alike: bool = field(default=False, compare=False)
    only: tuple[str, ...] = ("*",)
    but: tuple[str, ...] = ()

    @property
    def changes(self) -> bool:
        """Whether it makes, alters or removes a file. Each file of a folder has an operation of its own."""
        verbs = ("write", "create", "update", "append to", "rename to", "link", "remove", "copy a folder to")
        return self.verb in verbs

    def leaves_out(self, path: PurePath) -> bool:
        if (folder := PurePath(self.source or self.path)) not in path.parents:
            return False
        name = str(path.relative_to(folder))
        return not any(fnmatch(name, each) for each in self.only) or any(
            fnmatch(name, each) for each in self.but
        )

    def moves_into(self, folder: Path) -> bool:
        """On a cluster the temporary folder is on another disk than the run's, so such a move is a copy."""
        return self.verb == "rename to" and not Path(self.source).is_relative_to(folder)


@dataclass(frozen=True)
class Signalled(Timed):
    """What this thread has done so far comes before whatever follows an `Awaited` with the same key."""

    key: Hashable


@dataclass(frozen=True)
class Awaited(Timed):
    key: Hashable


@dataclass(frozen=True)
class Began(Awaited):
    """A thread, a job of an executor or a child process begins the work that `line` gave it."""

    line: str


@dataclass(frozen=True)
class WentOn(Timed):
    """The save has handed back control, and the next training step may change the model."""


@dataclass(frozen=True)
class Settled(Timed):
    """The rank's other threads have come to rest. `daemons` are those that no exit would wait for."""

    daemons: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Abandoned:
    """A subprocess that ran to its end, though nothing waited for it."""

    command: str
    line: str


@dataclass(frozen=True)
class Returned:
    value: Any = field(repr=False)


@dataclass(frozen=True)
class Finished:
    """The task has returned, and the process has run its threads and exit handlers to their end."""


@dataclass(frozen=True)
class Skipped:
    reason: str


@dataclass(frozen=True)
class Raised:
    """`where` is the file and line that raised, and `users_line` the last of the user's on the way there."""

    kind: str
    text: str
    trace: str = field(repr=False)
    where: str
    users_line: str = ""
    functions: tuple[str, ...] = field(default=(), repr=False)
    is_own: bool = False
    """Whether the plugin's own work has raised it, as that of a hook."""


@dataclass(frozen=True)
class Died:
    """The process ended unannounced, at this monotonic time. A negative `exit_code` is a signal."""

    exit_code: int
    at: float = 0.0


@dataclass(frozen=True)
class Stalled:
    """The supervisor stopped the rank. `waits_in` names the collective that it was blocked in."""

    reason: str
    waits_in: str | None = None
    deadlock: bool = False
    flooding: bool = False


@dataclass(frozen=True)
class RankLog:
    """One rank's events. `text` has its `stdout` and `stderr`, and any `stacks` and `native stack`."""

    index: int
    events: list[Any]
    text: Mapping[str, str] = field(default_factory=dict)

    def of(self, kind: type[E], stage: str | None = None) -> list[E]:
        return [each for during, each in self.staged() if isinstance(each, kind) and stage in (None, during)]

    def last(self, kind: type[E]) -> E | None:
        return next((event for event in reversed(self.events) if isinstance(event, kind)), None)

    def staged(self) -> Iterator[tuple[str, Any]]:
        stage = "start"
        for event in self.events:
            stage = event.name if isinstance(event, Stage) else stage
            yield stage, event

    @property
    def stage(self) -> str:
        return (self.last(Stage) or Stage("start")).name

    @property
    def value(self) -> Any:
        return (self.last(Returned) or Returned(None)).value


@dataclass(frozen=True, eq=False)
class Launch:
    """A group of ranks after their end. One that `hold` has steered comes back with that, as it ended."""

    ranks: list[RankLog]
    placement: Placement = field(default_factory=Placement)
    hold: Any = None
    proof: Any = None
    """For a launch that saved, the `checks.order.Proof` that further runs of it gave."""

    def events(self, kind: type[E], stage: str | None = None) -> list[E]:
        return [event for rank in self.ranks for event in rank.of(kind, stage)]

    @property
    def ok(self) -> bool:
        return all(rank.last(Finished) for rank in self.ranks)

    @property
    def failed(self) -> bool:
        return any(rank.last(kind) for rank in self.ranks for kind in (Raised, Died, Stalled))

    @property
    def skipped(self) -> str | None:
        """The reason of a rank that skipped, unless another failed."""
        return next((event.reason for event in self.events(Skipped) if not self.failed), None)


@dataclass(frozen=True)
class Collective:
    """The `number`th collective of a process group."""

    name: str
    group: str
    number: int
    members: tuple[int, ...]


@dataclass(frozen=True)
class Position:
    """The collective that a rank's main thread is blocked in, and how many it has issued by group."""

    waits_in: Collective | None
    issued: dict[str, int]


def is_deadlock(positions: Mapping[int, Position], done: Collection[int]) -> bool:
    """Whether each rank that is not done waits for one that has not come, or is in another collective."""

    def is_stuck(mine: Collective | None) -> bool:
        if mine is None:
            return False
        for member in mine.members:
            if member not in positions:
                continue
            theirs = positions[member].waits_in
            if positions[member].issued.get(mine.group, 0) < mine.number:
                return True
            if theirs and (theirs.group, theirs.number) == (mine.group, mine.number) and theirs != mine:
                return True
        return False

    waiting = [position for rank, position in positions.items() if rank not in done]
    return bool(waiting) and all(is_stuck(position.waits_in) for position in waiting)
