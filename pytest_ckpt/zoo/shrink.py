"""From a config of any size to a tiny one of the same structure."""

import copy
import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from transformers import PretrainedConfig

from pytest_ckpt.compat.transformers import (
    PER_LAYER,
    declared_settings,
    silence,
    stored_settings,
    takes_mrope,
)
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.zoo.quirks import merged, quirk_of
from pytest_ckpt.zoo.sizes import LAYERS, ROPE_SETTINGS, fit_rope, fit_tokens, leaves, shrink_sizes

_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "encoder_layers")
_KINDS = ("layer_types", "layers_block_type")
_MOST_KINDS = 8
_MOST_LAYERS = 10_000

# Lists of the positions of the layers that are of some kind.
_PICKS = r"(layer|layers|block|attn|attention|visual|state)_(ids|idx|idxs|indices|indexes)$|_layers$"
# How many of the first layers are of another kind.
_LEADING = r"^(first_k_dense_replace|num_dense_layers|n_dense_first_layers|moe_layer_start_index)$"
# How many of the last layers are.
_TRAILING = r"^num_kv_shared_layers$"
# Lists of the layers whose outputs feed one branch each of a neck, with the number of the first layer.
_TAPS = {"out_indices": 1, "backbone_out_indices": 0}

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


def check_depth(settings: Mapping[str, Any]) -> None:
    """Many a config makes a list with an entry for each layer, so look before it is constructed."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            check_depth(value)
        elif re.search(r"layers?$|depths?$|blocks$", str(name)):
            for count in value if isinstance(value, list | tuple) else [value]:
                if isinstance(count, int | float) and count > _MOST_LAYERS:
                    raise BadInput(f"{name} is {count:,}, and the limit is {_MOST_LAYERS:,} layers")


def shrink_layers(
    settings: Mapping[str, Any], small: Mapping[str, Any], wanted: Mapping[str, Any]
) -> dict[str, Any]:
    """The layer count, and every setting that goes by layer, for the layers that are kept.

    `small` holds `settings` with their sizes lowered. A count in `wanted` is taken as given.
    """
    counts = {name: settings[name] for name in _COUNTS if type(settings.get(name)) is int}
    listed = next((len(settings[name]) for name in _KINDS if settings.get(name)), 0)
    count_name, count = next(iter(counts.items()), ("", listed))
    if "depths" in settings:  # Such a model counts its stages, which all stay.
        return {count_name: count} if count_name else {}
    if not count:
        return {}
    taps = {name: len(settings[name]) for name in _TAPS if settings.get(name)}
    picks = {name: value for name, value in settings.items() if _picks_layers(name, value, count)}
    spans = _spans(settings, count)
    columns = {
        name: value
        for name, value in small.items()
        if name not in picks and name not in taps and _goes_by_layer(name, value, count)
    }
    departures = _departures(settings, small)
    kinds = [
        repr(
            [value[layer] for value in columns.values()]
            + [layer in value for value in picks.values()]
            + [layer in span for span in spans.values()]
            + [departures.get(layer)]
        )
        for layer in range(count)
    ]
    implied = next((len(wanted[name]) for name in _KINDS if wanted.get(name)), None)
    kept = _representatives(
        kinds, wanted.get(count_name or _COUNTS[0], implied), max([LAYERS, *taps.values()])
    )

    changes: dict[str, Any] = {count_name: len(kept)} if count_name else {}
    for name, value in columns.items():
        column = [value[layer] for layer in kept]
        changes[name] = "".join(column) if isinstance(value, str) else type(value)(column)
    for name, value in picks.items():
        changes[name] = [at for at, layer in enumerate(kept) if layer in value]
    for name, span in spans.items():
        changes[name] = sum(layer in span for layer in kept)
    for name, length in taps.items():
        changes[name] = [at + _TAPS[name] for at in range(len(kept) - length, len(kept))]
    if departures:
        changes[PER_LAYER] = {at: departures[layer] for at, layer in enumerate(kept) if layer in departures}
    return changes


def _spans(settings: Mapping[str, Any], count: int) -> dict[str, range]:
    """The layers that each count of first or last layers covers."""
    sizes = {name: size for name, size in settings.items() if type(size) is int and size > 0}
    first = {name: range(size) for name, size in sizes.items() if re.search(_LEADING, name)}
    last = {name: range(count - size, count) for name, size in sizes.items() if re.search(_TRAILING, name)}
    return first | last


def _picks_layers(name: str, value: Any, count: int) -> bool:
    return (
        bool(re.search(_PICKS, name))
        and isinstance(value, list | tuple)
        and all(type(each) is int and 0 <= each <= count for each in value)
        and len(set(value)) == len(value)
    )


def _goes_by_layer(name: str, value: Any, count: int) -> bool:
    """Whether a setting has an entry for each layer: a list, or a pattern with a letter for each."""
    sequence = isinstance(value, list | tuple) or (isinstance(value, str) and name.endswith("pattern"))
    # In a shallow model, a list of tokens or a height and width has that length by chance.
    return sequence and len(value) == count and not re.search(r"token|(image|patch)_size$", name)


def _departures(settings: Mapping[str, Any], small: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """The shrunk settings of the layers that have their own. A wider head stays wider."""
    departures = {}
    for layer, own in (settings.get(PER_LAYER) or {}).items():
        shrunk = shrink_sizes({**settings, **own})
        departures[int(layer)] = {name: shrunk[name] for name in own}
        if own.get("head_dim", 0) > (settings.get("head_dim") or 0) > 0:
            departures[int(layer)]["head_dim"] = 2 * small["head_dim"]
    return departures


def _representatives(kinds: list[str], count: int | None, fewest: int) -> list[int]:
    """The first layer of each kind, and as many others as it takes to have `count`."""
    kept = sorted({kinds.index(kind) for kind in kinds})[:_MOST_KINDS]
    if count is None:
        count = max(len(kept), min(fewest, len(kinds)))
    others = [layer for layer in range(len(kinds)) if layer not in kept]
    return list(itertools.islice(itertools.cycle(sorted((kept + others)[:count])), count))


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
