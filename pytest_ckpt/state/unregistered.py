"""Layers in a plain list or dict, which no state dict holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from pytest_ckpt.state.wrappers import clean_name

_DEPTH = 3
MODULES_OWN = frozenset(vars(nn.Module()))
"""The attributes that every module has."""


def unregistered_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The trainable parameters that only a plain container leads to. A frozen helper is hidden on purpose."""
    found = {
        clean_name(name): parameter
        for prefix, module in model.named_modules()
        for attribute, value in vars(module).items()
        if attribute not in MODULES_OWN and isinstance(value, list | tuple | dict | nn.Module)
        for name, parameter in _parameters(value, f"{prefix}.{attribute}".lstrip("."), _DEPTH)
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }
    registered = {id(parameter) for parameter in model.parameters()} if found else ()
    return {name: parameter for name, parameter in found.items() if id(parameter) not in registered}


def holder_of(parameters: Mapping[str, nn.Parameter]) -> nn.Module:
    """A module that holds them under these names, so that they can be filled."""
    module = nn.Module()
    module._parameters.update(parameters)
    return module


def _parameters(value: Any, path: str, depth: int) -> Iterator[tuple[str, nn.Parameter]]:
    if isinstance(value, nn.Parameter):
        yield path, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(path)
    elif depth and isinstance(value, list | tuple | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parameters(each, f"{path}[{key!r}]", depth - 1)
