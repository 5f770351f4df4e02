"""Load in new processes, and hold what comes back against the truth."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pytest_ckpt.checks.compare import Clues, Expected, compare_tensors
from pytest_ckpt.checks.drift import Drift
from pytest_ckpt.checks.load_warnings import judge_load
from pytest_ckpt.checks.outputs import compare_outputs, decode_inputs
from pytest_ckpt.checks.unregistered import compare_unregistered
from pytest_ckpt.compat.torch_fsdp import clean_name, fsdp_version
from pytest_ckpt.compat.transformers_models import is_kept_in_float32
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.recording.listening import Heard, listening, listening_to_loaders
from pytest_ckpt.scenarios.steps.reference import EXPECTED, source_snapshot
from pytest_ckpt.scenarios.steps.subject import Subject
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.settings import compare_settings, read_settings
from pytest_ckpt.state.snapshot import Snapshot
from pytest_ckpt.state.tensors import digest, digests, named_tensors, transient_names
from pytest_ckpt.state.ties import Ties, compare_ties, find_ties
from pytest_ckpt.topologies.devices import move
from pytest_ckpt.topologies.wrapped import gather, modules_in, unwrap
from pytest_ckpt.workers.rank import Rank


class NoModel(TypeError):
    pass


@dataclass(frozen=True)
class Load:
    """What to load, and the folder of snapshots to hold it against. The rest is what the audit knows."""

    checkpoint: Path
    truth: Path
    not_seen: Collection[str] = ()
    lacking: Collection[str] = ()
    drift: Drift = field(default_factory=Drift)


@dataclass(frozen=True)
class Loaded:
    models: list[nn.Module]
    heard: Heard
    said_by_build: list[str]
    before_load: dict[str, str]
    left_out: set[str]


def load_and_compare(trial: Trial, order: Load, rank: Rank) -> list[Finding]:
    subject = Subject(trial, rank)
    truth = Snapshot.read(order.truth / EXPECTED)
    loaded = load(subject, order, truth)
    return [finding for model in loaded.models for finding in _compare(subject, order, truth, loaded, model)]


def load(subject: Subject, order: Load, truth: Snapshot) -> Loaded:
    with listening() as build:
        fresh = subject.fresh(avoid=truth.digests().values())
    left_out = _give_left_out(subject, fresh, order.truth) if subject.route.saves else set()
    before_load = digests(fresh)
    wraps = subject.rank.placement.backend or subject.route.sharded_load is True
    wrapped = subject.wrap(fresh) if wraps else None
    subject.rank.stage("load")
    with listening_to_loaders() as heard:
        models = returned_models(
            subject.ctx.call(subject.route.load, wrapped.handle if wrapped else fresh, order.checkpoint)
        )
    if wrapped:
        subject.tell_sharding(wrapped.model)
    subject.rank.stage("compare")
    subject.rank.barrier()
    return Loaded(models, heard, build.messages, before_load, left_out)


def returned_models(value: Any) -> list[nn.Module]:
    if models := modules_in(value):
        return models
    kind = "None" if value is None else f"a {type(value).__name__}"
    raise NoModel(f"load(fresh, path) must return the loaded model, but returned {kind}")


@torch.no_grad()
def _give_left_out(subject: Subject, fresh: nn.Module, folder: Path) -> set[str]:
    """A tensor that the route leaves out under all of its names gets the source's value."""
    assert subject.route.saves
    source, tensors = source_snapshot(folder), named_tensors(fresh)
    left_out = {name for name in source.tensors if not subject.ctx.call(subject.route.saves, name)}
    for name in left_out & set(tensors):
        entry = source.tensors[name]
        if source.ties.partners(name) <= left_out and list(tensors[name].shape) == entry.shape:
            tensors[name].copy_(source.value(entry))
    return left_out


def whole_tensors(model: nn.Module) -> dict[str, Tensor]:
    return gather(model) if fsdp_version(model) else named_tensors(unwrap(model))


