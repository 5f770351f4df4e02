"""Find the tensors among the stand-ins of a pickle that torch wrote."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_ckpt.formats.contents import Contents, Region
from pytest_ckpt.formats.pickles import Reference, StandIn
from pytest_ckpt.state.tensors import LazyTensor

_STORAGES = {"Double": "float64", "Float": "float32", "Half": "float16", "Long": "int64", "Int": "int32"}
_STORAGES |= {"Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"}
_STORAGES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}


def storage_dtype(storage_class: type[StandIn]) -> str:
    name = storage_class.name.removesuffix("Storage")
    return _STORAGES.get(name, name.lower())


@dataclass(frozen=True)
class Decoder:
    """`storages` says which bytes of the file each storage has."""

    file: Path
    storages: dict[str, slice]

    def contents(self, value: Any, is_opaque: bool = False) -> Contents:
        leaves = dict(self._leaves(value, ""))
        tensors = {key: each for key, each in leaves.items() if isinstance(each, LazyTensor)}
        others = {key: each for key, each in leaves.items() if key not in tensors}
        return Contents(tensors, frozenset(others), is_opaque or _hides_data(others))

    def _leaves(self, value: Any, key: str) -> Iterator[tuple[str, Any]]:
        value = self._decode(value)
        if isinstance(value, list | tuple) and not all(isinstance(each, int | float | str) for each in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and value:
            for name, each in value.items():
                yield from self._leaves(each, f"{key}.{name}" if key else str(name))
        else:
            yield key, value

    def _decode(self, value: Any) -> Any:
        """A tensor, or the container that an object amounts to, or else the value as it is."""
        if not isinstance(value, StandIn):
            return value
        match value.name, value.args:
            case "_rebuild_tensor_v2", [*view, _, _, dict(flags)] if flags:
                region = self._region(view)
                return replace(region.lazy(), read=partial(_resolved, region, flags))
            case "_rebuild_tensor" | "_rebuild_tensor_v2", args:
                return self._region(args).lazy()
            case "_rebuild_tensor_v3", args:
                return self._region(args, args[6].name).lazy()
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", [data, *_]:
                return self._decode(data)
            case "_rebuild_meta_tensor_no_storage", [dtype, shape, *_]:
                return LazyTensor(dtype.name, list(shape), partial(_hollow, dtype.name, shape))
            case "_rebuild_qtensor", [*view, (_, *scaling), _, _] if "x" not in storage_dtype(view[0].id[1]):
                dtype = storage_dtype(view[0].id[1])
                read = partial(_quantized, self._region(view, dtype[1:]), *map(self._decode, scaling))
                return LazyTensor(dtype, list(view[2]), read)
            case "_rebuild_sparse_tensor", [layout, data]:
                layout = layout.args[0].removeprefix("torch.")
                *parts, size = data[:3] if layout == "sparse_coo" else data
                parts, shape = [self._decode(each) for each in parts], list(size.args[0])
                return LazyTensor(
                    f"{parts[-1].dtype} {layout}", shape, partial(_sparse, layout, parts, shape)
                )
            case "_rebuild_from_type_v2", [rebuild, kind, args, state]:
                if kind.name == "ShardedTensor":
                    shards = [_attributes(each.state)["tensor"] for each in state[0]]
                    return self._decode(shards[0]) if len(shards) == 1 else value
                if rebuild.name != "_rebuild_wrapper_subclass":
                    return self._decode(rebuild(*args))
                inner = {name: self._decode(each) for name, each in _attributes(state).items()}
                return inner["_local_tensor"] if kind.name == "DTensor" else inner or value
            case "_reconstruct", _ if value.module.startswith("numpy"):
                return _array(*value.state[1:]) or value
        return value.state if value.module.startswith("__torch__") else value.items or value

    def _region(self, view: Any, dtype: str = "") -> Region:
        storage, offset, shape, strides, *_ = view
        _, kind, key, *_ = storage.id
        stored, dtype = self.storages[key], dtype or storage_dtype(kind)
        start = stored.start + Region(self.file, 0, dtype, [offset]).nbytes
        region = Region(self.file, start, dtype, list(shape), list(strides))
        if region.nbytes and start + region.nbytes > stored.stop:
            raise ValueError(f"a tensor of shape {region.shape} reaches past the end of its data")
        return region


def _attributes(state: Any) -> dict[str, Any]:
    """An object with slots has a pair of dicts for its state."""
    parts = state if isinstance(state, tuple) else [state]
    return {name: each for part in parts if isinstance(part, dict) for name, each in part.items()}


def _hides_data(value: Any) -> bool:
    """Whether a storage, an array or a long run of bytes is anywhere inside."""
    waiting, seen = [value], set()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, Reference) or len(_bytes(each)) > 64:
            return True
        if isinstance(each, StandIn):
            waiting += (each.args, each.state, each.items)
        elif isinstance(each, dict | list | tuple):
            waiting += each.values() if isinstance(each, dict) else each
    return False


def _bytes(value: Any) -> bytes:
    """Pickle protocol 2 spells bytes as a call that encodes a text."""
    if isinstance(value, StandIn) and value.name == "encode":
        value = value.args[0].encode("latin1")
    return bytes(value) if isinstance(value, bytes | bytearray) else b""


def _array(shape: tuple[int, ...], dtype: StandIn, is_fortran: bool, data: Any) -> LazyTensor | None:
    if dtype.args[0][0] not in "biufc" or dtype.state[1] == ">" or not _bytes(data):
        return None
    array = np.frombuffer(_bytes(data), dtype.args[0]).reshape(shape, order="F" if is_fortran else "C")
    return LazyTensor(array.dtype.name, list(shape), partial(torch.tensor, array))


def _hollow(dtype: str, shape: list[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def _resolved(region: Region, flags: dict[str, bool]) -> torch.Tensor:
    values = region().conj() if flags.get("conj") else region()
    return -values if flags.get("neg") else values


def _quantized(integers: Region, scale: Any, zero: Any, axis: int | None = None) -> torch.Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers(), scale, zero)
    return torch._make_per_channel_quantized_tensor(integers(), scale.read(), zero.read(), axis)


def _sparse(layout: str, parts: list[LazyTensor], shape: list[int]) -> torch.Tensor:
    args: list[Any] = [*(each.read() for each in parts), shape]
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(*args, check_invariants=True)
    return torch.sparse_compressed_tensor(*args, layout=getattr(torch, layout), check_invariants=True)
