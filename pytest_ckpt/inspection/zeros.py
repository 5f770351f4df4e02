"""Find values that were lost and read as zeros, as they do after a power loss or an unfinished download.

Much is rightly zero: a bias, a new LoRA half, a padding row, half of a mask. Such zeros follow the shape of
their tensor. Lost pages follow the file, and begin or end wherever the tensor happens to be.
"""

import bisect
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding, unverified
from pytest_ckpt.formats import Contents, Damage, Folder, Invalid
from pytest_ckpt.formats.readers import Strided, blocks, contiguous, itemsize
from pytest_ckpt.inspection.layout import invalid_files
from pytest_ckpt.inspection.weights import TensorSet, weights_in
from pytest_ckpt.state.tensors import LazyTensor, as_bytes

_SECTOR, _PAGE, _BLOCK = 512, 4096, 1 << 22
_WOULD_SETTLE = "Compare the file with the one that was written, by `python -m pytest_ckpt diff`."


@dataclass(frozen=True)
class _Edge:
    """Where zeros begin or end inside a tensor.

    It `cuts_values` if the zeros take a part of a row that the next row has values in.
    """

    key: str
    row_bytes: int
    is_on_page: bool
    is_in_row: bool
    cuts_values: bool


def no_page_is_zeroed(folder: Folder) -> Iterator[Finding]:
    """Only files without checksums are searched."""
    faults = {}
    for name, contents in folder.contents.items():
        if contents.tensors and not contents.has_checksums:
            lost, doubtful = _search(folder.path / name, contents)
            if lost:
                faults[name] = Invalid(lost, Damage.ALTERED)
            elif doubtful:
                cause = "They are whole rows and whole pages, so they may be meant, or lost."
                yield unverified(f"{name} {doubtful}", _WOULD_SETTLE, names=[name], cause=cause)
    yield from invalid_files(faults)
    damaged = set(map(folder.whole_of, faults))
    for found in weights_in(folder):
        if found.is_model and found.name not in damaged:
            yield from _blank_layers(found)


def _search(file: Path, contents: Contents) -> tuple[str, str]:
    """The first zeros that are certainly lost values, and the first that may be, each in words or empty."""
    stored = {key: reader for key, tensor in contents.tensors.items() if (reader := contiguous(tensor))}
    tensors = sorted((reader.start, key) for key, reader in stored.items() if reader.nbytes)
    size, found = file.stat().st_size, []
    with open(file, "rb") as opened:
        for zeros in _zero_runs(opened, size):
            edges: list[_Edge] = []
            for offset, is_start in ((zeros.start, True), (zeros.stop, False)):
                if index := bisect.bisect(tensors, offset, key=lambda tensor: tensor[0]):
                    key = tensors[index - 1][1]
                    edges += _edge(opened, key, stored[key], offset, is_start)
            found.append((zeros, edges))
    # In a triangular or a sparse tensor, some of the many edges are on a page by chance.
    ragged = {edge.key for _, edges in found for edge in edges if edge.is_in_row and not edge.is_on_page}
    doubtful = ""
    for zeros, edges in found:
        for edge in edges:
            words = f"has only zeros from byte {zeros.start} to {zeros.stop} of {size}, in {edge.key}"
            is_page = edge.is_on_page and edge.key not in ragged
            if (is_page and edge.is_in_row) or (edge.cuts_values and len(zeros) >= 2 * edge.row_bytes):
                return words, ""
            is_all_pages = zeros.stop == size or zeros.stop % _PAGE < 8
            if is_page and is_all_pages and -zeros.start % _PAGE < 8 and len(zeros) >= 2 * edge.row_bytes:
                doubtful = doubtful or words
    return "", doubtful


def _zero_runs(opened: BinaryIO, size: int) -> Iterator[range]:
    """The runs of zero bytes that are as long as a page, or reach the end of the file."""
    is_zero = [np.zeros(1, bool)]
    while block := opened.read(_BLOCK):
        sectors = np.frombuffer(block + bytes(-len(block) % _SECTOR), np.uint64).reshape(-1, _SECTOR // 8)
        is_zero.append(flags := sectors[:, 0] == 0)
        flags[flags] = ~sectors[flags].any(axis=1)
    bounds = np.flatnonzero(np.diff(np.concatenate([*is_zero, is_zero[0]]))).reshape(-1, 2) * _SECTOR
    for start, stop in bounds[
        (bounds[:, 1] - bounds[:, 0] >= _PAGE - _SECTOR) | (bounds[:, 1] >= size)
    ].tolist():
        before, after = _read(opened, max(start - _SECTOR, 0), start), _read(opened, stop, stop + _SECTOR)
        start -= len(before) - len(before.rstrip(b"\0"))
        stop = min(stop, size) + len(after) - len(after.lstrip(b"\0"))
        if stop - start >= (_SECTOR if stop == size else _PAGE):
            yield range(start, stop)


def _read(opened: BinaryIO, start: int, stop: int) -> bytes:
    opened.seek(start)
    return opened.read(stop - start)


def _edge(opened: BinaryIO, key: str, tensor: Strided, offset: int, is_start: bool) -> Iterator[_Edge]:
    """Nothing if the offset lies between two tensors. A value may have zero bytes at either end."""
    size, count = itemsize(tensor.dtype), math.prod(tensor.shape)
    index = -((tensor.start - offset) // size) if is_start else (offset - tensor.start) // size
    if not 0 < index < count:
        return
    is_kernel = len(tensor.shape) > 2 and tensor.shape[-1] < 16
    width = count // tensor.shape[0] if is_kernel else tensor.shape[-1]
    row, column = divmod(index, width)
    cuts_values = False
    if (
        column
        and "float" in tensor.dtype
        and 0 <= (beside := row - 1 if is_start else row + 1) < count // width
    ):
        first = tensor.start + beside * width * size
        values = (
            np.frombuffer(_read(opened, first, first + width * size), np.uint8).reshape(-1, size).any(axis=1)
        )
        across = np.count_nonzero(np.asarray(values)[slice(column, None) if is_start else slice(column)])
        cuts_values = bool(across >= (4 if values.all() else 16))
    at = tensor.start + index * size
    is_on_page = (at if is_start else -at) % _PAGE < size
    yield _Edge(key, width * size, is_on_page, bool(column), cuts_values)


def _blank_layers(found: TensorSet) -> Iterator[Finding]:
    """Matrices that start at zero do so in every layer, and have others between them."""
    matrices = {
        key: tensor
        for key, tensor in found.weights.items()
        if key.endswith("weight") and len(tensor.shape) > 1 and tensor.numel and not tensor.known_digest
    }
    blank = {key for key, tensor in matrices.items() if _is_blank(tensor)}
    filled = {re.sub(r"\d+", "", key, count=1) for key in matrices.keys() - blank}
    # Some adapters, such as OFT, start with nothing but zeros.
    may_be_blank = found.file.name.startswith("adapter_model.") and not any("lora_A" in key for key in blank)
    is_suspect = any(
        blank.issuperset(pair)
        and (any(re.sub(r"\d+", "", key, count=1) in filled for key in pair) or not (filled or may_be_blank))
        for pair in itertools.pairwise(matrices)
    )
    if is_suspect:
        names = [key for key in matrices if key in blank]
        yield unverified(f"{found.name} has only zeros in {listed(names)}", _WOULD_SETTLE, names=names)


def _is_blank(tensor: LazyTensor) -> bool:
    try:
        return not any(as_bytes(block).any() for _, block in blocks(tensor))
    except Invalid:  # The check that reads every value reports it.
        return False
