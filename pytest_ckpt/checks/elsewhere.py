"""A checkpoint has to load somewhere else than where it was saved, and a golden at a later time.

It may be moved to any path, with nothing but its own folder. Where machines share no disk, each has to hold
what its own ranks load.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ckpt.checks.errors import ON_EACH_NODE
from pytest_ckpt.checks.outputs import outputs_are_equal
from pytest_ckpt.checks.processes import explain
from pytest_ckpt.checks.record import Record, RoundTrip, Setup, for_each_trip
from pytest_ckpt.checks.scripts.runs import ScriptRuns
from pytest_ckpt.checks.settings import settings_come_back
from pytest_ckpt.checks.tensors import every_tensor_comes_back
from pytest_ckpt.checks.warnings import the_load_is_silent
from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.core.job import Placement
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.goldens import MANIFEST, Damaged, TooNew
from pytest_ckpt.topologies.nodes import node_names

_FIX = "Keep every file inside the folder that save is given, and refer to it by a path relative to that."

_UPDATE = "Run again with --ckpt-golden-update, and commit what it writes."


@for_each_trip
def the_checkpoint_loads_elsewhere(trip: RoundTrip, setup: Setup) -> Iterator[Remark]:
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


def _read_from_outside(trip: RoundTrip) -> list[str]:
    if not (trip.save and trip.load and trip.saved_to):
        return []
    changes = [
        each
        for rank in trip.save.ranks
        for stage, each in rank.staged()
        if isinstance(each, FileOperation) and each.changes and stage != "begin"  # Not a cache of the data.
    ]
    written = {Path(change.path) for change in changes if change.verb not in ("remove", "append to")}
    read = [Path(event.path) for event in trip.load.events(FileOperation, "load") if event.verb == "read"]
    own = {Path(event.path) for event in trip.load.events(FileOperation, "load") if event.changes}
    outside = (
        path for path in read if path in written - own and not path.is_relative_to(trip.saved_to.parent)
    )
    return list(dict.fromkeys(map(str, outside)))


def _symptom(moved: RoundTrip, setup: Setup) -> str:
    record = Record(setup, trips=[replace(moved, label="")])
    checks = (every_tensor_comes_back, settings_come_back, outputs_are_equal, the_load_is_silent)
    remarks = [
        *(explain(moved.load) if moved.load else ()),
        *(each for check in checks for each in check(record)),
    ]
    return next(
        (remark.message.splitlines()[0] for remark in remarks if isinstance(remark, Finding)), "a tie changed"
    )


def each_node_has_what_it_loads(record: Record) -> Iterator[Remark]:
    """Nodes may well hold different files. That is a fault only if a test fails which copies make pass."""
    trips = [trip for trip in record.trips if trip.files_by_node and trip.save]
    if not trips:
        yield NotRun("no save was made on several nodes")
    for trip in trips:
        if trip.is_cured_by_copies and trip.save and (lacking := lacking_files(trip.files_by_node)):
            yield not_portable(lacking, trip.save.placement)


def each_node_can_restart(runs: ScriptRuns) -> Iterator[Remark]:
    placement = runs.whole.launch.placement
    if placement.nodes == 1 or not runs.restarts:
        yield NotRun("no restart was made on several nodes")
    elif runs.missing_on_node:
        files = [
            name.partition("/")
            for name, entry in runs.missing_on_node.began_with.items()
            if entry and entry.kind != "folder"
        ]
        inside = f"{runs.missing_on_node.checkpoint.partition('/')[2]}/"
        # The files of the checkpoint itself, unless the nodes are alike in those.
        for prefix in (inside, ""):
            by_node = [
                [
                    runs.shown(f"{runs.sandbox.node}/{name}")
                    for on, _, name in files
                    if on == node and f"{name}/".startswith(prefix)
                ]
                for node in node_names(placement.nodes)
            ]
            if lacking := lacking_files(by_node):
                found, symptom = (
                    not_portable(lacking, placement),
                    runs.missing_on_node.symptom.message.splitlines()[0],
                )
                yield replace(found, message=f"{found.message}\nthe restart failed: {symptom}")
                return
        yield runs.missing_on_node.symptom


def not_portable(lacking: dict[int, list[str]], placement: Placement) -> Finding:
    lines = [
        f"node {node} lacks {listed(files, 6)}, which another node has" for node, files in lacking.items()
    ]
    names = list(dict.fromkeys(name for files in lacking.values() for name in files))
    ranks = [rank for rank in range(placement.world_size) if placement.node_of(rank) in lacking]
    return Finding("not-portable", names, "\n".join(lines), *ON_EACH_NODE, ranks)


def lacking_files(by_node: Sequence[Sequence[str]]) -> dict[int, list[str]]:
    """The files that others have. Those of another rank are named only if a node lacks nothing else."""
    every = sorted({name for files in by_node for name in files})
    for spell in (_without_numbers, str):
        held = [set(map(spell, files)) for files in by_node]
        lacking = [[name for name in every if spell(name) not in own] for own in held]
        if any(lacking):
            return {node: files for node, files in enumerate(lacking) if files}
    return {}


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def the_golden_can_be_read(record: Record) -> Iterator[Remark]:
    if record.golden is None:
        yield NotRun("only the golden scenario reads one")
        return
    entry, error = record.golden.entry, record.golden.error
    if isinstance(error, TooNew):
        advice = "A newer release wrote it.", "Upgrade pytest-ckpt."
        yield Finding("file-invalid", [MANIFEST], f"{entry / MANIFEST} {error}", *advice)
    elif isinstance(error, Damaged):
        cause = "The golden was edited, or changed by line-ending conversion or a missing Git LFS download."
        message = f"the golden in {entry} is damaged: {error.args[0]}"
        yield Finding(
            "file-invalid",
            list(error.args[1:]),
            message,
            cause,
            f"Restore it from version control. Or: {_UPDATE}",
        )
    elif error:
        message = f"there is no golden in {entry}: store one with --ckpt-golden-update"
        yield Finding(
            "golden-missing", [], message, "The test is new, or its case or route was renamed.", _UPDATE
        )
