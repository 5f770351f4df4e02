"""The conductor's side of a save and a load, on one node or several: launch each, and record them."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pytest_ckpt.checks.record import Record, RoundTrip
from pytest_ckpt.checks.table import judge, remarks_of
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import FileOperation, Launch, Stalled
from pytest_ckpt.core.job import Placement
from pytest_ckpt.core.result import Finding
from pytest_ckpt.formats import read_folder
from pytest_ckpt.recording.events import Computed, Reference
from pytest_ckpt.scenarios.steps.loading import load_and_record, run_control
from pytest_ckpt.scenarios.steps.saving import AsBuilt, build_and_save
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.topologies.nodes import copy_lacking, node_folders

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


def round_trip(trial: Trial) -> RoundTrip:
    """A load in one process is made on each node that holds anything."""
    saved = saved_by(trial, trial.launch(build_and_save, saves=True))
    trip = complete(trial, saved)
    for node, files in enumerate(trip.files_by_node if not load_placement(trial).backend else ()):
        if node and files:
            complete(replace(trial, lone_node=node), replace(saved, label=f"on node {node}"))
        elif node:
            trial.note(f"not loaded on node {node}, where the save left nothing")
    return trip


def saved_by(trial: Trial, save: Launch) -> RoundTrip:
    """The first half of a trip."""
    if len({event.digests for event in save.events(AsBuilt)}) > 1:
        raise CannotRun("with fill=False every rank must build the same weights, and build() does not")
    return RoundTrip(next(iter(save.events(Reference)), None), save, saved_to=trial.checkpoint)


def load_placement(trial: Trial) -> Placement:
    """One new process, or for a sharded load as many as saved."""
    saved_on = trial.job.placement
    return saved_on if trial.route.spec.sharded_load is True else Placement(saved_on.device)


def with_files(trial: Trial, trip: RoundTrip) -> RoundTrip:
    """The files are read lazily, and so from a copy that no later save changes."""
    if trial.job.placement.nodes > 1:
        return with_nodes_files(trial, trip)
    return replace(trip, folder=read_folder(trial.copy_of_checkpoint()))


def complete(trial: Trial, trip: RoundTrip, on: Placement | None = None) -> RoundTrip:
    """Load what the trip's save left, if it finished, and add the trip to the record."""
    if trip.reference and (trip.save is None or trip.save.ok):
        trip = with_files(trial, trip)
        if trip.folder and trip.has_content:
            copy = trial.copy_of_checkpoint() if trip.files_by_node else trip.folder.path
            trip = load_elsewhere(trial, trip, copy, partial(_load, on or load_placement(trial)))
    trial.record.trips.append(trip)
    return trip


def _load(on: Placement, trial: Trial, trip: RoundTrip) -> RoundTrip:
    assert trip.reference
    load = trial.launch(load_and_record, trip.reference, trip.drift, on=on)
    differs = any(event.digests() != trip.reference.computed.digests() for event in load.events(Computed))
    control = trial.launch(run_control, trip.reference, on=on, is_experiment=True) if differs else None
    return replace(trip, load=load, control=control)


def with_nodes_files(trial: Trial, trip: RoundTrip) -> RoundTrip:
    """The checks of files get all that the nodes hold together, and of one name the lowest node's."""
    folders = node_folders(trial.checkpoint, trial.job.placement.nodes)
    files = [
        [str(file.relative_to(folder)) for file in sorted(folder.rglob("*")) if file.is_file()]
        for folder in folders
    ]
    together = trial.new_folder()
    copy_lacking(folders, together)
    return replace(trip, folder=read_folder(together), files_by_node=files)


def try_with_copies(trial: Trial, run: Callable[[Trial], object]) -> None:
    """If a test on nodes fails, run it again with every file on every node, and record what that cures."""
    record = trial.record
    if trial.job.placement.nodes == 1 or not (findings := judge(record).findings):
        return
    if all(each == trip.files_by_node[0] for trip in record.trips for each in trip.files_by_node):
        return
    control = replace(
        trial, folder=trial.new_folder(), record=Record(record.setup), copies_between_nodes=True
    )
    control.empty_checkpoint()
    control.temporary.mkdir()
    with suppress(CannotRun):
        run(control)
        remaining = {finding.code for finding in judge(control.record).findings}
        if findings[0].code not in remaining:
            record.trips[:] = [replace(trip, is_cured_by_copies=True) for trip in record.trips]
    record.experiments += control.record.launches
