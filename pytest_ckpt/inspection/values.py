"""Judge the tensors by themselves: their names, their sizes, every byte, and pages that read as zeros.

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
import torch

from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Caution, Finding, unverified
from pytest_ckpt.formats import Contents, Damage, Folder, Invalid
from pytest_ckpt.formats.dcp import Chunked
from pytest_ckpt.formats.readers import Strided, blocks, contiguous, itemsize
from pytest_ckpt.formats.torch_save import verify_checksums
from pytest_ckpt.inspection import progress
from pytest_ckpt.inspection.layout import consolidation, invalid_files
from pytest_ckpt.inspection.weights import MOMENT, STANDARD, TensorSet, weights_in
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor, as_bytes

_WRAPPED = (
    "The state dict came from the wrapped model, so the plain model finds none of these names.",
    "Save get_model_state_dict(model), from torch.distributed.checkpoint.state_dict, which strips wrappers.",
)
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_CONTAINERS = ("state_dict.", "model_state_dict.", "model.", "")
_NEVER_INFINITE = re.compile(r"(weight|running_mean|running_var)$")

_SECTOR, _PAGE, _BLOCK = 512, 4096, 1 << 22
_WOULD_SETTLE = "Compare the file with the one that was written, by `python -m pytest_ckpt diff`."


def wrapper_in(weights: TensorSet, key: str) -> str | None:
    """What a wrapper has added to a key. `module.` may be a user's own name, unless every key has it."""
    if infix := _WRAPPER.search(key):
        return infix[0]
    for container in () if weights.is_zero else _CONTAINERS:
        if key.startswith(f"{container}module."):
            keys = (*weights.contents.tensors, *weights.contents.others)
            inside = (each.removeprefix(container) for each in keys if each.startswith(container))
            return "module." if all(each.startswith("module.") for each in inside) else None
    return None


def tensors_are_plain(folder: Folder) -> Iterator[Finding | Caution]:
    """No name has a wrapper's prefix. A file that holds the optimizer too is for the wrapped model."""
    for found in (found for found in weights_in(folder) if found.is_model):
        if wrapped := {key: prefix for key in found.weights if (prefix := wrapper_in(found, key))}:
            key, prefix = next(iter(wrapped.items()))
            message = f"{key} in {found.name} has the wrapper's prefix {prefix}{more(len(wrapped) - 1)}"
            finding = Finding("tensor-unexpected", list(wrapped), message, *_WRAPPED)
            yield Caution(finding) if found.has_optimizer else finding


def tensors_have_values(folder: Folder) -> Iterator[Finding]:
    """No tensor is a placeholder for values that were elsewhere."""
    sets = weights_in(folder)
    for found in (found for found in sets if found.is_model):
        if hollow := [key for key, tensor in found.weights.items() if tensor.known_digest == HOLLOW]:
            message = f"{hollow[0]} in {found.name} has no values{more(len(hollow) - 1)}"
            yield Finding("tensor-missing", hollow, message, "It was saved from the meta device.")
        if empty := [
            key for key, tensor in found.weights.items() if tensor.shape == [0] and key.endswith("weight")
        ]:
            message = f"{empty[0]} in {found.name} has no elements{more(len(empty) - 1)}"
            cause = "ZeRO-3 and FSDP leave this where state is not gathered."
            commands = (consolidation(other) for other in sets if other.home == found.home)
            fix = next(
                (f"Run `{command}` in the checkpoint's folder." for command in commands if command), ""
            )
            yield Finding("shape-changed", empty, message, cause, fix)


def values_are_finite(folder: Folder) -> Iterator[Finding]:
    """Read every weight and every moment of an optimizer, and verify every checksum."""
    to_read = [
        (found, key, tensor)
        for found in weights_in(folder)
        for key, tensor in found.contents.tensors.items()
        if (MOMENT.search(key) or (key in found.weights and not _is_score(found, key)))
        and tensor.known_digest != HOLLOW
    ]
    faults, lines = dict[str, Invalid](), dict[str, str]()
    progress.expect(f"reading {folder.path.name}", (tensor for _, _, tensor in to_read))
    for weights, key, tensor in to_read:
        try:
            if weights.name not in faults and (text := _not_finite(key, tensor)):
                lines.setdefault(key, f"{key} in {weights.name}: {text}")
        except Invalid as error:
            faults[weights.name] = error
    for name, contents in folder.contents.items():
        try:
            if contents.has_checksums:
                verify_checksums(folder.path / name)
            for reader in (
                tensor.read for tensor in contents.tensors.values() if isinstance(tensor.read, Chunked)
            ):
                for _, record in reader.chunks:
                    record.verify()
        except Invalid as error:
            faults[name] = error
    yield from invalid_files(faults)
    if lines:
        yield Finding("not-finite", list(lines), next(iter(lines.values())) + more(len(lines) - 1))


def _is_score(found: TensorSet, key: str) -> bool:
    """One number that stands beside a state dict, or in a file without one, is not a weight."""
    if found.weights[key].numel != 1:
        return False
    is_nested = bool(found.contents.others) or any(
        name.startswith(_CONTAINERS[:-1]) for name in found.weights
    )
    return not found.is_model or ("." not in key and is_nested and not STANDARD.fullmatch(found.file.name))


def _not_finite(key: str, tensor: LazyTensor) -> str:
    nans = infinite = positive = 0
    first = None
    for box, block in blocks(tensor):
        progress.advance(block.numel())
        if not (block.is_floating_point() or block.is_complex()) or "float4" in tensor.dtype:
            continue
        block = (
            block.to(torch.promote_types(torch.float32, block.dtype))
            if "float8" not in tensor.dtype
            else block.float()
        )
        if block.sum().isfinite() or not (wrong := ~block.isfinite()).any():
            continue
        nans += int(block.isnan().sum())
        infinite += int((block.isinf() & ~block.isnan()).sum())
        positive += int(block.real.isposinf().sum())
        if first is None:
            where = torch.unravel_index(wrong.reshape(-1).byte().argmax(), block.shape or (1,))
            first = [part.start + int(at) for part, at in zip(box, where, strict=False)]
    if infinite and not nans and _may_be_meant(key, tensor, infinite, positive):
        return ""
    counts = " and ".join(
        f"{count} {what}" for count, what in ((nans, "NaN"), (infinite, "infinite")) if count
    )
    return counts and f"{counts} of {tensor.numel} elements, the first at {first}"


def _may_be_meant(key: str, tensor: LazyTensor, infinite: int, positive: int) -> bool:
    """Minus infinity is the logarithm of zero, as in a mask. Plus infinity is a bound.

    A bound fills its tensor, as a best score or an observer's minimum does, or it ends a sorted list.
    """
    if _NEVER_INFINITE.search(key) or MOMENT.search(key) or (positive and key.endswith("bias")):
        return False
    if not positive or positive == infinite == tensor.numel:
        return True
    if len(tensor.shape) != 1 or "complex" in tensor.dtype:
        return False
    values = tensor.read().double()
    return bool((values[1:] >= values[:-1]).all())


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
