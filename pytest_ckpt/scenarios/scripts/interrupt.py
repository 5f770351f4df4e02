"""Start a script again from its folders as they stand before, during and after each file operation.

One run yields them all. This tests the death of a process, and not loss of power.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_ckpt.checks.scripts.runs import Kill
from pytest_ckpt.compat.native_writers import replaces_atomically
from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.scenarios.scripts import resume
from pytest_ckpt.scenarios.scripts.trial import ScriptTrial
from pytest_ckpt.scripts.events import Moment
from pytest_ckpt.scripts.snapshots import Entry, Snapshot, written

_MOST_SAVES = 4
_WRITES = ("write", "create", "update")
_ONE_WRITE = 4096  # A smaller file is written by one system call, so it is empty or whole.


@dataclass(frozen=True)
class _Point:
    snapshot: Snapshot
    rank: int
    description: str


def run(trial: ScriptTrial) -> None:
    found = resume.checkpoints(trial, every_operation=True)
    steps = list(found)
    if len(steps) > _MOST_SAVES:
        steps = [*steps[: _MOST_SAVES - 1], steps[-1]]
        trial.record.notes.append(f"of {len(found)} saves, those after steps {steps} were interrupted")
    # If a finished checkpoint does not resume, every kill would fail for that reason.
    if resume.chain(trial, found):
        for step in steps:
            _interrupt(trial, found, step)


def _interrupt(trial: ScriptTrial, found: dict[int, str], step: int) -> None:
    saves = {save.step: save for save in trial.runs.whole.saves}
    due = max((each for each in found if each < step), default=0)
    old, new = (
        [name for name in saves[at].written if _is_in(name, found[at])] if at else [] for at in (due, step)
    )
    is_of_trainer = f"{found[step]}/trainer_state.json" in saves[step].written
    alike: dict[frozenset[object], list[_Point]] = {}
    for point in _points(trial, step):
        alike.setdefault(frozenset(point.snapshot.items()), []).append(point)
    alike.pop(frozenset(saves[step].snapshot.items()), None)
    for points in alike.values():
        snapshot = points[0].snapshot
        is_replaced = all(snapshot.get(name) == saves[step].snapshot[name] for name in new)
        damaged = [
            name for name in old if snapshot.get(name) != saves[due].snapshot[name] and not is_replaced
        ]
        kills = [Kill(each.description, each.rank, step, damaged, is_of_trainer) for each in points]
        present = [path for at, path in found.items() if at <= step and _has(snapshot, path)]
        trial.restart(snapshot, present[-1] if present else None, due, step - due + 1, kills)


def _has(snapshot: Snapshot, path: str) -> bool:
    return any(entry and _is_in(name, path) for name, entry in snapshot.items())


def _is_in(name: str, path: str) -> bool:
    return f"{name}/".startswith(f"{path}/")


def _points(trial: ScriptTrial, step: int) -> Iterator[_Point]:
    ranks = trial.runs.whole.launch.ranks
    moments = [(rank.index, each) for rank in ranks for each in rank.of(Moment) if each.step == step]
    moments.sort(key=lambda pair: pair[1].at)
    for index, (rank, moment) in enumerate(moments):
        if not (operation := moment.operation):
            continue
        name, snapshot = _relative(trial, operation.path), moment.snapshot
        who = f"rank {rank} is killed" if len(ranks) > 1 else "killed"
        what = trial.runs.shown(name) + (f" at {operation.line}" if operation.line != "library code" else "")
        yield _Point(snapshot, rank, f"{who} as it is about to {operation.verb} {what}")
        if operation.verb == "rename to":  # The next moment may be after a close that makes the file whole.
            yield _Point(_renamed(trial, snapshot, operation), rank, f"{who} just after the rename to {what}")
        elif operation.verb in _WRITES and not replaces_atomically(name):
            later = [each for _, each in moments[index + 1 :]]
            if entry := _when_written(name, snapshot, later):
                size = entry.size // 2 if entry.size > _ONE_WRITE else 0
                cut = {**snapshot, name: trial.snapshots.cut(entry, size)}
                yield _Point(cut, rank, f"{who} {size} bytes into writing {what}")


def _relative(trial: ScriptTrial, path: str) -> str:
    return os.path.relpath(path, trial.sandbox.root)


def _renamed(trial: ScriptTrial, snapshot: Snapshot, operation: FileOperation) -> Snapshot:
    source, target = (Path(_relative(trial, each)) for each in (operation.source, operation.path))
    moved = {name: entry for name, entry in snapshot.items() if Path(name).is_relative_to(source)}
    rest = {name: entry for name, entry in snapshot.items() if name not in moved}
    return rest | {str(target / Path(name).relative_to(source)): entry for name, entry in moved.items()}


def _when_written(name: str, before: Snapshot, later: Sequence[Moment]) -> Entry | None:
    """The largest that the file becomes in this save."""
    entries = [moment.snapshot[name] for moment in later if name in written(moment.snapshot, before)]
    return max(filter(None, entries), key=lambda entry: entry.size, default=None)
