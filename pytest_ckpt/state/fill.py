"""Give every tensor values of its own, so that one that is dropped or swapped cannot compare equal."""

import math
import random
import zlib
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from pytest_ckpt.compat.transformers_models import unsaved_names
from pytest_ckpt.state.kinds import local
from pytest_ckpt.state.tensors import digest, transient_names

_SMALL = 8  # A tensor with no more elements than this may equal another by chance, in a narrow dtype.


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@torch.no_grad()
def fill(model: nn.Module, seed: int, avoid: Collection[str] = ()) -> None:
    """Fill the float tensors that a checkpoint must hold, in place. None gets a digest in `avoid`."""
    generator = torch.Generator()
    taken = set(avoid)
    for name, tensor in _saved_tensors(model):
        if not _is_float(tensor):
            continue
        generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        for _ in range(100):
            _draw(tensor, *_range(name, tensor), generator)
            if not 0 < tensor.numel() <= _SMALL:
                break
            if (drawn := digest(tensor)) not in taken:
                taken.add(drawn)
                break


@torch.no_grad()
def disturb_integers(model: nn.Module) -> None:
    """For a model to load into: a counter or mask that the load does not restore must show too."""
    for _, tensor in _saved_tensors(model):
        if not _is_float(tensor) and not tensor.is_quantized:
            target = _writable(tensor)
            target.copy_(target.to(torch.int64) ^ 1)


@torch.no_grad()
def nudge(model: nn.Module) -> None:
    """Change every float element by itself, so that shards change exactly as the whole model does."""
    seen = set()
    for _, tensor in _saved_tensors(model):
        target = _writable(local(tensor))
        if _is_float(target) and target.itemsize > 1 and target.data_ptr() not in seen:
            seen.add(target.data_ptr())
            target.mul_(0.5).add_(0.015625)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _saved_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    transient, unsaved = transient_names(model), unsaved_names(model)
    every = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    seen = {id(tensor) for name, tensor in every if name in unsaved and not tensor.requires_grad}
    for name, tensor in every:
        if name not in transient and id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def _range(name: str, tensor: Tensor) -> tuple[float, float]:
    """Bounds that keep a forward pass finite: scales and variances positive, matrices near unit gain."""
    if "bias" in name.rpartition(".")[2] or name.endswith("mean"):
        return -0.1, 0.1
    if sum(size > 1 for size in tensor.shape) <= 1:
        return 0.5, 1.5
    bound = 1 / math.sqrt(max(tensor.numel() // max(tensor.shape[0], 1), 1))
    return (0.5, 1.5) if name.endswith(("var", "variance", "std")) else (-bound, bound)


def _writable(tensor: Tensor) -> Tensor:
    """A view that can be written to: a sparse tensor's values, or one copy of an expanded dimension."""
    if tensor.layout != torch.strided:
        return tensor._values() if tensor.is_sparse else tensor.values()
    if 0 in tensor.stride():
        return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]
    return tensor


def _draw(tensor: Tensor, low: float, high: float, generator: torch.Generator) -> None:
    target = _writable(tensor)
    if target.is_cpu and target.is_contiguous() and target.is_floating_point() and target.itemsize > 1:
        target.uniform_(low, high, generator=generator)
    else:
        wide = torch.complex128 if target.is_complex() else torch.float64
        target.copy_(torch.empty(target.shape, dtype=wide).uniform_(low, high, generator=generator))
