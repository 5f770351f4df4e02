"""Put a model on a GPU as it is."""

import torch
from torch import Tensor, nn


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
        for tensor in {id(each): each for each in tensors}.values():
            view = torch.empty(0, dtype=tensor.dtype, device=device)
            view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
            view = view.conj() if tensor.is_conj() else view
            tensor.data = torch._neg_view(view) if tensor.is_neg() else view
    return model.to(device)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and is_dense and tensor.numel() > 0
