"""Look inside a wrapped model, without a collective. A new wrapper is one row of `WRAPPERS`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from pytest_ckpt.compat.deepspeed_engine import inside_zero, is_engine, partition_of, placeholders, zero_stage
from pytest_ckpt.state.tensors import local, named_tensors

_HOLDERS = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})
_INFIXES = re.compile(rf"(?<![^.])({'|'.join(_HOLDERS)})\.")


@dataclass(frozen=True)
class Region:
    """Where a rank's piece lies in a tensor of `shape`: its indexes along each dimension.

    A single sequence of indexes counts in the flattened tensor.
    """

    shape: list[int]
    indexes: tuple[Sequence[int], ...]


Piece = tuple[Tensor, Region | None]
Pieces = Iterator[tuple[nn.Module, str, Piece]]


@dataclass(frozen=True)
class Wrapper:
    """`inside` is the attribute that holds the wrapped model, unless the wrapper changes that in place.

    One that shards has `pieces`, which gives each owning module and attribute with this rank's piece.
    """

    matches: Callable[[nn.Module], bool]
    inside: str | None = None
    pieces: Callable[[Any], Pieces] | None = None


def _flat_pieces(module: FullyShardedDataParallel) -> Pieces:
    """FSDP1 keeps a unit's parameters in one flat tensor, of which each rank holds a stretch."""
    flat: Any = module._flat_param
    if flat is None:
        return
    shard = flat.data if flat.shape == flat._sharded_size else flat._local_shard
    pieces: dict[tuple[nn.Module, str], Piece] = {}
    for index, (name, owner, _) in enumerate(flat._param_infos):
        _, offset, size, start, _ = (each or 0 for each in flat._shard_param_infos[index])
        values = shard[offset : offset + size]
        if flat._params and flat._params[index].shape == values.shape:
            values = flat._params[index]  # FSDP copies an assigned `.data` back only in its next forward.
        piece = values if isinstance(values, nn.Parameter) else nn.Parameter(values, False)
        pieces[owner, name] = piece, Region(list(flat._shapes[index]), (range(start, start + size),))
    for name, owner, _, first_name, first_owner, _ in flat._shared_param_infos:
        pieces[owner, name] = pieces[first_owner, first_name]
    yield from ((owner, name, piece) for (owner, name), piece in pieces.items())


def _dtensors(module: nn.Module) -> dict[str, DTensor]:
    tensors = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor)}


def _dtensor_pieces(module: nn.Module) -> Pieces:
    for name, tensor in _dtensors(module).items():
        mesh = tensor.device_mesh
        cuts = zip(mesh.shape, mesh.get_coordinate() or (), tensor.placements, strict=False)
        is_whole = all(cut.is_replicate() for cut in tensor.placements)
        yield module, name, (tensor, None if is_whole else _region(tensor.shape, tuple(cuts)))


@cache
def _region(shape: torch.Size, cuts: tuple[tuple[int, int, Any], ...]) -> Region:
    """Cut each dimension's indexes as the placements cut the tensor, which is right for strided ones too."""
    dims = range(len(shape))
    lines = [torch.arange(shape[dim]).view([-1 if each == dim else 1 for each in dims]) for dim in dims]
    for ranks, rank, placement in cuts:
        if (dim := getattr(placement, "dim", None)) is not None:
            lines[dim] = placement._split_tensor(lines[dim], ranks, with_padding=False)[0][rank]
    return Region(list(shape), tuple(line.flatten().tolist() for line in lines))


def _partitions(module: nn.Module) -> Pieces:
    for name, placeholder in placeholders(module).items():
        values, start = partition_of(placeholder)
        yield module, name, (values, Region(list(placeholder.ds_shape), (range(start, start + len(values)),)))


def _is(*classes: type) -> Callable[[nn.Module], bool]:
    return lambda module: isinstance(module, classes)


WRAPPERS = {
    "compile": Wrapper(lambda module: "_orig_mod" in module._modules, "_orig_mod"),
    "DDP": Wrapper(_is(nn.parallel.DistributedDataParallel, nn.DataParallel), "module"),
    "FSDP1": Wrapper(_is(FullyShardedDataParallel), "module", _flat_pieces),
    "FSDP2": Wrapper(_is(FSDPModule), pieces=_dtensor_pieces),
    "DTensor": Wrapper(lambda module: bool(_dtensors(module)), pieces=_dtensor_pieces),
    "Fabric": Wrapper(lambda module: "_forward_module" in module._modules, "_forward_module"),
    "DeepSpeed": Wrapper(is_engine, "module"),
    # These two leave the parameters whole, and cut the optimizer's copy of them.
    "ZeRO-1": Wrapper(lambda module: zero_stage(module) == 1, pieces=lambda engine: iter(())),
    "ZeRO-2": Wrapper(lambda module: zero_stage(module) == 2, pieces=lambda engine: iter(())),
    "ZeRO-3": Wrapper(lambda module: bool(placeholders(module)), pieces=_partitions),
}


