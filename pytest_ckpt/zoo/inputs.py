"""Inputs for one forward pass, read off a model's signature and config."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pytest_ckpt.state.wrappers import unwrap
from pytest_ckpt.zoo.libraries import library_inputs
from pytest_ckpt.zoo.recipes import RECIPES
from pytest_ckpt.zoo.samples import Samples
from pytest_ckpt.zoo.sizes import leaves

# What plain modules call their token ids.
_TOKENS = ("input_ids", "token_ids", "tokens", "input_tokens", "ids", "idx", "src_ids", "tgt_ids")
_MEDIA: dict[str, Callable[[Samples], Tensor]] = {
    "pixel_values": Samples.image,
    "pixel_values_videos": Samples.video,
    "input_features": Samples.features,
    "input_values": Samples.waveform,
}
_PLACEHOLDER = re.compile(r"(image|audio)_token_(id|index)")


def infer_inputs(model: nn.Module) -> dict[str, Any] | None:
    """Fixed keyword arguments on the CPU, or None where the model does not say what it takes."""
    model = _unwrapped(model)
    samples = Samples(model)
    takes = _arguments(model)
    try:
        recipe = RECIPES.get(getattr(samples.config, "model_type", ""))
        inputs = recipe(samples) if recipe else library_inputs(samples, takes) or _by_name(samples, takes)
    except (AttributeError, LookupError, TypeError):  # The config lacks a size that the input needs.
        return None
    inputs = {name: value for name, value in inputs.items() if name in takes and value is not None}
    return inputs if inputs and all(name in inputs for name, needed in takes.items() if needed) else None


def _unwrapped(model: Any) -> nn.Module:
    """The model whose `forward` names the arguments that PEFT's or `torch.compile`'s passes on."""
    model = unwrap(model)
    return unwrap(model.get_base_model() if hasattr(type(model), "get_base_model") else model)


def _arguments(model: nn.Module) -> dict[str, bool]:
    """The named arguments of `forward`, and whether each is required."""
    takes: dict[str, bool] = {}
    for cls in type(model).__mro__:
        if "forward" not in vars(cls) or cls is nn.Module:
            continue
        parameters = list(inspect.signature(vars(cls)["forward"]).parameters.values())[1:]
        takes |= {
            parameter.name: parameter.default is parameter.empty
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and parameter.name not in takes
        }
        # A subclass that takes `**kwargs` hands them to its parent.
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return takes


def _splices_media(samples: Samples, takes: Mapping[str, bool]) -> bool:
    """Whether media take the place of tokens in the text. Only a recipe knows of how many."""
    decodes = ("cache" in takes or "past_key_values" in takes) and "decoder_input_ids" not in takes
    return decodes or any(
        _PLACEHOLDER.fullmatch(name) and value is not None for name, value in leaves(samples.settings)
    )


def _by_name(samples: Samples, takes: Mapping[str, bool]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    main = getattr(samples.model, "main_input_name", "input_ids")
    text = [name for name in _TOKENS if name in takes and (takes[name] or name == "input_ids")]
    media = [name for name in _MEDIA if name in takes]
    if samples.config is None or (text and _splices_media(samples, takes)):
        media = [name for name in media if takes[name]]
    elif main in media:
        media = [name for name in media if takes[name] or name == main]
    inputs |= {name: _MEDIA[name](samples) for name in media}
    inputs |= {name: samples.tokens() for name in text}
    if "input_features" in inputs and takes.get("input_features_mask"):
        inputs["input_features_mask"] = samples.ones(*inputs["input_features"].shape[:2])

    if "input_ids" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        end = samples.setting("eos_token_id")
        if samples.setting("is_encoder_decoder") and type(end) is int:
            inputs["input_ids"][:, -1] = end  # BART's and T5's classifiers read the state there.
        if "ForMultipleChoice" in type(samples.model).__name__:
            inputs = {name: value[None] for name, value in inputs.items()}
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = samples.tokens()
    return inputs
