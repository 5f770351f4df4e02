"""`fully_shard`: each parameter is a DTensor, cut by rows. HSDP keeps several copies of the shards."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from pytest_ckpt.core.route import Context
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.topologies.units import refusal, units


def shard_by_rows(model: nn.Module, ctx: Context) -> nn.Module:
    return shard_on(model, ctx.mesh)


def shard_on(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    for unit in (*units(model), model):
        fully_shard(unit, mesh=mesh)
    return model


def _refuses(model: nn.Module) -> str | None:
    if isinstance(model, nn.ModuleList | nn.ModuleDict) and type(model).forward is nn.Module.forward:
        return f"FSDP2 refuses a {type(model).__name__}, which has no forward"
    for name, parameter in model.named_parameters():
        if not parameter.is_contiguous():
            return f"FSDP2 refuses the non-contiguous parameter {name}"
    return refusal(model)


FSDP2 = Topology("fsdp2", shard_by_rows, ("shard",), sharding="FSDP2", refuses=_refuses)
HSDP = Topology("hsdp", shard_by_rows, ("replicate", "shard"), sharding="FSDP2", refuses=_refuses)
