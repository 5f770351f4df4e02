"""Rotary embeddings that fit a smaller head."""

from collections.abc import Mapping
from typing import Any

from pytest_ckpt.zoo.sizes import HEAD_DIM

ROPE_SETTINGS = ("rope_parameters", "rope_scaling")  # Its name in transformers 5, and in 4.
_AXES = 3  # Time, height and width.
_PER_FREQUENCY = ("short_factor", "long_factor")


def fit_rope(settings: Mapping[str, Any], mrope: bool) -> dict[str, Any]:
    """The rotary settings, with their lists cut to the number of frequencies that is left."""
    return {
        name: _fitted(settings[name], settings, mrope)
        for name in ROPE_SETTINGS
        if isinstance(settings.get(name), dict)
    }


def _fitted(rope: dict[str, Any], settings: Mapping[str, Any], mrope: bool) -> dict[str, Any]:
    rope = {
        name: _fitted(each, settings, mrope) if isinstance(each, dict) else each
        for name, each in rope.items()
    }
    share = rope.get("partial_rotary_factor") or settings.get("partial_rotary_factor") or 1
    frequencies = (int(_head_dim(settings) * share) + 1) // 2
    for name in _PER_FREQUENCY:
        if rope.get(name):
            rope[name] = list(rope[name])[:frequencies]
    if axes := len(rope.get("mrope_section") or ()) or (_AXES if mrope and "rope_theta" in rope else 0):
        each, rest = divmod(frequencies, axes)
        rope["mrope_section"] = [each] * (axes - 1) + [each + rest]
    return rope


def _head_dim(settings: Mapping[str, Any]) -> int:
    width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    derived = width // heads if type(width) is int and type(heads) is int else HEAD_DIM
    return int(settings.get("head_dim") or derived)
