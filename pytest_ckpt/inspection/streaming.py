"""Compare two tensors of one dtype and shape without holding either."""

import ctypes
from dataclasses import replace

from torch import Tensor

from pytest_ckpt.formats.readers import blocks
from pytest_ckpt.inspection.progress import Progress
from pytest_ckpt.state.bitwise import Difference, difference
from pytest_ckpt.state.tensors import LazyTensor, dense

# It is several times as fast as torch.equal, and compares bits rather than values.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def _same(ours: Tensor, theirs: Tensor) -> bool:
    ours, theirs = dense(ours), dense(theirs)
    return ours.nbytes == theirs.nbytes and not _memcmp(ours.data_ptr(), theirs.data_ptr(), ours.nbytes)


def are_equal(ours: LazyTensor, theirs: LazyTensor, progress: Progress | None = None) -> bool:
    progress, left = progress or Progress(), ours.numel
    for _, pair in blocks(ours, theirs):
        if not _same(*pair):
            progress.advance(left)
            return False
        progress.advance(pair[0].numel())
        left -= pair[0].numel()
    return True


def is_constant(tensor: LazyTensor) -> bool:
    return all(_same(flat[1:], flat[:-1]) for _, (block,) in blocks(tensor) for flat in [block.reshape(-1)])


def describe(name: str, actual: LazyTensor, expected: LazyTensor) -> Difference:
    """Add up the differences of the blocks. Only a tensor of one block gets a map."""
    count, worst, largest = 0, None, -1.0
    for box, (new, old) in blocks(actual, expected):
        if _same(new, old):
            continue
        found = difference(name, new, old)
        gap = abs(complex(new[tuple(found.index)].item()) - complex(old[tuple(found.index)].item()))
        count, gap = count + found.count, float("inf") if gap != gap else gap
        if gap > largest:
            index = [part.start + at for part, at in zip(box, found.index, strict=True)]
            picture = found.map if found.total == expected.numel else replace(found.map, rows=[])
            worst, largest = replace(found, index=index, map=picture), gap
    assert worst is not None
    return replace(worst, count=count, total=expected.numel)
