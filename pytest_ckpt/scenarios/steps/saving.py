"""Save on every rank, and record what that writes, says and does to the live model.

What has to come back is recorded first, before the model passes through any code under test.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree

from pytest_ckpt.compat.transformers import kernels
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.recording import outputs
from pytest_ckpt.recording.events import Computed, NotFinite, Observed, RaisedOnInputs, Reference, Saved
from pytest_ckpt.recording.listening import listening
from pytest_ckpt.recording.watch import Watch
from pytest_ckpt.scenarios.steps.subject import UnderTest, Wrapped
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.containers import as_built, as_module
from pytest_ckpt.state.parts import changes
from pytest_ckpt.state.settings import read_layers
from pytest_ckpt.state.state import State, digests_of, lazily, store
from pytest_ckpt.state.tensors import HOLLOW
from pytest_ckpt.state.wrappers import unwrap
from pytest_ckpt.workers.rank import Rank

BeforeOperation = Callable[[FileOperation], None]


def build_and_save(trial: Trial, rank: Rank) -> None:
    subject = UnderTest(trial, rank)
    save(subject, subject.wrap(with_reference(subject, subject.source)[0]))


def save(
    subject: UnderTest,
    wrapped: Wrapped,
    function: Callable[..., object] | None = None,
    before_operation: BeforeOperation | None = None,
) -> None:
    """Call the route's save, or `function`, on the trial's checkpoint folder."""
    rank, function = subject.rank, function or subject.route.save
    assert function
    before = subject.state_of(wrapped.model)
    rank.stage("save")
    watch = log_files(subject, before_operation)
    with listening(rank.emit), subject.offloading():
        returned = subject.ctx.call(function, wrapped.handle, subject.on_own_node(subject.trial.checkpoint))
        watch.after_save(returned, wrapped.model, subject.ctx.optimizer)
    rank.emit(Saved(before, subject.state_of(wrapped.model)))
    subject.emit_sharding(wrapped.model)
    rank.stage("saved")


def log_files(subject: UnderTest, before_operation: BeforeOperation | None = None) -> Watch:
    """The log stays on until the process ends, for a save that goes on in a thread."""

    def log(operation: FileOperation) -> None:
        if operation.path != str(subject.values):
            subject.rank.emit(operation)
            if before_operation:
                before_operation(operation)

    subject.watch = subject.watch or Watch(subject.rank, log)
    subject.watch.log = log
    return subject.watch


@dataclass(frozen=True)
class AsBuilt:
    """The weights of a model that is not filled, which have to be the same on every rank."""

    digests: tuple[str, ...]


def with_reference(subject: UnderTest, make: Callable[[], nn.Module]) -> tuple[nn.Module, Reference | None]:
    """A model from `make`. Rank 0 also emits its `Reference`, and returns that."""
    model = make()
    subject.rank.stage("record")
    if subject.ctx.world_size > 1 and not subject.case.fill:
        subject.rank.emit(AsBuilt(tuple(digests_of(model).values())))
    if subject.ctx.rank != 0:
        return model, None
    built, expected = _state_with_layers(subject, model), as_expected(subject, model)
    if hollow := [name for name, tensor in built.tensors.items() if tensor.digest == HOLLOW]:
        subject.rank.stage("build")
        raise ValueError(f"build() returned a model without values for {hollow[0]}: it is on the meta device")
    state = built if expected is model else _state_with_layers(subject, expected)
    if not state.tensors:
        raise CannotRun("the model has no parameter or buffer to check")
    chosen = kernels(unwrap(expected))
    reference = Reference(
        state, built, subject.left_out, *_outputs(subject, expected), chosen, _observed(subject, expected)
    )
    subject.rank.emit(reference)
    # A forward pass may fill a cache or rescale weights, and then this is no longer the recorded model.
    is_changed = expected is model and (reference.observed or digests_of(model) != built.digests())
    return make() if is_changed else model, reference


def _state_with_layers(subject: UnderTest, model: nn.Module) -> State:
    return replace(subject.state_of(model), layers=read_layers(unwrap(model)))


def as_expected(subject: UnderTest, model: nn.Module) -> nn.Module:
    if subject.route.expect is None:
        return model
    subject.rank.stage("expect")
    returned = subject.ctx.call(subject.route.expect, expected := copy.deepcopy(as_built(model)))
    return as_module(expected if returned is None else returned)


def _observed(subject: UnderTest, model: nn.Module) -> Observed | None:
    if subject.case.observe is None:
        return None
    subject.rank.stage("observe")
    first, second = (outputs.observe(model, subject.case.observe, subject.ctx.device) for _ in range(2))
    if first.aspects == {"": None}:
        raise ValueError("observe returned None")
    for change in changes({"observe": second.aspects}, {"observe": first.aspects}):
        raise ValueError(f"{change.name} differs between two calls on one model")
    return first


def _outputs(subject: UnderTest, model: nn.Module) -> tuple[Computed, Any]:
    """What the model computes, and its inputs if they can be stored."""
    subject.rank.stage("forward")
    try:
        inputs = fitted_inputs(subject, model)
        if inputs is None:
            return Computed(obstacle="no inputs are known for this model; give Case(inputs=...)"), None
        computed = outputs.compute(model, inputs, subject.ctx.device)
    except Exception as error:
        subject.rank.emit(RaisedOnInputs())
        if subject.case.inputs:
            raise
        return Computed(obstacle=f"the model refuses the inferred inputs ({outputs.one_line(error)})"), None
    subject.rank.stage("record")
    if not outputs.is_finite(computed):
        subject.rank.emit(NotFinite("outputs are not finite, so comparing them proves little"))
    stored = None
    with suppress(TypeError):  # The load then asks the case for them again.
        stored = outputs.stored_inputs(inputs, subject.values)
    return Computed(
        store(lazily(computed), subject.values), "" if computed else "the model returns no tensor"
    ), stored


def fitted_inputs(subject: UnderTest, model: nn.Module) -> Any:
    """The case's inputs were written for the dtype that it builds in, not for one that was asked for."""
    inputs = subject.inputs(model)
    if not (subject.trial.job.dtype or subject.route.expect):
        return inputs
    dtypes = [parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()]
    return _pytree.tree_map_only(
        Tensor, lambda t: t.to(dtypes[0]) if dtypes and t.is_floating_point() else t, inputs
    )
