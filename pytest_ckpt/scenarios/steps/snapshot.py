"""A reference on disk, as format 1 of a golden has it.

Each state is a folder of two files: `snapshot.json` describes it, and `tensors.bin` holds the bytes. A change
that an earlier release cannot ignore needs a new manifest format and a migration.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_ckpt.recording.events import Computed, Observed, Reference
from pytest_ckpt.state.state import Blob, State, store
from pytest_ckpt.state.tensors import LazyTensor, Ties
from pytest_ckpt.state.wrappers import clean_name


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
        return {"dtype": each.dtype, "shape": each.shape, "digest": each.digest, **place}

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
        return LazyTensor(entry["dtype"], entry["shape"], blob, entry["digest"], tuple(entry["layout"]))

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
