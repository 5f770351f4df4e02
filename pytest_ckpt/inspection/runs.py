"""Which checkpoints are of one run, in which order they were written, and what they show of each other."""

import filecmp
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath

from pytest_ckpt.core.result import Finding, unverified
from pytest_ckpt.formats import Folder
from pytest_ckpt.inspection import layout
from pytest_ckpt.inspection.discovery import NUMBERED, Member, grouped
from pytest_ckpt.inspection.pairing import are_equal
from pytest_ckpt.inspection.weights import weights_in

_VERSION = re.compile(r"(?<![^/])version_\d+(?![^/])")


@dataclass(frozen=True)
class Series:
    """The checkpoints of one run, oldest first."""

    path: Path
    members: list[Member]

    def findings(self, index: int, folder: Folder) -> list[Finding]:
        """What the earlier checkpoints show to be wrong with one that looks sound by itself."""
        return self._lost.get(index) or list(self._stale_optimizer(index, folder))

    @cached_property
    def saves_optimizers(self) -> bool:
        return any(member.outline.has_optimizer for member in reversed(self.members))

    @cached_property
    def _lost(self) -> dict[int, list[Finding]]:
        """Each checkpoint is held against the last one of its series that has lost nothing."""
        found, complete = {}, dict[tuple[Path, str], Member]()
        for index, member in enumerate(self.members):
            series = member.run, re.sub(r"\d+", "", member.path.name)
            earlier = complete.get(series)
            if earlier and (lost := _lost_since(earlier, member)):
                found[index] = lost
            else:
                complete[series] = member
        return found

    @cached_property
    def _twins(self) -> dict[int, Member]:
        """For each checkpoint, the last earlier one whose optimizers had counted as far."""
        found, last = {}, dict[tuple[int, ...], Member]()
        for index, member in enumerate(self.members):
            if member.outline.updates in last:
                found[index] = last[member.outline.updates]
            last[member.outline.updates] = member
        return found

    def _stale_optimizer(self, index: int, folder: Folder) -> Iterator[Finding]:
        """An optimizer's file changes whenever the weights do."""
        updates = self.members[index].outline.updates
        if not (index and updates) or () < self.members[index - 1].outline.updates < updates:
            return
        if not (ours := _optimizer_files(folder)) or index not in self._twins:
            return
        theirs = _optimizer_files(other := self._twins[index].read())
        is_same = len(ours) == len(theirs) and all(
            filecmp.cmp(folder.path / own, other.path / twin, shallow=False)
            for own, twin in zip(ours, theirs, strict=True)
        )
        if is_same and _have_other_weights(folder, other):
            yield unverified(
                f"{ours[0]} is the same as in {self._twins[index].path.name}, though the weights are not",
                "Copy both checkpoints again from where they were written.",
                names=ours,
                cause="One of the two has the optimizer of the other's step.",
            )


def _lost_since(earlier: Member, member: Member) -> list[Finding]:
    lost = layout.files_only_in(earlier.files, member.files)
    if not lost or not earlier.outline.has_weights:
        return []
    return layout.lost_since(earlier.read(), lost, earlier.path.name, is_empty=not member.files)


def _optimizer_files(folder: Folder) -> list[str]:
    """Those that have an optimizer and no weights. DCP's `.metadata` has no values to compare."""
    sets = weights_in(folder)
    return [
        found.name
        for found in sets
        if found.optimizers and not found.is_model and not found.name.endswith(".metadata")
    ]


def _have_other_weights(ours: Folder, theirs: Folder) -> bool:
    models = ([found.weights for found in weights_in(folder) if found.is_model] for folder in (ours, theirs))
    return any(
        (tensor.dtype, tensor.shape) == (other[key].dtype, other[key].shape)
        and not are_equal(tensor, other[key])
        for own, other in zip(*models, strict=False)
        for key, tensor in own.items()
        if key in other
    )


def runs_of(members: list[Member]) -> list[Series]:
    """The checkpoints of one folder are a run. A sweep has several such folders."""
    runs: dict[Path, list[Member]] = {}
    for alike in grouped(members, lambda member: _VERSION.sub("version", str(member.run))).values():
        folders = grouped(alike, lambda member: member.run)
        if len(folders) > 1 and _have_one_setup(alike):  # Lightning starts a new version when it resumes.
            runs[Path(os.path.commonpath(list(folders)))] = alike
        else:
            runs |= folders
    for path, found in list(runs.items()):
        # Folders without a step in their names are `best` and `last`, or runs that keep one checkpoint each.
        if not any(member.is_numbered or member.is_file for member in found) and not _have_one_setup(found):
            del runs[path]
            runs |= {member.path: [member] for member in found}
    if len(runs) == 2 and min(runs) in max(runs).parents:  # Such as `last.pt` beside `checkpoints/`.
        runs = {min(runs): members}
    return [Series(path, _in_order(found)) for path, found in sorted(runs.items())]


def _have_one_setup(members: list[Member]) -> bool:
    outlines = (member.outline for member in members)
    return (
        len(
            {
                (found.shapes, found.settings)
                for found in outlines
                if found.has_weights and found.has_optimizer
            }
        )
        < 2
    )


def _in_order(members: list[Member]) -> list[Member]:
    """By the recorded step. One that records none stays behind the one that its name follows."""
    positions, reached = {}, (0, 0)
    for member in (by_name := sorted(members, key=_position_by_name)):
        positions[member.path] = reached = member.position or reached
    return sorted(by_name, key=lambda member: positions[member.path])


def _position_by_name(member: Member) -> tuple[list[int], float, list[int]]:
    """Times are of no use, as copying a run changes them."""
    name = member.path.name
    counted = re.search(r"step[a-z]*[-_=.]?\d+", name, re.I) or NUMBERED.search(name)
    if counted and counted[0].lower().startswith(("last", "latest")):
        step = float("inf")
    else:
        step = next(iter(_numbers_in(counted[0] if counted else name)), -1)
    return _numbers_in(member.run), step, _numbers_in(name)


def _numbers_in(name: str | PurePath) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", str(name))]
