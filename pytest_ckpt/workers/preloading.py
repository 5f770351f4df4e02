"""Import modules in the server, but none that would end its forking."""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pytest_ckpt.compat.cuda import has_gpu, is_driver_loaded
from pytest_ckpt.workers import process


def preload(names: Sequence[str]) -> None:
    """Where there is a GPU, a fork tries the imports first: some, like bitsandbytes, initialize CUDA."""
    names = [name for name in names if name not in sys.modules]
    while names:
        harmless = _count_harmless(names) if has_gpu() else len(names)
        for name in names[:harmless]:
            _import(name)
        culprit = [name.partition(".")[0] for name in names[harmless : harmless + 1]]
        names = [name for name in names[harmless:] if name.partition(".")[0] not in culprit]


def _import(name: str) -> None:
    # Only a head start: a worker that needs the module imports it again, and reports the error.
    with suppress(Exception):
        importlib.import_module(name)


def _count_harmless(names: Sequence[str]) -> int:
    read, write = os.pipe()
    pid = process.start(partial(_try, names, write), keep=[write], close=[read])
    os.close(write)
    with open(read, "rb") as marks:
        count = len(marks.read())
    os.waitpid(pid, 0)
    return count


def _try(names: Sequence[str], marks: int) -> None:
    for name in names:
        _import(name)
        if is_driver_loaded():
            return
        os.write(marks, b".")
