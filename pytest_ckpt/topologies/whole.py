"""A whole model in one process or on every rank, and its move to a GPU."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ckpt.core.route import Context
from pytest_ckpt.topologies.topology import Topology


def leave_whole(model: nn.Module, ctx: Context) -> nn.Module:
    return model


SINGLE = Topology("single", leave_whole)


def replicate(model: nn.Module, ctx: Context) -> nn.Module:
    return DistributedDataParallel(model, find_unused_parameters=True)


def _nothing_to_train(model: nn.Module) -> str | None:
    trains = any(parameter.requires_grad for parameter in model.parameters())
    return None if trains else "DDP refuses a model with nothing to train"


DDP = Topology("ddp", replicate, ("replicate",), refuses=_nothing_to_train)


def move(model: nn.Module, device: torch.device) -> nn.Module:
    """`model.to(device)`, which alone would part a view from its base, and a shared buffer from itself."""
    if device.type == "cpu":
        return model
    by_storage: dict[int, list[Tensor]] = {}
    for _, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        if _is_plain(tensor):
            by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)
    for tensors in (each for each in by_storage.values() if len(each) > 1):
        storage = tensors[0].untyped_storage().to(device=device)
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            view = torch.empty(0, dtype=tensor.dtype, device=device)
            view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            view = view.conj() if tensor.is_conj() else view
            tensor.data = torch._neg_view(view) if tensor.is_neg() else view
    return model.to(device)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and is_dense and tensor.numel() > 0
