"""The built-in routes. A new one is one file and one entry here."""

from dataclasses import replace

from pytest_ckpt.routes.accelerate import ACCELERATE, ACCELERATE_SHARDED
from pytest_ckpt.routes.dcp import DCP
from pytest_ckpt.routes.peft import PEFT
from pytest_ckpt.routes.pretrained import PRETRAINED, PRETRAINED_SHARDED
from pytest_ckpt.routes.safetensors import SAFETENSORS
from pytest_ckpt.routes.torch import TORCH
from pytest_ckpt.routes.trainer import TRAINER, TRAINER_SHARDED

ROUTES = {
    route.name: route
    for route in (
        *(PRETRAINED, PRETRAINED_SHARDED, SAFETENSORS, TORCH, DCP),
        *(TRAINER, TRAINER_SHARDED, ACCELERATE, ACCELERATE_SHARDED, PEFT),
    )
}
# Only `save_pretrained` takes a bundle. Every other route needs a single module.
ROUTES |= {
    name: replace(route, needs=(*route.needs, "state_dict"))
    for name, route in ROUTES.items()
    if route not in (PRETRAINED, PRETRAINED_SHARDED)
}

# The routes that run when none is named, with their topologies.
DEFAULTS = {
    "pretrained": ("single", "fsdp1", "fsdp2"),
    "pretrained-sharded": ("single",),
    "safetensors": ("single",),
    "torch": ("single",),
    "dcp": ("fsdp2",),
}
