"""The folders that a kill would leave, at each point of a script's save.

A kill needs no run of its own: the reference has a snapshot before each change of a save. This tests the
death of a process, and not loss of power.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_ckpt.checks.scripts.runs import is_in
from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.core.order import FILLS, Access
from pytest_ckpt.core.order import moments as clocked
from pytest_ckpt.recording.disruptions import ACROSS_DISKS, Blow, Disruption
from pytest_ckpt.scenarios.scripts.trial import ScriptTrial
from pytest_ckpt.scripts.events import Moment
from pytest_ckpt.scripts.snapshots import Entry, Snapshot, written

_ONE_WRITE = 4096  # A smaller file is written by one system call, so it is empty or whole.

_Moments = Sequence[tuple[int, Moment]]
"""Each with its rank, in the order of time."""


def left_by_kills(trial: ScriptTrial, step: int) -> Iterator[tuple[Disruption, Snapshot]]:
    """Those of the save after `step`."""
    ranks = trial.runs.whole.launch.ranks
    moments = [(rank.index, moment) for rank in ranks for moment in rank.of(Moment) if moment.step == step]
    moments.sort(key=lambda pair: pair[1].at)
    yield from _of_the_whole_job(trial, step, moments)
    if len(ranks) > 1:
        yield from _of_one_rank(trial, step, moments)


def _of_the_whole_job(
    trial: ScriptTrial, step: int, moments: _Moments
) -> Iterator[tuple[Disruption, Snapshot]]:
    ranks, root = trial.runs.whole.launch.ranks, trial.sandbox.root
    for index, (rank, moment) in enumerate(moments):
        if not (operation := moment.operation):
            continue
        name, snapshot = os.path.relpath(operation.path, root), moment.snapshot
        who = f"rank {rank} is killed" if len(ranks) > 1 else "killed"
        what = trial.runs.shown(name) + (f" at {operation.line}" if operation.line != "library code" else "")
        later = [each for _, each in moments[index + 1 :]]
        yield (
            Disruption(Blow.KILL, f"{who} as it is about to {operation.verb} {what}", rank, step=step),
            snapshot,
        )
        is_moved_in = operation.moves_into(root)
        if is_moved_in or (operation.verb in FILLS and not operation.is_atomic):
            for file, entry in list(_when_written(name, snapshot, later).items())[:1]:
                size = entry.size // 2 if entry.size > _ONE_WRITE else 0
                description = f"{who} {size} bytes into {ACROSS_DISKS if is_moved_in else 'writing'} {what}"
                folders = {str(parent): later[-1].snapshot.get(str(parent)) for parent in Path(file).parents}
                cut = {
                    **snapshot,
                    **{k: v for k, v in folders.items() if v},
                    file: trial.snapshots.cut(entry, size),
                }
                yield Disruption(Blow.KILL_WHILE_WRITING, description, rank, step=step), cut
        elif operation.verb == "rename to":  # The next moment may be after a close that makes the file whole.
            description = f"{who} just after the rename to {what}"
            yield (
                Disruption(Blow.KILL_AFTER, description, rank, step=step),
                _renamed(root, snapshot, operation),
            )


def _of_one_rank(trial: ScriptTrial, step: int, moments: _Moments) -> Iterator[tuple[Disruption, Snapshot]]:
    """Another goes on to declare the checkpoint finished, unless something makes it wait."""
    whole, root = trial.runs.whole, trial.sandbox.root
    times = {moment.operation.at for _, moment in moments if moment.operation}
    log = [each for each in clocked(whole.launch) if isinstance(each, Access)] if times else []
    changes = [each for each in log if each.event.at in times]
    commits = [each for each in changes if _commits(each.event, root, moments[-1][1].snapshot)]
    if not commits:
        return
    commit = commits[-1]
    after = [
        m for rank, m in moments if rank == commit.rank and m.operation and m.operation.at > commit.event.at
    ]
    left, before = (
        (after or [moments[-1][1]])[0].snapshot,
        next(m for _, m in moments if m.operation).snapshot,
    )
    for rank in sorted({each.rank for each in changes} - {commit.rank}):
        unordered = [each for each in changes if each.rank == rank and not each.precedes(commit)]
        # It may wait by other means, and then perhaps only for the first of the files.
        tails = (tail for tail in (unordered, unordered[1:][-1:]) if tail)
        tail = next((tail for tail in tails if trial.is_overtaken(tail[0], commit, step)), [])
        if unawaited := [each.event for each in tail]:
            names = {os.path.relpath(each.path, root) for each in unawaited}
            unwritten = {name: entry for name, entry in left.items() if name not in names}
            what, goes_on = (trial.sandbox.shown(each.path) for each in (unawaited[0], commit.event))
            description = (
                f"rank {rank} is killed as it is about to {unawaited[0].verb} {what}, and rank {commit.rank} "
                f"goes on to {commit.event.verb} {goes_on}"
            )
            yield (
                Disruption(Blow.KILL_OF_ONE, description, rank, step=step),
                unwritten | {name: before[name] for name in names & before.keys()},
            )


def _commits(operation: FileOperation, root: Path, saved: Snapshot) -> bool:
    """Whether it renames, links or makes an empty file, as a save does that means to be atomic."""
    entry = saved.get(os.path.relpath(operation.path, root))
    is_empty = bool(entry and entry.kind == "file" and not entry.size)
    return operation.verb in ("rename to", "link") or (operation.verb in FILLS and is_empty)


def _renamed(root: Path, snapshot: Snapshot, operation: FileOperation) -> Snapshot:
    source, target = (Path(os.path.relpath(each, root)) for each in (operation.source, operation.path))
    moved = {name: entry for name, entry in snapshot.items() if Path(name).is_relative_to(source)}
    rest = {name: entry for name, entry in snapshot.items() if name not in moved}
    return rest | {str(target / Path(name).relative_to(source)): entry for name, entry in moved.items()}


def _when_written(path: str, before: Snapshot, later: Sequence[Moment]) -> dict[str, Entry]:
    """The largest that each file at or below the path becomes in this save, the largest first."""
    files = [
        (name, m.snapshot[name]) for m in later for name in written(m.snapshot, before) if is_in(name, path)
    ]
    by_size = sorted(((name, entry) for name, entry in files if entry), key=lambda pair: pair[1].size)
    return dict(sorted(dict(by_size).items(), key=lambda pair: -pair[1].size))
