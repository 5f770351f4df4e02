"""`FullyShardedDataParallel`: each unit's parameters are one flat tensor, cut across the ranks."""

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import CustomPolicy

from pytest_ckpt.core.route import Context
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.topologies.units import refusal, units


def shard_flat(model: nn.Module, ctx: Context) -> nn.Module:
    chosen = set(units(model))
    policy = CustomPolicy(lambda module: module in chosen)
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=ctx.device, use_orig_params=True
    )


FSDP1 = Topology("fsdp1", shard_flat, ("shard",), sharding="FSDP1", refuses=refusal)
