"""Tell the plugin's own work inside a script's process from the script's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


@contextmanager
def own_work() -> Iterator[None]:
    """What this thread does meanwhile is the plugin's, and is neither guarded nor logged."""
    before, _thread.is_own = is_own_work(), True
    try:
        yield
    finally:
        _thread.is_own = before


def is_own_work() -> bool:
    return bool(getattr(_thread, "is_own", False))
