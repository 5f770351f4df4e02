"""How two tensors differ. `inspect` and `diff` use this too, so it imports no model library."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pytest_ckpt.core.result import DiffMap
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor, as_bytes, dense

_MAP_ROWS, _MAP_COLUMNS = 32, 64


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
