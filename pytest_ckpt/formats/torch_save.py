"""What `torch.save` writes, as a zip archive or in the legacy layout, and TorchScript archives."""

import io
import itertools
import math
import mmap
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from pytest_ckpt.formats import pickles
from pytest_ckpt.formats.pickles import PersistentId, StandIn, dtype_of
from pytest_ckpt.formats.readers import Contents, Damage, Invalid, Strided, check_shape, itemsize
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor

_MOST_LEAVES, _LONGEST_KEY = 1 << 19, 1 << 10
_LARGEST_SPARSE = 1 << 28  # A sparse tensor is read as a dense one, which has to fit the memory.
_PLAIN = int | float | str | None

_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_MARKER = re.compile(r"done|success|complete|finished|ready|marker", re.IGNORECASE)
_BLOCK, _HEAD = 1 << 20, 1 << 9
_ZIP_MAGIC = b"PK\3\4"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


@dataclass(frozen=True)
class Decoder:
    """`storages` says which bytes of the file each storage has."""

    file: Path
    storages: dict[str, slice]

    def contents(self, value: Any, pickled_bytes: int) -> Contents:
        """Only a pickle that repeats its own parts can have more entries than bytes."""
        found, most = self._leaves(value, "", ()), max(_MOST_LEAVES, pickled_bytes)
        leaves = dict(itertools.islice(found, most))
        if next(found, None):
            raise ValueError(f"it has more than {most} entries")
        tensors = {key: each for key, each in leaves.items() if isinstance(each, LazyTensor)}
        others = {key: each for key, each in leaves.items() if key not in tensors}
        values = dict(pair for key, each in others.items() for pair in _plain_values(each, key))
        holds_module = any(map(_is_module, value.values() if isinstance(value, dict) else [value]))
        empty = {
            key: pickles.layers_of(each)
            for key, each in others.items()
            if isinstance(each, dict) and not each
        }
        return Contents(
            tensors, frozenset(others), _hides_data(others), values, holds_module=holds_module, empty=empty
        )

    def _leaves(self, value: Any, key: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        if len(key) > _LONGEST_KEY:
            raise ValueError("it is nested too deeply")
        if id(value) in parents:
            return
        parents, value = (*parents, id(value)), self._decode(value)
        if isinstance(value, list | tuple) and not _is_plain(value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and value:
            for name, each in value.items():
                yield from self._leaves(each, f"{key}.{name}" if key else str(name), parents)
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
                return self._region(args, dtype_of(args[6])).lazy()
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", [data, *_]:
                return self._decode(data)
            case "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy", [data, *_]:
                return self._decode(data)
            case "_rebuild_meta_tensor_no_storage", [dtype, shape, *_]:
                return LazyTensor(
                    dtype_of(dtype), list(shape), partial(_hollow, dtype_of(dtype), shape), HOLLOW
                )
            case "_rebuild_qtensor", [*view, (_, *scaling), _, _] if "x" not in dtype_of(view[0].id[1]):
                dtype = dtype_of(view[0].id[1])
                read = partial(_quantized, self._region(view, dtype[1:]), *map(self._decode, scaling))
                return LazyTensor(dtype, list(view[2]), read)
            case "_rebuild_sparse_tensor", [layout, data]:
                layout = layout.args[0].removeprefix("torch.")
                *parts, size = data[:3] if layout == "sparse_coo" else data
                parts, shape = [self._decode(part) for part in parts], list(size.args[0])
                if math.prod(shape) > _LARGEST_SPARSE:
                    return value
                check_shape(shape, parts[-1].numel)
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
            case "Size", [shape]:
                return shape
            case "_reconstruct", _ if value.module.startswith("numpy"):
                return _array(*value.state[1:]) or value
            case "scalar", [dtype, data] if value.module.startswith("numpy") and dtype.args[0][0] in "biuf":
                return np.frombuffer(_bytes(data), dtype.state[1] + dtype.args[0]).item()
            case "Counter", [dict(items)]:
                return items
            case "set" | "frozenset", [list(items)] if _is_plain(items):
                return sorted(items, key=repr)
        if _is_module(value):
            return _module(value.state)
        return value.state if value.module.startswith("__torch__") else value.items or value

    def _region(self, view: Any, dtype: str = "") -> Strided:
        storage, offset, shape, strides, *_ = view
        _, kind, key, *_ = storage.id
        stored, dtype = self.storages[key], dtype or dtype_of(kind)
        start = stored.start + offset * itemsize(dtype)
        check_shape(shape, stored.stop - stored.start)
        if not all(type(each) is int and 0 <= each < 1 << 62 for each in (offset, *strides)):
            raise ValueError("a tensor has impossible strides")
        region = Strided(dtype, list(shape), self.file, start, list(strides))
        if region.nbytes and start + region.nbytes > stored.stop:
            raise ValueError(f"a tensor of shape {region.shape} reaches past the end of its data")
        return region


def _is_module(value: Any) -> bool:
    state = getattr(value, "state", None)
    return isinstance(state, dict) and {"_parameters", "_buffers", "_modules"} <= state.keys()


def _module(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled module, under the names of its state dict."""
    transient = getattr(state.get("_non_persistent_buffers_set"), "args", [()])[0]
    members = {**state["_parameters"], **state["_buffers"], **state["_modules"]}
    return {name: each for name, each in members.items() if each is not None and name not in transient}


def _is_plain(value: Any) -> bool:
    return all(isinstance(each, _PLAIN) for each in (value if isinstance(value, list | tuple) else [value]))


def _plain_values(value: Any, key: str, depth: int = 2) -> Iterator[tuple[str, Any]]:
    if _is_plain(value):
        yield key, list(value) if isinstance(value, tuple) else value
    elif isinstance(value, StandIn) and depth:
        for name, each in _attributes(value.state).items():
            yield from _plain_values(each, f"{key}.{name}".lstrip("."), depth - 1)


def _attributes(state: Any) -> dict[str, Any]:
    """An object with slots has a pair of dicts for its state."""
    parts = state if isinstance(state, tuple) else [state]
    return {name: each for part in parts if isinstance(part, dict) for name, each in part.items()}


def _hides_data(value: Any) -> bool:
    """Whether a storage, an array or a long run of bytes is anywhere inside."""
    return any(isinstance(each, PersistentId) or len(_bytes(each)) > 64 for each in _inside(value))


def _inside(value: Any) -> Iterator[Any]:
    """The value, and all that it is made of."""
    waiting, seen = [value], set()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        yield each
        if isinstance(each, StandIn):
            waiting += (each.args, each.state, each.items)
        elif isinstance(each, dict | list | tuple):
            waiting += each.values() if isinstance(each, dict) else each


def _bytes(value: Any) -> bytes:
    """Pickle protocol 2 spells bytes as a call that encodes a text."""
    if isinstance(value, StandIn) and value.name == "encode":
        value = value.args[0].encode("latin1")
    return bytes(value) if isinstance(value, bytes | bytearray) else b""


def _array(shape: tuple[int, ...], dtype: StandIn, is_fortran: bool, data: Any) -> LazyTensor | None:
    if (
        dtype.args[0][0] not in "biufc"
        or dtype.args[0] in ("f16", "c32")
        or dtype.state[1] == ">"
        or not _bytes(data)
    ):
        return None
    array = np.frombuffer(_bytes(data), dtype.args[0]).reshape(shape, order="F" if is_fortran else "C")
    return LazyTensor(array.dtype.name, list(shape), partial(torch.tensor, array))


def _hollow(dtype: str, shape: list[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def _resolved(region: Strided, flags: dict[str, bool]) -> torch.Tensor:
    values = region().conj() if flags.get("conj") else region()
    return -values if flags.get("neg") else values


def _quantized(integers: Strided, scale: Any, zero: Any, axis: int | None = None) -> torch.Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers(), scale, zero)
    return torch._make_per_channel_quantized_tensor(integers(), scale.read(), zero.read(), axis)


def _sparse(layout: str, parts: list[LazyTensor], shape: list[int]) -> torch.Tensor:
    args: list[Any] = [*(part.read() for part in parts), shape]
    if layout == "sparse_coo":
        return torch.sparse_coo_tensor(*args, check_invariants=True)
    return torch.sparse_compressed_tensor(*args, layout=getattr(torch, layout), check_invariants=True)


def read(file: Path) -> Contents | None:
    """Any name will do for a whole file. A damaged one is this format's only if its suffix says so."""
    if size := file.stat().st_size:
        try:
            return read_archive(file, size)
        except Invalid:
            if file.suffix in (*_SUFFIXES, ".pkl"):
                raise
    elif file.suffix in _SUFFIXES and file.suffix != ".bin" and not _MARKER.search(file.stem):
        raise Invalid("is empty")
    return None


def keys_of_objects(file: Path, names: Collection[str]) -> list[str]:
    """The outer keys of an archive under which its pickle names one of these classes or functions."""
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
        value, _ = pickles.load(io.BytesIO(data[_records(data, 0)["data.pkl"][0]]))

    def is_named(each: Any) -> bool:
        return (
            isinstance(each, StandIn | type)
            and f"{getattr(each, 'module', '')}.{getattr(each, 'name', '')}" in names
        )

    items = value.items() if isinstance(value, dict) else ()
    return [str(key) for key, each in items if any(map(is_named, _inside(each)))]


def begins(head: bytes) -> bool:
    """Whether these are the first bytes of what `torch.save` writes."""
    return (head.startswith(_ZIP_MAGIC) and b"/data.pkl" in head) or _LEGACY_MAGIC in head[:32]


def read_archive(file: Path, end: int, start: int = 0) -> Contents | None:
    """What one call of `torch.save` wrote between two offsets of a file."""
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), end, access=mmap.ACCESS_READ) as data:
        head = data[start : start + 32]
        try:
            if head.startswith(_ZIP_MAGIC):
                return _zip(file, data, start)
            return _legacy(file, data, start) if _LEGACY_MAGIC in head else None
        except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error, *pickles.DAMAGE) as error:
            raise Invalid(f"is not a whole torch file: {error}") from None


