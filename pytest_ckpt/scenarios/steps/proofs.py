"""Run a launch that saves, and prove what its log only suggests by running it again with something held back.

A launch whose log orders everything is run once.
"""

import hashlib
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path

from pytest_ckpt.checks.order import Proof, Unfinished
from pytest_ckpt.checks.timelines import unlike
from pytest_ckpt.core.events import Abandoned, Began, FileOperation, Launch, Settled, Stalled, WentOn
from pytest_ckpt.core.order import (
    ADDITIONS,
    LOOK,
    MAKE,
    PASS,
    REMOVALS,
    WRITES,
    Access,
    Clocked,
    Suspect,
    is_log,
    longest_pause,
    moments,
    suspects,
)
from pytest_ckpt.formats import read_folder
from pytest_ckpt.recording.file_log import size_of
from pytest_ckpt.recording.holds import Delay, Meeting, Postponement, Until
from pytest_ckpt.workers.holding import Hold

_MOST_RUNS, _MOST_SECONDS = 12, 120
_LEAST_SAVE = 100  # Bytes.
_LEAST_PATIENCE, _MOST_PATIENCE = 0.4, 15.0


def launch_and_prove(
    start: Callable[[Hold | None], Launch], saved: Path, scratch: Path, also: Sequence[Path] = ()
) -> Launch:
    """The launch that `start(None)` makes, with its `proof`. `start` has to pass its argument on to `launch`.

    Checkpoints are written below `saved`. Each further run finds that folder and those in `also` as the first
    did, and none of the paths that the first created elsewhere. Afterwards all is as the first run left it.
    """
    folders, aside = [each.resolve() for each in (saved, *also)], Path(tempfile.mkdtemp(dir=scratch))
    before = {
        each: shutil.copytree(each, aside / str(index), symlinks=True) for index, each in enumerate(folders)
    }
    first = start(None)
    runs = _Runs(start, before, aside, first)
    proof = Proof(folders[0])
    if len(first.ranks) > 1 and not first.skipped:
        _prove_races(runs, proof)
    if first.ok:
        _prove_background(runs, folders[0], proof)
    shutil.rmtree(aside, ignore_errors=True)
    return replace(first, proof=proof)


@dataclass
class _Runs:
    start: Callable[[Hold | None], Launch]
    before: dict[Path, Path]
    aside: Path
    first: Launch
    count: int = 0
    has_timed_out: bool = False
    started_at: float = field(default_factory=time.monotonic)

    @property
    def are_spent(self) -> bool:
        is_late = time.monotonic() - self.started_at > _MOST_SECONDS
        return self.count >= _MOST_RUNS or self.has_timed_out or is_late

    @contextmanager
    def again(self, hold: Hold) -> Iterator[Launch]:
        """Inside the block, the disk is as this run left it."""
        self.count += 1
        paths = [*self.before, *self._created_by(self.first)]
        kept = {path: self._take_away(path) for path in paths}
        try:
            for folder, copy in self.before.items():
                shutil.copytree(copy, folder, symlinks=True)
            launch = self.start(hold)
            self.has_timed_out |= any(not event.deadlock for event in launch.events(Stalled))
            paths += self._created_by(launch)
            yield launch
        finally:
            for path in paths:
                self._take_away(path)
            for path, place in kept.items():
                if place:
                    shutil.move(place, path)

    def _created_by(self, launch: Launch) -> list[Path]:
        """Outside our folders. A marker that stayed there would tell the next run's ranks not to wait."""
        firsts = {each.path: each for each in sorted(launch.events(FileOperation), key=lambda each: -each.at)}
        makers = {
            event.path
            for event in launch.events(FileOperation)
            if event.verb in (*WRITES, *ADDITIONS, MAKE, PASS)
        }
        new = {Path(path) for path in makers if firsts[path].size is None}
        return [path for path in new - {*self.before} if {*new, *self.before}.isdisjoint(path.parents)]

    def _take_away(self, path: Path) -> str | None:
        if not os.path.lexists(path):
            return None
        return shutil.move(path, os.path.join(tempfile.mkdtemp(dir=self.aside), "moved"))


def patience_between(launch: Launch, one: Clocked, other: Clocked) -> float:
    """Longer than any rank took between its events when nothing was held, whatever it did in that time."""
    return min(_LEAST_PATIENCE + 1.5 * longest_pause(launch, one.event.at, other.event.at), _MOST_PATIENCE)


