"""Wrap the CPU's own kernels, which lie below autograd, tensor subclasses and sharding."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_LIBRARIES: list[torch.library.Library] = []


def around_kernel(name: str, wrapper: Callable[..., Any]) -> None:
    """For the rest of this process, `wrapper` gets the kernel and then its arguments. It needs torch 2.9."""

    def call(keys: Any, /, *args: Any, **options: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return wrapper(partial(kernel.call_boxed, keys), *args, **options)

    if hasattr(torch.library, "get_kernel"):
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
            library.impl(name, call, "CPU", with_keyset=True, allow_override=True)
