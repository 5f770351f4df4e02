"""Tensors, drawn as bit patterns so that every value can occur."""

import math
from collections.abc import Sequence

import torch
from hypothesis import strategies as st
from torch import Tensor

from pytest_ckpt.core.errors import choose

# Hypothesis shrinks towards the first of each.
_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128),
    *(
        torch.int64,
        torch.int32,
        torch.int16,
        torch.int8,
        torch.uint8,
        torch.uint16,
        torch.uint32,
        torch.uint64,
    ),
    *(torch.bool, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.float8_e8m0fnu, torch.complex32),
)
VIEWS = ("contiguous", "transposed", "strided", "offset", "conjugate", "overlapping", "expanded")

Dtypes = torch.dtype | st.SearchStrategy[torch.dtype] | None


def dtypes() -> st.SearchStrategy[torch.dtype]:
    """Every dtype of torch whose elements are whole bytes and stand for themselves, so no quantized one."""
    return st.sampled_from(_DTYPES)


@st.composite
def tensors(
    draw: st.DrawFn,
    dtype: Dtypes = None,
    shape: Sequence[int] | st.SearchStrategy[Sequence[int]] | None = None,
    views: Sequence[str] = VIEWS,
) -> Tensor:
    """Tensors with NaN payloads, signed zeros, infinities and subnormals; empty and scalar ones too.

    Args:
        dtype: One dtype, or a strategy for it. By default `dtypes()`.
        shape: One shape, or a strategy for it. By default up to three dimensions of up to four.
        views: How it may lie in memory: `contiguous`, `transposed`, `strided`, `offset`, `conjugate`,
            and `overlapping` or `expanded`, in which elements share memory.
    """
    kind = dtype if isinstance(dtype, torch.dtype) else draw(dtypes() if dtype is None else dtype)
    sizes = st.lists(st.sampled_from([1, 2, 3, 4, 0]), max_size=3) if shape is None else shape
    size = tuple(draw(sizes) if isinstance(sizes, st.SearchStrategy) else sizes)
    suitable = [
        name
        for name in (choose("view", each, VIEWS) for each in views)
        if name != "conjugate" or kind.is_complex
    ]
    view = draw(st.sampled_from(suitable or ["contiguous"]))

    dense = [math.prod(max(each, 1) for each in size[index + 1 :]) for index in range(len(size))]
    strides = {
        "transposed": [math.prod(max(each, 1) for each in size[:index]) for index in range(len(size))],
        "strided": [2 * each for each in dense],
        "overlapping": [1] * len(size),
        "expanded": [0, *dense[1:]][: len(size)],
    }.get(view, dense)
    offset = int(view == "offset")
    span = (
        0
        if 0 in size
        else 1 + sum((length - 1) * stride for length, stride in zip(size, strides, strict=True))
    )
    tensor = draw(_storage(kind, offset + span)).as_strided(size, strides, offset)
    return tensor.conj() if view == "conjugate" else tensor


@st.composite
def _storage(draw: st.DrawFn, dtype: torch.dtype, count: int) -> Tensor:
    parts = 2 if dtype.is_complex else 1
    width = dtype.itemsize // parts
    sign = 1 << (8 * width - 1)
    # As floats: -0.0, the least subnormal, NaNs with a full and a sparse payload, and the infinities.
    notable = [sign, 1, sign - 1, 2 * sign - 2]
    if width > 1 and (dtype.is_floating_point or dtype.is_complex):
        infinity = int.from_bytes(
            torch.tensor([math.inf], dtype=dtype.to_real()).view(torch.uint8).numpy(), "little"
        )
        notable += [infinity, infinity | sign, infinity | 1]
    patterns = (
        st.integers(0, 1) if dtype == torch.bool else st.integers(0, 2 * sign - 1) | st.sampled_from(notable)
    )
    values = draw(st.lists(patterns, min_size=count * parts, max_size=count * parts))
    data = list(b"".join(value.to_bytes(width, "little") for value in values))
    return torch.tensor(data, dtype=torch.uint8).view(dtype) if data else torch.empty(0, dtype=dtype)
