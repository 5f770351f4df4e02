"""What only a script's ranks emit."""

from dataclasses import dataclass, field

from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.scripts.snapshots import Snapshot
from pytest_ckpt.state.state import State


@dataclass(frozen=True)
class Weights:
    """This rank's share of the live model at one moment after `step` optimizer steps."""

    step: int
    state: State
    trainable: frozenset[str] = field(repr=False)


@dataclass(frozen=True)
class Moment:
    """The script's folders at a monotonic time after `step` steps, just before any `operation`."""

    step: int
    at: float
    snapshot: Snapshot = field(repr=False)
    operation: FileOperation | None = None


@dataclass(frozen=True)
class Refused:
    """A write outside the sandbox, or a request that would have sent something to `place`."""

    place: str
    line: str


@dataclass(frozen=True)
class OwnRanks:
    """The script was about to start its own ranks, which could not have been watched."""

    line: str


@dataclass(frozen=True)
class WantsRanks:
    """Lightning was about to start this many ranks, or with None one for each GPU."""

    count: int | None


@dataclass(frozen=True)
class StaleLast:
    """Lightning's `last.ckpt` was left with step `held`, when it was due to be written at `step`."""

    path: str
    held: int
    step: int
    monitor: str | None


@dataclass(frozen=True)
class OwnProcess:
    """The script starts a process by multiprocessing. If it takes no step itself, that one trains."""

    line: str
