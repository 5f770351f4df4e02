"""`torch.save` of the whole state dict, and `load_state_dict`."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as states

from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.routes.state import load_progress, save_progress, whole, whole_state
from pytest_ckpt.state.wrappers import bare_tensors, clean_name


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
    unused = [each for each in tensors.values() if id(each) not in has_state]
    options = states.StateDictOptions(full_state_dict=True, strict=False)
    states.set_optimizer_state_dict(model, optimizer, saved, options=options)
    for parameter in unused:
        optimizer.state.pop(parameter, None)


TORCH = Route(
    "torch", save_torch, load_torch, resumable=True, earlier=[partial(save_torch, zipped=False)], resave=True
)
