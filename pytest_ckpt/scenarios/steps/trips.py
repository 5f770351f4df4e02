"""The conductor's side of a save and a load, on one node or several: launch each, and record them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pytest_ckpt.checks.record import Record, RoundTrip
from pytest_ckpt.checks.table import judge
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import Launch
from pytest_ckpt.core.job import Placement
from pytest_ckpt.formats import read_folder
from pytest_ckpt.recording.events import Computed, Reference
from pytest_ckpt.scenarios.steps.elsewhere import load_elsewhere
from pytest_ckpt.scenarios.steps.loading import load_and_record, run_control
from pytest_ckpt.scenarios.steps.saving import AsBuilt, build_and_save
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.topologies.nodes import copy_lacking, node_folders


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