def _suspects(launch: Launch) -> list[Suspect]:
    return suspects(launch, {event.path: size_of(event.path) for event in launch.events(FileOperation)})


def _prove_races(runs: _Runs, proof: Proof) -> None:
    """A rank may act on whether it found a file, so each such look is also made to go the other way."""
    found = _suspects(runs.first)
    _prove_among(runs, runs.first, found, proof)
    for suspect in _existence_checks(found):
        if proof.races or runs.are_spent:
            return
        with runs.again(
            Delay(suspect.first.place, patience_between(runs.first, suspect.first, suspect.second))
        ) as other:
            more = _suspects(other)
        known = {_kind(each) for each in found}
        _prove_among(runs, other, [each for each in more if _kind(each) not in known], proof)
        found += more


def _existence_checks(found: list[Suspect]) -> list[Suspect]:
    """Not those of a rank that went on to use the path, which is a suspect in itself."""
    used = {(*each.ranks, each.path) for each in found if LOOK not in each.verbs}
    looks = [each for each in found if LOOK in each.verbs and (*each.ranks, each.path) not in used]
    return list({_kind(look): look for look in reversed(looks)}.values())


def _kind(suspect: Suspect) -> frozenset[tuple[int, str, str]]:
    return frozenset(each.place[:3] for each in (suspect.first, suspect.second))


def _prove_among(runs: _Runs, launch: Launch, found: list[Suspect], proof: Proof) -> None:
    """One proof of each code is enough. The suspects of its sort that no run has cleared stand with it."""
    for both_write in (True, False):
        shared = {race.path for race in proof.races if race.both_write}
        left = [each for each in found if each.both_write == both_write and LOOK not in each.verbs]
        left = [each for each in left if each.path not in shared]
        polling: set[tuple[int, str, str]] = set()
        for suspect in _pairs_to_replay(left):
            if not polling.isdisjoint(_kind(suspect)):
                continue
            if runs.are_spent:
                proof.unproved.append(suspect)
                continue
            meeting = Meeting(suspect, patience_between(launch, suspect.first, suspect.second))
            with runs.again(meeting) as again:
                meeting = again.hold or meeting  # A command may have ended before it started these ranks.
            # Unless another run shows an order, writes to one path are taken at their word.
            if meeting.shows_a_race or (both_write and not meeting.was_reached):
                proof.races.extend([suspect, *(each for each in left if both_write)])
                break
            if not meeting.was_reached:
                proof.unproved.append(suspect)
            if meeting.polls:
                polling |= {each for each in _kind(suspect) if each[1] == "list"}
            left = [each for each in left if _kind(each) != _kind(suspect)]


def _pairs_to_replay(found: list[Suspect]) -> list[Suspect]:
    """Of each kind, those that no other's order would clear too. Lines not yet tried come first."""
    kinds: defaultdict[object, list[Suspect]] = defaultdict(list)
    for each in sorted(
        found, key=lambda each: (each.is_often_harmless, each.ranks, sorted(_kind(each)), each.path)
    ):
        kinds[each.first.place[:3], each.second.place[:3]].append(each)
    by_lines: defaultdict[object, list[Suspect]] = defaultdict(list)
    for group in kinds.values():
        chosen: list[Suspect] = []
        # If a late operation comes before an early one of the other rank, so do all before and after them.
        for each in sorted(group, key=lambda each: (-each.first.event.at, each.second.event.at)):
            if not any(
                each.first.precedes(kept.first) and kept.second.precedes(each.second) for kept in chosen
            ):
                chosen.append(each)
        if "list" in group[0].verbs:  # A listing that polls does so for the first file, if for any.
            chosen.insert(0, min(group, key=lambda each: (each.first.event.at, each.second.event.at)))
        by_lines[frozenset(each[1:] for each in _kind(group[0]))] += dict.fromkeys(chosen)
    return [each for each in chain.from_iterable(zip_longest(*by_lines.values())) if each]


