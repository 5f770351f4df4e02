"""Run the next requests while pytest waits for this one, so that every core has work."""

import os
import select
from collections import deque
from collections.abc import Callable, Hashable, Iterable

from pytest_ckpt.compat.cgroups import core_limits
from pytest_ckpt.core.result import Result
from pytest_ckpt.workers.client import Call, Show

_MOST_AHEAD = 32


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *core_limits()])


class Lookahead:
    """Starts requests in the order in which their answers will be asked for, `width` at a time.

    A request that is not `shared` runs alone, and only once it is asked for.
    """

    def __init__(
        self, width: int, upcoming: Iterable[tuple[Hashable, Callable[[], Call[Result]] | None, bool]]
    ) -> None:
        self._width = width
        self._waiting = deque(upcoming)
        self._started: dict[Hashable, Call[Result]] = {}

    def wait_for(
        self, key: Hashable, submit: Callable[[], Call[Result]], show: Show | None = None
    ) -> Call[Result]:
        """The call for `key`, once it has ended. Meanwhile `show` gets its progress."""
        shared = key in self._started
        if not shared:
            if any(each == key for each, _, _ in self._waiting):
                while (head := self._waiting.popleft())[0] != key:
                    pass  # pytest has passed over it.
                shared = head[2]
            self._started[key] = submit()
        try:
            self._wait(self._started[key], shared, show)
        except BaseException:  # Such as pytest-timeout's.
            self._started.pop(key).close()
            raise
        return self._started.pop(key)

    def _wait(self, call: Call[Result], shared: bool, show: Show | None) -> None:
        while True:
            running = [each for each in self._started.values() if not each.is_done()]
            if shared and len(running) < self._width and self._can_start():
                other, start, _ = self._waiting.popleft()
                assert start is not None
                self._started[other] = start()
            elif call not in running:
                return
            else:
                poll = select.poll()
                for each in running:
                    poll.register(each, select.POLLIN)
                poll.poll(500)
                if show:
                    show(call.progress)

    def cancel(self, key: Hashable) -> None:
        if call := self._started.pop(key, None):
            call.close()

    def _can_start(self) -> bool:
        return bool(self._waiting) and self._waiting[0][2] and len(self._started) < _MOST_AHEAD

    def close(self) -> None:
        for call in self._started.values():
            call.close()
