"""A load on other ranks has to get the same weights and the whole of the optimizer's state."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pytest_ckpt.checks.losses import how_far, of_optimizer
from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.scripts.endings import endings
from pytest_ckpt.checks.scripts.runs import Run, ScriptRuns
from pytest_ckpt.checks.timelines import Differing, unlike
from pytest_ckpt.core.events import Launch, Raised
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import CardRow, Caution, Finding, NotRun, Remark
from pytest_ckpt.recording.training import OptimizerShare, Part, plain
from pytest_ckpt.state.state import State, assemble
from pytest_ckpt.state.tensors import dense

_FIX = (
    "Save the whole state, as torch.distributed.checkpoint or consolidate_state_dict() does, and let a load "
    "that lacks a file raise."
)


def another_size_gets_the_same_state(record: Record) -> Iterator[Remark]:
    if record.script:
        yield from _of_restarts(record.script)
        return
    trips = [trip for trip in record.trips if trip.load and trip.load.ok and trip.load.events(OptimizerShare)]
    if not trips:
        yield NotRun("no optimizer was loaded on other ranks")
    for trip in trips:
        assert trip.save
        assert trip.load
        for rank, lost in enumerate(_lost_by_rank(trip.load, trip.save)):
            if lost:
                message = f"the optimizer's state differs after the load: {listed(list(lost))}"
                names = [f"{Part.OPTIMIZER}: {name}" for name in lost]
                yield trip.labelled(Finding("resume-diverged", names, message, *of_optimizer(lost), [rank]))


def _of_restarts(runs: ScriptRuns) -> Iterator[Remark]:
    """The first of the `resized` runs has the size of the one that saved, and resumes rightly."""
    if len(runs.resized) < 2:
        yield NotRun("the script did not restart on another number of ranks", skips=bool(runs.resized))
        return
    usual, *others = runs.resized
    remarks = [remark for run in others for remark in _judge(runs, run, usual)]
    yield from remarks
    if not remarks:
        sizes = " and ".join(str(len(run.launch.ranks)) for run in others)
        yield CardRow("another number of ranks", "restored", f"from {len(usual.launch.ranks)} to {sizes}")


def _judge(runs: ScriptRuns, run: Run, usual: Run) -> Iterator[Finding | Caution]:
    where = f"on {len(run.launch.ranks)} in place of {len(usual.launch.ranks)} ranks"
    if failures := endings(runs, run):
        finding = replace(failures[0], message=f"{where}: {failures[0].message}")
        if run.launch.events(Raised):
            cause = "The checkpoint loads only on the number of ranks that wrote it, and the restart says so."
            yield Caution(replace(finding, code="not-portable", cause=cause, fix=_FIX))
        else:
            yield finding
        return
    if not run.steps:
        yield Finding(
            "resume-diverged", [Part.WEIGHTS.value], f"{where}, the restart takes no step", "", _FIX
        )
        return
    ours, theirs = (
        each.models(0)[0].without(each.models(0)[0].tensors.keys() - each.trainable) for each in (run, usual)
    )
    weights = unlike(_values_of(ours), _values_of(theirs))
    # A script may scale its learning rate by the number of ranks.
    by_rank = _lost_by_rank(run.launch, usual.launch)
    moments = {name: pair for lost in by_rank for name, pair in lost.items() if "param_groups" not in name}
    for part, values in {Part.WEIGHTS: weights, Part.OPTIMIZER: moments}.items():
        if values:
            cause = of_optimizer(values)[0] if part is Part.OPTIMIZER else "The restart has other weights."
            message = (
                f"{where}, the restart silently lacks the {part}: {listed(list(values))}\n{how_far(values)}"
            )
            yield Finding("resume-diverged", [f"{part}: {name}" for name in values], message, cause, _FIX)


def _lost_by_rank(load: Launch, save: Launch) -> list[Differing]:
    """What each rank lacks of the optimizer's state that was saved, or has otherwise."""
    ours, theirs = load.events(OptimizerShare), save.events(OptimizerShare)
    if any(share.flat.tensors for share in (*ours, *theirs)):
        return [unlike(_pooled(ours), _pooled(theirs))]
    saved = {name: value for whole in _wholes(theirs) for name, value in _values_of(whole).items()}
    lost = []
    for share, loaded in zip(ours, map(_values_of, _wholes(ours)), strict=True):
        due = [name for name in saved if name in loaded or name.rpartition(".")[0] in share.parameters]
        lost.append(unlike(loaded, {name: saved[name] for name in due}))
    return lost


def _wholes(shares: Sequence[OptimizerShare]) -> list[State]:
    return assemble([share.state for share in shares])


def _values_of(state: State) -> dict[str, Any]:
    return {name: plain(tensor.read()) for name, tensor in state.tensors.items()} | state.settings


def _pooled(shares: Sequence[OptimizerShare]) -> dict[str, Any]:
    """ZeRO and FSDP1 cut flat, padded tensors anew for each size, so each kind of state is sorted."""
    named = {name: tensor for whole in _wholes(shares) for name, tensor in whole.tensors.items()}
    flat = {
        f"{piece.digest}.{name.rpartition('.')[2]}": piece
        for share in shares
        for name, piece in share.flat.tensors.items()
    }
    pieces = defaultdict[str, list[Tensor]](list)
    for name, piece in (named | flat).items():
        pieces[name.rpartition(".")[2]].append(dense(piece.read()).double())
    values = {kind: torch.cat([piece.flatten() for piece in each]) for kind, each in pieces.items()}
    return {
        kind: plain(each[each != 0].sort().values if pieces[kind][0].dim() else each.unique())
        for kind, each in values.items()
    }
