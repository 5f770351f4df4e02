"""A restart on another number of ranks has to get the same weights and the whole of the optimizer's state."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from pytest_ckpt.checks.resume import Differing, how_far, of_optimizer, same
from pytest_ckpt.checks.scripts.endings import endings
from pytest_ckpt.checks.scripts.runs import Run, ScriptRuns
from pytest_ckpt.core.events import Raised
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import CardRow, Caution, Finding, NotRun, Remark
from pytest_ckpt.recording.training import Part, plain
from pytest_ckpt.scripts.events import OptimizerValues
from pytest_ckpt.state.state import assemble
from pytest_ckpt.state.tensors import LazyTensor, dense

_FIX = (
    "Save the whole state, as torch.distributed.checkpoint or consolidate_state_dict() does, and let a load "
    "that lacks a file raise."
)


def another_size_gets_the_same_state(runs: ScriptRuns) -> Iterator[Remark]:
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
    weights = _differing(ours.tensors, theirs.tensors)
    moments = _differing(*_comparable(_optimizer_of(run), _optimizer_of(usual)))
    for part, values in {Part.WEIGHTS: weights, Part.OPTIMIZER: moments}.items():
        if values:
            cause = of_optimizer(values)[0] if part is Part.OPTIMIZER else "The restart has other weights."
            message = (
                f"{where}, the restart silently lacks the {part}: {listed(list(values))}\n{how_far(values)}"
            )
            yield Finding("resume-diverged", [f"{part}: {name}" for name in values], message, cause, _FIX)


def _differing(ours: dict[str, LazyTensor], theirs: dict[str, LazyTensor]) -> Differing:
    pairs = {
        name: (plain(ours[name].read()) if name in ours else None, plain(was.read()))
        for name, was in theirs.items()
    }
    return {name: pair for name, pair in pairs.items() if not same(*pair)}


def _optimizer_of(run: Run) -> tuple[dict[str, LazyTensor], dict[str, list[LazyTensor]]]:
    """By name where it steps the model's own tensors, and else the pieces of each kind of state."""
    events = run.launch.events(OptimizerValues)
    named: dict[str, LazyTensor] = {}
    for whole in assemble([event.named for event in events]):
        named = whole.tensors | named
    flat = defaultdict[str, dict[str, LazyTensor]](dict)
    for event in events:
        for name, piece in event.flat.tensors.items():
            flat[name.rpartition(".")[2]][piece.digest] = piece
    return named, {kind: list(pieces.values()) for kind, pieces in flat.items()}


def _comparable(
    *optimizers: tuple[dict[str, LazyTensor], dict[str, list[LazyTensor]]],
) -> list[dict[str, LazyTensor]]:
    """ZeRO and FSDP1 cut flat, padded tensors anew for each size.

    Those are compared by their sorted values.
    """
    if not any(flat for _, flat in optimizers):
        return [named for named, _ in optimizers]
    pooled = []
    for named, flat in optimizers:
        pieces = defaultdict(list, {kind: list(each) for kind, each in flat.items()})
        for name, tensor in named.items():
            pieces[name.rpartition(".")[2]].append(tensor)
        values = {
            kind: torch.cat([dense(t.read()).flatten().double() for t in each])
            for kind, each in pieces.items()
        }
        values = {
            kind: each[each != 0].sort().values if pieces[kind][0].shape else each.unique()
            for kind, each in values.items()
        }
        pooled.append({kind: LazyTensor.of(each) for kind, each in values.items()})
    return pooled
