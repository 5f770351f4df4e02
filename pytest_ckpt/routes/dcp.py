"""`torch.distributed.checkpoint`: every rank writes its own shards."""

from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states

from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.routes.state import load_progress, save_progress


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
