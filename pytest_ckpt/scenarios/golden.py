"""Load a checkpoint that an earlier version of the code or its libraries wrote.

Each state is a folder of two files: `snapshot.json` describes it, and `tensors.bin` holds the bytes. A change
that an earlier release cannot ignore needs a new manifest format and a migration.
"""

import json
import platform
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pytest_ckpt import goldens as golden
from pytest_ckpt.checks.record import Drift, Golden, RoundTrip
from pytest_ckpt.core.job import Settings
from pytest_ckpt.formats import read_folder
from pytest_ckpt.recording.events import Computed, Observed, Reference
from pytest_ckpt.routes import WITH_WRAPPERS
from pytest_ckpt.scenarios.steps.trips import complete, round_trip
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.state.state import Blob, State, store
from pytest_ckpt.state.tensors import LazyTensor, Ties, digest, lasting_digest
from pytest_ckpt.state.wrappers import clean_name
from pytest_ckpt.workers.pickling import Shipped
from pytest_ckpt.zoo.builders import Configured, Tiny
from pytest_ckpt.zoo.libraries import SENTENCE_MODULES


def write_reference(reference: Reference, folder: Path) -> None:
    _write(reference, folder / "expected")
    if reference.source is not reference.expected:
        _write(Reference(reference.source), folder / "source")


def read_reference(folder: Path, left_out: list[str]) -> Reference:
    built = _read(folder / "source").expected if (folder / "source").exists() else None
    return replace(_read(folder / "expected"), built=built, left_out=frozenset(left_out))


def _write(reference: Reference, folder: Path) -> None:
    def entry(tensor: LazyTensor) -> dict[str, Any]:
        stored.append(each := store({"": tensor}, folder / "tensors.bin", stored)[""])
        assert isinstance(each.read, Blob)
        place = {"offset": each.read.offset, "stored_as": each.read.dtype, "layout": each.layout}
        return {
            "dtype": each.dtype,
            "shape": each.shape,
            "digest": lasting_digest(each.read(), each.dtype),
            **place,
        }

    def encoded(value: Any) -> Any:
        if isinstance(value, LazyTensor):
            return {"tensor": entry(value)}
        if isinstance(value, dict):
            return {"dict": {key: encoded(each) for key, each in value.items()}}
        return (
            {type(value).__name__: list(map(encoded, value))}
            if isinstance(value, list | tuple)
            else {"plain": value}
        )

    folder.mkdir(parents=True)
    state, stored = reference.expected, list[LazyTensor]()
    fields = {
        "tensors": {name: entry(tensor) for name, tensor in state.tensors.items()},
        "transient": sorted(state.transient),
        "unsaved": sorted(state.unsaved),
        "ties": vars(state.ties),
        "settings": state.settings,
        "kernels": reference.kernels,
        "inputs": None if reference.inputs is None else encoded(reference.inputs),
        "outputs": {name: entry(tensor) for name, tensor in reference.computed.outputs.items()},
        "unregistered": state.unregistered,
        "parts": state.parts,
        "observed": reference.observed and reference.observed.aspects,
    }
    (folder / "snapshot.json").write_text(json.dumps(fields), encoding="utf-8")


def _read(folder: Path) -> Reference:
    def tensor(entry: dict[str, Any]) -> LazyTensor:
        blob = Blob(str(folder / "tensors.bin"), entry["offset"], entry["stored_as"], entry["shape"])
        return LazyTensor(
            entry["dtype"], entry["shape"], blob, digest(blob(), entry["dtype"]), tuple(entry["layout"])
        )

    def decoded(encoded: Any) -> Any:
        ((kind, value),) = encoded.items()
        if kind == "dict":
            return {key: decoded(each) for key, each in value.items()}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(decoded, value))
        return tensor(value) if kind == "tensor" else value

    fields = json.loads((folder / "snapshot.json").read_bytes())
    state = State(
        {clean_name(name): tensor(entry) for name, entry in fields["tensors"].items()},
        Ties(
            **{
                kind: [(clean_name(a), clean_name(b)) for a, b in pairs]
                for kind, pairs in fields["ties"].items()
            }
        ),
        {clean_name(name): value for name, value in fields["settings"].items()},
        frozenset(map(clean_name, fields["transient"])),
        frozenset(map(clean_name, fields["unsaved"])),
        fields.get("unregistered", {}),
        parts=fields.get("parts", {}),
    )
    computed = Computed({name: tensor(entry) for name, entry in fields["outputs"].items()})
    return Reference(
        state,
        computed=computed,
        inputs=fields["inputs"] and decoded(fields["inputs"]),
        kernels=fields["kernels"],
        observed=None if fields.get("observed") is None else Observed(fields["observed"]),
    )


