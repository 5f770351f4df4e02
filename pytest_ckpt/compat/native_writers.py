"""Writers that open their file in native code, where Python's audit hooks see nothing."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import safetensors.torch
import torch


@contextlib.contextmanager
def announcing(announce: Callable[[Any], None]) -> Iterator[None]:
    """Call `announce(path)` before each of them starts to write."""
    # The path is the second argument of each.
    writers: list[tuple[Any, str]] = [
        (torch.serialization._open_zipfile_writer_file, "__init__"),
        (torch.jit.RecursiveScriptModule, "save"),
        (safetensors.torch, "serialize_file"),
    ]
    if "safetensors.numpy" in sys.modules:
        writers.append((sys.modules["safetensors.numpy"], "serialize_file"))

    def announced(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def write(*args: Any, **kwargs: Any) -> Any:
            if len(args) > 1:
                announce(args[1])
            return original(*args, **kwargs)

        return write

    with contextlib.ExitStack() as stack:
        for owner, name in writers:
            original = inspect.getattr_static(owner, name)
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, announced(original))
        yield
