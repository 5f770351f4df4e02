"""The conductor's side of a test on several nodes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pytest_ckpt.checks.record import Record, Trip
from pytest_ckpt.checks.table import judge
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.formats import read_folder
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.topologies.nodes import copy_lacking, node_folders


def with_nodes_files(trial: Trial, trip: Trip) -> Trip:
    """The checks of files get all that the nodes hold together, and of one name the lowest node's."""
    folders = node_folders(trial.checkpoint, trial.job.placement.nodes)
    files = [
        [str(file.relative_to(each)) for file in sorted(each.rglob("*")) if file.is_file()]
        for each in folders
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
