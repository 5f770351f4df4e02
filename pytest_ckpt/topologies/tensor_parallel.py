"""Each layer is cut across the ranks by the model's own plan, alone or inside FSDP2's shards."""

from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import parallelize_module

from pytest_ckpt.compat.transformers_distributed import apply_own_plan
from pytest_ckpt.core.route import Context
from pytest_ckpt.topologies.fsdp import FSDP2, shard_on
from pytest_ckpt.topologies.topology import Topology


def cut_by_plan(model: Any, ctx: Context) -> nn.Module:
    """A transformers model names its styles. Any other gives those of `parallelize_module`."""
    if all(isinstance(style, str) for style in _plan(model).values()):
        apply_own_plan(model, ctx.mesh)
    else:
        parallelize_module(model, ctx.mesh["tp"], _plan(model))
    return shard_on(model, ctx.mesh["shard"]) if ctx.mesh.ndim > 1 else model


def _plan(model: nn.Module) -> dict[str, Any]:
    return getattr(model, "tp_plan", None) or {}


def _has_no_plan(model: nn.Module) -> str | None:
    if _plan(model):
        return None
    return (
        f"{type(model).__name__} has no tensor-parallel plan; give it a tp_plan, or shard it in the route's "
        "wrap with ctx.mesh"
    )


TP = Topology("tp", cut_by_plan, sharding="DTensor", dimensions=("tp",), refuses=_has_no_plan)
FSDP2_TP = Topology(
    "fsdp2-tp",
    cut_by_plan,
    sharding="FSDP2",
    dimensions=("shard", "tp"),
    refuses=lambda model: _has_no_plan(model) or FSDP2.refuses(model),
)
