"""Give every tensor values of its own, so that one that is dropped or swapped cannot compare equal.

Most elements are as tame as a new model's, so that the outputs stay finite and depend on every layer. A few
are planted, so that even a small tensor has what real weights have and a careless save loses:

- The first is subnormal. It shows a save that flushes small values, adds an offset or narrows the dtype.
- Another is negative, large and odd. It shows one that takes `abs`, clips or drops the last bit.
- The last has that one's mantissa inverted, so that each bit is set somewhere and clear somewhere.

Channel 0 is all but silent, as each vector's first element and each matrix's first row are small. A matrix's
outliers read that channel, and so do not drown the others.
"""

import enum
import math
import random
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils import _pytree

from pytest_ckpt.compat.transformers import unsaved_names
from pytest_ckpt.state.settings import differing_settings, settings_in
from pytest_ckpt.state.tensors import (
    as_bytes,
    digest,
    extra_state,
    flattened,
    kind_of,
    local,
    transient_names,
)
from pytest_ckpt.state.wrappers import clean_name

OUTLIER = 32.0
"""An outlier's size is between this and twice this."""

_SILENCE = 1 / 1024
_CHUNK = 1 << 16  # How many elements are drawn at once.

_SMALL = 8  # A tensor with no more elements than this may equal another by chance, in a narrow dtype.
_FEW = 12  # A model of so few tensors can have an outlier in each, and outputs that are worth comparing.
_COUNTS = range(2**24 + 1, 2**24 + 9)  # The first is the least that float32 cannot hold.
# Layers whose weights have the input channels first. `Conv1D` is GPT-2's linear layer.
_TRANSPOSED = ("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Conv1D")
# Models take the exponential of these: a speech model's number of frames, which an outlier would make exhaust
# memory, and the product of differential attention's lambdas.
_EXPONENTS = re.compile(r"dur(ation)?_?(pred|proj)|lambda_[qk]", re.IGNORECASE)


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


class Fallback(enum.Enum):
    """What a tensor gets if the model cannot compute with its usual values. The most telling is first."""

    TAME = "got only tame values"
    SCALED = "got only a multiple of the values that it was built with"
    BUILT = "kept the values that it was built with"


Fallbacks = Mapping[str, Fallback]


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@torch.no_grad()
def fill(
    model: nn.Module, seed: int, avoid: Collection[str] = (), fallbacks: Fallbacks | None = None
) -> None:
    """Fill the float tensors that a checkpoint must hold, in place. None gets a digest in `avoid`.

    The values depend on the seed and on the model's names and shapes, so every rank gets the same.
    """
    tensors, taken = filled_tensors(model), set(avoid)
    layers = list(model.modules())
    tables, transposed = _matrices_of(layers, "Embedding"), _matrices_of(layers, _TRANSPOSED)
    roles = {name: role_of(name, each, is_embedding=id(each) in tables) for name, each in tensors.items()}
    outliers = _with_outliers(tensors, roles)
    for name, tensor in tensors.items():
        generator = np.random.default_rng(zlib.crc32(f"{seed} {name}".encode()))
        fallback, role = (fallbacks or {}).get(name), roles[name]
        if fallback is Fallback.SCALED:
            _writable(tensor).mul_(generator.uniform(0.5, 0.9))
        if fallback in (Fallback.SCALED, Fallback.BUILT) and digest(tensor) not in avoid:
            continue
        target = _real_view(_writable(tensor))
        if id(tensor) in transposed:
            target = target.transpose(0, 1)
        for _ in range(100):
            hard = hard_values(target, role, generator, seed=seed, outlier=name in outliers)
            draw(target, role, generator, {} if fallback else hard)
            if not 0 < tensor.numel() <= _SMALL:
                break
            if (drawn := digest(tensor)) not in taken:
                taken.add(drawn)
                break
    _derive_buffers(model)


def counters(model: nn.Module) -> dict[str, Tensor]:
    """The single integers that start at zero. Any other integer may be an index, and stays as built."""
    return {
        name: tensor
        for name, tensor in _saved_tensors(model)
        if type(tensor) is Tensor and tensor.dtype in (torch.int32, torch.int64) and not tensor.is_meta
        if tensor.numel() == 1 and tensor.item() in (0, *_COUNTS)
    }


def fill_counters(model: nn.Module, fallbacks: Fallbacks) -> None:
    """Not for a model that trains, which counts by itself and may use a counter as a place in a queue."""
    for name, tensor in counters(model).items():
        tensor.fill_({None: _COUNTS[0], Fallback.TAME: 2}.get(fallbacks.get(name), 0))


def _derive_buffers(model: nn.Module) -> None:
    """A hook that computes non-persistent buffers after a load has to see the new values too."""
    for module in model.modules():
        for hook in module._load_state_dict_post_hooks.values() if module._non_persistent_buffers_set else ():
            hook(module, _IncompatibleKeys([], []))


