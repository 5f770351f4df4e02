"""Compare two tensors of one dtype and shape without holding either."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor

from pytest_ckpt.formats.readers import Box, block_reader, blocks, boxes, contiguous, itemsize, sizes
from pytest_ckpt.inspection import progress
from pytest_ckpt.state.bitwise import Difference, difference
from pytest_ckpt.state.tensors import LazyTensor, dense

# It is several times as fast as torch.equal, and compares bits rather than values.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def _same(ours: Tensor, theirs: Tensor) -> bool:
    ours, theirs = dense(ours), dense(theirs)
    return ours.nbytes == theirs.nbytes and not _memcmp(ours.data_ptr(), theirs.data_ptr(), ours.nbytes)


def _differing_blocks(ours: LazyTensor, theirs: LazyTensor) -> Iterator[tuple[Box, Tensor, Tensor]]:
    read_ours, read_theirs = block_reader(ours), block_reader(theirs)
    with _byte_comparer(ours, theirs) as has_same_bytes:
        for box in boxes(ours, theirs):
            count = math.prod(sizes(box))
            progress.advance(count)
            if not has_same_bytes(count * itemsize(ours.dtype)) and not _same(
                *(pair := (read_ours(box), read_theirs(box)))
            ):
                yield box, *pair


@contextmanager
def _byte_comparer(ours: LazyTensor, theirs: LazyTensor) -> Iterator[Callable[[int], bool]]:
    """Says whether the next bytes are known to be equal, in half the time that making tensors takes."""
    first, second = contiguous(ours), contiguous(theirs)
    if not first or not second:
        yield lambda size: False
        return
    buffers: dict[int, tuple[bytearray, bytearray]] = {}

    def has_same_bytes(size: int) -> bool:
        left, right = buffers.get(size) or buffers.setdefault(size, (bytearray(size), bytearray(size)))
        return one.readinto(left) == other.readinto(right) == size and left == right

    with open(first.file, "rb") as one, open(second.file, "rb") as other:
        one.seek(first.start)
        other.seek(second.start)
        yield has_same_bytes


def are_equal(ours: LazyTensor, theirs: LazyTensor) -> bool:
    return next(_differing_blocks(ours, theirs), None) is None


def is_cast(source: LazyTensor, result: LazyTensor) -> bool:
    """Whether casting the first tensor gives the second, bit for bit."""
    read = block_reader(source)
    try:
        return all(_same(read(box).to(block.dtype), block) for box, block in blocks(result))
    except RuntimeError:  # torch has no cast between these two.
        return False


def is_constant(tensor: LazyTensor) -> bool:
    return all(_same(flat[1:], flat[:-1]) for _, block in blocks(tensor) for flat in [block.reshape(-1)])


def describe(name: str, actual: LazyTensor, expected: LazyTensor) -> Difference | None:
    """Add up the differences of the blocks, if there are any. Only a tensor of one block gets a map."""
    count, worst, largest = 0, None, -1.0
    for box, new, old in _differing_blocks(actual, expected):
        found = difference(name, new, old)
        gap = abs(complex(new[tuple(found.index)].item()) - complex(old[tuple(found.index)].item()))
        count, gap = count + found.count, float("inf") if gap != gap else gap
        if gap > largest:
            index = [part.start + at for part, at in zip(box, found.index, strict=True)]
            picture = found.map if found.total == expected.numel else replace(found.map, rows=[])
            worst, largest = replace(found, index=index, map=picture), gap
    return worst and replace(worst, count=count, total=expected.numel)
