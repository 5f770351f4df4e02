"""An optimizer's state under its parameters' names, so that it can be compared across layouts."""

from typing import Any

import torch
from torch import nn

from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.state.kinds import local
from pytest_ckpt.state.state import State, lazily
from pytest_ckpt.state.wrappers import share_of


def read_optimizer(model: nn.Module, optimizer: Any) -> tuple[State, frozenset[str]]:
    """This rank's share, as `parameter.key`, and the trained parameters of which the rank holds any part."""
    pieces = {tensor: (name, region) for name, (tensor, region) in sorted(share_of(model).items())}
    tensors, regions, held = {}, {}, set()
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if not local(parameter).numel():
            continue
        if parameter not in pieces:
            raise CannotRun("FSDP1 hides which parameter it is of, on one rank or without use_orig_params")
        name, region = pieces[parameter]
        held.add(name)
        for key, value in optimizer.state.get(parameter, {}).items():
            tensors[f"{name}.{key}"] = value = value if torch.is_tensor(value) else torch.tensor(value)
            if region and value.dim() and local(value).shape == local(parameter).shape:
                regions[f"{name}.{key}"] = region
    rates = {
        f"param_groups[{index}].lr": float(each["lr"]) for index, each in enumerate(optimizer.param_groups)
    }
    return State(lazily(tensors), settings=rates, regions=regions), frozenset(held)
