"""Do work in the server ahead of its forks, but none that would end its forking."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from pytest_ckpt.compat.cuda import has_gpu, is_driver_initialized
from pytest_ckpt.workers import process

Step = tuple[str, Callable[[], object]]
"""A function, and the name of those that stand or fall with it."""


def preload(modules: Sequence[str]) -> None:
    missing = [name for name in modules if name not in sys.modules]
    get_ahead([(name.partition(".")[0], partial(importlib.import_module, name)) for name in missing])


def get_ahead(steps: Sequence[Step]) -> None:
    """Take the steps that leave CUDA alone. Where there is a GPU, a fork tries them first.

    Importing bitsandbytes initializes CUDA, and so does `dcp.save` of tensors that are all on the CPU.
    """
    while steps:
        harmless = _count_harmless(steps) if has_gpu() else len(steps)
        for _, function in steps[:harmless]:
            _take(function)
        steps = [step for step in steps[harmless:] if step[0] != steps[harmless][0]]


def _take(function: Callable[[], object]) -> None:
    # Only a head start: a worker that needs it does it again, and reports the error.
    with suppress(Exception):
        function()


def _count_harmless(steps: Sequence[Step]) -> int:
    read, write = os.pipe()
    pid = process.start(partial(_try, steps, write), keep=[write], close=[read])
    os.close(write)
    with open(read, "rb") as marks:
        count = len(marks.read())
    os.waitpid(pid, 0)
    return count


def _try(steps: Sequence[Step], marks: int) -> None:
    for _, function in steps:
        _take(function)
        if is_driver_initialized():
            return
        os.write(marks, b".")
