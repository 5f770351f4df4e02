"""Have a wide layer take only every few of its inputs, where a model is too much for a CPU.

Every tensor keeps its shape and is still trained, so what is saved and restored is what it always is.
The CPU's own kernels are wrapped, which no wrapper, sharding or recomputation of a model can tell.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_ckpt.compat.kernels import around_kernel

_KEPT_INPUTS, _KEPT_CHANNELS, _WIDEST_STRIDE = 64, 8, 15


@dataclass(frozen=True)
class ThinLayers:
    what = "wide layers were thinned to some of their inputs"


class Layers:
    """The products of a model's passes. `thins` hears what each wide one costs, and says whether to."""

    def __init__(self, is_in_a_pass: Callable[[], bool], thins: Callable[[int], bool]) -> None:
        self._is_in_a_pass, self._thins = is_in_a_pass, thins

    def install(self) -> None:
        """For the rest of this process."""
        around_kernel("mm", self._multiply)
        around_kernel("addmm", self._multiply)
        around_kernel("convolution", self._convolve)
        around_kernel("convolution_backward", self._convolve_back)

    def _stride(self, inputs: int, outputs: int, most: int = _WIDEST_STRIDE) -> int:
        """An odd one, as samples or the parts of a complex number may take turns."""
        stride = (min(inputs // _KEPT_INPUTS, most, _WIDEST_STRIDE) - 1) | 1
        return stride if stride > 1 and self._is_in_a_pass() and self._thins(inputs * outputs) else 1

    def _multiply(self, multiply: Callable[..., Any], /, *operands: Tensor, **options: Any) -> Any:
        *bias, left, right = operands
        fit = left.dim() == right.dim() == 2 and left.shape[1] == len(right)
        if fit and (stride := self._stride(len(right), len(left) * right.shape[1])) > 1:
            left, right = left[:, ::stride] * math.sqrt(stride), right[::stride]
        return multiply(*bias, left, right, **options)

    def _convolve(self, convolve: Callable[..., Any], values: Tensor, weight: Tensor, *rest: Any) -> Any:
        _, steps, _, _, is_transposed, _, groups = rest
        if (stride := self._stride_of_channels(values, weight, steps, is_transposed, groups)) > 1:
            values, weight = (
                values[:, ::stride],
                _of_inputs(weight, stride, is_transposed) * math.sqrt(stride),
            )
        return convolve(values, weight, *rest)

    def _convolve_back(
        self, go_back: Callable[..., Any], gradient: Tensor, values: Tensor, weight: Tensor, *rest: Any
    ) -> Any:
        _, steps, _, _, is_transposed, _, groups, _ = rest
        if (stride := self._stride_of_channels(values, weight, steps, is_transposed, groups)) == 1:
            return go_back(gradient, values, weight, *rest)
        scale, kept = math.sqrt(stride), partial(_of_inputs, stride=stride, is_transposed=is_transposed)
        of_values, of_weight, of_bias = go_back(gradient, values[:, ::stride], kept(weight) * scale, *rest)
        if (part := of_values) is not None:
            (of_values := torch.zeros_like(values))[:, ::stride] = part
        if (part := of_weight) is not None:
            kept(of_weight := torch.zeros_like(weight)).copy_(part * scale)
        return of_values, of_weight, of_bias

    def _stride_of_channels(
        self, values: Tensor, weight: Tensor, steps: list[int], is_transposed: bool, groups: int
    ) -> int:
        if groups > 1 or values.dim() != weight.dim() or values.shape[1] != weight.shape[not is_transposed]:
            return 1
        places = len(values) * math.prod(values.shape[2:]) // (1 if is_transposed else math.prod(steps))
        inputs = values.shape[1] * math.prod(weight.shape[2:])
        return self._stride(inputs, places * weight.shape[is_transposed], values.shape[1] // _KEPT_CHANNELS)


def _of_inputs(weight: Tensor, stride: int, is_transposed: bool) -> Tensor:
    return weight[::stride] if is_transposed else weight[:, ::stride]
