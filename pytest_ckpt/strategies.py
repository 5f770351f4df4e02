"""Hypothesis strategies for what a checkpoint has to survive.

A round trip takes longer than Hypothesis' default deadline, so use `@settings(deadline=None)`.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch import Tensor, nn

from pytest_ckpt.core.errors import BadInput, choose
from pytest_ckpt.zoo.build import build_tiny, forms, tiny_model

# Hypothesis shrinks towards the first of each.
_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.complex128),
    *(
        torch.int64,
        torch.int32,
        torch.int16,
        torch.int8,
        torch.uint8,
        torch.uint16,
        torch.uint32,
        torch.uint64,
    ),
    *(torch.bool, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    *(torch.float8_e8m0fnu, torch.complex32),
)
VIEWS = ("contiguous", "transposed", "strided", "offset", "conjugate", "overlapping", "expanded")

Dtypes = torch.dtype | st.SearchStrategy[torch.dtype] | None
# `load_state_dict` cannot copy into a tensor whose elements share memory.
_LOADABLE = ("contiguous", "transposed", "strided", "offset", "conjugate")

# The settings that decide which tensors a model has. One that an architecture lacks is left out.
_CHOICES: dict[str, st.SearchStrategy[Any]] = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "decoder_layers"), st.integers(1, 3)),
    **dict.fromkeys(
        ("intermediate_size", "n_inner", "d_ff", "decoder_ffn_dim"), st.integers(1, 5).map((8).__mul__)
    ),
    **dict.fromkeys(("attention_bias", "mlp_bias", "qkv_bias", "use_bias", "use_conv_bias"), st.booleans()),
}


def dtypes() -> st.SearchStrategy[torch.dtype]:
    """Every dtype of torch whose elements are whole bytes and stand for themselves, so no quantized one."""
    return st.sampled_from(_DTYPES)


@st.composite
def tensors(
    draw: st.DrawFn,
    dtype: Dtypes = None,
    shape: Sequence[int] | st.SearchStrategy[Sequence[int]] | None = None,
    views: Sequence[str] = VIEWS,
) -> Tensor:
    """Tensors with NaN payloads, signed zeros, infinities and subnormals; empty and scalar ones too.

    Args:
        dtype: One dtype, or a strategy for it. By default `dtypes()`.
        shape: One shape, or a strategy for it. By default up to three dimensions of up to four.
        views: How it may lie in memory: `contiguous`, `transposed`, `strided`, `offset`, `conjugate`,
            and `overlapping` or `expanded`, in which elements share memory.
    """
    kind = dtype if isinstance(dtype, torch.dtype) else draw(dtypes() if dtype is None else dtype)
    sizes = st.lists(st.sampled_from([1, 2, 3, 4, 0]), max_size=3) if shape is None else shape
    size = tuple(draw(sizes) if isinstance(sizes, st.SearchStrategy) else sizes)
    suitable = [
        name
        for name in (choose("view", view, VIEWS) for view in views)
        if name != "conjugate" or kind.is_complex
    ]
    view = draw(st.sampled_from(suitable or ["contiguous"]))

    dense = [math.prod(max(each, 1) for each in size[index + 1 :]) for index in range(len(size))]
    strides = {
        "transposed": [math.prod(max(each, 1) for each in size[:index]) for index in range(len(size))],
        "strided": [2 * each for each in dense],
        "overlapping": [1] * len(size),
        "expanded": [0, *dense[1:]][: len(size)],
    }.get(view, dense)
    offset = int(view == "offset")
    span = (
        0
        if 0 in size
        else 1 + sum((length - 1) * stride for length, stride in zip(size, strides, strict=True))
    )
    tensor = draw(_storage(kind, offset + span)).as_strided(size, strides, offset)
    return tensor.conj() if view == "conjugate" else tensor


@st.composite
def _storage(draw: st.DrawFn, dtype: torch.dtype, count: int) -> Tensor:
    parts = 2 if dtype.is_complex else 1
    width = dtype.itemsize // parts
    sign = 1 << (8 * width - 1)
    # As floats: -0.0, the least subnormal, NaNs with a full and a sparse payload, and the infinities.
    notable = [sign, 1, sign - 1, 2 * sign - 2]
    if width > 1 and (dtype.is_floating_point or dtype.is_complex):
        infinity = int.from_bytes(
            torch.tensor([math.inf], dtype=dtype.to_real()).view(torch.uint8).numpy(), "little"
        )
        notable += [infinity, infinity | sign, infinity | 1]
    patterns = (
        st.integers(0, 1) if dtype == torch.bool else st.integers(0, 2 * sign - 1) | st.sampled_from(notable)
    )
    values = draw(st.lists(patterns, min_size=count * parts, max_size=count * parts))
    data = list(b"".join(value.to_bytes(width, "little") for value in values))
    return torch.tensor(data, dtype=torch.uint8).view(dtype) if data else torch.empty(0, dtype=dtype)


class Tree(nn.Module):
    """Holds tensors and other trees. It has no forward pass."""

    def __repr__(self) -> str:
        return "Tree(" + "".join(f"\n  {line}" for line in self._lines()) + "\n)"

    def _lines(self) -> Iterator[str]:
        seen: dict[int, str] = {}
        memory: dict[int, str] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if (first := seen.setdefault(id(tensor), name)) != name:
                yield f"{name} is {first}"
                continue
            traits = ["parameter" if isinstance(tensor, nn.Parameter) else "buffer"]
            traits += [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"]
            traits += ["conjugate view"] * tensor.is_conj() + [f"strides {tensor.stride()}"] * (
                not tensor.is_contiguous()
            )
            if (
                tensor.numel()
                and (owner := memory.setdefault(tensor.untyped_storage().data_ptr(), name)) != name
            ):
                traits.append(f"a view of {owner}")
            yield f"{name}: {', '.join(traits)} = {tensor.detach().resolve_conj().tolist()}"


@st.composite
def module_trees(
    draw: st.DrawFn,
    leaves: st.SearchStrategy[Tensor] | None = None,
    *,
    max_tensors: int = 6,
    ties: bool = True,
) -> nn.Module:
    """Nested modules of parameters and buffers, drawn from `leaves`. With `ties`, some have two names."""
    leaves = tensors(views=_LOADABLE) if leaves is None else leaves
    slots = st.tuples(
        st.lists(st.sampled_from("ab"), max_size=3), leaves, st.booleans(), st.integers(0, 3 * max_tensors)
    )
    root, made = Tree(), list[Tensor]()
    for index, (path, tensor, is_buffer, pick) in enumerate(
        draw(st.lists(slots, min_size=1, max_size=max_tensors))
    ):
        if ties and made and pick % 3 == 2:
            tensor = made[pick // 3 % len(made)]
        elif not is_buffer:
            tensor = nn.Parameter(tensor, requires_grad=False)
        made.append(tensor)
        _attach(root, path, f"t{index}", tensor)
    return root


@st.composite
def tied_modules(draw: st.DrawFn, *, max_ties: int = 4, views: bool = True) -> nn.Module:
    """Modules with at least one tie: one parameter under several names, or a whole module used twice.

    With `views`, a tie may also be a second parameter on the same memory: transposed, or a slice.
    """
    weights = tensors(torch.float32, st.tuples(st.integers(1, 3), st.integers(1, 3)), ["contiguous"])
    root = Tree()
    for index, weight in enumerate(draw(st.lists(weights, min_size=1, max_size=3))):
        _attach(root, [f"layer{index}"], "weight", nn.Parameter(weight))
    kinds = st.sampled_from(["parameter", "module", *(["transposed", "slice"] if views else [])])
    for index, (kind, pick) in enumerate(
        draw(st.lists(st.tuples(kinds, st.integers(0, 8)), min_size=1, max_size=max_ties))
    ):
        layers = list(root.children())
        layer = layers[pick % len(layers)]
        source = layer.get_parameter("weight")
        if kind == "module":
            root.add_module(f"tied{index}", layer)
        else:
            view = source.detach().T if kind == "transposed" else source.detach()[:1]
            _attach(root, [f"tied{index}"], "weight", source if kind == "parameter" else nn.Parameter(view))
    return root


def _attach(module: nn.Module, path: list[str], name: str, tensor: Tensor) -> None:
    for step in path:
        if not hasattr(module, step):
            module.add_module(step, Tree())
        module = module.get_submodule(step)
    if isinstance(tensor, nn.Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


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
