"""What a file format promises, and a tensor that lies in a file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from pytest_ckpt.state.tensors import LazyTensor, buffer


class Invalid(Exception):
    """The file claims a format that it does not keep. The text reads on after the file's name."""


@dataclass(frozen=True)
class Contents:
    """A file's tensors by dotted key, and the keys of its other values.

    `is_opaque` says that the file also holds objects that could hide tensors.
    """

    tensors: dict[str, LazyTensor]
    others: frozenset[str] = frozenset()
    is_opaque: bool = False


class Format(Protocol):
    def __call__(self, file: Path, /) -> Contents | None:
        """List a file without reading its values. Return None for another format's, or raise `Invalid`."""


@dataclass(frozen=True)
class Region:
    """Reads a tensor whose first element is at byte `start` of a file. Without `strides` it is contiguous."""

    file: Path
    start: int
    dtype: str
    shape: list[int]
    strides: list[int] | None = None

    @property
    def nbytes(self) -> int:
        """The distance from the first element to the end of the last."""
        count = 1
        for axis, size in enumerate(self.shape):
            count = count + (size - 1) * self.strides[axis] if self.strides else count * size
        return 0 if 0 in self.shape else count * int(getattr(torch, self.dtype).itemsize)

    def __call__(self) -> torch.Tensor:
        dtype = getattr(torch, self.dtype)
        flat = torch.empty(self.nbytes // dtype.itemsize, dtype=dtype, device="cpu")
        with open(self.file, "rb") as opened:
            opened.seek(self.start)
            if opened.readinto(buffer(flat)) < flat.nbytes:
                raise Invalid("was cut off after it was listed")
        return flat.as_strided(self.shape, self.strides) if self.strides else flat.view(self.shape)

    def lazy(self) -> LazyTensor:
        return LazyTensor(self.dtype, self.shape, self)
