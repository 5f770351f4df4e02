"""Layers and tensors in a plain container or object, which no state dict holds."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ckpt.state.wrappers import clean_name
from pytest_ckpt.workers.pickling import is_library_file

_DEPTH = 3
MODULES_OWN = frozenset(vars(nn.Module()))
"""The attributes that every module has."""


def unregistered_parameters(model: nn.Module) -> dict[str, Tensor]:
    """The trainable parameters that only a plain container leads to. A frozen helper is hidden on purpose."""
    found = {
        clean_name(name): parameter
        for prefix, module in model.named_modules()
        for attribute, value in vars(module).items()
        if attribute not in MODULES_OWN and _may_hold_weights(value.__class__)
        for name, parameter in _parameters(value, f"{prefix}.{attribute}".lstrip("."), _DEPTH)
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }
    registered = {id(parameter) for parameter in model.parameters()} if found else ()
    return {name: parameter for name, parameter in found.items() if id(parameter) not in registered}


def holder_of(parameters: Mapping[str, Any]) -> nn.Module:
    """A module that holds them under these names, so that they can be filled."""
    module = nn.Module()
    module._parameters.update(parameters)
    return module


@cache
def _may_hold_weights(cls: type) -> bool:
    """What a library's object holds, such as a wrapper's handle or a master copy, is no part of the model."""
    if issubclass(cls, Tensor | nn.Module | list | tuple | deque | dict | SimpleNamespace):
        return True
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return cls.__module__ != "builtins" and not is_library_file(file) and not issubclass(cls, Optimizer)


def _parameters(value: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        # Any other is derived from the weights. A stale view of FSDP1's raises when asked if it is a leaf.
        if value._base is None and value.is_leaf:
            yield path, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(path)
    elif depth and isinstance(value, list | tuple | deque | dict):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parameters(each, f"{path}[{key!r}]", depth - 1)
    elif depth and _may_hold_weights(value.__class__):
        for attribute, each in getattr(value, "__dict__", {}).items():
            yield from _parameters(each, f"{path}.{attribute}", depth - 1)
