"""Record what has to come back, before the model passes through any code under test."""

import copy
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree

from pytest_ckpt.checks import outputs
from pytest_ckpt.checks.unregistered import unregistered_digests
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.scenarios.steps.subject import Subject
from pytest_ckpt.state.snapshot import Snapshot
from pytest_ckpt.state.tensors import digests, is_hollow, named_tensors

EXPECTED, SOURCE = "expected", "source"


def recorded(subject: Subject, make: Callable[[], nn.Module], folder: Path) -> nn.Module:
    """A model from `make`, with its snapshots in `folder`: `expected` and, if that differs, `source`."""
    model = make()
    if subject.ctx.world_size > 1 and not subject.case.fill:
        subject.rank.tell("as built", digests(model))
    if subject.ctx.rank != 0:
        return model
    if hollow := [name for name, tensor in named_tensors(model).items() if is_hollow(tensor)]:
        raise ValueError(f"build() returned a model without values for {hollow[0]}: it is on the meta device")
    expected = model
    if subject.route.expect:
        subject.rank.stage("expect")
        Snapshot.take(model, folder / SOURCE).write()
        expected = copy.deepcopy(model)
        returned = subject.ctx.call(subject.route.expect, expected)
        expected = expected if returned is None else returned
    truth = Snapshot.take(expected, folder / EXPECTED)
    _record_outputs(subject, expected, truth)
    if not truth.outputs:
        truth.unregistered = unregistered_digests(expected)
    if not truth.tensors:
        raise CannotRun("the model has no parameter or buffer to check")
    truth.write()
    # A forward pass may fill a cache or rescale weights, and then this is no longer the recorded model.
    return make() if expected is model and digests(model) != truth.digests() else model


def source_snapshot(folder: Path) -> Snapshot:
    return Snapshot.read(folder / (SOURCE if (folder / SOURCE).exists() else EXPECTED))


def _record_outputs(subject: Subject, model: nn.Module, truth: Snapshot) -> None:
    subject.rank.stage("forward")
    try:
        inputs = subject.inputs(model)
        if inputs is None:
            subject.note(
                "outputs were not compared: no inputs are known for this model; give Case(inputs=...)"
            )
            return
        if subject.trial.job.dtype or subject.route.expect:
            inputs = _in_models_dtype(inputs, model)
        computed = outputs.compute(model, inputs, subject.ctx.device)
    except Exception as error:
        if subject.case.inputs:
            raise
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        subject.note(f"outputs were not compared: the model refuses the inferred inputs ({reason})")
        return
    if not computed:
        subject.note("outputs were not compared: the model returns no tensor")
    elif not outputs.is_finite(computed):
        subject.note("outputs are not finite, so comparing them proves little")
    truth.outputs = truth.store(computed)
    with suppress(TypeError):  # The load then asks the case for them again.
        truth.inputs = outputs.encode_inputs(inputs, truth)


def _in_models_dtype(inputs: Any, model: nn.Module) -> Any:
    """The case's inputs were written for the dtype that it builds in, not for one that was asked for."""
    dtypes = [parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()]
    return _pytree.tree_map_only(
        Tensor, lambda t: t.to(dtypes[0]) if dtypes and t.is_floating_point() else t, inputs
    )
