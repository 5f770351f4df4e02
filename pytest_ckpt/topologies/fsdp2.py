"""`fully_shard`: each parameter is a DTensor, cut by rows across the ranks."""

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pytest_ckpt.core.route import Context
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.topologies.units import refusal, units


def shard_by_rows(model: nn.Module, ctx: Context) -> nn.Module:
    mesh = init_device_mesh(ctx.device.type, (ctx.world_size,))
    for unit in (*units(model), model):
        fully_shard(unit, mesh=mesh)
    return model


def _refuses(model: nn.Module) -> str | None:
    for name, parameter in model.named_parameters():
        if not parameter.is_contiguous():
            return f"FSDP2 refuses the non-contiguous parameter {name}"
    return refusal(model)


FSDP2 = Topology("fsdp2", shard_by_rows, sharding="FSDP2", refuses=_refuses)
