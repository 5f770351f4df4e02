"""`FullyShardedDataParallel`: each unit's parameters are one flat tensor, cut across the ranks."""

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import CustomPolicy

from pytest_ckpt.core.route import Context
from pytest_ckpt.state.tensors import dtype_name
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.topologies.units import refusal, units


def shard_flat(model: nn.Module, ctx: Context) -> nn.Module:
    chosen = set(units(model))
    policy = CustomPolicy(lambda module: module in chosen)
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=ctx.device, use_orig_params=True
    )


def _refuses(model: nn.Module) -> str | None:
    """The parameters of one unit become one tensor, and so need one dtype."""
    layers = [dict(unit.named_parameters()) for unit in units(model)]
    taken = {id(parameter) for layer in layers for parameter in layer.values()}
    root = {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in taken}
    for unit in (*layers, root):
        dtypes = sorted({dtype_name(parameter) for parameter in unit.values()})
        if len(dtypes) > 1:
            return f"FSDP1 refuses a layer whose parameters are {' and '.join(dtypes)}"
        if not all(parameter.is_floating_point() for parameter in unit.values()):
            return f"FSDP1 refuses parameters of {dtypes[0]}"
    return refusal(model)


FSDP1 = Topology("fsdp1", shard_flat, ("shard",), sharding="FSDP1", refuses=_refuses)