def unwrap(model: nn.Module) -> nn.Module:
    inside = next(
        (wrapper.inside for wrapper in WRAPPERS.values() if wrapper.inside and wrapper.matches(model)), None
    )
    return unwrap(getattr(model, inside)) if inside else model


def is_wrapper(module: nn.Module) -> bool:
    """Whether the module only holds a layer, whose names `clean_name` gives without it."""
    return not _HOLDERS.isdisjoint(module._modules)


def class_of(value: object) -> Any:
    """The class that something was built as. `fully_shard` gives a module one of its own making."""
    bases = type(value).__bases__
    return bases[-1] if FSDPModule in bases else type(value)


def is_from(package: str, value: object) -> bool:
    """By the names of its classes' modules, so that no library is imported for a model that is not its."""
    return any(f"{cls.__module__}.".startswith(f"{package}.") for cls in type(value).__mro__)


def is_compiled(model: nn.Module) -> bool:
    return any("_orig_mod" in module._modules or module._compiled_call_impl for module in model.modules())


def uncompile(model: nn.Module) -> nn.Module:
    """Take `torch.compile`'s wrappers off a model and its layers, as they show in a state dict's names."""
    for name, child in model.named_children():
        model._modules[name] = uncompile(child)
    return model.get_submodule("_orig_mod") if "_orig_mod" in model._modules else model


def clean_name(name: str) -> str:
    """Without what wrappers around the model's layers add to it."""
    return _INFIXES.sub("", name)


def sharded_by(model: nn.Module) -> str | None:
    """The name of the wrapper that shards any part of the model."""
    modules = list(model.modules())
    return next(
        (name for name, each in WRAPPERS.items() if each.pieces and any(map(each.matches, modules))), None
    )


def reshard(model: nn.Module) -> nn.Module:
    """Have FSDP2 drop the whole parameters that it keeps after a forward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return model


def share_of(model: nn.Module) -> dict[str, Piece]:
    """This rank's tensors under the bare model's names. Those that it holds whole have no region."""
    inner = unwrap(reshard(model))
    share: dict[str, Piece] = {
        clean_name(name): (tensor, None)
        for name, tensor in named_tensors(inner).items()
        if not name.endswith("_flat_param")
    }
    prefixes: dict[nn.Module, list[str]] = {}
    for prefix, module in inner.named_modules(remove_duplicate=False):
        prefixes.setdefault(module, []).append(prefix)
    for module in model.modules():
        pieces = next(
            (wrapper.pieces for wrapper in WRAPPERS.values() if wrapper.pieces and wrapper.matches(module)),
            None,
        )
        for owner, name, piece in pieces(module) if pieces else ():
            share |= {clean_name(f"{prefix}.{name}".lstrip(".")): piece for prefix in prefixes.get(owner, ())}
    return share


def bare_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, (tensor, _) in share_of(model).items()}


def held_parameters(model: nn.Module) -> int:
    if zero_stage(model) in (1, 2):
        return sum(flat.numel() for flat in inside_zero(model.optimizer)[1])
    pieces = {
        id(tensor): tensor for tensor, _ in share_of(model).values() if isinstance(tensor, nn.Parameter)
    }
    return sum(local(tensor).numel() for tensor in pieces.values())


def modules_in(value: Any, depth: int = 2) -> list[nn.Module]:
    """The models in what a route's function returned: a module, a Trainer, or a container of them."""
    if isinstance(value, nn.Module):
        return [value]
    if isinstance(getattr(value, "model_wrapped", None), nn.Module):
        return [value.model_wrapped]
    if isinstance(getattr(getattr(value, "strategy", None), "model", None), nn.Module):  # Lightning's.
        return [value.strategy.model]
    if not isinstance(value, tuple | list):
        value = list((value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values())
    return list(dict.fromkeys(found for each in value if depth for found in modules_in(each, depth - 1)))
