"""What a launch's log shows about the order of its file operations, and which of them conflict.

The log knows the order that collectives and joins give. It does not know a wait that the user wrote by hand,
so a conflict that it cannot order is only a suspect.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath

from pytest_ckpt.core.events import Awaited, FileOperation, Launch, Settled, Signalled, Timed

Thread = tuple[int, int]
"""A rank, and one of its threads."""
Place = tuple[int, str, str, int]
"""Names an operation in another run too, where paths may differ: its rank, verb, line and number there."""

WRITES = ("write", "rename to", "link", "copy a folder to")
FILLS = ("write", "create", "update", "append to")
"""The operations after which bytes go into a file."""
ADDITIONS = ("append to", "create", "update")
"""Ranks can do any one of these side by side: they keep each other's bytes, or all but one of them fail."""
REMOVALS = ("remove", "remove the folder")
MAKE, LOOK, PASS, FINISH = "make the folder", "look for", "run a command on", "finish writing"
_OBSERVATIONS = ("read", "list", LOOK, PASS)
_ALL_BELOW = 1 << 16
_SAMPLES = (
    *(".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".svg", ".pdf", ".html"),
    *(".wav", ".mp3", ".flac", ".ogg", ".mp4", ".avi", ".webm"),
)


def is_log(path: str) -> bool:
    """Whether a file is a log, a plot or a sample by its format, and holds nothing that a restart loads."""
    return path.lower().endswith((".log", ".csv", ".jsonl", ".wandb", *_SAMPLES)) or "tfevents" in path


@dataclass(frozen=True, eq=False)
class Clocked:
    """An event with its vector clock: how many events of each thread are known to have come before."""

    rank: int
    event: Timed
    clock: Mapping[Thread, int]

    @property
    def thread(self) -> Thread:
        return self.rank, self.event.thread

    def precedes(self, other: "Clocked") -> bool:
        return self.clock[self.thread] <= other.clock.get(self.thread, 0)


@dataclass(frozen=True, eq=False)
class Access(Clocked):
    event: FileOperation
    place: Place


@dataclass(frozen=True)
class Suspect:
    """Operations of two ranks that conflict at `path`, in the order that they happened to have."""

    first: Access
    second: Access
    path: str
    both_write: bool = False

    @property
    def ranks(self) -> list[int]:
        return sorted((self.first.rank, self.second.rank))

    @property
    def verbs(self) -> set[str]:
        return {self.first.event.verb, self.second.event.verb}

    @property
    def is_often_harmless(self) -> bool:
        """Code that makes or removes a folder may allow for another rank that does so too."""
        return MAKE in self.verbs or self.verbs <= set(REMOVALS)


class Places:
    """Numbers each line's operations. One that polls keeps its number, however often it is made."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, str, str]] = Counter()
        self._recent: defaultdict[int, dict[FileOperation, Place]] = defaultdict(dict)

    def hear(self, rank: int, event: object) -> Place | None:
        if isinstance(event, Awaited) or (isinstance(event, FileOperation) and event.verb in WRITES):
            self._recent[rank].clear()
        if not isinstance(event, FileOperation):
            return None
        if event not in self._recent[rank]:
            self._counts[key := (rank, event.verb, event.line)] += 1
            self._recent[rank][event] = (*key, self._counts[key])
        return self._recent[rank][event]


def moments(launch: Launch) -> list[Clocked]:
    """Every timed event in the order of time, less the repetitions of one that polls."""
    events = [(rank.index, event) for rank in launch.ranks for event in rank.of(Timed)]
    clocks: defaultdict[Thread, Counter[Thread]] = defaultdict(Counter)
    signals: defaultdict[Hashable, Counter[Thread]] = defaultdict(Counter)
    places, seen, found = Places(), set[tuple[Place, int]](), list[Clocked]()
    for rank, event in sorted(events, key=lambda each: each[1].at):
        clock = clocks[thread := (rank, event.thread)]
        clock[thread] += 1
        if isinstance(event, Signalled):
            signals[event.key] |= clock
        elif isinstance(event, Awaited):
            clock |= signals[event.key]
        elif isinstance(event, Settled):
            for other in [clock for clock in clocks if clock[0] == rank and clock != thread]:
                clock |= clocks[other]
        place = places.hear(rank, event)
        if not (place and isinstance(event, FileOperation)):
            found.append(Clocked(rank, event, dict(clock)))
        elif (place, event.thread) not in seen:
            seen.add((place, event.thread))
            found.append(Access(rank, event, dict(clock), place))
    return found


def longest_pause(launch: Launch, start: float, end: float) -> float:
    """The most seconds that a rank spent between two events, at some point from `start` to `end`."""
    pauses = (
        pair for rank in launch.ranks for pair in pairwise(sorted(event.at for event in rank.of(Timed)))
    )
    return max((later - earlier for earlier, later in pauses if later >= start and earlier < end), default=0)


@dataclass(frozen=True)
class _Use:
    """A path that an operation depends on or `changes`, with what lies up to `depth` levels below it."""

    access: Access
    path: PurePath
    changes: bool
    depth: int


def _uses(access: Access, outputs: Collection[str]) -> Iterator[_Use]:
    verb, path, source = access.event.verb, PurePath(access.event.path), PurePath(access.event.source)
    if verb == "spawn":
        return
    changes = verb not in _OBSERVATIONS or (verb == PASS and access.event.path in outputs)
    yield _Use(access, path, changes, {"list": 1, LOOK: 0, "copy a folder to": 0}.get(verb, _ALL_BELOW))
    if verb in ("rename to", "copy a folder to"):
        yield _Use(access, source, verb == "rename to", _ALL_BELOW)


def touches(one: FileOperation, other: FileOperation) -> bool:
    """Whether a path of one is a path of the other, or lies inside it."""
    ours, theirs = ([PurePath(path) for path in (each.path, each.source) if path] for each in (one, other))
    return any(a.is_relative_to(b) or b.is_relative_to(a) for a in ours for b in theirs)


def suspects(launch: Launch, sizes: Mapping[str, int | None]) -> list[Suspect]:
    """The conflicts that the log does not order. `sizes` has each path's size after the launch."""
    accesses = [moment for moment in moments(launch) if isinstance(moment, Access)]
    operations = [access.event for access in accesses]
    markers, outputs = _markers(operations, sizes), _outputs_of_commands(operations, sizes)
    makes = [access for access in accesses if access.event.verb == MAKE]
    # A file that was still open had been flushed, unless it grew afterwards.
    accesses = [
        access
        for access in accesses
        if access.event.verb != FINISH or (sizes[access.event.path] or 0) > (access.event.size or 0)
    ]
    uses = [use for access in accesses for use in _uses(access, outputs)]
    every: defaultdict[PurePath, list[_Use]] = defaultdict(list)
    changing: defaultdict[PurePath, list[_Use]] = defaultdict(list)
    for use in uses:
        every[use.path].append(use)
        changing[use.path] += [use] * use.changes
    found: dict[tuple[Access, Access], Suspect] = {}
    for inner in uses:
        for depth, path in enumerate([inner.path, *inner.path.parents]):
            for outer in (every if inner.changes else changing).get(path, ()):
                if outer.depth < depth or outer.access.rank == inner.access.rank:
                    continue
                first, second = sorted((outer.access, inner.access), key=lambda each: each.event.at)
                is_marker = str(inner.path) in markers and not (depth and outer.changes)
                if first.precedes(second) or is_marker or _are_compatible(outer, inner, makes):
                    continue
                writers = (*WRITES, *ADDITIONS, PASS)
                both_write = first.event.path == second.event.path and all(
                    use.changes and use.access.event.verb in writers for use in (outer, inner)
                )
                if both_write and first.event.is_alike and second.event.is_alike:
                    continue
                changed = inner.path if inner.changes else outer.path
                found.setdefault((first, second), Suspect(first, second, str(changed), both_write))
    return list(found.values())


def _are_compatible(outer: _Use, inner: _Use, makes: list[Access]) -> bool:
    one, other = outer.access.event, inner.access.event
    if one.leaves_out(inner.path) or (one.verb, other.verb) == ("list", "append to"):
        return True
    # Folders may be merged into one, so two copies clash only if they have one source.
    is_merge = one.verb == "copy a folder to" and one.source != other.source
    if (one.verb, one.path) == (other.verb, other.path) and (one.verb in ADDITIONS or is_merge):
        return True
    if FINISH in (one.verb, other.verb):
        return not {one.verb, other.verb} & {"read", PASS}
    if one.verb in REMOVALS and other.verb in REMOVALS:
        return one.size is None and other.size is None
    if LOOK in (one.verb, other.verb) and MAKE in (one.verb, other.verb):
        return True
    return _needs_no_making(outer, inner, makes) or _needs_no_making(inner, outer, makes)


def _needs_no_making(make: _Use, use: _Use, makes: list[Access]) -> bool:
    """Whether `make` makes a folder that the other rank finds in any case."""
    takes_it_away = use.access.event.verb in (*REMOVALS, "rename to") and make.path.is_relative_to(use.path)
    if make.access.event.verb != MAKE or takes_it_away:
        return False
    if make.access.event.size is not None or use.access.event.verb == MAKE:
        return True
    return any(
        PurePath(each.event.path).is_relative_to(make.path) and each.precedes(use.access) for each in makes
    )


def _markers(operations: list[FileOperation], sizes: Mapping[str, int | None]) -> set[str]:
    """The files that were empty whenever they were seen."""
    seen: defaultdict[str, set[int | None]] = defaultdict(set)
    for each in operations:
        seen[each.path] |= {sizes[each.path], None if each.verb in ("write", *ADDITIONS) else each.size}
    return {path for path, each in seen.items() if each - {None} == {0}}


def _outputs_of_commands(operations: list[FileOperation], sizes: Mapping[str, int | None]) -> set[str]:
    """The paths that came or went after a command was given them, though no logged operation did that."""
    changed = {operation.path for operation in operations if operation.verb not in _OBSERVATIONS}
    changed |= {operation.source for operation in operations if operation.verb == "rename to"}
    return {
        operation.path
        for operation in operations
        if operation.verb == PASS and (operation.size is None) != (sizes[operation.path] is None)
        if changed.isdisjoint(
            [operation.path, *map(str, PurePath(operation.path).parents if operation.size else ())]
        )
    }
