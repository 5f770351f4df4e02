"""The routes that write a plain state dict: by `torch.save`, by safetensors and by DCP."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_model, save_model
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from pytest_ckpt.core.declared import Context, Route
from pytest_ckpt.state.wrappers import bare_tensors, clean_name, unwrap


def whole(ctx: Context) -> StateDictOptions:
    """Offloading leaves the state on rank 0 alone."""
    return StateDictOptions(full_state_dict=True, cpu_offload=ctx.nodes == 1)


def whole_state(model: nn.Module, ctx: Context) -> dict[str, Any]:
    """The gathered state dict, on the first rank of each node. Every rank must call this."""
    return get_model_state_dict(model, options=whole(ctx)) if dist.is_initialized() else model.state_dict()


def save_progress(path: Path, ctx: Context) -> None:
    """This rank's scheduler and random state."""
    torch.save((ctx.scheduler.state_dict(), random_state(ctx)), path / f"progress-{ctx.rank}.pt")


def load_progress(path: Path, ctx: Context) -> None:
    """A rank that the saving run did not have starts from rank 0's."""
    own = path / f"progress-{ctx.rank}.pt"
    scheduler, generators = torch.load(own if own.exists() else path / "progress-0.pt")
    ctx.scheduler.load_state_dict(scheduler)
    restore_random_state(generators)


def random_state(ctx: Context) -> dict[str, Any]:
    """As data that `torch.load` accepts."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if ctx.device.type == "cuda" else None,
    }


def restore_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"])


def save_torch(model: nn.Module, path: Path, ctx: Context, zipped: bool = True) -> None:
    state = whole_state(model, ctx)
    if ctx.local_rank == 0:
        torch.save(state, path / "model.pt", _use_new_zipfile_serialization=zipped)
    if ctx.optimizer is not None:
        optimizer_state = states.get_optimizer_state_dict(model, ctx.optimizer, options=whole(ctx))
        if ctx.local_rank == 0:
            torch.save(optimizer_state, path / "optimizer.pt")
        save_progress(path, ctx)


def load_torch(fresh: nn.Module, path: Path, ctx: Context) -> nn.Module:
    state = torch.load(path / "model.pt", map_location="cpu")
    if ctx.optimizer is None:
        fresh.load_state_dict(_without_wrappers(state))
        return fresh
    states.set_model_state_dict(fresh, state, options=states.StateDictOptions(full_state_dict=True))
    _load_optimizer(fresh, ctx.optimizer, torch.load(path / "optimizer.pt"))
    load_progress(path, ctx)
    return fresh


def _without_wrappers(state: dict[str, Any]) -> dict[str, Any]:
    """A stored golden of a compiled model has the wrapper in its names."""
    cleaned = {clean_name(name): value for name, value in state.items()}
    return state if cleaned.keys() == state.keys() else cleaned  # Only the original has the layers' versions.


def _load_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """A parameter that has never had a gradient has no state. torch refuses that, or makes some up."""
    tensors = bare_tensors(model)
    has_state = {id(tensors[name]) for name in saved["state"] if name in tensors}
    unused = [tensor for tensor in tensors.values() if id(tensor) not in has_state]
    options = states.StateDictOptions(full_state_dict=True, strict=False)
    states.set_optimizer_state_dict(model, optimizer, saved, options=options)
    for parameter in unused:
        optimizer.state.pop(parameter, None)


TORCH = Route(
    "torch", save_torch, load_torch, resumable=True, earlier=[partial(save_torch, zipped=False)], resave=True
)


def save_safetensors(model: nn.Module, path: Path, ctx: Context) -> None:
    if ctx.rank == 0:
        save_model(unwrap(model), str(path / "model.safetensors"))


def load_safetensors(fresh: nn.Module, path: Path) -> nn.Module:
    load_model(unwrap(fresh), path / "model.safetensors")
    return fresh


# `save_model` reads the model itself, so it cannot be handed a gathered state.
SAFETENSORS = Route(
    "safetensors", save_safetensors, load_safetensors, topologies=["single", "ddp"], resave=True
)


def dcp_state(model: nn.Module, ctx: Context) -> dict[str, Any]:
    state: dict[str, Any] = {"model": states.get_model_state_dict(model)}
    if ctx.optimizer is not None:
        state["optimizer"] = states.get_optimizer_state_dict(model, ctx.optimizer)
    return state


def save_dcp(model: nn.Module, path: Path, ctx: Context, files_per_rank: int = 1) -> None:
    writer = dcp.FileSystemWriter(path, thread_count=files_per_rank)
    dcp.save(dcp_state(model, ctx), storage_writer=writer)
    if ctx.optimizer is not None:
        save_progress(path, ctx)


def save_dcp_async(model: nn.Module, path: Path, ctx: Context) -> Any:
    """The writing thread gets a group of its own, or its collectives would pair with those of training."""
    group = dist.new_group(backend="gloo") if dist.is_initialized() else None
    if ctx.optimizer is not None:
        save_progress(path, ctx)
    return dcp.async_save(dcp_state(model, ctx), checkpoint_id=path, process_group=group)


def load_dcp(fresh: nn.Module, path: Path, ctx: Context) -> nn.Module:
    state = dcp_state(fresh, ctx)
    # The default planner takes the checkpoint for one of torch 2.3 on a rank that holds no row of a tensor.
    dcp.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(flatten_sharded_tensors=False))
    states.set_model_state_dict(fresh, state["model"])
    if ctx.optimizer is not None:
        states.set_optimizer_state_dict(fresh, ctx.optimizer, state["optimizer"])
        load_progress(path, ctx)
    return fresh


DCP = Route(
    "dcp",
    save_dcp,
    load_dcp,
    sharded_load="reshard",
    resumable=True,
    earlier=[partial(save_dcp, files_per_rank=2)],
    resave=True,
)
DCP_ASYNC = Route("dcp-async", save_dcp_async, load_dcp, sharded_load="reshard", resumable=True)
