"""A model's tensors under all of their names, which of those names are one tensor, and a tensor as bytes."""

import ctypes
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree

from pytest_ckpt.state.kinds import is_dense, kind_of, local

ALIGNMENT = 64
HOLLOW = "hollow"
"""Stands for the digest of a tensor that has a shape but no values."""

_Bytes = ctypes.c_ubyte * (1 << 48)  # One type for all sizes: ctypes is slow to make a new one.
Pair = tuple[str, str]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose values are read only when they are needed. It can be pickled if `read` can.

    `dtype` is as `dtype_name` spells it. `layout` is the strides and misalignment that it had in memory.
    """

    dtype: str
    shape: list[int]
    read: Callable[[], Tensor]
    known_digest: str = ""
    layout: tuple[int, ...] = ()

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(dtype_name(tensor), list(tensor.shape), lambda: tensor, layout=layout_of(tensor))

    @cached_property
    def digest(self) -> str:
        return self.known_digest or digest(self.read())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, and the tensors that modules keep as extra or packed state."""
    modules = [
        (f"{prefix}." * bool(prefix), each) for prefix, each in model.named_modules(remove_duplicate=False)
    ]
    found: dict[str, Tensor] = {
        prefix + name: tensor
        for kind in ("_parameters", "_buffers")
        for prefix, module in modules
        for name, tensor in getattr(module, kind).items()
        if tensor is not None
    }
    for name, state in extra_state(model).items():
        for path, leaf in _pytree.tree_flatten_with_path(state)[0]:
            if isinstance(leaf, Tensor):
                found[name + _pytree.keystr(path)] = leaf
    return found


def extra_state(model: nn.Module) -> dict[str, Any]:
    found = {}
    for prefix, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            found[f"{prefix}._extra_state".lstrip(".")] = module.get_extra_state()
        elif hasattr(type(module), "_weight_bias") and not any(module.children()):
            found[f"{prefix}._packed_params".lstrip(".")] = module._weight_bias()
    return found


def transient_names(model: nn.Module) -> set[str]:
    """The non-persistent buffers, which no state dict holds."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name in module._non_persistent_buffers_set
    }


def layout_of(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.stride(), tensor.data_ptr() % ALIGNMENT) if is_dense(tensor) else ()


def dtype_name(tensor: Tensor) -> str:
    name = str(tensor.dtype) if tensor.layout == torch.strided else f"{tensor.dtype} {tensor.layout}"
    return name.replace("torch.", "")


def dense(tensor: Tensor) -> Tensor:
    """The values as a plain, contiguous CPU tensor. Copies only where it must."""
    tensor = local(tensor)
    return kind_of(tensor).values(tensor).cpu().resolve_conj().resolve_neg().contiguous()


def as_bytes(tensor: Tensor) -> Tensor:
    values = dense(tensor)
    if values.numel() == 0:
        return torch.empty(0, dtype=torch.uint8)
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def buffer(tensor: Tensor) -> memoryview:
    """The bytes without a copy. `numpy()` would forbid resizing the storage, which FSDP relies on."""
    data = dense(tensor)
    if data.numel() == 0:
        return memoryview(bytearray())
    array = _Bytes.from_address(data.data_ptr())
    array.owner = data  # type: ignore[attr-defined]
    return memoryview(array)[: data.nbytes]


def digest(tensor: Tensor) -> str:
    """Equal for two tensors exactly when their dtype, shape and bytes are. Goldens store it."""
    part = local(tensor)
    if is_hollow(part):
        return HOLLOW
    state = hashlib.sha256(f"{dtype_name(part)}{list(part.shape)}".encode())
    state.update(buffer(part))
    return state.hexdigest()


def is_hollow(tensor: Tensor) -> bool:
    """Whether the tensor has a shape but no values: on the meta device, or with its storage freed."""
    part = local(tensor)
    return part.is_meta or (is_dense(part) and part.numel() > 0 and part.untyped_storage().nbytes() == 0)


@dataclass(frozen=True)
class Ties:
    """Pairs of names, each in sorted order. Only those in `one_parameter` also share a gradient."""

    share_memory: list[Pair] = field(default_factory=list)
    one_parameter: list[Pair] = field(default_factory=list)

    def partners(self, name: str) -> set[str]:
        return {each for pair in self.share_memory if name in pair for each in pair} - {name}


def find_ties(tensors: Mapping[str, Tensor]) -> Ties:
    by_object: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        by_object.setdefault(id(tensor), []).append(name)
    same = [pair for names in by_object.values() for pair in itertools.combinations(sorted(names), 2)]
    parameters = [pair for pair in same if isinstance(tensors[pair[0]], nn.Parameter)]
    return Ties(sorted({*same, *_overlapping(tensors)}), sorted(parameters))


def _overlapping(tensors: Mapping[str, Tensor]) -> Iterable[Pair]:
    spans = []
    for name, tensor in tensors.items():
        if is_dense(tensor) and tensor.numel() and not is_hollow(tensor):
            last = sum(
                (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize, name))
    spans.sort()
    for index, (_, end, name) in enumerate(spans):
        for start, _, other in itertools.islice(spans, index + 1, None):
            if start >= end:
                break
            # Interleaved views, such as two columns of a matrix, span one range and share nothing.
            if np.shares_memory(_addresses(tensors[name]), _addresses(tensors[other])):
                yield min(name, other), max(name, other)


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array with the tensor's addresses. It is never read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
