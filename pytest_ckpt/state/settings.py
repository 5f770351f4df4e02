"""A model's settings: the attributes of its configs and layers, and extra state that is not a tensor."""

import dataclasses
import enum
import json
import re
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from pytest_ckpt.compat import bookkeeping
from pytest_ckpt.state.containers import MODULES_OWN
from pytest_ckpt.state.tensors import extra_state, lasting_digest, local
from pytest_ckpt.state.wrappers import class_of, clean_name, is_from, is_wrapper

HOLDERS = ("config", "generation_config", "peft_config")
CLASS = "__class__"
"""The name under which a layer's class stands among its settings."""
_DEPTH = 12
_PREPROCESSING = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")
# What these packages make of a layer is a trace of it, and no longer has its class.
_TRACERS = ("torch.jit.", "torch.fx.", "torch.export.")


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
        return f"tensor {lasting_digest(value)[:12]}"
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
        # A flat config hands all of its settings to its part, even its type. A save writes the part's own.
        if (
            (whole := re.sub(r"\w+\.(?=model_type$)", "", name)) != name
            and theirs
            and theirs == expected.get(whole)
        ):
            return False
        # transformers 4 moves generation settings out of the config when it saves.
        moved = re.sub(r"\bconfig\.", "generation_config.", name, count=1)
        origin = name.replace("generation_config.", "config.")
        if name not in actual and origin == name:
            ours = actual.get(moved)
        elif name not in expected and origin not in actual:
            theirs = expected.get(origin)
        return bool(ours != theirs) and json.dumps(ours) != json.dumps(theirs)  # NaN equals NaN.

    names = [name for name in {**expected, **actual} if differs(name)]
    return [name for name in names if not bookkeeping.ADAPTER_RECIPE.search(name)]


def read_layers(model: nn.Module) -> dict[str, Any]:
    """The class of each layer and its public attributes that are plain data, such as `drop.p`."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        if is_wrapper(module):
            continue
        prefix, cls = clean_name(f"{name}.").lstrip("."), class_of(module)
        if prefix and cls is not nn.Module and not cls.__module__.startswith(_TRACERS):
            found[prefix + CLASS] = cls.__name__
        for key, value in vars(module).items():
            if key[0] == "_" or key in MODULES_OWN or key in HOLDERS or key in bookkeeping.LAYER_SETTINGS:
                continue
            if key == "pretrained_cfg" and isinstance(value, dict) and is_from("timm", module):
                found |= {
                    f"{prefix}{key}.{part}": _plain(entry, _DEPTH) for part, entry in _timms(module).items()
                }
            elif isinstance(value, dict):
                items = ((part, entry) for part, entry in value.items() if _is_plain((part, entry)))
                found |= {f"{prefix}{key}.{part}": _plain(entry, _DEPTH) for part, entry in items}
            elif _is_plain(value):
                found[prefix + key] = _plain(value, _DEPTH)
    return found


def _timms(model: Any) -> dict[str, Any]:
    """What `pretrained_cfg` says about inputs and labels. The rest is about where the weights came from.

    It describes the published weights. Newer versions of timm fit it to a model of another size or head,
    both when they save and when they preprocess, so it is read as they read it.
    """
    import timm.data

    resolve = getattr(timm.data, "resolve_input_data_config", timm.data.resolve_model_data_config)
    training, test = resolve(model), resolve(model, use_test_size=True)
    has_its_head = model.pretrained_cfg.get("num_classes") == getattr(model, "num_classes", None)
    labels = model.pretrained_cfg if has_its_head else {}
    return {
        **{name: training.get(name) for name in _PREPROCESSING},
        **{f"test_{name}": test.get(name) for name in ("input_size", "crop_pct")},
        **{name: labels.get(name) for name in ("label_names", "label_descriptions")},
    }


def _is_plain(value: Any, depth: int = _DEPTH) -> bool:
    """A function counts, by its name, since that is how many layers hold their activation."""
    if isinstance(value, list | tuple):
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    return value is None or isinstance(
        value, str | int | float | np.number | enum.Enum | types.FunctionType | types.BuiltinFunctionType
    )


def differing_layers(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    """The names that both sides have with other values. Wrappers and loaders add attributes of their own."""

    def comparable(name: str, value: Any) -> str:
        text = json.dumps(value)  # NaN equals NaN.
        return bookkeeping.CLASS_VARIANTS.sub("", text) if name.endswith(CLASS) else text

    return [
        name
        for name, value in expected.items()
        if name in actual and actual[name] != value
        if comparable(name, actual[name]) != comparable(name, value)
    ]
