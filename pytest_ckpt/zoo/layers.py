"""Fewer layers, among which each kind of layer is still found."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from pytest_ckpt.zoo.sizes import LAYERS

_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "encoder_layers")
_MOST_KINDS = 6

# Settings that pick layers by their position: one of them, or a list.
_POSITIONS = r"(layer|layers|block|attn|attention|visual)_(ids|idx|indices|indexes)$|_layers$|^out_indices$"
# Settings that say how many of the first layers are of another kind.
_LEADING = r"^(first_k_dense_replace|num_dense_layers|n_dense_first_layers|moe_layer_start_index)$"


def shrink_layers(
    settings: Mapping[str, Any], small: Mapping[str, Any], wanted: Mapping[str, Any]
) -> dict[str, Any]:
    """The layer count, and every setting that goes by layer, for the layers that are kept.

    `small` holds `settings` with their sizes lowered. A count in `wanted` is taken as given.
    """
    count_name = next((name for name in _COUNTS if type(settings.get(name)) is int), None)
    if count_name is None:
        return {}
    count = settings[count_name]
    lists = {name: value for name, value in small.items() if isinstance(value, list | tuple)}
    picks = {name: value for name, value in lists.items() if _picks_layers(name, settings[name], count)}
    per_layer = {name: value for name, value in lists.items() if len(value) == count and name not in picks}
    leading = {name: value for name, value in settings.items() if re.search(_LEADING, name) and value}
    kinds = [
        repr(
            [value[layer] for value in per_layer.values()]
            + [layer in settings[name] for name in picks]
            + [layer < value for value in leading.values()]
        )
        for layer in range(count)
    ]
    kept = _representatives(kinds, wanted.get(count_name))
    return {
        count_name: len(kept),
        **{name: type(value)(value[layer] for layer in kept) for name, value in per_layer.items()},
        **{name: [at for at, layer in enumerate(kept) if layer in settings[name]] for name in picks},
        **{name: sum(layer < value for layer in kept) for name, value in leading.items()},
    }


def _picks_layers(name: str, value: Any, count: int) -> bool:
    return bool(re.search(_POSITIONS, name)) and (
        all(type(each) is int and 0 <= each <= count for each in value) and len(set(value)) == len(value)
    )


def _representatives(kinds: list[str], count: int | None) -> list[int]:
    """The first layer of each kind, and as many others as it takes to have `count`."""
    kept = sorted({kinds.index(kind) for kind in kinds})[:_MOST_KINDS]
    if count is None:
        count = max(len(kept), min(LAYERS, len(kinds)))
    others = [layer for layer in range(len(kinds)) if layer not in kept]
    return list(itertools.islice(itertools.cycle(sorted((kept + others)[:count])), count))
