"""A model's settings: the attributes of its configs, and extra state that is not a tensor."""

import dataclasses
import enum
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from pytest_ckpt.compat import bookkeeping
from pytest_ckpt.state.kinds import local
from pytest_ckpt.state.tensors import digest, extra_state
from pytest_ckpt.state.wrappers import clean_name

HOLDERS = ("config", "generation_config", "peft_config")
_DEPTH = 12


def read_settings(model: nn.Module, holders: tuple[str, ...] = HOLDERS) -> dict[str, Any]:
    """Each setting as JSON data, by its dotted path. Attributes are read, since `to_dict` can hide one."""
    found: dict[str, Any] = {}
    for name, holder in (*_holders(model, "", holders), *extra_state(model).items(), *_subclasses(model)):
        found.update(settings_in(clean_name(name), holder))
    return found


def _holders(module: nn.Module, prefix: str, wanted: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """The outermost configs: those of inner modules are parts or copies of them."""
    present = [name for name in wanted if getattr(module, name, None) is not None]
    yield from ((prefix + name, getattr(module, name)) for name in present)
    if "config" not in present:
        for name, child in module.named_children():
            yield from _holders(child, f"{prefix}{name}.", tuple(set(wanted) - set(present)))


def _subclasses(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """What a tensor subclass keeps beside its inner tensors, such as the size of a quantized block."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if hasattr(part := local(tensor), "__tensor_flatten__"):
            yield name, part.__tensor_flatten__()[1]


def _attributes(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):  # diffusers reads a config's attributes, and saves its items.
        is_frozen = type(value).__name__ == "FrozenDict"
        return {key: getattr(value, key, value[key]) for key in value} if is_frozen else value
    if callable(value) or isinstance(value, enum.Enum | torch.Tensor | str | int | float | list | tuple):
        return None
    if hasattr(value, "__dict__"):
        # A config has its type from its class until a load sets it on the instance too.
        return {"model_type": getattr(type(value), "model_type", None), **vars(value)}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def settings_in(path: str, value: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    attributes = _attributes(value)
    if attributes is None or depth == 0:
        if value is not None:  # A setting that is None equals one that is absent.
            yield path, _plain(value, depth)
        return
    for key, each in attributes.items():
        if key not in bookkeeping.SETTINGS:
            step = f".{key}" if isinstance(key, str) else f"[{_plain(key, depth)}]"
            yield from settings_in(path + step, each, depth - 1)


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, torch.Tensor):
        return f"tensor {digest(value)[:12]}"
    if isinstance(value, PurePath | torch.dtype | torch.device | bytes | complex):
        return str(value).removeprefix("torch.")
    if depth > 0 and isinstance(value, list | tuple | range):
        return [_plain(each, depth - 1) for each in value]
    if depth > 0 and isinstance(value, set | frozenset):
        return sorted((_plain(each, depth - 1) for each in value), key=repr)
    if depth > 0 and _attributes(value) is not None:
        return dict(settings_in("", value, depth))
    return getattr(value, "__qualname__", type(value).__qualname__)


def differing_settings(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    def differs(name: str) -> bool:
        ours, theirs = actual.get(name), expected.get(name)
        # transformers 4 moves generation settings out of the config when it saves.
        moved = re.sub(r"\bconfig\.", "generation_config.", name, count=1)
        origin = name.replace("generation_config.", "config.")
        if name not in actual and origin == name:
            ours = actual.get(moved)
        elif name not in expected and origin not in actual:
            theirs = expected.get(origin)
        return bool(ours != theirs) and json.dumps(ours) != json.dumps(theirs)  # NaN equals NaN.

    return [name for name in {**expected, **actual} if differs(name)]
