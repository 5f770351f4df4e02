"""Progress of downloads from the Hub."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tqdm


@contextlib.contextmanager
def relay_downloads(show: Callable[[str], None]) -> Iterator[None]:
    """Every version reports through tqdm, but switches its bars off where there is no terminal."""
    bar: Any = tqdm.std.tqdm
    update = bar.update
    received = 0.0

    def relay(self: Any, n: float = 1) -> Any:
        nonlocal received
        before, received = received, received + n
        if received // 2**20 > before // 2**20:
            show(f"downloaded {received / 2**20:.0f} MB")
        return update(self, n)

    bar.update = relay
    try:
        yield
    finally:
        bar.update = update
