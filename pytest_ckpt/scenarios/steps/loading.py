"""Load in new processes, and record what comes back."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from pytest_ckpt.checks.record import Drift
from pytest_ckpt.compat.transformers import construct_again, is_kept_in_float32, use_kernels
from pytest_ckpt.formats import read_folder
from pytest_ckpt.recording import outputs
from pytest_ckpt.recording.events import Computed, Converted, Loaded, Observed, Reference, Reused
from pytest_ckpt.recording.file_log import logging_writes
from pytest_ckpt.recording.listening import listening, listening_to_loaders
from pytest_ckpt.scenarios.steps.saving import as_expected
from pytest_ckpt.scenarios.steps.subject import UnderTest, Wrapped
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.containers import Bundle, as_built, is_bundle
from pytest_ckpt.state.parts import find_parts, is_read_only
from pytest_ckpt.state.settings import differing_layers, read_layers, settings_in
from pytest_ckpt.state.state import lazily, read_module, store
from pytest_ckpt.state.tensors import digest, flattened
from pytest_ckpt.state.wrappers import bare_tensors, modules_in, sharded_by, share_of, unwrap
from pytest_ckpt.topologies.topology import move
from pytest_ckpt.workers.rank import Rank

_PASSES = 8  # Enough that a model which varies only now and then shows it.


class NoModel(TypeError):
    pass


class NoBundle(TypeError):
    pass


@dataclass(frozen=True)
class Fresh:
    """The model that a load is given, with the `digests` that it had before.

    `unsettled` names the attributes of its layers in which it differed from the source even then. They hold
    a time, a random draw or a wrapper's doing, and so are no settings.
    """

    model: nn.Module
    digests: dict[str, str]
    unsettled: frozenset[str]


def load_and_record(trial: Trial, reference: Reference, drift: Drift | None, rank: Rank) -> None:
    """Outputs are computed too, unless there is no `drift` or it rules them out."""
    computes = drift and not drift.environment
    subject = UnderTest(trial, rank)
    subject.on_disk += [*reference.expected.tensors.values(), *reference.computed.outputs.values()]
    models, fresh = load(subject, trial.checkpoint, reference)
    expected = sorted(reference.expected.digests().values())  # A golden's tensors may have new names.
    for model in models:
        state = _record_loaded(subject, model, reference, fresh).state
        is_sharded, is_whole = state.sharded_by, sorted(state.digests().values()) == expected
        if drift and drift.library and rank.index == 0 and not is_sharded:
            rank.emit(_converted(unwrap(model), trial.checkpoint, trial.new_folder()))
        # A sharded model's ranks all have to take part. Otherwise a broken model might only crash.
        if computes and reference.computed.outputs and (is_sharded or is_whole):
            _compute(subject, model, reference, passes=2)
        if computes and reference.observed and is_whole and not is_sharded:
            _observe(subject, unwrap(model), reference)


def _converted(model: nn.Module, golden: Path, scratch: Path) -> Converted:
    tensors: dict[str, str] = {}
    settings: dict[str, Any] = {}
    if isinstance(model, transformers.PreTrainedModel):
        with suppress(Exception):  # What the library cannot do explains nothing.
            model.save_pretrained(scratch)
            for contents in read_folder(scratch).contents.values():
                tensors |= {key: tensor.digest for key, tensor in contents.tensors.items()}
        with suppress(Exception):
            settings |= settings_in("config", type(model.config).from_json_file(golden / "config.json"))
    return Converted(tensors, settings)


def load(subject: UnderTest, path: Path, reference: Reference) -> tuple[list[nn.Module], Fresh]:
    """The models that the route's load returns, and the one that it was given."""
    said_by_build: list[object] = []
    with listening(said_by_build.append):
        fresh = fresh_model(subject, reference)
    state = read_module(fresh)
    before = state.digests() | state.unregistered | state.extra_states()
    wrapped = subject.wrap(fresh) if _wraps(subject) else Wrapped(as_built(fresh), fresh)
    given = find_parts(fresh)
    unsettled = frozenset(differing_layers(read_layers(unwrap(fresh)), reference.source.layers))
    with loading(subject, wrapped.model, said_by_build):
        models = call_load(subject, wrapped, path)
    _emit_reused(subject, given, unwrap(models[0]))
    subject.emit_sharding(wrapped.model)
    subject.rank.barrier()
    return models, Fresh(fresh, before, unsettled)


def _emit_reused(subject: UnderTest, given: dict[str, Any], model: nn.Module) -> None:
    """A part cannot be filled, so one that the load never touched would compare equal."""
    subject.rank.stage("record")
    same = {
        name: part
        for name, part in find_parts(model).items()
        if part is given.get(name) and not isinstance(part, nn.Module | str | int | float)
        if part is not as_built(model) and subject.saves(name)
    }
    # What a module holds is made by its constructor, and other kinds of part can be loaded in place.
    required = [
        name for name in same if isinstance(model, Bundle) and "." not in name and is_read_only(same[name])
    ]
    if same:
        subject.rank.emit(Reused(required, [name for name in same if name not in required]))


def _wraps(subject: UnderTest) -> bool:
    return bool(subject.rank.placement.backend) or subject.route.sharded_load is True


def fresh_model(subject: UnderTest, reference: Reference) -> nn.Module:
    """A tensor that the route leaves out under all of its names gets the source's value."""
    fresh, source = subject.fresh(reference.source, reference.expected.digests().values()), reference.source
    subject.rank.stage("record")
    left_out = subject.left_out & source.tensors.keys()
    for name, tensor in flattened(bare_tensors(fresh)).items() if left_out else ():
        if (
            name in left_out
            and source.ties.partners(name) <= left_out
            and list(tensor.shape) == source.tensors[name].shape
        ):
            tensor.detach().copy_(source.tensors[name].read())
    return fresh