def _compare(
    subject: Subject, order: Load, truth: Snapshot, loaded: Loaded, wrapper: nn.Module
) -> list[Finding]:
    is_sharded, model = fsdp_version(wrapper) is not None, unwrap(wrapper)
    if subject.route.expect:
        _accept_rebuilt_buffers(model, truth, source_snapshot(order.truth))
    actual = whole_tensors(wrapper)
    expected = {
        name: Expected(entry.dtype, entry.shape, entry.digest, partial(truth.value, entry))
        for name, entry in truth.tensors.items()
    }
    transient = {*truth.transient, *map(clean_name, transient_names(model))}
    ties = find_ties(actual)
    order.drift.set_aside(actual, expected, transient, subject.note)
    upcast = _set_aside_upcasts(model, actual, expected, subject.note)

    missing = loaded.heard.missing | loaded.heard.unfilled
    explained = {name for name in missing if ties.partners(name) - missing} | loaded.left_out
    explained |= {name for name in truth.tensors if ties.partners(name) and name not in missing}
    not_found = {*order.lacking, *missing} - explained
    findings = compare_tensors(
        actual, expected, Clues(transient, loaded.before_load, not_found, order.not_seen)
    )
    tensors_match = not findings and not upcast

    if is_sharded:  # FSDP keeps ties between parameters, but not overlapping views.
        ties, saved_ties = (Ties(each.one_parameter, each.one_parameter) for each in (ties, truth.ties))
    else:
        saved_ties = truth.ties
    findings += compare_ties(ties, saved_ties, (set(actual) & set(expected)) - transient)
    if not order.drift.environment:  # They are computed, not stored.
        findings += compare_unregistered(model, truth.unregistered)
    findings += compare_settings(*order.drift.comparable(read_settings(model), truth.settings))
    allowed = (
        *subject.trial.settings.allow_warnings,
        *subject.case.allow_warnings,
        *subject.route.allow_warnings,
    )
    findings += judge_load(loaded.heard, model, loaded.said_by_build, allowed, explained)

    if tensors_match and truth.outputs and subject.ctx.rank == 0:
        if order.drift.environment:
            subject.note(f"outputs were not compared: {order.drift.environment}")
        elif is_sharded and len(loaded.models) == 1:
            subject.note("outputs were not compared: the load is sharded")
        elif not is_sharded:
            findings += _outputs(subject, model, truth)
    return findings


def _outputs(subject: Subject, model: nn.Module, truth: Snapshot) -> list[Finding]:
    subject.rank.stage("forward")
    inputs = subject.inputs(model) if truth.inputs is None else decode_inputs(truth.inputs, truth)
    move(model, subject.ctx.device)
    findings = compare_outputs(model, truth, inputs, subject.ctx.device, subject.note, subject.source)
    subject.rank.tell("outputs compared", findings is not None)
    return findings or []


def _accept_rebuilt_buffers(model: nn.Module, truth: Snapshot, source: Snapshot) -> None:
    """`expect` speaks of what is saved. A non-persistent buffer may as well come back as it was built."""
    for name, tensor in model.named_buffers():
        if (
            name in truth.transient
            and name in source.tensors
            and digest(tensor) == source.tensors[name].digest
        ):
            tensor.data = truth.value(truth.tensors[name]).to(tensor.device)


def _set_aside_upcasts(
    model: nn.Module, actual: dict[str, Tensor], expected: dict[str, Expected], note: Callable[[str], None]
) -> list[str]:
    """A model may declare modules that it loads in float32. Their values must still be exact."""
    upcast = [
        name
        for name, entry in expected.items()
        if name in actual
        and entry.dtype in ("float16", "bfloat16")
        and actual[name].dtype == torch.float32
        and is_kept_in_float32(model, name, entry.dtype)
        and digest(entry.value().float()) == digest(actual[name])
    ]
    for name in upcast:
        del actual[name], expected[name]
    if upcast:
        note(f"outputs were not compared: the model loads {listed(upcast)} as float32 on purpose")
    return upcast
