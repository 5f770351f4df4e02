"""One row of the table of known library faults, what brings it on, and what it leaves in a record.

Other damage to the same tensors or files is not excused.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from torch import Tensor, nn

from pytest_ckpt.checks import blame
from pytest_ckpt.checks.record import Comparison, Record
from pytest_ckpt.checks.training import first_parts, resumption_of
from pytest_ckpt.core.events import FileOperation, Probed, Raised, Warned
from pytest_ckpt.core.result import Finding
from pytest_ckpt.recording.outputs import call, leaves
from pytest_ckpt.recording.training import OptimizerShare, Part
from pytest_ckpt.state.tensors import digest
from pytest_ckpt.zoo.inputs import infer_inputs

# The routes that save by `save_pretrained` and load by `from_pretrained`.
PRETRAINED_ROUTES = ("pretrained", "pretrained-sharded", "trainer", "accelerate")
# Whatever tensors the finding names, for a fault whose probe or signature says which they may be.
ANY_NAMES = "(any names)"

_OF_KEYS = "LOAD REPORT|^You are using a model of type|but both are absent from the checkpoint"

Signature = Callable[[Record], bool]


@cache
def _is_installed(library: str, versions: str) -> bool:
    return SpecifierSet(versions).contains(version(library), prereleases=True)


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A fault of a library, reproduced without this plugin in `suites/incidents`.

    `findings` maps each code that the fault brings on to a regular expression. It must be found in
    every name of the finding or, for a finding without names, in its message. An empty tuple of
    models, routes, topologies, scenarios or dtypes means any. `form` narrows to tied or untied models,
    and `torch` to some versions of it.

    A fault that goes by a model's structure has a `probe`, which names the tensors that it would hit. It
    then holds only for models with such tensors, and for findings that name no others.

    Codes and names alone would excuse other damage to the same tensors. So a fault holds only where the
    test's record has its `signature`.
    """

    key: str
    reason: str
    library: str
    versions: str
    findings: Mapping[str, str]
    models: tuple[str, ...] = ()
    form: str | None = None
    routes: tuple[str, ...] = ()
    topologies: tuple[str, ...] = ()
    scenarios: tuple[str, ...] = ("roundtrip", "overwrite", "golden")
    dtypes: tuple[str, ...] = ()
    torch: str = ""
    needs_nodes: bool = False
    probe: Callable[[Any], Collection[str]] | None = None
    probed: Collection[str] = ()
    signature: Callable[[Record], bool] | None = None

    def __str__(self) -> str:
        return f"{self.library} {self.versions}: {self.reason}"

    def is_installed(self) -> bool:
        return _is_installed(self.library, self.versions) and _is_installed("torch", self.torch)

    def explains(self, finding: Finding) -> bool:
        if self.probe and not set(finding.names) <= set(self.probed):
            return False
        pattern = self.findings.get(finding.code)
        if pattern == ANY_NAMES:
            return bool(finding.names)
        return pattern is not None and all(
            re.search(pattern, text) for text in finding.names or [finding.message]
        )

    def is_borne_out_by(self, record: Record) -> bool:
        return self.signature is None or self.signature(record)


def comes_back_as(damage: Callable[[Tensor], Tensor]) -> Signature:
    """Each tensor that differs is what `damage` makes of the saved one."""
    return lambda record: all(
        name in each.expected.tensors
        and _digest(each, name) == digest(damage(each.expected.tensors[name].read()))
        for each, name in _differing(record)
    )


def only_transient_tensors_differ(record: Record) -> bool:
    return all(name in each.expected.transient for each, name in _differing(record))


def keys_are_not_found(record: Record) -> bool:
    """Each tensor that differs is one that the loader missed, and it warns of nothing but its keys."""
    return _warns_only(record, _OF_KEYS) and all(
        ({name} | each.expected.ties.partners(name)) & blame.not_found(each.loader)
        for each, name in _differing(record)
    )


def the_stale_file_is_loaded(record: Record) -> bool:
    """Wherever tensors differ, one old `model.safetensors` is all that is stale, and all come from it."""
    return all(
        list(trip.stale) == ["model.safetensors"]
        and comparison.actual.without(comparison.actual.transient).digests()
        in [old.without(old.transient).digests() for old in trip.earlier.values()]
        for trip in record.trips
        for comparison in trip.comparisons
        if comparison.differences.tensors
    )


