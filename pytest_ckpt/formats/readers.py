"""What a file format promises, and how a tensor is read: whole, or in blocks whatever its size."""

import enum
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from pytest_ckpt.state.tensors import LazyTensor, buffer, dense

Box = tuple[slice, ...]

_CACHED, _LARGE = 1 << 20, 1 << 24  # Bytes in a block: within the processor's cache, or worth many seeks.
_MOST_UNBACKED = 1 << 31


class Damage(enum.Enum):
    """The ways in which a file goes wrong. Each has a cause and a fix of its own."""

    CUT = "cut off, or never finished"
    ALTERED = "whole, but with other bytes than were written"
    LOST = "not there"
    STALE = "left from an earlier save"
    DANGLING = "a link to nothing"
    NOT_PULLED = "a Git LFS pointer"


class Invalid(Exception):
    """The file claims a format that it does not keep. The text reads on after the file's name."""

    def __init__(self, reason: str, damage: Damage = Damage.CUT) -> None:
        super().__init__(reason)
        self.damage = damage


@dataclass(frozen=True)
class Contents:
    """A file's tensors by dotted key, and the keys of its other values.

    `is_opaque` says that the file also holds objects that could hide tensors. `values` has those of the
    `others` that are plain data, and the plain attributes of the rest. `masters` has the float32 copies that
    a format keeps of weights in half precision. `aliases` has the tied names that were left out, each with
    the key that was kept. A file that `holds_module` has a whole pickled one, with all of its attributes.
    `parts` are the other files, relative to this one's folder, that hold a tensor each on its behalf.
    `empty` has those of the `others` that are empty dicts, each with the layers whose state dict it is.
    """

    tensors: dict[str, LazyTensor]
    others: frozenset[str] = frozenset()
    is_opaque: bool = False
    values: dict[str, Any] = field(default_factory=dict)
    masters: dict[str, LazyTensor] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    holds_module: bool = False
    has_checksums: bool = False
    parts: frozenset[str] = frozenset()
    empty: dict[str, frozenset[str]] = field(default_factory=dict)


class Format(Protocol):
    def __call__(self, file: Path, /) -> Contents | None:
        """List a file without reading its tensors. Return None for another format's, or raise `Invalid`."""


def itemsize(dtype: str) -> int:
    return int(getattr(torch, dtype.split()[0]).itemsize)


def check_shape(shape: Sequence[int], stored_bytes: int) -> None:
    """An expanded or a sparse tensor has more elements than bytes, but not without limit."""
    if not all(type(size) is int and 0 <= size < 1 << 48 for size in shape) or len(shape) > 64:
        raise ValueError("a tensor has an impossible shape")
    if math.prod(filter(None, shape)) > _MOST_UNBACKED + stored_bytes:
        raise ValueError(f"a tensor claims the shape {list(shape)} with {stored_bytes} bytes of data")


@dataclass(frozen=True)
class Reader(ABC):
    """The `read` of a `LazyTensor` that can also read a part."""

    dtype: str
    shape: list[int]

    @abstractmethod
    def block(self, box: Box) -> Tensor:
        """The values within a slice of each dimension."""

    def __call__(self) -> Tensor:
        return self.block(tuple(slice(0, size) for size in self.shape))

    def lazy(self) -> LazyTensor:
        return LazyTensor(self.dtype, self.shape, self)

    def empty(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, self.dtype), device="cpu")


@dataclass(frozen=True)
class Strided(Reader):
    """A tensor whose first element is at byte `start` of a file."""

    file: Path
    start: int
    strides: list[int]

    @property
    def nbytes(self) -> int:
        return _extent(self.shape, self.strides) * itemsize(self.dtype)

    def block(self, box: Box) -> Tensor:
        shape, size = sizes(box), itemsize(self.dtype)
        extent = _extent(shape, self.strides)
        if extent > max(2 * math.prod(shape), _LARGE // size):  # Mostly gaps, as in a transposed tensor.
            axis = max(range(len(box)), key=lambda each: (shape[each] - 1) * self.strides[each])
            middle = box[axis].start + shape[axis] // 2
            halves = slice(box[axis].start, middle), slice(middle, box[axis].stop)
            return torch.cat(
                [self.block((*box[:axis], half, *box[axis + 1 :])).clone() for half in halves], axis
            )
        flat = self.empty([extent])
        with open(self.file, "rb") as opened:
            opened.seek(self.start + _first(box, self.strides) * size)
            if opened.readinto(buffer(flat)) < flat.nbytes:
                raise Invalid("was cut off after it was listed")
        return flat.as_strided(shape, self.strides)


@dataclass(frozen=True)
class Joined(Reader):
    """A tensor whose elements, in order, are runs of flat tensors. They are cast to `dtype`."""

    runs: list[tuple[Reader, range]]

    def block(self, box: Box) -> Tensor:
        shape, strides = sizes(box), row_major(self.shape)
        flat, position = self.empty([_extent(shape, strides)]), -_first(box, strides)
        for source, run in self.runs:
            if wanted := run[max(-position, 0) : max(len(flat) - position, 0)]:
                at = max(position, 0)
                flat[at : at + len(wanted)] = source.block((slice(wanted.start, wanted.stop),))
            position += len(run)
        return flat.as_strided(shape, strides)


def blocks(tensor: LazyTensor) -> Iterator[tuple[Box, Tensor]]:
    """The values, a block at a time, in the order of the elements."""
    read = block_reader(tensor)
    return ((box, read(box)) for box in boxes(tensor))


def boxes(*tensors: LazyTensor) -> Iterator[Box]:
    """Blocks that suit all of these tensors, which have one dtype and shape."""
    shape = tensors[0].shape
    if 0 in shape:
        return
    most = (_CACHED if all(map(contiguous, tensors)) else _LARGE) // itemsize(tensors[0].dtype)
    steps = [min(max(most // stride, 1), size) for size, stride in zip(shape, row_major(shape), strict=True)]
    for corner in itertools.product(*map(range, itertools.repeat(0), shape, steps)):
        yield tuple(
            slice(at, min(at + step, size)) for at, step, size in zip(corner, steps, shape, strict=True)
        )


def contiguous(tensor: LazyTensor) -> Strided | None:
    """The reader of a tensor that is one run of bytes in a file."""
    read = tensor.read
    return read if isinstance(read, Strided) and read.strides == row_major(read.shape) else None


def block_reader(tensor: LazyTensor) -> Callable[[Box], Tensor]:
    if isinstance(tensor.read, Reader):
        return tensor.read.block
    try:
        return partial(Tensor.__getitem__, dense(tensor.read()))
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise Invalid(f"holds a {tensor.dtype} tensor whose parts do not fit: {error}") from None


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def sizes(box: Box) -> list[int]:
    return [each.stop - each.start for each in box]


def _first(box: Box, strides: list[int]) -> int:
    return sum(each.start * stride for each, stride in zip(box, strides, strict=True))


def _extent(shape: list[int], strides: list[int]) -> int:
    """The elements from the first to the last, gaps included."""
    return (
        0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    )
