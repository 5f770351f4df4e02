"""Wherever a save is cut short, the folder has to load as wholly the old model or wholly the new."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch

from pytest_ckpt.checks.processes import explain
from pytest_ckpt.checks.record import Interruption, Record, Restarts, RoundTrip
from pytest_ckpt.checks.training import first_parts
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.state.tensors import LazyTensor, digest

_IN_PLACE = (
    "The save changes the old checkpoint in place, so {} interruptions destroy it.",
    "Write everything under new names, then switch over by one os.replace: of a single file, or of a "
    "symlink or pointer file that names the new folder. Delete the old one last.",
)
_UNFINISHED = (
    "The old checkpoint is still whole, but after {} interruptions the load picks the unfinished new one.",
    "Write the new checkpoint under a name that the load does not look for, and rename it once it is whole.",
)


@dataclass(frozen=True)
class _Tear:
    kind: str
    detail: str
    names: list[str]


def a_cut_save_leaves_a_whole_checkpoint(record: Record) -> Iterator[Remark]:
    if not (total := len(record.interruptions)):
        yield NotRun("no save was interrupted")
        return
    groups: dict[tuple[str, bool], list[tuple[Interruption, _Tear]]] = {}
    for each in record.interruptions:
        if tear := tear_in(each):
            groups.setdefault((tear.kind, bool(each.damaged)), []).append((each, tear))
    for (kind, is_in_place), found in groups.items():
        (first, tear), (cause, fix) = found[0], _IN_PLACE if is_in_place else _UNFINISHED
        lines = [f"{first.description}: the folder {kind}{more(len(found) - 1)}", tear.detail]
        lines += [f"also when {each.description}" for each, _ in found[1:6]]
        ranks = sorted({each.rank for each, _ in found})
        yield Finding(
            "torn-checkpoint",
            tear.names,
            "\n".join(lines),
            cause.format(f"{len(found)} of {total}"),
            fix,
            ranks,
        )
    yield Note(f"the save was cut short at {total} points; loss of power is not tested")


def tear_in(interruption: Interruption) -> _Tear | None:
    load, torn = interruption.load, list(interruption.torn)
    tear = _tear_in_weights(load) if isinstance(load, RoundTrip) else _tear_in_training(load)
    return tear or (
        _Tear("has settings that are cut off", f"cut off: {listed(torn)}", torn) if torn else None
    )


@cache
def _tear_in_training(restarts: Restarts) -> _Tear | None:
    starts = [parts for launch in restarts.launches if (parts := first_parts(launch))]
    if any(parts in restarts.wholes for parts in starts):
        return None
    if not starts:
        reasons = [each.message.splitlines()[0] for each in explain(restarts.launches[0])]
        return _Tear("fails to resume", reasons[0] if reasons else "no step was trained", [])

    def unlike(whole: Sequence[Mapping[str, object]]) -> list[str]:
        return [
            str(part)
            for part in starts[0][0]
            if any(a.get(part) != b.get(part) for a, b in zip(starts[0], whole, strict=True))
        ]

    names = min(map(unlike, restarts.wholes), key=len, default=["weights"])
    return _Tear(
        "silently resumes from a mixed state", f"not of the same step as the rest: {listed(names)}", names
    )


@cache
def _tear_in_weights(trip: RoundTrip) -> _Tear | None:
    """How a load is neither the trip's reference nor the one model that it had `earlier`."""
    assert trip.load
    assert trip.reference
    if failures := explain(trip.load):
        return _Tear("fails to load", failures[0].message.splitlines()[0], [])
    (old,), new = trip.earlier.values(), trip.reference.expected
    # What a route leaves out is the same here, whichever save the rest came from.
    changed = [name for name, each in new.tensors.items() if each.digest != old.tensors[name].digest]
    changed = [name for name in changed if name not in trip.reference.left_out]
    for comparison in trip.comparisons:
        loaded = comparison.actual.tensors
        moved = [
            name for name in changed if name in comparison.upcast or _is(loaded.get(name), new.tensors[name])
        ]
        stayed = [name for name in changed if _is(loaded.get(name), old.tensors[name])]
        if lost := [name for name in changed if name not in stayed and name not in moved]:
            return _Tear(
                "silently loads mixed or damaged tensors", f"wholly neither old nor new: {listed(lost)}", lost
            )
        if settings := comparison.differences.settings:
            return _Tear("silently loads other settings", f"changed: {listed(settings)}", settings)
        if stayed and moved:
            return _Tear(
                "silently mixes the two models", f"old: {listed(stayed)}; new: {listed(moved)}", stayed
            )
    return None


def _is(loaded: LazyTensor | None, saved: LazyTensor) -> bool:
    """The round trip before has judged the dtypes, of which a model may upcast some on purpose."""
    if loaded and loaded.dtype == "float32" != saved.dtype and loaded.shape == saved.shape:
        return digest(saved.read().to(torch.float32)) == loaded.digest
    return loaded is not None and loaded.digest == saved.digest
