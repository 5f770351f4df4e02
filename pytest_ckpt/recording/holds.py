"""The ways to steer a second run of a save. Each implements `workers.launch.Hold`."""

import enum
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from pytest_ckpt.core.events import Began, FileOperation, Raised, Settled
from pytest_ckpt.core.order import LOOK, MAKE, PASS, Access, Place, Places, Suspect, touches
from pytest_ckpt.workers.holding import Slept

_MAY_POLL = ("read", "list", "create", MAKE, PASS)
_POLLS_WITHOUT_SLEEP = 12
_MOST_WAITS = 8


@dataclass
class Delay:
    """Holds one operation until the other ranks can go no further."""

    place: Place
    patience: float
    held: list[tuple[int, object]] = field(default_factory=list)
    _places: Places = field(default_factory=Places)
    _is_over: bool = False

    def hear(self, rank: int, event: object) -> None:
        if self._places.hear(rank, event) == self.place and not self._is_over:
            self.held.append((rank, event))

    def hear_stillness(self) -> None:
        self.held, self._is_over = [], True


@dataclass(kw_only=True)
class Overtaking(Delay):
    """Shows whether another rank comes to the operation at `goal` while one is held."""

    goal: Place
    has_happened: bool = False

    def hear(self, rank: int, event: object) -> None:
        place = self._places.hear(rank, event)
        if place == self.goal and not self._is_over:
            self.held, self._is_over, self.has_happened = [], True, True
        elif place == self.place and not self._is_over:
            self.held.append((rank, event))


class Meeting:
    """Holds whichever operation of a suspect comes first, until the other comes too or its rank waits.

    If both are due at once, nothing orders them. But the second may be polling for the first, or may allow
    for it. So it is let go alone, to see whether it comes again, or fails.
    """

    def __init__(self, suspect: Suspect, patience: float) -> None:
        self.patience = patience
        self.held: list[tuple[int, object]] = []
        self.was_reached = self.polls = False
        self._suspect, self._places = suspect, Places()
        self._sides = {each.rank: each for each in (suspect.first, suspect.second)}
        self.places = [suspect.first.place, suspect.second.place]
        self._met: tuple[int, FileOperation] | None = None
        self._seen: set[int] = set()
        self._last: dict[int, FileOperation] = {}
        self._repeats = 0
        self._is_over = self._has_slept = self._has_looked = self._has_failed = False
        self._missed_by: int | None = None

    @property
    def shows_a_race(self) -> bool:
        if self._suspect.is_often_harmless:
            return bool(self._met) and self._has_failed
        if self._met:
            return not self.polls
        # A rank may also fail before its operation is logged, or skip it as the file is not there yet.
        return self._has_failed or self._missed_by not in (None, *self._seen)

    def hear(self, rank: int, event: object) -> None:
        place = self._places.hear(rank, event)
        if not (side := self._sides.get(rank)):
            return
        if isinstance(event, Raised):
            self._hear_failure(rank, side, event)
        elif isinstance(event, Slept):
            self._has_slept |= bool(self._met and self._met[0] == rank)
        elif isinstance(event, FileOperation):
            self._last[rank] = event
            self._seen.update([rank] * (place == side.place))
            if self._met == (rank, event):
                self._hear_repeat()
            elif not (self._is_over or self._met):
                self._hear_operation(rank, side, event, place == side.place)

    def hear_stillness(self) -> None:
        self._is_over |= any(isinstance(each, FileOperation) and each.verb != LOOK for _, each in self.held)
        self.held = []

    def _hear_operation(self, rank: int, side: Access, event: FileOperation, is_due: bool) -> None:
        others = [
            (index, each) for index, each in self.held if index != rank and isinstance(each, FileOperation)
        ]
        other_rank, other = others[0] if others else (None, None)
        is_alike = (event.verb, event.line) == (side.event.verb, side.event.line)
        if other and other_rank is not None and other.verb != LOOK and touches(event, other):
            if is_alike:
                self._meet((other_rank, other), (rank, event))
            elif event.verb == LOOK and event.size is None and event.path == other.path:
                self._missed_by = rank
        elif is_due:
            self.held, self.was_reached = [(rank, event)], True
            if other and other.verb == LOOK and other.size is None and other.path == event.path:
                self._missed_by = other_rank
        elif (event.verb, event.path) == (LOOK, self._suspect.path) and side.event.verb in ("read", PASS):
            if not (self._has_looked or self.held):  # What it finds may make it skip its operation.
                self.held = [(rank, event)]
            self._has_looked = True

    def _meet(self, *both: tuple[int, FileOperation]) -> None:
        """A folder's maker stays back, and else one that cannot be polling."""
        self.was_reached = True
        stays, self._met = sorted(both, key=lambda each: (each[1].verb != MAKE, each[1].verb in _MAY_POLL))
        shows_more = self._met[1].verb in _MAY_POLL or self._suspect.is_often_harmless
        self.held = [stays] * shows_more

    def _hear_repeat(self) -> None:
        self._repeats += 1
        if self.held and (self._has_slept or self._repeats >= _POLLS_WITHOUT_SLEEP):
            self.held, self.polls = [], True

    def _hear_failure(self, rank: int, side: Access, event: Raised) -> None:
        is_there = (event.users_line or "library code") == side.event.line
        if self._met:
            last = self._last[rank]
            self._has_failed |= is_there and touches(last, self._met[1])
        elif any(index != rank for index, _ in self.held):
            self._has_failed |= is_there and side.event.verb == "read" and rank not in self._seen
        self.held, self._is_over = [], True


class Until(enum.Enum):
    """For how long background work is held, unless the rank waits for it sooner."""

    BEFORE_THE_STEP = enum.auto()
    AFTER_THE_STEP = enum.auto()
    THE_EXIT = enum.auto()


@dataclass(frozen=True)
class Stepped:
    """The rank has come to the point that `Until` names."""


@dataclass
class Postponement:
    """Holds background work where one of the `starts` lets it begin, and at its first of the `writes`.

    Both are lines. Work that copies the tensors itself, before it opens a file, is only seen by the first.
    """

    until: Until
    starts: Collection[str]
    writes: Collection[str]
    patience: float
    held: list[tuple[int, object]] = field(default_factory=list)
    _free: set[int] = field(default_factory=set)
    _was_held: set[tuple[int, int, type]] = field(default_factory=set)
    _waits: Counter[int] = field(default_factory=Counter)

    def hear(self, rank: int, event: object) -> None:
        match event:
            case Stepped():
                self._free.add(rank)
                self.held = [each for each in self.held if each[0] != rank]
            case Settled():
                self._free.discard(rank)
                self._waits[rank] = 0
                self._was_held = {each for each in self._was_held if each[0] != rank}
            case Began(line=line) if line in self.starts:
                self._hold(rank, event)
            case FileOperation(line=line, thread=thread) if thread and event.changes and line in self.writes:
                self._hold(rank, event)

    def hear_stillness(self) -> None:
        self._waits.update({rank for rank, _ in self.held})
        self.held = []

    def _hold(self, rank: int, event: Began | FileOperation) -> None:
        key = rank, event.thread, type(event)
        if not (rank in self._free or key in self._was_held or self._waits[rank] >= _MOST_WAITS):
            self._was_held.add(key)
            self.held.append((rank, event))


def places_of(hold: object) -> list[Place]:
    """Those of the operations whose order it tests."""
    return [hold.place] if isinstance(hold, Delay) else hold.places if isinstance(hold, Meeting) else []


def until(hold: object) -> Until | None:
    return hold.until if isinstance(hold, Postponement) else None
