"""Writers and readers that open their file in native code, where Python's audit hooks see nothing."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import safetensors.torch

from pytest_ckpt.compat.patches import patch

_REASON = "It opens a file in native code."
# The path is the second argument of each, or else the only one.
_OPENERS = [
    ("write", patch("torch.serialization:_open_zipfile_writer_file.__init__", _REASON)),
    ("write", patch("torch._C:ScriptModule.save", _REASON)),
    ("write", patch("torch._C:ScriptFunction.save", _REASON)),
    ("write", patch("safetensors.torch:serialize_file", _REASON)),
    ("write", patch("safetensors.numpy:serialize_file", _REASON)),
    ("read", patch("torch._C:import_ir_module", _REASON)),
    # Libraries import this class by name, so it is changed in place. Its `__new__` has opened the file.
    ("read", patch("safetensors:safe_open.__init__", _REASON)),
    ("read", patch("safetensors.torch:safe_open", _REASON)),
    ("append to", patch("torch.distributed:FileStore.__init__", _REASON)),
]
_STAT = patch("os:stat", "It has no audit event, and a rank may act on whether a file exists.")


@functools.cache
def safetensors_renames() -> bool:
    """Whether its files are never seen half written, as newer versions rename theirs into place."""
    with tempfile.TemporaryDirectory() as folder, open(path := f"{folder}/file", "w") as old:
        safetensors.torch.save_file({}, path)
        return os.fstat(old.fileno()).st_ino != os.stat(path).st_ino


@contextlib.contextmanager
def announcing(announce: Callable[[str, Any], None], looks: bool = False) -> Iterator[None]:
    """Call `announce(verb, path)` as each of them starts. With `looks`, `os.stat` is one of them."""

    def announced(verb: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path = kwargs.get("filename", args[:2][-1] if args else None)
        if isinstance(path, str | os.PathLike):
            announce(verb, path)
        return None if original is object.__init__ else original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for verb, opener in [*_OPENERS, ("look for", _STAT)] if looks else _OPENERS:
            stack.enter_context(opener.during(functools.partial(announced, verb)))
        yield
