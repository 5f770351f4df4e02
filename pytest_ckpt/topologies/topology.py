"""What a topology is, and those in which each process has the whole model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from pytest_ckpt.core.declared import Context
from pytest_ckpt.state.containers import Bundle


@dataclass(frozen=True)
class Topology:
    """`sharding` names the wrapper that it shards by. `refuses` says why a model cannot be wrapped.

    `dimensions` names those of its mesh, and `extra` the optional package that it needs.
    """

    name: str
    wrap: Callable[[nn.Module, Context], nn.Module]
    dimensions: tuple[str, ...] = ()
    sharding: str | None = None
    refuses: Callable[[nn.Module], str | None] = lambda model: None
    extra: str | None = None

    @property
    def distributed(self) -> bool:
        return bool(self.dimensions)

    @property
    def row(self) -> int:
        """How many ranks the second dimension has, if there is one. The first takes the rest."""
        return 2 if len(self.dimensions) > 1 else 1

    def obstacle(self, model: nn.Module) -> str | None:
        """Why nothing of the model can be wrapped. A bundle's modules are wrapped one by one."""
        if not isinstance(model, Bundle):
            return self.refuses(model)
        reasons = [self.obstacle(module) for module in model.children()]
        return reasons[0] if all(reasons) else None

    def mesh(self, device: str, world_size: int) -> DeviceMesh | None:
        row = min(self.row, world_size)
        shape = (world_size // row, row)[: len(self.dimensions)]
        return init_device_mesh(device, shape, mesh_dim_names=self.dimensions) if shape else None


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