def run(trial: Trial) -> None:
    job, root = trial.job, trial.settings.golden
    assert root is not None
    build = trial.case.spec.build
    entry = golden.entry_folder(
        root, job, real_weights=isinstance(build, Configured) and not trial.case.spec.fill
    )
    try:
        entry = entry if trial.settings.golden_update else golden.find(entry, job)
        trial.record.golden = Golden(entry)
        (_update if trial.settings.golden_update else _check)(trial, entry)
    except (golden.Missing, golden.TooNew, golden.Damaged) as error:
        trial.record.golden = Golden(entry, error)


def _update(trial: Trial, entry: Path) -> None:
    with suppress(golden.Missing, golden.Damaged):
        golden.Manifest.read(entry)  # A newer format is never overwritten.
    trip, data = round_trip(trial), trial.new_folder()
    if not (trip.reference and trip.folder and trial.is_sound()):
        trial.note("no golden was stored, as the round trip failed")
        return
    write_reference(trip.reference, data / "truth")
    shutil.copytree(trial.checkpoint, data / "checkpoint", symlinks=True)
    if _is_shrunk(trial):  # How a config shrinks changes with both libraries, and this model must not.
        model = trial.case.spec.build()
        model.config.architectures = [type(model).__name__]
        model.config.to_json_file(data / "config.json")
    left_out = sorted(trip.reference.left_out)
    golden.store(entry, data, _environment(trial), trial.job.placement.world_size, left_out)
    trial.note(f"stored the golden in {entry}")


def _check(trial: Trial, entry: Path) -> None:
    manifest = golden.fetch(entry, data := trial.new_folder() / "golden")
    shutil.copytree(data / "checkpoint", trial.checkpoint, symlinks=True, dirs_exist_ok=True)
    reference = _renamed(read_reference(data / "truth", manifest.left_out), trial.route.spec.renames)
    trial = _as_it_was_written(trial, data, reference)
    now, then = _environment(trial), manifest.environment
    if not any("_attn_implementation_internal" in kernel for kernel in reference.kernels.values()):
        del now["transformers"]  # No part of the model has one of its configs.
    changes = [f"{key} was {then.get(key)} and is {now[key]}" for key in now if then.get(key) != now[key]]
    versions = " and ".join(f"{name} {then.get(name)}" for name in ("torch", "transformers"))
    is_other_library = "transformers" in now and then.get("transformers") != now["transformers"]
    drift = Drift(f"The golden was written with {versions}.", ", ".join(changes), is_other_library)
    complete(trial, RoundTrip(reference, drift=drift))


def _as_it_was_written(trial: Trial, data: Path, reference: Reference) -> Trial:
    """The model and the route that wrote the golden, where the same names now stand for others."""

    def building(trial: Trial, build: Configured) -> Trial:
        return replace(trial, case=Shipped(replace(trial.case.spec, build=build)))

    build = trial.case.spec.build
    is_sentence_model = isinstance(build, Configured) and Path(build.file).name == SENTENCE_MODULES
    if (data / "config.json").exists() and (_is_shrunk(trial) or is_sentence_model):
        trial = building(trial, Configured(str(data / "config.json"), "as configured"))
    elif is_sentence_model and not any(name.startswith("0.") for name in reference.expected.tensors):
        assert isinstance(build, Configured)  # The golden is of the encoder alone.
        encoder = str(Path(build.file).with_name("config.json"))
        trial = building(trial, replace(build, file=encoder, library="transformers"))
    if trial.route.pickled is None and (route := WITH_WRAPPERS.get(trial.route.spec.name)):
        files = read_folder(trial.checkpoint).contents.values()
        if any("_orig_mod." in name for contents in files for name in contents.tensors):
            trial = replace(trial, route=Shipped(route))
    return trial


def _renamed(reference: Reference, renames: Mapping[str, str]) -> Reference:
    def rename(name: str) -> str:
        """Whole parts of the name are replaced, each at most once."""
        old = "|".join(re.escape(rename.strip(".")) for rename in sorted(renames, key=len, reverse=True))
        new = {rename.strip("."): renames[rename].strip(".") for rename in renames}
        return re.sub(rf"(?<![^.])({old})(?![^.])", lambda match: new[match[1]], name).lstrip(".")

    if not renames:
        return reference
    return replace(
        reference, expected=reference.expected.renamed(rename), built=reference.source.renamed(rename)
    )


def _is_shrunk(trial: Trial) -> bool:
    build = trial.case.spec.build
    return isinstance(build, Tiny) or (isinstance(build, Configured) and build == Configured(build.file))


def _environment(trial: Trial) -> dict[str, str]:
    """All that can move an output in its last bit."""
    versions = {name: trial.machine.environment[name] for name in ("torch", "transformers")}
    processor = platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as info:
        processor = next(line for line in info if line.startswith("model name")).partition(":")[2].strip()
    device = (
        trial.machine.gpu_name
        if trial.job.placement.device == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )
    return {**versions, "processor": processor, "device": device}


def _unavailable(settings: Settings) -> str | None:
    return None if settings.golden else "the golden scenario needs --ckpt-golden=DIR"


GOLDEN = Scenario("golden", run, unavailable=_unavailable)