def _prove_background(runs: _Runs, saved: Path, proof: Proof) -> None:
    first = runs.first
    for rank in first.ranks:
        named = [
            event
            for event in rank.of(FileOperation)
            if event.verb == PASS and Path(event.path).is_relative_to(saved)
            if event.size is not None
            or os.path.lexists(event.path)  # Any word with a dot may be taken for one.
        ]
        for each in rank.of(Abandoned):
            if paths := [path.path for path in named if path.line == each.line]:
                proof.unfinished.append(Unfinished("command", paths, each.line, [rank.index]))
    if not any(event.thread and event.changes for event in first.events(FileOperation)):
        return
    log = moments(first)
    late = dict(_late_writes(log, saved))
    if all(map(_only_takes_notes, _final_paths(late, log))):
        return
    starts = [
        each
        for each in log
        if isinstance(each.event, Began)
        and any(each.precedes(write) and not each.precedes(went_on) for write, went_on in late.items())
    ]
    write, went_on = next(iter(late.items()))
    lines = [each.event.line for each in starts if isinstance(each.event, Began)]
    patience = patience_between(first, min([write, *starts], key=lambda each: each.event.at), went_on)
    line, ranks = (lines or [write.event.line])[0], sorted({each.rank for each in late})

    def files_if_held(until: Until) -> tuple[dict[str, object], Launch]:
        with runs.again(Postponement(until, lines, {each.event.line for each in late}, patience)) as launch:
            return _contents(saved), launch

    daemons = {
        (rank.index, thread) for rank in first.ranks for event in rank.of(Settled) for thread in event.daemons
    }
    if any(each.thread in daemons for each in (*starts, *late)):
        launch = files_if_held(Until.THE_EXIT)[1]
        if launch.ok and launch.hold.held:
            proof.unfinished.append(Unfinished("daemon", _final_paths(late, log), line, ranks))
            return
    expected, (stepped, launch) = _contents(saved), files_if_held(Until.AFTER_THE_STEP)
    if not launch.ok:
        proof.unsettled.append(line)
    elif differing := [name for name in expected if stepped.get(name) != expected[name]]:
        control = files_if_held(Until.BEFORE_THE_STEP)[0]
        if changed := [name for name in differing if control.get(name) == expected[name]]:
            now, was = stepped.get(changed[0]), expected[changed[0]]
            keys = list(unlike(now, was)) if isinstance(now, dict) and isinstance(was, dict) else []
            paths = [str(saved / name) for name in changed]
            proof.unfinished.append(Unfinished("live", paths, line, ranks, keys))
        else:
            proof.varying.extend(set(_final_paths(late, log)) & {str(saved / name) for name in differing})


def _only_takes_notes(path: str) -> bool:
    """Whether a file is text, or too small for any format of tensors, as a heartbeat is."""
    size = size_of(path)
    return path.endswith((".json", ".txt")) or (size is not None and size < _LEAST_SAVE)


def _late_writes(log: list[Clocked], saved: Path) -> Iterator[tuple[Access, Clocked]]:
    """Each write to the checkpoint that the main thread did not wait for, and the point where it went on."""
    unsettled: defaultdict[int, list[Access]] = defaultdict(list)
    went_on: dict[int, Clocked] = {}
    for each in log:
        if isinstance(each, Access) and each.event.thread and Path(each.event.path).is_relative_to(saved):
            is_write = each.event.changes and each.event.verb not in ("append to", *REMOVALS)
            unsettled[each.rank] += [each] * (is_write and not is_log(each.event.path))
        elif isinstance(each.event, WentOn):
            went_on[each.rank] = each
        elif isinstance(each.event, Settled) and (point := went_on.get(each.rank)):
            yield from ((write, point) for write in unsettled.pop(each.rank, ()) if not write.precedes(point))


def _final_paths(writes: Iterable[Access], log: list[Clocked]) -> list[str]:
    renamed = {
        each.event.source for each in log if isinstance(each, Access) and each.event.verb == "rename to"
    }
    paths = sorted({write.event.path for write in writes})
    return [path for path in paths if path not in renamed] or paths


def _contents(saved: Path) -> dict[str, object]:
    """Values where the format is known, as some formats hold a time or a random number too."""
    # A script's folders have links to the user's own files, which may be huge.
    own = (file for file in saved.rglob("*") if file.is_file() and not file.is_symlink())
    folder = read_folder(saved, (str(file.relative_to(saved)) for file in own))
    found: dict[str, object] = {}
    for name in folder.files:
        if contents := folder.contents.get(name):
            found[name] = {key: tensor.digest for key, tensor in contents.tensors.items()}
        if not (contents and contents.tensors and not contents.is_opaque) and not name.endswith(".distcp"):
            with open(saved / name, "rb") as file:
                found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found
