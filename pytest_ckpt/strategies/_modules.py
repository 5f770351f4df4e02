"""Modules that hold drawn tensors, and print as what they hold."""

from collections.abc import Iterator

import torch
from hypothesis import strategies as st
from torch import Tensor, nn

from pytest_ckpt.strategies._tensors import tensors

# `load_state_dict` cannot copy into a tensor whose elements share memory.
_LOADABLE = ("contiguous", "transposed", "strided", "offset", "conjugate")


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