def find_fallbacks(
    names: Sequence[str], not_finite: Callable[[Fallbacks], Set[str] | None]
) -> dict[str, Fallback]:
    """Fallbacks for as few of the named tensors as halving finds.

    `not_finite` runs the model with some fallbacks, and names its results that are not finite, or is None if
    it raises. What the model does with tame values too, and as it was built, is not held against the fill.
    """
    starts = [dict.fromkeys(names, each) for each in (Fallback.TAME, Fallback.BUILT)]
    ran = [(found, start) for start in starts if (found := not_finite(start)) is not None]
    if not names or not ran:
        return {}
    allowed, chosen = min(ran, key=lambda pair: len(pair[0]))

    def works(fallbacks: Fallbacks) -> bool:
        return (found := not_finite(fallbacks)) is not None and found <= allowed

    def improve(group: Sequence[str]) -> None:
        nonlocal chosen
        others = {name: each for name, each in chosen.items() if name not in group}
        if works(others):
            chosen = others
        elif len(group) > 1:
            improve(group[: len(group) // 2])
            improve(group[len(group) // 2 :])
        else:
            better = ({**chosen, group[0]: each} for each in Fallback)
            chosen = next(each for each in better if each == chosen or works(each))

    improve(names)
    return chosen


def filled_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in _saved_tensors(model)
        if _is_float(tensor) and not _is_made_of_others(tensor)
    }


@torch.no_grad()
def disturb_integers(model: nn.Module) -> None:
    """For a model to load into: a counter or mask that the load does not restore must show too."""
    for name, tensor in _saved_tensors(model):
        if _is_made_of_others(tensor):
            for inner in map(_writable, flattened({name: tensor}).values()):
                inner.copy_((as_bytes(inner) ^ 1).view(inner.dtype).view(inner.shape))
        elif not _is_float(tensor) and not tensor.is_quantized:
            target = _writable(tensor)
            target.copy_(target.to(torch.int64) ^ 1)


def disturb_extra_state(model: nn.Module, left_out: Collection[str]) -> list[str]:
    """For a model to load into: change the numbers in each module's extra state, if the module lets us.

    Returns the names of those that `set_extra_state` took and did not keep.
    """

    def changed(value: object) -> object:
        is_counter = type(value) in (int, float) or (isinstance(value, Tensor) and value.itemsize > 1)
        return value + 1 if is_counter else value  # type: ignore[operator]

    ignored: list[str] = []
    for name, state in extra_state(model).items():
        owner, _, attribute = name.rpartition(".")
        if attribute == "_extra_state" and name not in left_out:
            with suppress(Exception):
                module, other = model.get_submodule(owner), _pytree.tree_map(changed, state)
                before, offered = dict(settings_in(name, state)), dict(settings_in(name, other))
                module.set_extra_state(other)
                taken = differing_settings(dict(settings_in(name, module.get_extra_state())), before)
                ignored += (each for each in differing_settings(offered, before) if each not in taken)
        elif name not in left_out:
            with suppress(Exception):
                _disturb_packed(model.get_submodule(owner), *state)
    return ignored


def _disturb_packed(module: Any, weight: Tensor, bias: Tensor | None) -> None:
    """The layers of `torch.ao.quantization` keep these in no parameter or buffer."""
    module.set_weight_bias(weight.clone().copy_(-weight.dequantize()), None if bias is None else bias + 1)


@torch.no_grad()
def nudge(model: nn.Module, fallbacks: Fallbacks | None = None) -> None:
    """Change every float element by itself, so that shards change exactly as the whole model does.

    A tensor that could only be scaled is scaled again, and one that had to stay as built stays so.
    """
    seen = set()
    for name, tensor in flattened(dict(_saved_tensors(model))).items():
        target, fallback = _writable(tensor), (fallbacks or {}).get(clean_name(name))
        if _is_float(target) and target.itemsize > 1 and target.data_ptr() not in seen:
            seen.add(target.data_ptr())
            if fallback is not Fallback.BUILT:
                target.mul_(0.5)
            if fallback in (None, Fallback.TAME):
                target.add_(0.015625)
    for tensor in counters(model).values():
        tensor.add_(tensor.item() in _COUNTS)
    _derive_buffers(model)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_made_of_others(tensor: Tensor) -> bool:
    """Only its class knows which inner values go together, so a source keeps those that it was built with."""
    return kind_of(local(tensor)).parts is not None


def _saved_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    transient, unsaved = transient_names(model), unsaved_names(model)
    every = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    seen = {id(tensor) for name, tensor in every if name in unsaved and not tensor.requires_grad}
    for name, tensor in every:
        if name not in transient and id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def _with_outliers(tensors: Mapping[str, Tensor], roles: Mapping[str, Role]) -> set[str]:
    """The tensors that get an outlier.

    One in a matrix does no harm. Neither does one in a norm without a bias, unless the gradients have to fit
    float16. Others add up from layer to layer, until the outputs no longer depend on the inputs. So in a deep
    model only the last tensor of each such kind gets one: the last bias, say.
    """
    harmless, kinds = set(), defaultdict(list)
    for name, tensor in tensors.items():
        if _EXPONENTS.search(name):
            continue
        role, leaf = roles[name], name.rpartition(".")[2]
        is_bare_norm = role is SCALE and leaf == "weight" and f"{name[:-6]}bias" not in tensors
        if (is_bare_norm and tensor.dtype != torch.float16) or mixes_channels(role, tensor):
            harmless.add(name)
        elif tensor.numel() > 1 or tensor.is_complex():
            kinds[role, leaf].append(name)
    return harmless.union(*(names if len(tensors) <= _FEW else names[-1:] for names in kinds.values()))


def _matrices_of(layers: Iterable[nn.Module], kinds: str | tuple[str, ...]) -> set[int]:
    """The ids of the weights of those layers whose class has a name that ends so."""
    chosen = (layer for layer in layers if type(layer).__name__.endswith(kinds))
    return {id(tensor) for layer in chosen for tensor in layer.parameters() if tensor.dim() > 1}


def _writable(tensor: Tensor) -> Tensor:
    """A view that can be written to: a sparse tensor's values, or one copy of an expanded dimension."""
    if tensor.layout != torch.strided:
        return tensor._values() if tensor.is_sparse else tensor.values()
    if 0 in tensor.stride():
        return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]
    return tensor


def _real_view(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of floats. That of a conjugate view is of the memory beneath it."""
    return (
        torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor) if tensor.is_complex() else tensor
    )
