"""Layers in a plain list or dict, which no state dict holds.

Where there are outputs, they show whether such a layer matters. This is for a model without any.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from pytest_ckpt.compat.torch_fsdp import clean_name
from pytest_ckpt.core.phrasing import more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.state.tensors import digest

_DEPTH = 3
_OWN = frozenset(vars(nn.Module()))


def unregistered_digests(model: nn.Module) -> dict[str, str]:
    """The parameters that only a plain container leads to."""
    registered = {id(parameter) for parameter in model.parameters()}
    return {
        clean_name(name): digest(parameter)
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


def compare_unregistered(model: nn.Module, expected: Mapping[str, str]) -> list[Finding]:
    actual = unregistered_digests(model) if expected else {}
    names = [name for name in expected if actual.get(name, expected[name]) != expected[name]]
    if not names:
        return []
    message = f"{names[0]} came back with other values{more(len(names) - 1)}"
    cause = "It is held in a plain list, tuple or dict, which state_dict() does not look into."
    fix = (
        "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList. If the model does not compute with it, "
        "give Case(inputs=...), and the outputs decide."
    )
    return [Finding("tensor-missing", names, message, cause, fix)]
