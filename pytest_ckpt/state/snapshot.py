"""A model by value, on disk: the truth that a loaded model is held against.

A snapshot is a folder of two files. `snapshot.json` describes each tensor and holds its digest;
`tensors.bin` holds the bytes, which are read only to say how a tensor differs. Golden checkpoints store
this format, so a change to it needs a new manifest format and a migration.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from pytest_ckpt.compat.transformers_models import Kernels, kernels, unsaved_names
from pytest_ckpt.state import tensors
from pytest_ckpt.state.settings import read_settings
from pytest_ckpt.state.ties import Ties, find_ties

ALIGNMENT = 64


@dataclass(frozen=True)
class Entry:
    """One tensor. `stored_as` is the dtype of its bytes, and `layout` its strides and misalignment."""

    dtype: str
    shape: list[int]
    digest: str
    offset: int
    stored_as: str
    layout: list[int]


def layout_of(tensor: Tensor) -> list[int]:
    return [*tensor.stride(), tensor.data_ptr() % ALIGNMENT] if tensor.layout == torch.strided else []


@dataclass
class Snapshot:
    """`transient` names the non-persistent buffers, and `unsaved` what the model declares it never saves.

    `unregistered` has the digests of parameters in plain containers, for a model without `outputs`.
    """

    folder: Path
    tensors: dict[str, Entry] = field(default_factory=dict)
    transient: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)
    ties: Ties = field(default_factory=lambda: Ties([], []))
    settings: dict[str, Any] = field(default_factory=dict)
    kernels: Kernels = field(default_factory=dict)
    inputs: Any = None
    outputs: dict[str, Entry] = field(default_factory=dict)
    unregistered: dict[str, str] = field(default_factory=dict)

    @classmethod
    def empty(cls, folder: Path) -> Self:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tensors.bin").write_bytes(b"")
        return cls(folder)

    @classmethod
    def take(cls, model: nn.Module, folder: Path) -> Self:
        self = cls.empty(folder)
        named = tensors.named_tensors(model)
        self.tensors = self.store(named)
        self.transient = sorted(tensors.transient_names(model) & set(named))
        self.unsaved = sorted(unsaved_names(model))
        self.ties = find_ties(named)
        self.settings = read_settings(model)
        self.kernels = kernels(model)
        return self

    def store(self, named: Mapping[str, Tensor]) -> dict[str, Entry]:
        entries: dict[int, Entry] = {}
        with open(self.folder / "tensors.bin", "ab") as file:
            for tensor in named.values():
                if id(tensor) not in entries:
                    values = tensors.dense(tensor)
                    described = tensors.dtype_name(tensor), list(tensor.shape), tensors.digest(tensor)
                    entries[id(tensor)] = Entry(
                        *described, file.tell(), tensors.dtype_name(values), layout_of(tensor)
                    )
                    file.write(tensors.buffer(values))
        return {name: entries[id(tensor)] for name, tensor in named.items()}

    def value(self, entry: Entry) -> Tensor:
        tensor = torch.empty(entry.shape, dtype=getattr(torch, entry.stored_as))
        with open(self.folder / "tensors.bin", "rb") as file:
            file.seek(entry.offset)
            file.readinto(tensors.buffer(tensor))
        return tensor

    def digests(self) -> dict[str, str]:
        return {name: entry.digest for name, entry in self.tensors.items()}

    def write(self) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "folder"}
        (self.folder / "snapshot.json").write_text(json.dumps(fields, default=vars), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        fields = json.loads((folder / "snapshot.json").read_bytes())
        for key in ("tensors", "outputs"):
            fields[key] = {name: Entry(**entry) for name, entry in fields[key].items()}
        fields["ties"] = Ties(**{kind: [(a, b) for a, b in pairs] for kind, pairs in fields["ties"].items()})
        return cls(folder, **fields)
