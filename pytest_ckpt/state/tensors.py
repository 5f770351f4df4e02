"""A model's tensors under all of their names, their ties, their digests, and how two of them differ."""

import ctypes
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree
from xxhash import xxh3_128

from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.result import DiffMap

ALIGNMENT = 64
HOLLOW = "hollow"
"""Stands for the digest of a tensor that has a shape but no values."""

_Bytes = ctypes.c_ubyte * (1 << 48)  # One type for all sizes: ctypes is slow to make a new one.
Pair = tuple[str, str]

_MAP_ROWS, _MAP_COLUMNS = 32, 64


class UnknownKind(CannotRun, TypeError):
    """A tensor whose bytes cannot be reached."""


@dataclass(frozen=True)
class Kind:
    """`values` gives a strided tensor with all that is to be compared.

    `writable` gives a view through which they can be set, or None. A tensor that is made of others gives
    those as its `parts`, by attribute, and they stand for it in a state.
    """

    matches: Callable[[Any], bool]
    values: Callable[[Any], Tensor]
    writable: Callable[[Any], Tensor | None] = lambda tensor: None
    parts: Callable[[Any], dict[str, Tensor]] | None = None


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or the tensor itself."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def is_dense(tensor: Tensor) -> bool:
    """A subclass that dispatches by itself has no memory of its own, and reading that would crash."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(
        tensor
    )
    return is_plain and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _one_copy(tensor: Tensor) -> Tensor:
    """An expanded dimension cannot be written to, so take the first of its copies."""
    steps = tensor.stride()
    return tensor[tuple(slice(None if step else 1) for step in steps)] if 0 in steps else tensor


def _inner(tensor: Any) -> dict[str, Tensor]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def _inner_bytes(tensor: Tensor) -> Tensor:
    parts = (kind_of(each).values(each).cpu() for each in flattened({"": tensor}).values())
    return torch.cat([part.contiguous().reshape(-1).view(torch.uint8) for part in parts])


KINDS = {
    "dense": Kind(is_dense, Tensor.detach, _one_copy),
    "subclass": Kind(lambda tensor: hasattr(tensor, "__tensor_flatten__"), _inner_bytes, parts=_inner),
    "quantized": Kind(lambda tensor: tensor.is_quantized, Tensor.dequantize),
    "sparse": Kind(
        lambda tensor: tensor.layout != torch.strided,
        lambda tensor: tensor.detach().to_dense(),
        lambda tensor: tensor._values() if tensor.is_sparse else tensor.values(),
    ),
}


def kind_of(tensor: Tensor, name: str = "") -> Kind:
    for kind in KINDS.values():
        if kind.matches(tensor):
            return kind
    raise UnknownKind(
        f"{name or 'the tensor'} is a {type(tensor).__name__}, a kind of tensor whose values cannot be read: "
        "it is not dense, sparse or quantized, and it has no __tensor_flatten__"
    )


def flattened(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With each tensor that is made of others replaced by those, as `name.attribute`."""

    def expand(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if parts := kind_of(tensor, name).parts:
            for attribute, inner in parts(tensor).items():
                yield from expand(f"{name}.{attribute}", inner)
        else:
            yield name, tensor

    return dict(pair for name, tensor in tensors.items() for pair in expand(name, local(tensor)))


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


def digest(tensor: Tensor, dtype: str = "", algorithm: Callable[[bytes], Any] = xxh3_128) -> str:
    """Equal for two tensors exactly when their dtype, shape and bytes are.

    `dtype` is that of the sparse or quantized tensor whose dense values these are.
    """
    part = local(tensor)
    if is_hollow(part):
        return HOLLOW
    state = algorithm(f"{dtype or dtype_name(part)}{list(part.shape)}".encode())
    state.update(buffer(part))
    return str(state.hexdigest())


def lasting_digest(tensor: Tensor, dtype: str = "") -> str:
    """The slower one that goldens store, which therefore never changes."""
    return digest(tensor, dtype, hashlib.sha256)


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


@dataclass(frozen=True)
class Difference:
    """`count` of `total` elements differ. The worst is at `index`."""

    count: int
    total: int
    index: list[int]
    expected: str
    actual: str
    map: DiffMap

    def __str__(self) -> str:
        return (
            f"{self.count} of {self.total} elements differ, the worst at {self.index}: "
            f"{self.expected} became {self.actual}"
        )


def difference(name: str, actual: Tensor, expected: Tensor) -> Difference:
    """Describe two tensors whose bytes are known to differ."""
    actual, expected = dense(actual), dense(expected)
    ours, theirs = (as_bytes(each).reshape(each.numel(), -1) for each in (actual, expected))
    differs = (ours != theirs).any(dim=1)
    # The worst among the first million is telling enough, and bounds the memory.
    where = torch.from_numpy(np.flatnonzero(differs.numpy())[: 1 << 20])
    wide = torch.complex128 if actual.is_complex() else torch.float64
    new, old = (each[where].view(actual.dtype).reshape(-1) for each in (ours, theirs))
    worst = int((new.to(wide) - old.to(wide)).abs().nan_to_num(nan=float("inf")).argmax())
    texts = [repr(each[worst].item()) for each in (old, new)]
    if texts[0] == texts[1]:  # Two NaNs.
        patterns = (bytes(each[where[worst]].tolist())[::-1].hex() for each in (theirs, ours))
        texts = [f"{text} (0x{pattern})" for text, pattern in zip(texts, patterns, strict=True)]
    index = [int(each) for each in np.unravel_index(int(where[worst]), actual.shape)]
    picture = _map(name, differs.numpy(), list(actual.shape))
    return Difference(int(differs.count_nonzero()), actual.numel(), index, texts[0], texts[1], picture)


def _map(name: str, differs: np.ndarray, shape: list[int]) -> DiffMap:
    matrix = differs.reshape(shape[0] if len(shape) > 1 else 1, -1)
    rows = []
    for band in np.array_split(matrix, min(_MAP_ROWS, len(matrix))):
        cells = np.array_split(band, min(_MAP_COLUMNS, band.shape[1]), axis=1)
        rows.append("".join(str(-(-9 * np.count_nonzero(cell) // cell.size)) for cell in cells))
    return DiffMap(name, shape, rows)


def mismatch(actual: LazyTensor | None, expected: LazyTensor | None) -> str | None:
    """The finding code for two tensors, as far as that shows without reading their values."""
    if expected is None:
        return "tensor-unexpected"
    if actual is None or actual.known_digest == HOLLOW:
        return "tensor-missing"
    if actual.shape != expected.shape:
        return "shape-changed"
    return None if actual.dtype == expected.dtype else "dtype-changed"
