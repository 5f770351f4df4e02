"""Layers in a plain list or dict, which no state dict holds."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from pytest_ckpt.state.wrappers import clean_name

_DEPTH = 3
_OWN = frozenset(vars(nn.Module()))


def unregistered_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that only a plain container leads to."""
    registered = {id(parameter) for parameter in model.parameters()}
    return {
        clean_name(name): parameter
        for prefix, module in model.named_modules()
        for attribute, value in vars(module).items()
        if attribute not in _OWN and isinstance(value, list | tuple | dict)
        for name, parameter in _parameters(value, f"{prefix}.{attribute}".lstrip("."), _DEPTH)
        if id(parameter) not in registered and not nn.parameter.is_lazy(parameter)
    }


def _parameters(value: Any, path: str, depth: int) -> Iterator[tuple[str, nn.Parameter]]:
    if isinstance(value, nn.Parameter):
        yield path, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(path)
    elif depth and isinstance(value, list | tuple | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parameters(each, f"{path}[{key!r}]", depth - 1)
