"""Make this process cheaper to fork.

A fork copies one entry for each page of memory, and an exit frees them again. With the libraries imported,
that takes longer than a tiny save. A write still copies only 4 KB of a huge page.
"""

import ctypes
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_HUGE = 2 << 20
_MADV_COLLAPSE = 25
_PATIENCE = 1.0  # Seconds. Where memory is fragmented, the kernel has to compact it first.


def merge_pages() -> None:
    """Move the heap into huge pages. Linux before 6.1 refuses, which does no harm."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    deadline = time.monotonic() + _PATIENCE
    for address in _heap():
        if time.monotonic() < deadline:
            madvise(address, _HUGE, _MADV_COLLAPSE)


def _heap() -> Iterator[int]:
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, _, _, _, *name = line.split()
            if permissions == b"rw-p" and name in ([], [b"[heap]"]):
                start, end = (int(each, 16) for each in span.split(b"-"))
                yield from range(start + -start % _HUGE, end - _HUGE + 1, _HUGE)
