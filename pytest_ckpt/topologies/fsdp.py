"""Fully sharded data parallelism and tensor parallelism, alone or together.

FSDP1 makes one flat tensor of each unit's parameters, and cuts it across the ranks. FSDP2 makes a DTensor
of each parameter, cut by rows. HSDP keeps several copies of those shards.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor.parallel import parallelize_module

from pytest_ckpt.compat.accelerate import embeddings
from pytest_ckpt.compat.transformers import apply_own_plan
from pytest_ckpt.core.declared import Context
from pytest_ckpt.state.tensors import dtype_name
from pytest_ckpt.topologies.topology import Topology


def units(model: nn.Module) -> list[nn.Module]:
    """The layers. One that shares a parameter with the rest of the model stays in the root unit."""
    declared = {
        name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()
    }

    def layers(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_layer = type(child).__name__ in declared if declared else isinstance(parent, nn.ModuleList)
            if is_layer and type(child).forward is not nn.Module.forward:
                yield child
            else:
                yield from layers(child)

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [
        layer for layer in layers(model) if (own := uses(layer)) and all(everywhere[k] == own[k] for k in own)
    ]


def unit_classes(model: nn.Module) -> list[str]:
    """The same for Accelerate, which goes by class, and which shards the embeddings itself."""
    apart = set(embeddings(model))
    chosen = [unit for unit in units(model) if apart.isdisjoint(unit.modules())]
    others = {type(module) for module in set(model.modules()) - set(chosen)}
    return sorted({type(unit).__name__ for unit in chosen if type(unit) not in others})


def _both_refuse(model: nn.Module) -> str | None:
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if parameter.dim() == 0:
            return f"FSDP refuses the scalar parameter {name}"
    return None if parameters else "FSDP has nothing to shard in a model without parameters"


def shard_flat(model: nn.Module, ctx: Context) -> nn.Module:
    chosen = set(units(model))
    policy = CustomPolicy(lambda module: module in chosen)
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=ctx.device, use_orig_params=True
    )


def _fsdp1_refuses(model: nn.Module) -> str | None:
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
    return _both_refuse(model)


FSDP1 = Topology("fsdp1", shard_flat, ("shard",), sharding="FSDP1", refuses=_fsdp1_refuses)


def shard_by_rows(model: nn.Module, ctx: Context) -> nn.Module:
    return shard_on(model, ctx.mesh)


def shard_on(model: nn.Module, mesh: DeviceMesh) -> nn.Module:
    for unit in (*units(model), model):
        fully_shard(unit, mesh=mesh)
    return model


def _fsdp2_refuses(model: nn.Module) -> str | None:
    if isinstance(model, nn.ModuleList | nn.ModuleDict) and type(model).forward is nn.Module.forward:
        return f"FSDP2 refuses a {type(model).__name__}, which has no forward"
    for name, parameter in model.named_parameters():
        if not parameter.is_contiguous():
            return f"FSDP2 refuses the non-contiguous parameter {name}"
    return _both_refuse(model)


FSDP2 = Topology("fsdp2", shard_by_rows, ("shard",), sharding="FSDP2", refuses=_fsdp2_refuses)
HSDP = Topology("hsdp", shard_by_rows, ("replicate", "shard"), sharding="FSDP2", refuses=_fsdp2_refuses)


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
