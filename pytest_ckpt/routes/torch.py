"""`torch.save` of the whole state dict, and `load_state_dict`."""

from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_state_dict

from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.routes.state import load_progress, save_progress, whole, whole_state


def save_torch(model: nn.Module, path: Path, ctx: Context, zipped: bool = True) -> None:
    state = whole_state(model, ctx)
    if ctx.local_rank == 0:
        torch.save(state, path / "model.pt", _use_new_zipfile_serialization=zipped)
    if ctx.optimizer is not None:
        optimizer_state = get_optimizer_state_dict(model, ctx.optimizer, options=whole(ctx))
        if ctx.local_rank == 0:
            torch.save(optimizer_state, path / "optimizer.pt")
        save_progress(path, ctx)


def load_torch(fresh: nn.Module, path: Path, ctx: Context) -> nn.Module:
    state = torch.load(path / "model.pt", map_location="cpu")
    if ctx.optimizer is None:
        fresh.load_state_dict(state)
        return fresh
    set_state_dict(
        fresh,
        ctx.optimizer,
        model_state_dict=state,
        optim_state_dict=torch.load(path / "optimizer.pt"),
        options=StateDictOptions(full_state_dict=True),
    )
    load_progress(path, ctx)
    return fresh


TORCH = Route(
    "torch", save_torch, load_torch, resumable=True, earlier=[partial(save_torch, zipped=False)], resave=True
)
