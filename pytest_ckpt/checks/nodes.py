"""Where machines share no disk, each has to hold what its own ranks load."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_ckpt.checks.errors import ON_EACH_NODE
from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.scripts.runs import ScriptRuns
from pytest_ckpt.core.job import Placement
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark
from pytest_ckpt.topologies.nodes import node_names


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
    elif runs.lacking:
        files = [
            name.partition("/")
            for name, entry in runs.lacking.began_with.items()
            if entry and entry.kind != "folder"
        ]
        inside = f"{runs.lacking.checkpoint.partition('/')[2]}/"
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
                    runs.lacking.symptom.message.splitlines()[0],
                )
                yield replace(found, message=f"{found.message}\nthe restart failed: {symptom}")
                return
        yield runs.lacking.symptom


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
