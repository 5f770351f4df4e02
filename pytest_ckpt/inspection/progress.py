"""A progress bar over the elements of tensors. Checks report to it, and only a command shows it."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from pytest_ckpt.state.tensors import LazyTensor

_bar: ContextVar[Any] = ContextVar("bar", default=None)


@contextmanager
def shown(is_shown: bool) -> Iterator[None]:
    """The bar appears on standard error once the block has taken a second. In a log it is drawn seldom."""
    if not is_shown:
        yield
        return
    interval = 0.2 if sys.stderr.isatty() else 2
    with tqdm(total=0, unit=" values", unit_scale=True, delay=1, mininterval=interval, leave=False) as bar:
        token = _bar.set(bar)
        try:
            yield
        finally:
            _bar.reset(token)


def expect(label: str, tensors: Iterable[LazyTensor]) -> None:
    """These tensors are about to be read."""
    if (bar := _bar.get()) is not None:
        bar.set_description(label, refresh=False)
        bar.total = bar.n + sum(tensor.numel for tensor in tensors)


def advance(elements: int) -> None:
    if (bar := _bar.get()) is not None:
        bar.update(elements)