@contextmanager
def loading(
    subject: UnderTest, model: nn.Module, said_by_build: list[object], logs: bool = True
) -> Iterator[None]:
    """Listen to a load. If it says anything, also record what building such a model says."""
    subject.rank.stage("load")
    reads = logging_writes(subject.rank.emit) if logs and subject.trial.route.pickled else nullcontext()
    with reads, listening_to_loaders(subject.rank.emit) as heard:
        yield
    if heard:
        subject.rank.stage("construct")
        # A transformers model may have been built by a load, whose warnings excuse nothing.
        for event in () if isinstance(unwrap(model), transformers.PreTrainedModel) else said_by_build:
            subject.rank.emit(event)
        with listening(subject.rank.emit):
            construct_again(unwrap(model))


def call_load(subject: UnderTest, wrapped: Wrapped, path: Path) -> list[nn.Module]:
    assert subject.route.load
    value = subject.ctx.call(subject.route.load, wrapped.handle, subject.on_own_node(path))
    if isinstance(wrapped.model, Bundle):
        return _bundles_in(value, wrapped.model)
    if models := modules_in(value):
        return [wrapped.model if model is unwrap(wrapped.model) else model for model in models]
    kind = "None" if value is None else f"a {type(value).__name__}"
    raise NoModel(f"load(fresh, path) must return the loaded model, but returned {kind}")


def _bundles_in(value: Any, fresh: Bundle) -> list[nn.Module]:
    values = value if isinstance(value, list | tuple) and value else [value]
    if not all(map(is_bundle, values)):
        shape, kind = type(fresh.original).__name__, type(value).__name__
        raise NoBundle(f"build() returns a {shape}, so load must too, but it returned a {kind}")
    bundles: list[nn.Module] = [Bundle(each) for each in values]
    if bundles[0]._modules == fresh._modules:  # Training goes on with this one.
        vars(fresh)["original"], bundles[0] = values[0], fresh
    return bundles


def _observe(subject: UnderTest, model: nn.Module, reference: Reference) -> None:
    subject.rank.stage("observe")
    if subject.case.observe:  # A golden may have been stored by a case that had one.
        use_kernels(model, reference.kernels)
        outputs.use_layouts(move(model, subject.ctx.device), reference.expected)
        try:
            subject.rank.emit(outputs.observe(model, subject.case.observe, subject.ctx.device))
        except Exception as error:
            subject.rank.emit(Observed(error=outputs.one_line(error)))


def _record_loaded(subject: UnderTest, model: nn.Module, reference: Reference, fresh: Fresh) -> Loaded:
    if subject.route.expect:
        _accept_rebuilt_buffers(model, reference)
    half = {
        name: each.dtype
        for name, each in reference.expected.tensors.items()
        if each.dtype.endswith("float16")
    }
    upcast = frozenset(name for name, dtype in half.items() if is_kept_in_float32(unwrap(model), name, dtype))
    state = subject.state_of(model)
    layers = {
        name: value for name, value in read_layers(unwrap(model)).items() if name not in fresh.unsettled
    }
    loaded = Loaded(
        replace(state, layers=layers), fresh.digests, upcast, unwrap(model) is unwrap(fresh.model)
    )
    subject.rank.emit(loaded)
    return loaded


def _accept_rebuilt_buffers(model: nn.Module, reference: Reference) -> None:
    """`expect` speaks of what is saved. A non-persistent buffer may as well come back as it was built."""
    built = reference.source.digests()
    for name, (tensor, _) in share_of(model).items():
        if name in reference.expected.transient and digest(tensor) == built.get(name):
            tensor.data = reference.expected.tensors[name].read().to(tensor.device)


def run_control(trial: Trial, reference: Reference, rank: Rank) -> None:
    """Compute the outputs of the source built anew, bare and then wrapped as the loaded model was."""
    subject = UnderTest(trial, rank)
    _compute(subject, as_expected(subject, subject.source()), reference, _PASSES)
    if _wraps(subject):
        _compute(subject, subject.wrap(as_expected(subject, subject.source())).model, reference, _PASSES)


def _compute(subject: UnderTest, wrapper: nn.Module, reference: Reference, passes: int) -> None:
    subject.rank.stage("outputs")
    bare, is_sharded = unwrap(wrapper), sharded_by(wrapper)
    inputs: Any = subject.inputs(bare) if reference.inputs is None else outputs.read_inputs(reference.inputs)
    use_kernels(bare, reference.kernels)
    if not is_sharded:
        outputs.use_layouts(move(bare, subject.ctx.device), reference.expected)

    def once() -> Computed:
        computed = outputs.compute(wrapper if is_sharded else bare, inputs, subject.ctx.device)
        return Computed(store(lazily(computed), subject.values, subject.on_disk))

    try:
        first = once()
        if is_sharded or passes > 2 or first.digests() != reference.computed.digests():
            others = [once().digests() for _ in range(1, passes)]
            first = Computed(first.outputs, varies=any(other != first.digests() for other in others))
    except Exception as error:
        first = Computed(obstacle=outputs.one_line(error))
    subject.rank.emit(first)
    # Only a model that is whole is traced, since a sharded one would need every rank for one more pass.
    if not is_sharded and (passes == _PASSES or first.digests() != reference.computed.digests()):
        with suppress(Exception):  # The finding then stands without the name of a layer.
            subject.rank.emit(outputs.trace(bare, inputs, subject.ctx.device))
