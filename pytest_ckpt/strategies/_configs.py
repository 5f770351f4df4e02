"""Tiny variants of an architecture."""

from functools import cache
from typing import Any

from hypothesis import assume
from hypothesis import strategies as st
from torch import nn

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.zoo.build import build_tiny, forms
from pytest_ckpt.zoo.tiny import tiny_model

# The settings that decide which tensors a model has. One that an architecture lacks is left out.
_CHOICES: dict[str, st.SearchStrategy[Any]] = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "decoder_layers"), st.integers(1, 3)),
    **dict.fromkeys(
        ("intermediate_size", "n_inner", "d_ff", "decoder_ffn_dim"), st.integers(1, 5).map((8).__mul__)
    ),
    **dict.fromkeys(("attention_bias", "mlp_bias", "qkv_bias", "use_bias", "use_conv_bias"), st.booleans()),
}


@cache
def _choices(architecture: str) -> dict[str, st.SearchStrategy[Any]]:
    default: Any = build_tiny(architecture).config
    present = vars(default)
    choices = {name: values for name, values in _CHOICES.items() if name in present}
    if isinstance(size := present.get("vocab_size"), int):
        choices["vocab_size"] = st.integers(size, size + 9)  # Never smaller, for the special tokens.
    if isinstance(heads := present.get("num_attention_heads"), int) and "num_key_value_heads" in present:
        choices["num_key_value_heads"] = st.sampled_from(
            [each for each in range(1, heads + 1) if heads % each == 0]
        )
    for name in ("num_local_experts", "num_experts"):
        if isinstance(experts := present.get(name), int):
            choices[name] = st.integers(experts, experts + 2)
    if len(possible := forms(architecture)) > 1:
        choices["tie_word_embeddings"] = st.sampled_from(sorted(possible))
    return choices


@st.composite
def tiny_configs(draw: st.DrawFn, architecture: str) -> dict[str, Any]:
    """Settings for `tiny_model(architecture, config=...)`: depth, widths, biases, heads, experts and the tie.

    They shrink towards no setting at all, so a failure names only those that matter.
    """
    entries = [st.tuples(st.just(name), values) for name, values in _choices(architecture).items()]
    settings = dict(draw(st.lists(st.one_of(entries), unique_by=lambda entry: entry[0]))) if entries else {}
    try:
        build_tiny(architecture, config=settings)
    except BadInput:
        assume(False)
    return settings


def tiny_models(architecture: str) -> st.SearchStrategy[nn.Module]:
    """Filled tiny models from `tiny_configs`."""
    return st.builds(tiny_model, st.just(architecture), config=tiny_configs(architecture))
