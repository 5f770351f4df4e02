"""What the checks and routes need of a transformers model, across versions."""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import nn

VERSION = Version(transformers.__version__)

DTYPE_ARGUMENT = "dtype" if VERSION.release >= (4, 56) else "torch_dtype"

_CONFIG_KERNELS = ("_attn_implementation_internal", "_experts_implementation_internal")
# Up to 4.47, a model copies the choice into its modules, and picks an attention class by it.
_MODULE_KERNELS = ("_attn_implementation", "attn_implementation", "_use_sdpa")

Kernels = dict[str, dict[str, Any]]


def kernels(model: nn.Module) -> Kernels:
    """Each module's choice of attention and expert kernels."""
    found: Kernels = {}
    for name, module in model.named_modules():
        config = getattr(vars(module).get("config"), "__dict__", {})
        chosen = {key: config[key] for key in _CONFIG_KERNELS if key in config}
        chosen |= {key: vars(module)[key] for key in _MODULE_KERNELS if key in vars(module)}
        if type(module).__name__.endswith("Attention"):
            chosen["class"] = type(module).__name__
        if chosen:
            found[name] = chosen
    return found


def use_kernels(model: nn.Module, chosen: Kernels) -> None:
    for name, module in model.named_modules():
        for key, value in chosen.get(name, {}).items():
            if key in _MODULE_KERNELS:
                vars(module)[key] = value
            elif key in _CONFIG_KERNELS and hasattr(vars(module).get("config"), "__dict__"):
                vars(module.config)[key] = value
            elif key == "class" and value.replace("Sdpa", "") == type(module).__name__.replace("Sdpa", ""):
                twin = getattr(sys.modules.get(type(module).__module__), value, type(module))
                module.__class__ = twin


def _declared(model: nn.Module, attribute: str) -> Iterator[tuple[str, str]]:
    for prefix, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel):
            yield from (
                (f"{prefix}." if prefix else "", each) for each in getattr(module, attribute, None) or ()
            )


def unsaved_names(model: nn.Module) -> set[str]:
    """The tensors that the model declares it does not save."""
    return {prefix + name for prefix, name in _declared(model, "_keys_to_ignore_on_save")}


def is_kept_in_float32(model: nn.Module, name: str, dtype: str) -> bool:
    """Whether `from_pretrained` upcasts this tensor of a model in `dtype` on purpose."""
    attributes = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if dtype == "float16" else [])]
    parts = (part for attribute in attributes for _, part in _declared(model, attribute))
    return any(re.search(part.replace("*", ".*"), name) for part in parts)


def renamed_on_save(model: nn.Module) -> set[str]:
    """The tensors that transformers 5 saves under older names, those tied to them, and those names."""
    if not isinstance(model, transformers.PreTrainedModel):
        return set()
    from transformers.core_model_loading import revert_weight_conversion

    state = {name: each for name, each in model.state_dict(keep_vars=True).items() if torch.is_tensor(each)}
    saved = revert_weight_conversion(model, {name: each.detach().to("meta") for name, each in state.items()})
    kept = {id(each): name for name, each in reversed(state.items())}  # Of a tie, the first name is saved.
    return {name for name, each in state.items() if kept[id(each)] not in saved}.union(set(saved) - {*state})


def forget_warnings() -> None:
    """`warning_once` is a cache, which a fork inherits and a build fills."""
    transformers.utils.logging.warning_once.cache_clear()


def construct_again(model: nn.Module) -> None:
    """Run `type(model)(config)` for what it says. In a plain module, do so for each such model inside."""
    if not isinstance(model, transformers.PreTrainedModel):
        for child in model.children():
            construct_again(child)
        return
    from accelerate import init_empty_weights

    # The cheapest place first. A constructor that reads a tensor's values needs a later one.
    for place in (torch.device("meta"), init_empty_weights(), torch.device("cpu")):
        with contextlib.suppress(Exception), place:
            type(model)(model.config)
            return


def model_type(model: nn.Module) -> str:
    config = getattr(model, "config", None)
    declared = (
        config.get("model_type") if isinstance(config, Mapping) else getattr(config, "model_type", None)
    )
    return str(declared or type(model).__name__)


def other_formats() -> list[dict[str, Any]]:
    """Arguments that make `save_pretrained` write something other than safetensors."""
    return [{"safe_serialization": False}] if VERSION.major < 5 else []
