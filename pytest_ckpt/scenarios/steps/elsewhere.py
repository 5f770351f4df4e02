"""Load as a restart on another machine does: from another path, without what the save left beside it."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ckpt.checks.record import Record, RoundTrip
from pytest_ckpt.checks.table import remarks_of
from pytest_ckpt.core.events import FileOperation, Stalled
from pytest_ckpt.core.result import Finding
from pytest_ckpt.scenarios.trial import Trial

Load = Callable[[Trial, RoundTrip], RoundTrip]
"""Loads `trial.checkpoint`, and returns the trip with that load."""

_OF_A_LOAD = ("processes", "tensors", "ties", "settings", "outputs", "warnings")


@dataclass(frozen=True)
class _Attempt:
    """One load, with a record of its own."""

    record: Record
    trip: RoundTrip

    def faults(self) -> set[str]:
        record = replace(self.record, trips=[self.trip])
        return {
            remark.code
            for name in _OF_A_LOAD
            for remark in remarks_of(name, record)
            if isinstance(remark, Finding)
        }


def load_elsewhere(trial: Trial, trip: RoundTrip, copy: Path, load: Load) -> RoundTrip:
    """Load the `copy` of the trial's checkpoint, under another hash seed if the code is the user's.

    A load that goes wrong is tried again where the checkpoint was written, to show if that was the cause.
    """

    def attempt(checkpoint: Path, has_other_seed: bool) -> _Attempt:
        own = replace(
            trial, record=Record(trial.record.setup), place=checkpoint, has_other_seed=has_other_seed
        )
        attempts.append(_Attempt(own.record, load(own, trip)))
        return attempts[-1]

    def at_home(has_other_seed: bool) -> _Attempt:
        with _restored(trial):
            return attempt(trial.checkpoint, has_other_seed)

    attempts: list[_Attempt] = []
    is_users = trial.route.pickled is not None
    with _hidden(trial, trip):
        kept = away = attempt(copy, is_users)
    result = away.trip
    if (
        (faults := away.faults())
        and not away.record.events(Stalled)
        and (home := at_home(False)).faults() < faults
    ):
        if is_users and not at_home(True).faults() < faults:
            result = replace(away.trip, needs_hash_seed=True)
        else:
            kept, result = home, replace(home.trip, moved=away.trip)
    for each in attempts:
        (trial.record.launches if each is kept else trial.record.experiments).extend(each.record.launches)
        trial.record.experiments.extend(each.record.experiments)
    return result


@contextmanager
def _hidden(trial: Trial, trip: RoundTrip) -> Iterator[None]:
    """Take away the save's own folder, and what it wrote to the temporary one."""
    operations = trip.save.events(FileOperation) if trip.save else []
    temporary, aside = trial.temporary.resolve(), trial.new_folder()
    written = {Path(operation.path) for operation in operations if operation.changes}
    is_seen = not any(operation.verb == "spawn" for operation in operations)
    paths = [trial.checkpoint.parent]
    paths += [
        entry for entry in temporary.iterdir() if not is_seen or any(p.is_relative_to(entry) for p in written)
    ]
    for index, path in enumerate(paths):
        shutil.move(path, aside / str(index))
    try:
        yield
    finally:
        for index, path in enumerate(paths):
            _put(aside / str(index), path)


@contextmanager
def _restored(trial: Trial) -> Iterator[None]:
    """A load may write, as a resumed run does."""
    saved = trial.checkpoint.parent
    backup = shutil.copytree(saved, trial.new_folder() / "saved", symlinks=True)
    try:
        yield
    finally:
        _put(backup, saved)


def _put(source: Path, target: Path) -> None:
    if os.path.lexists(target):
        shutil.move(target, tempfile.mkdtemp(dir=source.parent))
    shutil.move(source, target)
