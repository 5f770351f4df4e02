"""Writers and readers that open their file in native code, where Python's audit hooks see nothing."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import safetensors.torch
import torch

from pytest_ckpt.compat.cpython import replaced


def replaces_atomically(path: str) -> bool:
    """Whether this file is never seen half written, as newer safetensors rename theirs into place."""
    return path.endswith(".safetensors") and _safetensors_renames()


@functools.cache
def _safetensors_renames() -> bool:
    with tempfile.TemporaryDirectory() as folder, open(path := f"{folder}/file", "w") as old:
        safetensors.torch.save_file({}, path)
        return os.fstat(old.fileno()).st_ino != os.stat(path).st_ino


@contextlib.contextmanager
def announcing(announce: Callable[[str, Any], None], looks: bool = False) -> Iterator[None]:
    """Call `announce(verb, path)` as each of them starts. With `looks`, `os.stat` is one of them."""
    # The path is the second argument of each, or else the only one.
    openers: list[tuple[str, Any, str]] = [
        ("write", torch.serialization._open_zipfile_writer_file, "__init__"),
        ("write", torch._C.ScriptModule, "save"),
        ("write", torch._C.ScriptFunction, "save"),
        ("write", safetensors.torch, "serialize_file"),
        ("write", sys.modules.get("safetensors.numpy"), "serialize_file"),
        ("read", torch._C, "import_ir_module"),
        # Libraries import this class by name, so it is changed in place. Its `__new__` has opened the file.
        ("read", safetensors.safe_open, "__init__"),
        ("read", safetensors.torch, "safe_open"),
        ("append to", torch.distributed.FileStore, "__init__"),
        ("look for", os if looks else None, "stat"),
    ]

    def announced(verb: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            path = args[:2][-1] if args else None
            path = kwargs.get("filename", path)
            if isinstance(path, str | os.PathLike):
                announce(verb, path)
            return None if original is object.__init__ else original(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for verb, owner, name in openers:
            if owner is not None:
                stack.enter_context(replaced(owner, name, functools.partial(announced, verb)))
        yield
