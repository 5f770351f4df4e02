"""From a config of any size to a tiny one of the same structure."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from transformers import PretrainedConfig

from pytest_ckpt.compat.transformers_configs import (
    PER_LAYER,
    declared_settings,
    silence,
    stored_settings,
    takes_mrope,
)
from pytest_ckpt.zoo.layers import shrink_layers
from pytest_ckpt.zoo.quirks import merged, quirk_of
from pytest_ckpt.zoo.sizes import ROPE_SETTINGS, fit_rope, fit_tokens, leaves, shrink_sizes

# What describes a checkpoint's files rather than its model. `out_features` repeats `out_indices`.
_DROPPED = (
    "architectures",
    "dtype",
    "torch_dtype",
    "quantization_config",
    "transformers_version",
    "out_features",
)
_GROUPS = "num_key_value_heads"
_ALIASES = {"_attn_implementation": "attn_implementation"}
_TIE = "tie_word_embeddings"


def shrink(config: PretrainedConfig, tied: bool | None, overrides: Mapping[str, Any]) -> PretrainedConfig:
    """A new, tiny config. `overrides` has the last word, and what derives from it follows."""
    settings = fit_tokens(_shrunk(config, tied, overrides))
    settings.pop("model_type", None)
    return type(config)(**copy.deepcopy(settings))


def _shrunk(config: PretrainedConfig, tied: bool | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    quirk = quirk_of(config.model_type)
    settings = _independent_settings(config)
    sizes = {name: value for name, value in quirk.sizes.items() if _knows(config, name)}
    wanted = merged(_addressed(config, sizes), _addressed(config, overrides))
    kept = {name: settings[name] for name in quirk.keep if name in settings}

    small = shrink_sizes(settings)
    small |= shrink_layers(settings, small, kept | wanted)
    for name, value in settings.items():
        if isinstance(value, PretrainedConfig):
            if isinstance(wanted.get(name, {}), Mapping):
                small[name] = _shrunk(value, tied, wanted.pop(name, {}))
                if value.model_type:
                    small[name]["model_type"] = value.model_type
        elif isinstance(value, dict) and name.endswith("_config") and name != PER_LAYER:
            small[name] = shrink_sizes({str(key): each for key, each in value.items()})
    if tied is not None and hasattr(config, _TIE):
        small[_TIE] = tied
    if settings.get("use_pretrained_backbone"):  # It would be downloaded.
        small["use_pretrained_backbone"] = False
    if _scales_positions(settings):
        small |= {name: value for name, value in settings.items() if name.endswith("max_position_embeddings")}
    small = merged(small | kept, wanted)
    return small | fit_rope(small, takes_mrope(config)) | ({} if _GROUPS in wanted else _dividing(small))


def _scales_positions(settings: Mapping[str, Any]) -> bool:
    """Whether RoPE is scaled from a shorter length. The lengths must keep their ratio, and cost nothing."""
    rope = leaves({name: settings.get(name) for name in ROPE_SETTINGS})
    return any(name == "original_max_position_embeddings" or value == "yarn" for name, value in rope)


def _dividing(settings: Mapping[str, Any]) -> dict[str, int]:
    """Key-value heads that divide the query heads, whose number may have been overridden."""
    groups, heads = settings.get(_GROUPS), settings.get("num_attention_heads")
    return {_GROUPS: math.gcd(groups, heads)} if type(groups) is int and type(heads) is int else {}


def _knows(config: PretrainedConfig, name: str) -> bool:
    return (
        name in config.attribute_map or name in stored_settings(config) or name in declared_settings(config)
    )


def _addressed(config: PretrainedConfig, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` where the config keeps them: `hidden_size` is GPT-2's `n_embd`, and in LLaVA's text."""
    text = getattr(config, "text_config", None)
    addressed: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(text, PretrainedConfig) and _knows(text, name) and not _knows(config, name):
            addressed = merged(addressed, {"text_config": {name: value}})
        else:
            addressed = merged(addressed, {(_ALIASES | config.attribute_map).get(name, name): value})
    return addressed


def _independent_settings(config: PretrainedConfig) -> dict[str, Any]:
    """The settings of a config, less those that its constructor works out from the others."""
    declared = {
        config.attribute_map.get(name, name): default for name, default in declared_settings(config).items()
    }
    settings = {name: value for name, value in stored_settings(config).items() if name not in _DROPPED}
    suspects = {
        name
        for name, value in settings.items()
        if not isinstance(value, PretrainedConfig)
        and name not in ("layer_types", PER_LAYER)
        and (name not in declared or (declared[name] is None and type(value) is int))
    }
    others = {
        name: value.to_dict() if isinstance(value, PretrainedConfig) else copy.deepcopy(value)
        for name, value in settings.items()
        if name not in suspects
    }
    try:
        with silence():
            worked_out = stored_settings(type(config)(**others))
    except Exception:  # The constructor needs one of them, so none can be shown to follow.
        return settings
    derived = {name for name in suspects if name in worked_out and worked_out[name] == settings[name]}
    return {name: value for name, value in settings.items() if name not in derived}
