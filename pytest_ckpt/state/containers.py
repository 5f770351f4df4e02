"""Models and tensors that lie in a plain container or object, where no state dict reaches them.

A bundle is a dict of parts, or an object that holds them, such as a diffusers pipeline.
"""

import copy
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ckpt.state.wrappers import clean_name, sharded_by, unwrap
from pytest_ckpt.workers.pickling import is_library_file

_DEPTH = 3
MODULES_OWN = frozenset(vars(nn.Module()))
"""The attributes that every module has."""


class Bundle(nn.Module):
    """A bundle's modules as one model, which is filled and compared like any other. Users get `original`."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        vars(self)["original"] = original
        for name, member in members(original).items():
            if isinstance(member, nn.Module):
                self._modules[name] = member if sharded_by(member) else unwrap(member)
            elif is_bundle(member):
                self._modules[name] = Bundle(member)

    def forward(self, /, **inputs: Any) -> dict[str, Any]:
        """Run each module that `inputs` names, inside its wrapper."""
        held = members(self.original)
        return {name: call_with(as_module(held[name]), each) for name, each in inputs.items()}

    def by_module(self, inputs: Any) -> dict[str, Any]:
        """A case's inputs by the name of each module. Where there is only one, they need not name it."""
        names = list(self._modules)
        if not (isinstance(inputs, Mapping) and set(inputs) <= set(names)):
            if len(names) > 1:
                raise TypeError(f"inputs(bundle) must return a dict that has inputs for any of {names}")
            inputs = {names[0]: inputs}
        return {name: dict(each) if isinstance(each, Mapping) else each for name, each in inputs.items()}


def call_with(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def members(bundle: Any) -> dict[str, Any]:
    if isinstance(bundle, Mapping):
        return {str(name): each for name, each in bundle.items()}
    return {name: each for name, each in getattr(bundle, "__dict__", {}).items() if not name.startswith("_")}


def is_bundle(value: Any, depth: int = 2) -> bool:
    if isinstance(value, nn.Module | type):
        return False
    held = members(value).values()
    return any(isinstance(each, nn.Module) or (depth > 1 and is_bundle(each, depth - 1)) for each in held)


def with_members(bundle: Any, new: Mapping[str, Any]) -> Any:
    """A shallow copy. It is made without `setattr`, by which a pipeline would record a wrapper's class."""
    if isinstance(bundle, Mapping):
        return {name: new.get(str(name), each) for name, each in bundle.items()}
    changed = copy.copy(bundle)
    vars(changed).update(new)
    return changed


def map_modules(value: Any, function: Callable[[nn.Module], Any]) -> Any:
    """A module or a bundle, with what `function` makes of each module in its place."""
    made: dict[nn.Module, Any] = {}

    def mapped(each: Any) -> Any:
        if isinstance(each, nn.Module):
            return made[each] if each in made else made.setdefault(each, function(each))
        if is_bundle(each):
            return with_members(each, {name: mapped(member) for name, member in members(each).items()})
        return each

    return mapped(value)


def as_module(value: Any) -> nn.Module:
    return value if isinstance(value, nn.Module) else Bundle(value)


def as_built(model: nn.Module) -> Any:
    """What the user's functions get."""
    return model.original if isinstance(model, Bundle) else model


def unregistered_parameters(model: nn.Module) -> dict[str, Tensor]:
    """The trainable parameters that only a plain container leads to. A frozen helper is hidden on purpose."""
    found = {
        clean_name(name): parameter
        for prefix, module in model.named_modules()
        for attribute, value in vars(module).items()
        if attribute not in MODULES_OWN and _may_hold_weights(cast(type, type(value)))
        for name, parameter in _parameters(value, f"{prefix}.{attribute}".lstrip("."), _DEPTH)
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }
    registered = {id(parameter) for parameter in model.parameters()} if found else ()
    return {name: parameter for name, parameter in found.items() if id(parameter) not in registered}


def without_its_ways(value: Any) -> Any:
    """A subclass of a container may count and index otherwise, as a batch of observations does, or raise."""
    kind = type(value)
    if kind is not dict and issubclass(kind, dict):
        return dict(dict.items(value))
    for base in (list, tuple, deque):
        if kind is not base and issubclass(kind, base):
            return base(base.__iter__(value))
    return value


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
    if type(value) in weakref.ProxyTypes:  # One whose object is gone raises at any question.
        return
    if isinstance(value, Tensor):
        # Any other is derived from the weights. A stale view of FSDP1's raises when asked if it is a leaf.
        if value._base is None and value.is_leaf:
            yield path, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(path)
    elif depth and isinstance(value, list | tuple | deque | dict):
        items = without_its_ways(value)
        for key, each in items.items() if isinstance(items, dict) else enumerate(items):
            yield from _parameters(each, f"{path}[{key!r}]", depth - 1)
    elif depth and _may_hold_weights(value.__class__):
        for attribute, each in getattr(value, "__dict__", {}).items():
            yield from _parameters(each, f"{path}.{attribute}", depth - 1)
