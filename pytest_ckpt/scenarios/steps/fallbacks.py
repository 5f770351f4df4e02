"""If the filled values make a model raise or overflow, find the tensors at fault, and start again.

One process searches, and the trial takes its answer to every rank. A model that minds nothing pays nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from pytest_ckpt.checks.record import Record
from pytest_ckpt.core.events import Raised
from pytest_ckpt.core.job import Placement
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.recording import outputs
from pytest_ckpt.recording.events import NotFinite, RaisedOnInputs
from pytest_ckpt.scenarios.steps.saving import as_expected, fitted_inputs
from pytest_ckpt.scenarios.steps.subject import UnderTest
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.fill import Fallback, Fallbacks, counters, filled_tensors, find_fallbacks
from pytest_ckpt.workers.rank import Rank


def run_filled(run: Callable[[Trial], object], trial: Trial) -> None:
    """Run a scenario, and once more with fallbacks if the model needs any."""
    run(trial)
    record = trial.record
    in_training = any(
        launch.events(kind, "train") for launch in record.launches for kind in (Raised, NotFinite)
    )
    in_forward = any(record.events(kind) for kind in (RaisedOnInputs, NotFinite))
    if not (trial.case.spec.fill and (in_training or in_forward)):
        return
    search = trial.launch(_search, in_training, on=Placement(trial.job.placement.device), is_experiment=True)
    if fallbacks := search.ranks[0].value:
        vars(record).update(vars(Record(record.setup)))
        trial.empty_checkpoint()
        for fallback in Fallback:
            if names := [name for name in fallbacks if fallbacks[name] is fallback]:
                trial.note(f"the fill made the model raise or overflow, so {listed(names)} {fallback.value}")
        run(replace(trial, fallbacks=fallbacks))


def _search(trial: Trial, trains: bool, rank: Rank) -> Fallbacks:
    subject = UnderTest(trial, rank)
    names = list(filled_tensors(model := subject.source()) | counters(model))
    return find_fallbacks(names, partial(_not_finite, subject, trains))


def _not_finite(subject: UnderTest, trains: bool, fallbacks: Fallbacks) -> set[str] | None:
    """The outputs or gradients that are not finite. None if the model raises."""
    subject.trial = replace(subject.trial, fallbacks=fallbacks)
    try:
        model = subject.source(trains) if trains else as_expected(subject, subject.source())
        inputs, device = fitted_inputs(subject, model), subject.ctx.device
        computed = _gradients(model, inputs, device) if trains else outputs.compute(model, inputs, device)
    except Exception:
        return None
    return {name for name, tensor in computed.items() if not outputs.is_finite({name: tensor})}


def _gradients(model: nn.Module, inputs: object, device: torch.device) -> dict[str, torch.Tensor]:
    computed = dict(outputs.leaves(outputs.call(model.train(), inputs, device)))
    trained = [each.float().nan_to_num(0, 0, 0) for each in computed.values() if each.requires_grad]
    if trained:
        torch.stack([(each.clamp(-10, 10) - 1).square().mean() for each in trained]).sum().backward()
    return computed | {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
