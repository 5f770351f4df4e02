"""The built-in routes. A new one is one file and one entry here."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from pytest_ckpt.core.declared import Route
from pytest_ckpt.core.errors import choose
from pytest_ckpt.routes.accelerate import ACCELERATE, ACCELERATE_SHARDED, TRAINER, TRAINER_SHARDED
from pytest_ckpt.routes.deepspeed import DEEPSPEED
from pytest_ckpt.routes.lightning import LIGHTNING
from pytest_ckpt.routes.peft import PEFT
from pytest_ckpt.routes.pretrained import PRETRAINED, PRETRAINED_SHARDED
from pytest_ckpt.routes.state_dicts import DCP, DCP_ASYNC, SAFETENSORS, TORCH
from pytest_ckpt.state.containers import as_module, map_modules
from pytest_ckpt.state.wrappers import is_compiled, uncompile, unwrap
from pytest_ckpt.topologies import BASIC, TOPOLOGIES

ROUTES = {
    route.name: route
    for route in (
        *(PRETRAINED, PRETRAINED_SHARDED, SAFETENSORS, TORCH, DCP),
        *(TRAINER, TRAINER_SHARDED, ACCELERATE, ACCELERATE_SHARDED, PEFT),
        *(DCP_ASYNC, DEEPSPEED, LIGHTNING),
    )
}


def _prepare_uncompiled(prepare: Callable[[Any], Any] | None, built: Any) -> Any:
    """`torch.compile`'s wrappers show in a state dict's names, so a sound save is given the model inside."""
    model = map_modules(built, uncompile) if is_compiled(as_module(built)) else built
    prepared = prepare(model) if prepare else None
    return model if prepared is None else prepared


# For a golden that was written through those wrappers.
WITH_WRAPPERS = dict(ROUTES)
ROUTES |= {
    name: replace(route, prepare=partial(_prepare_uncompiled, route.prepare))
    for name, route in ROUTES.items()
    if route is not SAFETENSORS  # It unwraps the model itself, and its goldens have a compiled layer's names.
}
# Every route but these three needs a single module, and skips a bundle.
ROUTES |= {
    name: replace(route, needs=(*route.needs, "state_dict"))
    for name, route in ROUTES.items()
    if name not in (PRETRAINED.name, PRETRAINED_SHARDED.name, PEFT.name)
}

# The routes that run when none is named, with their topologies.
DEFAULTS = {
    "pretrained": ("single", "fsdp1", "fsdp2"),
    "pretrained-sharded": ("single",),
    "safetensors": ("single",),
    "torch": ("single",),
    "dcp": ("fsdp2",),
}

# The optional package that a route needs.
EXTRAS = {"deepspeed": "deepspeed", "lightning": "lightning"}

_MESHES, _ZERO = ("tp", "hsdp", "fsdp2-tp"), ("zero2", "zero3")
# The topologies beyond the basic ones that a route runs on when they are asked for.
_FURTHER = {
    **dict.fromkeys(("pretrained", "torch", "dcp", "dcp-async"), _MESHES),
    **dict.fromkeys(("trainer", "accelerate"), _ZERO),
}


def topologies_of(route: Route) -> list[str]:
    """Those that `all` stands for."""
    kind = f"topology (in route {route.name!r})"
    listed = [choose(kind, name, [*TOPOLOGIES, "all"]) for name in route.topologies or ["all"]]
    names = [name for each in listed for name in (BASIC if each == "all" else [each])]
    return list(dict.fromkeys([*names, *_FURTHER.get(route.name, ())]))


def unmet_need(route: Route, built: object) -> str | None:
    """Why a model or a bundle does not suit the route, by the route's `needs`."""
    inner = unwrap(built) if isinstance(built, nn.Module) else built
    for name in route.needs:
        if not any(inspect.getattr_static(value, name, None) for value in (built, inner)):
            return f"route {route.name} needs {name}, which {type(inner).__name__} lacks"
    return None
