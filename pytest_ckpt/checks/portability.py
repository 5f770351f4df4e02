"""A checkpoint has to load from any path, with nothing but its own folder."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytest_ckpt.checks.outputs import outputs_are_equal
from pytest_ckpt.checks.processes import explain
from pytest_ckpt.checks.record import Record, Setup, Trip, for_each_trip
from pytest_ckpt.checks.settings import settings_come_back
from pytest_ckpt.checks.tensors import every_tensor_comes_back
from pytest_ckpt.checks.warnings import the_load_is_silent
from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark

_FIX = "Keep every file inside the folder that save is given, and refer to it by a path relative to that."


@for_each_trip
def the_checkpoint_loads_elsewhere(trip: Trip, setup: Setup) -> Iterator[Remark]:
    if links := trip.links_out:
        name, target = next(iter(links.items()))
        cause = "A copy of the folder has the link, and not what it leads to."
        yield Finding(
            "not-portable", list(links), f"{name} is a link to {target}{more(len(links) - 1)}", cause, _FIX
        )
    elif outside := _read_from_outside(trip):
        message = f"the load reads {listed(outside)}, which the save wrote outside its folder"
        yield Finding("not-portable", outside, message, "The folder holds only part of the checkpoint.", _FIX)
    elif trip.moved:
        cause = (
            "The checkpoint holds an absolute path, or points to files beside it or in a temporary folder."
        )
        message = f"the checkpoint loads only where it was written\nonce moved: {_symptom(trip.moved, setup)}"
        yield Finding("not-portable", [], message, cause, _FIX)
    elif trip.load is None or not trip.load.ok:
        yield NotRun("the load did not finish")


def _read_from_outside(trip: Trip) -> list[str]:
    if not (trip.save and trip.load and trip.saved_to):
        return []
    changes = [
        each
        for rank in trip.save.ranks
        for stage, each in rank.staged()
        if isinstance(each, FileOperation) and each.changes and stage != "begin"  # Not a cache of the data.
    ]
    written = {Path(each.path) for each in changes if each.verb not in ("remove", "append to")}
    read = [Path(each.path) for each in trip.load.events(FileOperation, "load") if each.verb == "read"]
    own = {Path(each.path) for each in trip.load.events(FileOperation, "load") if each.changes}
    outside = (
        path for path in read if path in written - own and not path.is_relative_to(trip.saved_to.parent)
    )
    return list(dict.fromkeys(map(str, outside)))


def _symptom(moved: Trip, setup: Setup) -> str:
    record = Record(setup, trips=[replace(moved, label="")])
    checks = (every_tensor_comes_back, settings_come_back, outputs_are_equal, the_load_is_silent)
    remarks = [
        *(explain(moved.load) if moved.load else ()),
        *(each for check in checks for each in check(record)),
    ]
    return next(
        (each.message.splitlines()[0] for each in remarks if isinstance(each, Finding)), "a tie changed"
    )
