"""The kinds of tensor, and where each keeps its values. A new kind is one row of `KINDS`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pytest_ckpt.core.errors import CannotRun


class UnknownKind(CannotRun, TypeError):
    """A tensor whose bytes cannot be reached."""


@dataclass(frozen=True)
class Kind:
    """`values` gives a strided tensor with all that is to be compared.

    `writable` gives a view through which they can be set, or None. A tensor that is made of others gives
    those as its `parts`, by attribute, and they stand for it in a state.
    """

    matches: Callable[[Any], bool]
    values: Callable[[Any], Tensor]
    writable: Callable[[Any], Tensor | None] = lambda tensor: None
    parts: Callable[[Any], dict[str, Tensor]] | None = None


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or the tensor itself."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def is_dense(tensor: Tensor) -> bool:
    """A subclass that dispatches by itself has no memory of its own, and reading that would crash."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not nn.parameter.is_lazy(
        tensor
    )
    return is_plain and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _one_copy(tensor: Tensor) -> Tensor:
    """An expanded dimension cannot be written to, so take the first of its copies."""
    steps = tensor.stride()
    return tensor[tuple(slice(None if step else 1) for step in steps)] if 0 in steps else tensor


def _inner(tensor: Any) -> dict[str, Tensor]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def _inner_bytes(tensor: Tensor) -> Tensor:
    parts = (kind_of(each).values(each).cpu() for each in flattened({"": tensor}).values())
    return torch.cat([part.contiguous().reshape(-1).view(torch.uint8) for part in parts])


KINDS = {
    "dense": Kind(is_dense, Tensor.detach, _one_copy),
    "subclass": Kind(lambda tensor: hasattr(tensor, "__tensor_flatten__"), _inner_bytes, parts=_inner),
    "quantized": Kind(lambda tensor: tensor.is_quantized, Tensor.dequantize),
    "sparse": Kind(
        lambda tensor: tensor.layout != torch.strided,
        lambda tensor: tensor.detach().to_dense(),
        lambda tensor: tensor._values() if tensor.is_sparse else tensor.values(),
    ),
}


def kind_of(tensor: Tensor, name: str = "") -> Kind:
    for kind in KINDS.values():
        if kind.matches(tensor):
            return kind
    raise UnknownKind(
        f"{name or 'the tensor'} is a {type(tensor).__name__}, a kind of tensor whose values cannot be read: "
        "it is not dense, sparse or quantized, and it has no __tensor_flatten__"
    )


def flattened(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With each tensor that is made of others replaced by those, as `name.attribute`."""

    def expand(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if parts := kind_of(tensor, name).parts:
            for attribute, inner in parts(tensor).items():
                yield from expand(f"{name}.{attribute}", inner)
        else:
            yield name, tensor

    return dict(pair for name, tensor in tensors.items() for pair in expand(name, local(tensor)))
