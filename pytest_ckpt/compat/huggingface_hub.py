"""Progress of downloads from the Hub."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pytest_ckpt.compat.patches import patch

_UPDATE = patch("tqdm.std:tqdm.update", "The Hub switches its bars off where there is no terminal.")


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
