"""The values that a float tensor is filled with.

Most elements are as tame as a new model's, so that the outputs stay finite and depend on every layer. A few
are planted, so that even a small tensor has what real weights have and a careless save loses:

- The first is subnormal. It shows a save that flushes small values, adds an offset or narrows the dtype.
- Another is negative, large and odd. It shows one that takes `abs`, clips or drops the last bit.
- The last has that one's mantissa inverted, so that each bit is set somewhere and clear somewhere.

Channel 0 is all but silent, as each vector's first element and each matrix's first row are small. A matrix's
outliers read that channel, and so do not drown the others.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

OUTLIER = 32.0
"""An outlier's size is between this and twice this."""

_SILENCE = 1 / 1024
_CHUNK = 1 << 16  # How many elements are drawn at once.


@dataclass(frozen=True, eq=False)
class Role:
    """What a tensor does in the forward pass. Without `bounds`, it is drawn for a gain near one.

    `size` is the power of two that stands in for `OUTLIER` where the tensor gets none. `signs` are those of
    the outliers, of which only a matrix has room for a second.
    """

    bounds: tuple[float, float] | None
    size: float
    signs: tuple[int, ...] = (-1,)
    subnormal: bool = True


VARIANCE = Role((0.5, 1.5), size=2.0, signs=(1,))
DIVISOR = Role((0.5, 1.5), size=2.0, signs=(1,), subnormal=False)
OFFSET = Role((-0.1, 0.1), size=0.125)
SCALE = Role((0.5, 1.5), size=1.0)
LOGARITHMS = Role(None, size=0.5)
MATRIX = Role(None, size=0.5, signs=(-1, 1))
TABLE = Role(None, size=0.5, signs=(-1, 1))  # No row is silent: a norm would blow up that token's gradient.


def role_of(name: str, tensor: Tensor, *, is_embedding: bool) -> Role:
    """A guess from the name and shape. Where it is wrong and the model minds, the tensor gets a fallback."""
    leaf = name.rpartition(".")[2]
    if name.endswith(("std", "vocoder.scale")):
        return DIVISOR
    if name.endswith(("var", "variance")):
        return VARIANCE
    if "bias" in leaf or leaf.endswith("mean"):
        return OFFSET
    if sum(size > 1 for size in tensor.shape) <= 1:
        return SCALE
    return LOGARITHMS if "log" in leaf.split("_") else TABLE if is_embedding else MATRIX


def mixes_channels(role: Role, tensor: Tensor) -> bool:
    """Whether it has a silent channel to read, and others to write. A depthwise filter has not."""
    return role in (MATRIX, TABLE) and min(tensor.shape[:2]) > 1


def draw(tensor: Tensor, role: Role, generator: np.random.Generator, planted: dict[int, float]) -> None:
    """Write tame values, and the `planted` ones at their flat indices.

    They are drawn in float64, as a draw in the tensor's own dtype leaves low bits clear.
    """
    row, start = math.prod(tensor.shape[1:]), 0
    gain = 1 / math.sqrt(max(row, 1))
    silent = row if planted and role is MATRIX and len(tensor) > 1 else 0
    for piece in _pieces(tensor):
        drawn = generator.uniform(*role.bounds or (-gain, gain), piece.numel())
        drawn[: max(silent - start, 0)] *= _SILENCE
        for index, value in planted.items():
            if start <= index < start + drawn.size:
                drawn[index - start] = value
        piece.copy_(torch.from_numpy(drawn.reshape(piece.shape)))
        start += drawn.size


def hard_values(
    tensor: Tensor, role: Role, generator: np.random.Generator, *, seed: int, outlier: bool
) -> dict[int, float]:
    """What to plant, by flat index. Two seeds in a row never give the same subnormal."""
    count, (steps, smallest) = tensor.numel(), _grid(tensor.dtype)
    if count == 0 or steps == 1:  # A dtype of bare exponents has neither sign nor mantissa.
        return {}
    mantissa = int(generator.random() * steps) | 1
    odd, inverted = 1 + mantissa / steps, 1 + (steps - 1 - mantissa) / steps
    if count == 1:  # It cannot be both tiny and large, and as either it would drown a whole layer.
        return {0: role.signs[0] * odd / 2 ** int(generator.integers(2, 5))}
    places = range(0, count, count // len(tensor))[1:] if mixes_channels(role, tensor) else [1]
    large = odd * (OUTLIER if outlier else role.size)
    planted = {count - 1: inverted * role.size / 2}
    planted |= {place: sign * large for place, sign in zip(places, role.signs, strict=False)}
    if role.subnormal:
        planted[0] = smallest * (3 if seed % 2 else 1)
    return planted


@cache
def _grid(dtype: torch.dtype) -> tuple[int, float]:
    """How many mantissas the dtype has, and its smallest subnormal."""
    info = torch.finfo(dtype)
    steps = 4 if "e5m2" in str(dtype) else round(1 / info.eps)  # `eps` is wrong for float8_e5m2fnuz.
    return steps, info.smallest_normal / steps


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor in order, each of `_CHUNK` elements at most."""
    if tensor.numel() <= _CHUNK:
        yield tensor
    elif rows := _CHUNK * len(tensor) // tensor.numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _pieces(row)
