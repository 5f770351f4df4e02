"""Have the CPU's autocast follow CUDA's, where a script would otherwise raise or overflow."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from pytest_ckpt.compat.patches import patch

_SWITCHES = [
    patch(f"torch:set_autocast_{setting}", "The tensors obey only the CPU's autocast.")
    for setting in ("enabled", "dtype")
]
# CUDA computes these in float32.
_IN_FLOAT32 = (
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2"),
    *("pow", "reciprocal", "rsqrt", "softplus", "softmax", "log_softmax", "logsumexp", "sum", "cumsum"),
    *("cumprod", "layer_norm", "group_norm", "rms_norm", "norm", "linalg_vector_norm", "renorm", "dist"),
    *("pdist", "cosine_similarity", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("linalg_matrix_norm", "nuclear_norm"),
)
# CUDA computes these in half precision. The CPU leaves them as they are, or lacks their kernel.
_IN_HALF = ("mv", "addmv", "linalg_multi_dot", "chain_matmul", "lstm")
# CUDA gives the operands of these one dtype.
_IN_ONE_DTYPE = ("dot", "vdot", "tensordot", "cross", "bilinear", "scatter_add", "index_put")
# Only the CPU's autocast touches these, and it refuses the other half precision.
_AS_THEY_ARE = ("cat", "stack")

HALF = (torch.bfloat16, torch.float16)
_KEY = "AutocastCPU"
_KERNELS = torch.library.Library("aten", "IMPL")


def install() -> None:
    for row in _SWITCHES:
        row.around(_on_the_cpu_too)
    with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
        for names, kernel in {
            _IN_FLOAT32: _in_float32,
            _IN_HALF: _in_half,
            _IN_ONE_DTYPE: _in_one_dtype,
        }.items():
            for operation in _overloads(names):
                _KERNELS.impl(operation, functools.partial(kernel, operation), _KEY)
        for name in _AS_THEY_ARE:
            _KERNELS.impl(name, torch.library.fallthrough_kernel, _KEY)


def _on_the_cpu_too(set_autocast: Callable[..., None], *args: Any) -> None:
    set_autocast(*args)
    if args[:-1] in ((), ("cuda",)):
        set_autocast("cpu", args[-1])


def _overloads(names: tuple[str, ...]) -> Iterator[Any]:
    """Those that this version of torch casts on CUDA, where an LSTM has an operation of cuDNN's."""
    for name in names:
        packet = getattr(torch.ops.aten, name)
        for overload in (getattr(packet, each) for each in packet.overloads()):
            is_dispatched = torch._C._dispatch_has_kernel(overload.name())
            if is_dispatched and (
                name == "lstm" or overload.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA)
            ):
                yield overload


def _in_float32(operation: Any, /, *args: Any, **options: Any) -> Any:
    with torch._C._DisableAutocast():
        return operation(*tree_map_only(Tensor, _widened, args), **options)


def _in_half(operation: Any, /, *args: Any, **options: Any) -> Any:
    def narrowed(tensor: Tensor) -> Tensor:
        return tensor.to(torch.get_autocast_dtype("cpu")) if tensor.dtype == torch.float32 else tensor

    return tree_map_only(Tensor, narrowed, _in_float32(operation, *args, **options))


def _in_one_dtype(operation: Any, /, *args: Any, **options: Any) -> Any:
    if len({each.dtype for each in args if isinstance(each, Tensor) and each.is_floating_point()}) > 1:
        return _in_float32(operation, *args, **options)
    with torch._C._DisableAutocast():
        return operation(*args, **options)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor
