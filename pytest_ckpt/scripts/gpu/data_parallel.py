"""Stand-ins for the native code by which one process spreads a batch and a model over its GPUs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_ckpt.compat.patches import patch

_NATIVE = "It copies in native code, and gathers the gradient only from a real GPU."
_SCATTER = patch("torch.nn.parallel._functions:Scatter.apply", _NATIVE)
_GATHER = patch("torch.nn.parallel._functions:Gather.apply", _NATIVE)
_REPLICATE = patch("torch.nn.parallel.replicate:_broadcast_coalesced_reshape", _NATIVE)
_MODULE = patch("torch.nn:DataParallel.__init__", "A thread for each GPU would only slow the run down.")


def install(note: Callable[[str], None]) -> None:
    _SCATTER.replace(lambda _: staticmethod(_scatter))
    _GATHER.replace(lambda _: staticmethod(_gather))
    _REPLICATE.replace(lambda _: _replicate)
    _MODULE.with_arguments(functools.partial(_keep_to_one_gpu, note))


def _keep_to_one_gpu(note: Callable[[str], None], given: dict[str, Any]) -> None:
    gpus = list(given.get("device_ids") or range(torch.cuda.device_count()))
    if len(gpus) > 1:
        given["device_ids"] = gpus[:1]
        note(f"DataParallel used one GPU in place of {len(gpus)}")


def _scatter(gpus: Any, sizes: Any, dim: int, tensor: Tensor) -> tuple[Tensor, ...]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(gpus), dim)
    return tuple(chunk.cuda(gpu) for chunk, gpu in zip(chunks, gpus, strict=False))


def _gather(device: Any, dim: int, *tensors: Tensor) -> Tensor:
    return torch.cat([torch.atleast_1d(each).to("cpu" if device == -1 else device) for each in tensors], dim)


def _replicate(tensors: Sequence[Tensor], gpus: Sequence[int], detach: bool = False) -> list[list[Tensor]]:
    """The first GPU's are views, so that only its running statistics last."""
    views = [each.detach() if detach else each.view_as(each) for each in tensors]
    return [[each.cuda(gpu) for each in views] for gpu in gpus] if views else []