def verify_checksums(file: Path, end: int | None = None, start: int = 0) -> None:
    """Read all of an archive that was listed. `torch.load` would not notice that a byte has changed."""
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), end or 0, access=mmap.ACCESS_READ) as data:
        if data[start : start + 4] != _ZIP_MAGIC:
            return
        for name, (span, expected) in _members(data, start).items():
            opened.seek(span.start)
            checksum = 0
            for at in range(span.start, span.stop, _BLOCK):
                checksum = zlib.crc32(opened.read(min(_BLOCK, span.stop - at)), checksum)
            if expected not in (checksum, 0):  # torch can be told to write none.
                record = name.partition("/")[2] or name
                reason = f"has changed since it was written: its record {record} fails its checksum"
                raise Invalid(reason, Damage.ALTERED)


class _Window(io.RawIOBase):
    """The bytes from `start` on, as a stream of their own.

    `zipfile` counts the offsets of a zip64 archive from the beginning of its stream, so it must not see the
    archives that stand before this one in a DCP file.
    """

    def __init__(self, data: Any, start: int) -> None:
        self._data, self._start, self._position = data, start, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data) - self._start)[whence]
        if position < 0:
            raise OSError("the position is before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        first = self._start + self._position
        read: bytes = self._data[first : None if size < 0 else first + size]
        self._position += len(read)
        return read


def _records(data: Any, start: int) -> dict[str, tuple[slice, int]]:
    """The members of torch's archive, less the folder that they are all in."""
    return {name.partition("/")[2]: member for name, member in _members(data, start).items()}


def _members(data: Any, start: int) -> dict[str, tuple[slice, int]]:
    """Where each one that is not compressed lies in the file, and its checksum."""
    found = {}
    for entry in zipfile.ZipFile(_Window(data, start)).infolist():
        if entry.compress_type == zipfile.ZIP_STORED:
            name_and_padding = struct.unpack_from("<2H", data, start + entry.header_offset + 26)
            first = start + entry.header_offset + 30 + sum(name_and_padding)
            span = slice(first, min(first + entry.file_size, len(data)))
            found[entry.filename] = span, entry.CRC
    return found


def _zip(file: Path, data: Any, start: int) -> Contents | None:
    records = _records(data, start)
    if "data.pkl" not in records:
        return _bundle(file, data) if file.suffix == ".zip" and not start else None
    spans = {name.removeprefix("data/"): span for name, (span, _) in records.items()}
    pickled = data[spans["data.pkl"]]
    is_big_endian = "byteorder" in spans and data[spans["byteorder"]] == b"big"
    if is_big_endian:
        return Contents({}, is_opaque=True, has_checksums=True)
    contents = Decoder(file, spans).contents(pickles.load(io.BytesIO(pickled))[0], len(pickled))
    is_opaque = contents.is_opaque or any(name.startswith("constants/") for name in records)
    return replace(contents, is_opaque=is_opaque, has_checksums=records["data.pkl"][1] != 0)


def _bundle(file: Path, data: Any) -> Contents | None:
    """A zip archive of torch's files, as Stable-Baselines3 writes. Each one's keys begin with its stem."""
    members = {
        str(PurePosixPath(name).with_suffix("")): contents
        for name, (span, _) in _members(data, 0).items()
        if begins(data[span.start : min(span.start + _HEAD, span.stop)])
        and (contents := read_archive(file, span.stop, span.start))
    }

    def joined(part: Callable[[Contents], Any]) -> dict[str, Any]:
        pairs = ((stem, *pair) for stem, contents in members.items() for pair in part(contents).items())
        return {f"{stem}.{key}".rstrip("."): value for stem, key, value in pairs}

    others = frozenset(joined(lambda each: dict.fromkeys(each.others)))
    tensors, values = joined(lambda each: each.tensors), joined(lambda each: each.values)
    return Contents(tensors, others, is_opaque=True, values=values, has_checksums=True) if members else None


def _legacy(file: Path, data: Any, start: int) -> Contents | None:
    """Three pickles of preamble, the object, the storages' keys, and each storage after its length."""
    data.seek(start)
    *_, (value, references), (keys, _) = (pickles.load(data) for _ in range(5))
    dtypes = {
        reference[2]: pickles.dtype_of(reference[1]) for reference in references if reference[0] == "storage"
    }
    if not dtypes.keys() >= set(keys):
        return None
    storages, end = {}, data.tell()
    pickled_bytes = end - start
    for key in keys:
        start = end + 8
        end = start + struct.unpack_from("<Q", data, end)[0] * itemsize(dtypes[key])
        storages[key] = slice(start, min(end, len(data)))
    return Decoder(file, storages).contents(value, pickled_bytes)
