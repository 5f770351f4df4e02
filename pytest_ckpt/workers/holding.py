"""Hold back an operation in a launch, and tell when the other ranks have nothing left to do but wait."""

import sys
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psutil

from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.workers import process

SAMPLE = 0.05
_BUSY_WAIT = 3.0  # Seconds of CPU time that a loop may spend beyond the patience, before it counts as a wait.


class Hold(Protocol):
    """Hears every event of a launch. A `FileOperation` or `Began` waits for as long as it is `held`."""

    held: list[tuple[int, object]]
    """Events, each with its rank."""
    patience: float
    """For how many seconds all ranks have to stand still, before they are taken to wait."""

    def hear(self, rank: int, event: object) -> None: ...

    def hear_stillness(self) -> None:
        """Let something go."""


@dataclass(frozen=True)
class Paused:
    thread: int
    event: object


@dataclass(frozen=True)
class Resume:
    thread: int


@dataclass(frozen=True)
class Slept:
    line: str
    seconds: float


def report_sleeps(emit: Callable[[Slept], None]) -> None:
    """Call this before the user's code is imported, which may bind `sleep` by name."""
    sleep = time.sleep

    def reported(seconds: float) -> None:
        caller = sys._getframe(1)
        emit(Slept(f"{caller.f_code.co_filename}:{caller.f_lineno}", seconds))
        sleep(seconds)

    time.sleep = reported  # type: ignore[assignment]


class Stillness:
    """Times how long the ranks have done nothing new.

    Time that a rank spends waiting for a core does not count, so a busy machine makes no rank seem to wait.
    Nor does a line's first sleep, however long: only a sleep that is repeated can be polling.
    """

    def __init__(self, pids: Sequence[int]) -> None:
        self._pids = pids
        self._known: set[tuple[int, Hashable]] = set()
        self._idle = self._cpu_before = self._sampled_at = self._wakes_at = 0.0

    def hear(self, rank: int, event: object) -> None:
        if isinstance(event, Slept | FileOperation):
            key = rank, event.line if isinstance(event, Slept) else event
            if key in self._known:
                return
            self._known.add(key)
        if isinstance(event, Slept):
            self._wakes_at = max(self._wakes_at, time.monotonic() + event.seconds)
        self._restart()

    def outlasts(self, patience: float) -> bool:
        if (now := time.monotonic()) < max(self._sampled_at + SAMPLE, self._wakes_at):
            return False
        self._sampled_at, cpu = now, self._cpu_seconds()
        self._cpu_before = self._cpu_before or cpu
        self._idle += 0 if any(map(process.is_running, self._pids)) else SAMPLE
        if is_over := self._idle > patience or cpu - self._cpu_before > patience + _BUSY_WAIT:
            self._restart()
        return is_over

    def _restart(self) -> None:
        self._idle, self._cpu_before, self._sampled_at = 0.0, 0.0, time.monotonic()

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return float(sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self._pids))
        return self._cpu_before
