"""Which names are one tensor."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from torch import Tensor, nn

from pytest_ckpt.state.kinds import is_dense
from pytest_ckpt.state.tensors import is_hollow

Pair = tuple[str, str]


@dataclass(frozen=True)
class Ties:
    """Pairs of names, each in sorted order. Only those in `one_parameter` also share a gradient."""

    share_memory: list[Pair] = field(default_factory=list)
    one_parameter: list[Pair] = field(default_factory=list)

    def partners(self, name: str) -> set[str]:
        return {each for pair in self.share_memory if name in pair for each in pair} - {name}


def find_ties(tensors: Mapping[str, Tensor]) -> Ties:
    by_object: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        by_object.setdefault(id(tensor), []).append(name)
    same = [pair for names in by_object.values() for pair in itertools.combinations(sorted(names), 2)]
    parameters = [pair for pair in same if isinstance(tensors[pair[0]], nn.Parameter)]
    return Ties(sorted({*same, *_overlapping(tensors)}), sorted(parameters))


def _overlapping(tensors: Mapping[str, Tensor]) -> Iterable[Pair]:
    spans = []
    for name, tensor in tensors.items():
        if is_dense(tensor) and tensor.numel() and not is_hollow(tensor):
            last = sum(
                (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize, name))
    spans.sort()
    for index, (_, end, name) in enumerate(spans):
        for start, _, other in itertools.islice(spans, index + 1, None):
            if start >= end:
                break
            # Interleaved views, such as two columns of a matrix, span one range and share nothing.
            if np.shares_memory(_addresses(tensors[name]), _addresses(tensors[other])):
                yield min(name, other), max(name, other)


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array with the tensor's addresses. It is never read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
