"""Look inside a wrapped model: find it, count its shards, and put it together again."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from pytest_ckpt.compat.torch_fsdp import clean_name
from pytest_ckpt.state.tensors import local, named_tensors


def unwrap(model: nn.Module) -> nn.Module:
    while isinstance(model, DistributedDataParallel | FullyShardedDataParallel):
        model = model.module
    return model


def modules_in(value: Any, depth: int = 2) -> list[nn.Module]:
    """The models in what a route's function returned: a module, a Trainer, or a container of them."""
    if isinstance(value, nn.Module):
        return [value]
    if isinstance(getattr(value, "model_wrapped", None), nn.Module):
        return [value.model_wrapped]
    if not isinstance(value, tuple | list):
        value = list((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values())
    return list(dict.fromkeys(found for each in value if depth for found in modules_in(each, depth - 1)))


def live_model(handle: Any, built: nn.Module) -> nn.Module:
    """The outermost wrapper in what `wrap` returned. Wrappers change a model in place, so else `built`."""
    found = modules_in(handle)
    return next((module for module in found if built in set(module.modules())), found[0] if found else built)


def settle(model: nn.Module) -> nn.Module:
    """Have FSDP2 drop the whole parameters that it keeps after a forward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return model


def local_size(model: nn.Module) -> int:
    return sum(local(parameter).numel() for parameter in settle(model).parameters())


def gather(model: nn.Module) -> dict[str, Tensor]:
    """Whole copies of a sharded model's tensors, tied as they are. Every rank must call this."""
    has_flat = any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
    summoned = FullyShardedDataParallel.summon_full_params(model, writeback=False)
    whole: dict[int, Tensor] = {}
    with summoned if has_flat else contextlib.nullcontext(), torch.no_grad():
        tensors = named_tensors(unwrap(settle(model)))
        for tensor in tensors.values():
            if id(tensor) not in whole:
                copy = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()
                whole[id(tensor)] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
        return {clean_name(name): whole[id(tensor)] for name, tensor in tensors.items()}
