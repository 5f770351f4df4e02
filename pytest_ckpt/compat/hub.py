"""Show the progress of downloads from the Hub, and run none of the code that a model's folder brings.

Withholding `trust_remote_code` is not enough, as some configs can grant it to themselves. So the refusal
stands where a library takes up a Python file, whoever asked it to.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unittest import mock

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.errors import CannotRun

_FIRST_USE = "It is the first thing done with a folder's Python file, before that is copied or imported."
_TAKING_UP = (
    patch("transformers.dynamic_module_utils:check_imports", _FIRST_USE),
    patch("diffusers.utils.dynamic_modules_utils:check_imports", _FIRST_USE),
)
_PROMPT_SECONDS = patch(
    "transformers.dynamic_module_utils:TIME_OUT_REMOTE_CODE",
    "At 0, transformers refuses a folder's code without asking on the terminal.",
)
_is_refusing = ContextVar("is_refusing", default=False)
_UPDATE = patch("tqdm.std:tqdm.update", "The Hub switches its bars off where there is no terminal.")


class RemoteCodeRefused(CannotRun):
    """A library was about to run a Python file of a checkpoint."""


@contextmanager
def no_remote_code() -> Iterator[None]:
    """Inside the block, transformers, diffusers and sentence-transformers run no file of a model's folder.

    An attempt raises `RemoteCodeRefused`. Wrap the reading of a config as well as the building of its model.
    """
    _install()
    token = _is_refusing.set(True)
    try:
        with mock.patch.object(*_PROMPT_SECONDS.locate(), 0):
            yield
    finally:
        _is_refusing.reset(token)


@functools.cache
def _install() -> None:
    """The patches stay, since diffusers may be imported only inside the block, or not be installed."""
    for row in _TAKING_UP:
        row.around(_refuse)


def _refuse(check_imports: Callable[[Any], Any], filename: Any) -> Any:
    if _is_refusing.get():
        raise RemoteCodeRefused(f"it needs remote code, {Path(filename).name}, which was not run")
    return check_imports(filename)


@contextlib.contextmanager
def relay_downloads(show: Callable[[str], None]) -> Iterator[None]:
    """Every version of the Hub's client reports through tqdm."""
    received = 0.0

    def relay(update: Callable[..., Any], self: Any, n: float = 1) -> Any:
        nonlocal received
        before, received = received, received + n
        if received // 2**20 > before // 2**20:
            show(f"downloaded {received / 2**20:.0f} MB")
        return update(self, n)

    with _UPDATE.during(relay):
        yield
