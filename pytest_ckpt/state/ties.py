"""Which names are one tensor."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, nn

from pytest_ckpt.core.phrasing import more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.state.tensors import is_hollow, local

Pair = tuple[str, str]


@dataclass(frozen=True)
class Ties:
    """Pairs of names, each in sorted order. Only those in `one_parameter` also share a gradient."""

    share_memory: list[Pair]
    one_parameter: list[Pair]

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
    for name, whole in tensors.items():
        tensor = local(whole)
        if tensor.layout == torch.strided and tensor.numel() and not is_hollow(tensor):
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
            if np.shares_memory(_addresses(local(tensors[name])), _addresses(local(tensors[other]))):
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


def compare_ties(actual: Ties, expected: Ties, names: Collection[str]) -> list[Finding]:
    """Findings on the ties among `names`."""

    def only_in(first: list[Pair], second: list[Pair]) -> list[Pair]:
        return sorted(pair for pair in set(first) - set(second) if pair[0] in names and pair[1] in names)

    findings = []
    if lost := only_in(expected.share_memory, actual.share_memory):
        cause = "The load made a tensor for each name, so training will move them apart."
        fix = "Copy into the tied model (no assign=True), or tie again after the load: model.tie_weights()."
        findings.append(_finding("tie-lost", lost, "were one tensor and are now two", cause, fix))
    elif lost := only_in(expected.one_parameter, actual.one_parameter):
        cause = "assign=True wraps each name anew. They get separate gradients, and part on the next .to()."
        fix = "Load without assign=True, or tie again after the load: model.tie_weights()."
        findings.append(_finding("tie-lost", lost, "share memory but are now two parameters", cause, fix))
    if added := only_in(actual.share_memory, expected.share_memory):
        cause = "The load tied weights that the saved model kept apart."
        fix = "Set tie_word_embeddings=False in the config before saving, or do not tie on load."
        findings.append(_finding("tie-added", added, "were separate and are now one tensor", cause, fix))
    return findings


def _finding(code: str, pairs: list[Pair], what: str, cause: str, fix: str) -> Finding:
    names = sorted({name for pair in pairs for name in pair})
    return Finding(code, names, f"{pairs[0][0]} and {pairs[0][1]} {what}{more(len(pairs) - 1)}", cause, fix)
