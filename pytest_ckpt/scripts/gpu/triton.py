"""Run Triton's kernels on the pretend GPU, by Triton's own interpreter."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map_only

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.errors import CannotRun

_LAUNCH = patch("triton.runtime.jit:JITFunction.run", "It would compile the kernel for a real GPU.")
_CALL = patch("triton.runtime.jit:JITFunction.__call__", "One kernel may call another.")
_BENCHMARK = patch("triton.runtime.autotuner:Autotuner._bench", "Every run has to take the same config.")
_ARGUMENT = patch("triton.runtime.interpreter:_implicit_cvt", "A compiled kernel gets a float as a tensor.")
_LIBDEVICE = {
    patch(f"triton.language.extra.libdevice:{name}", "The interpreter lacks it."): getattr(torch, name)
    for name in ("rsqrt", "sqrt", "tanh", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "pow")
}

_MOST_PROGRAMS = 4096  # Each takes about a millisecond.


def install(note: Callable[[str], None]) -> None:
    _LAUNCH.around(functools.partial(_launch, note))
    _CALL.around(lambda _, kernel, *args, **kwargs: _interpreted(kernel.fn)(*args, **kwargs))
    _BENCHMARK.around(lambda *_, **__: [0.0, 0.0, 0.0])
    _ARGUMENT.around(_as_compiled)
    for row, function in _LIBDEVICE.items():
        row.around(functools.partial(_computed_by, function))


def _as_compiled(convert: Callable[[Any], Any], argument: Any) -> Any:
    from triton.language import float32, full

    return full((), argument, float32) if isinstance(argument, float) else convert(argument)


def _computed_by(function: Callable[..., Any], _: Any, block: Any, *others: Any) -> Any:
    """The interpreter keeps a block's values in the array of its handle."""
    operands = [each.handle.data if hasattr(each, "handle") else each for each in (block, *others)]
    values = function(*(torch.tensor(each) for each in operands)).numpy().astype(operands[0].dtype)
    return type(block)(type(block.handle)(values, block.handle.dtype), block.type)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function)


def _launch(
    note: Callable[[str], None], _: Any, kernel: Any, /, *args: Any, grid: Any, **options: Any
) -> None:
    """The interpreter cannot compute in bfloat16, so such memory is widened for it."""
    widened: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype is not torch.bfloat16:
            return tensor
        if (address := tensor.untyped_storage().data_ptr()) not in widened:
            memory = tensor.new_empty(0).set_(tensor.untyped_storage())
            widened[address] = memory, memory.float()
        return widened[address][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def limited(arguments: dict[str, Any]) -> tuple[int, ...]:
        sizes = tuple(grid(arguments) if callable(grid) else grid)
        if math.prod(sizes) > _MOST_PROGRAMS:
            raise ValueError(f"its grid has over {_MOST_PROGRAMS:,} programs")
        return sizes

    note("Triton's kernels were run by its interpreter")
    with torch._C.DisableTorchFunction(), numpy.errstate(all="ignore"):
        args, options = tree_map_only(torch.Tensor, widen, (args, options))
        try:
            _interpreted(kernel.fn).run(*args, grid=limited, **options)
        except Exception as error:
            what = f"the pretend GPU cannot run the Triton kernel {kernel.__name__} ({error!s:.200})"
            raise CannotRun(f"{what}; turn it off for the test") from error
        for memory, wide in widened.values():
            memory.copy_(wide)