def nothing_is_written_anywhere(record: Record) -> bool:
    saves = (trip.save for trip in record.trips if trip.save)
    return not any(event.verb == "write" for save in saves for event in save.events(FileOperation, "save"))


def shards_are_saved(record: Record) -> bool:
    """The files hold flat or empty tensors, unless the save raised."""
    return all(blame.cut_tensors(trip) for trip in record.trips if trip.folder and trip.reference)


def removes_only(names: str) -> Signature:
    """The save takes nothing away from its folder but temporary files, and those that match `names`."""

    def signature(record: Record) -> bool:
        saves = [(trip.save, trip.saved_to) for trip in record.trips if trip.save and trip.saved_to]
        return all(
            re.search(f"tmp|{names}", path.name)
            for save, folder in saves
            for event in save.events(FileOperation, "save")
            if event.verb in ("remove", "rename to")
            if (path := Path(event.source or event.path)).is_relative_to(folder)
        )

    return signature


def no_other_key_is_missed(record: Record) -> bool:
    """An error about a missing key names one of the probed tensors."""
    probed = [name for event in record.events(Probed) for name in event.names]
    missed = (
        event.text for event in record.events(Raised) if event.kind == "KeyError" or "Missing " in event.text
    )
    return all(any(name in text for name in probed) for text in missed)


def only_weights_are_not_loaded(record: Record) -> bool:
    """They are as the model to load into had them, and the rest of the training state came back."""
    untouched = all(_digest(each, name) == each.before_load.get(name) for each, name in _differing(record))
    is_quiet = _warns_only(record, "^There were (missing|unexpected) keys in the checkpoint")
    return untouched and is_quiet and _come_back(record, Part.OPTIMIZER, Part.RATE, Part.RANDOM)


def only_the_optimizer_is_new(record: Record) -> bool:
    """It has taken no step, and the rest of the training state came back."""
    states = (
        parts[Part.OPTIMIZER]
        for training in record.trainings
        for parts in first_parts(training.resumed) or ()
    )
    is_new = not any(value for state in states for name, value in state.items() if name.endswith(".step"))
    resharded = (
        event.state for trip in record.trips if trip.load for event in trip.load.events(OptimizerShare)
    )
    steps = (each for state in resharded for name, each in state.tensors.items() if name.endswith(".step"))
    return is_new and not any(step.read() for step in steps) and _come_back(record, Part.RATE, Part.RANDOM)


def _differing(record: Record) -> Iterator[tuple[Comparison, str]]:
    for trip in record.trips:
        yield from (
            (comparison, name) for comparison in trip.comparisons for name in comparison.differences.tensors
        )


def _warns_only(record: Record, pattern: str) -> bool:
    """A `load-warned` that names keys would hide any other warning."""
    usual = {
        event
        for launch in record.launches
        for stage in ("construct", "begin")
        for event in launch.events(Warned, stage)
    }
    said = {event for trip in record.trips if trip.load for event in trip.load.events(Warned, "load")} - usual
    return all(re.search(pattern, each.text) for each in said)


def _digest(comparison: Comparison, name: str) -> str | None:
    return comparison.actual.tensors[name].digest if name in comparison.actual.tensors else None


def _come_back(record: Record, *parts: Part) -> bool:
    losses = (loss for training in record.trainings for loss in resumption_of(training).losses)
    return not any(part in loss.parts for loss in losses for part in parts)


def copies_between_nodes_cure_it(record: Record) -> bool:
    return all(trip.is_cured_by_copies for trip in record.trips)


def unused_parameters(model: nn.Module) -> list[str]:
    """The trainable parameters that no output depends on."""
    with torch.random.fork_rng(devices=[]):
        model = copy.deepcopy(model).train()
        outputs = dict(leaves(call(model, infer_inputs(model), torch.device("cpu")))).values()
        torch.stack([output.float().sum() for output in outputs if output.requires_grad]).sum().backward()
    return [name for name, each in model.named_parameters() if each.requires_grad and each.grad is None]
