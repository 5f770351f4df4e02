"""safetensors' `save_model` and `load_model`, which know of tied weights."""

from pathlib import Path

from safetensors.torch import load_model, save_model
from torch import nn

from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.state.wrappers import unwrap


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
