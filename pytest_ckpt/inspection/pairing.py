"""Which tensor of one set of weights stands for which of another, and how the two compare block by block."""

import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.formats.readers import Box, block_reader, blocks, boxes, contiguous, itemsize, sizes
from pytest_ckpt.formats.text import load_json
from pytest_ckpt.inspection import progress
from pytest_ckpt.inspection.companions import empty_model_of
from pytest_ckpt.inspection.weights import TensorSet, common_prefixes
from pytest_ckpt.state.tensors import HOLLOW, Difference, LazyTensor, dense, difference, dtype_name

# It is several times as fast as torch.equal, and compares bits rather than values.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t

Tensors = dict[str, LazyTensor]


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


@dataclass(frozen=True)
class Side:
    """Weights, with the config beside them or the live model that they are from."""

    weights: TensorSet
    config: Path | None = None
    live: Any = None


def paired_tensors(
    a: Side, b: Side
) -> tuple[dict[str, tuple[LazyTensor | None, LazyTensor | None]], list[Note]]:
    """Each name with its tensor on either side, and what was allowed for.

    Formats differ in the section that holds the model, in whether they write a tied tensor under all of its
    names, and in whether they hold the state of training at all.
    """
    (ours, our_state), (theirs, their_state) = _split(a.weights, b.weights), _split(b.weights, a.weights)
    if all(_unmatched(ours, theirs)):
        options = (
            (ours, theirs),
            (_as_saved(ours, b.config, a.live), theirs),
            (ours, _as_saved(theirs, a.config, b.live)),
        )
        ours, theirs = min(options, key=lambda option: sum(_unmatched(*option)))
    prefixes = common_prefixes(ours, theirs)
    notes = [
        Note(f"the names in {side.weights.name} were taken without {prefix}")
        for side, prefix in zip((a, b), prefixes, strict=True)
        if prefix
    ]
    (ours, our_rest), (theirs, their_rest) = map(_strip, (ours, theirs), prefixes)
    if tied := [*_aliases(ours, theirs, b.config), *_aliases(theirs, ours, a.config)]:
        notes.append(
            Note(f"taken as tied, since one side has it as a copy of another tensor: {listed(tied)}")
        )
    our_state, their_state = our_state | our_rest, their_state | their_rest
    shared = {key.partition(".")[0] for key in our_state.keys() & their_state.keys()}
    if a.weights.file.suffix == b.weights.file.suffix and prefixes[0] == prefixes[1]:
        shared |= _sections(a.weights) & _sections(b.weights)
    if left := sorted({key.partition(".")[0] for key in our_state | their_state} - shared):
        notes.append(Note(f"not compared, as the two do not hold it alike: {listed(left)}"))
    for tensors, state in ((ours, our_state), (theirs, their_state)):
        tensors |= {key: each for key, each in state.items() if key.partition(".")[0] in shared}
    return {key: (ours.get(key), theirs.get(key)) for key in ours | theirs if key not in tied}, notes


def _unmatched(ours: Tensors, theirs: Tensors) -> tuple[int, int]:
    left, right = (
        _strip(*each)[0].keys() for each in zip((ours, theirs), common_prefixes(ours, theirs), strict=True)
    )
    return len(left - right), len(right - left)


def _sections(weights: TensorSet) -> set[str]:
    return {key.partition(".")[0] for key in (*weights.contents.tensors, *weights.contents.others)}


def _split(own: TensorSet, other: TensorSet) -> tuple[Tensors, Tensors]:
    """The model's tensors, and the rest. Against float32 weights, ZeRO's own float32 copies count."""
    tensors = {key or "tensor": each for key, each in own.contents.tensors.items()}
    tensors |= {name: tensors[kept] for name, kept in own.contents.aliases.items()}
    if masters := own.contents.masters:
        theirs = other.contents.tensors
        prefix, their_prefix = common_prefixes(masters, theirs)
        for key, master in masters.items():
            if (twin := theirs.get(their_prefix + key.removeprefix(prefix))) and twin.dtype == master.dtype:
                tensors[key] = master

    def is_in_model(key: str) -> bool:
        return key in other.contents.tensors and not other.is_training_state(key)

    state = {
        key: each for key, each in tensors.items() if own.is_training_state(key) and not is_in_model(key)
    }
    return {key: each for key, each in tensors.items() if key not in state}, state


def _strip(tensors: Tensors, prefix: str) -> tuple[Tensors, Tensors]:
    """A tensor outside the prefix keeps its name, unless it is in an average that a training file keeps."""
    rest = {
        key: each
        for key, each in tensors.items()
        if prefix and not key.startswith(prefix) and "ema" in key.partition(".")[0].split("_")
    }
    return {key.removeprefix(prefix): each for key, each in tensors.items() if key not in rest}, rest


def _aliases(own: Tensors, other: Tensors, config: Path | None) -> list[str]:
    """The names that only `own` has, for what both have under another name.

    Some formats write a tied tensor twice, so equal values are the sign. Norms and biases that are still
    at their first, constant values are equal by chance, unless their layer's weight is tied too.
    """
    found: list[str] = []
    is_untied = config is not None and load_json(config).get("tie_word_embeddings") is False
    for key in sorted(own.keys() - other.keys(), reverse=True):
        tensor = own[key]
        twins = [
            each
            for name, each in own.items()
            if name in other and (each.dtype, each.shape) == (tensor.dtype, tensor.shape)
        ]
        if tensor.known_digest == HOLLOW or (is_untied and key.endswith("lm_head.weight")):
            continue
        is_telling = f"{key.rpartition('.')[0]}.weight" in found or not is_constant(tensor)
        if any(
            each.read == tensor.read or (is_telling and are_equal(each, tensor))
            for each in twins
            if not each.known_digest
        ):
            found.append(key)
    return found


def _as_saved(own: Tensors, config: Path | None, live: Any) -> Tensors:
    """A state dict as `save_pretrained` writes it, given the config of the other side.

    transformers 5 renames the tensors of some models on the way, and splits fused experts.
    """
    if config is None:
        return own
    from pytest_ckpt.compat.dry_loading import quietly_and_offline

    try:
        with quietly_and_offline():
            model = live if hasattr(live, "config") else empty_model_of(config)
            inside, rest = _strip(own, common_prefixes(own, model.state_dict())[0])
            return dict(_converted(model, inside)) | rest
    except Exception:  # Not a model that can be built here, so the names stand as they are.
        return own


def _converted(model: Any, tensors: Tensors) -> Iterator[tuple[str, LazyTensor]]:
    """Neighbours may be fused into one tensor, so they are converted together, and only when read."""
    from pytest_ckpt.compat.dry_loading import as_saved

    layers: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        layers.setdefault(key.rsplit(".", 2)[0], {})[key] = tensor

    @functools.lru_cache(maxsize=1)
    def read_layer(layer: str) -> dict[str, torch.Tensor]:
        return as_saved(model, {key: each.read() for key, each in layers[layer].items()})

    def read(layer: str, name: str) -> torch.Tensor:
        return read_layer(layer)[name]

    for layer, members in layers.items():
        empty = {
            key: torch.empty(each.shape, dtype=getattr(torch, each.dtype), device="meta")
            for key, each in members.items()
        }
        renamed = {id(each): members[key] for key, each in empty.items()}
        for name, each in as_saved(model, empty).items():
            rearranged = LazyTensor(dtype_name(each), list(each.shape), functools.partial(read, layer, name))
            yield name, renamed.get(id(each), rearranged)
