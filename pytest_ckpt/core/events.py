"""What happens on a rank, as plain data. A `Launch` holds each rank's events in order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class FileOperation:
    """What `line` is about to do to the file system. For `spawn`, `path` is the command."""

    verb: str
    path: str
    line: str
    source: str = ""

    @property
    def changes(self) -> bool:
        return self.verb not in ("read", "list", "spawn")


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
        return next((each for each in reversed(self.events) if isinstance(each, kind)), None)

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
    """A group of ranks after their end."""

    ranks: list[RankLog]
    placement: Placement = field(default_factory=Placement)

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
        return next((each.reason for each in self.events(Skipped) if not self.failed), None)
