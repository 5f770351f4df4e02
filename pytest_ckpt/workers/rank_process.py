"""One rank as its supervisor sees it: a process, and everything that it has said."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pytest_ckpt.core.events import Died, Finished, Position, Progress, Raised, RankLog, Skipped
from pytest_ckpt.core.job import Placement
from pytest_ckpt.workers import process, rank
from pytest_ckpt.workers.channel import Channel
from pytest_ckpt.workers.holding import Hold, Paused, Resume

# How faulthandler words each signal.
_HEADLINES = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Aborted": signal.SIGABRT,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}

_KEPT_OUTPUT = 1 << 20


def is_installed() -> bool:
    return shutil.which("gdb") is not None


def held_by(stacks: str) -> int | None:
    """The fatal signal in whose handler a rank is waiting, read from what faulthandler printed."""
    for headline, number in _HEADLINES.items():
        if f"Fatal Python error: {headline}" in stacks:
            return number
    return None


def stack(pid: int) -> str:
    settings = ["set debuginfod enabled off", "set auto-load off", "set print frame-arguments none"]
    command = ["gdb", "--batch", "--nx", *(f"-iex={each}" for each in settings)]
    try:
        done = subprocess.run(
            [*command, f"--pid={pid}", "-ex=thread apply all -ascending bt 24"],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )
    except subprocess.TimeoutExpired:
        return "gdb gave no stack within 120 s"
    frames = re.findall(r"^(?:#\d+ |Thread \d+).*", done.stdout, re.MULTILINE)
    return "\n".join(frames) or f"gdb gave no stack: {done.stderr.strip()[-300:]}"


class RankProcess:
    def __init__(
        self,
        task: Callable[[rank.Rank], Any],
        index: int,
        placement: Placement,
        store: str,
        native_stack: bool,
        close: list[int],
        hold: Hold | None,
    ) -> None:
        self.index = index
        self.events: list[Any] = []
        self.paused: list[Paused] = []
        self.progress = ""
        self.imported: list[str] = []
        self.position: Position | None = None
        self.at_barrier = False
        self.has_failed = False
        self.ended_at: float | None = None
        self.native_stack = ""
        self.printed = 0
        self.text = {name: bytearray() for name in ("stdout", "stderr", "stacks")}

        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        pipes = {name: os.pipe() for name in self.text}
        self._names = {read: name for name, (read, _) in pipes.items()}
        self.descriptors = [ours.fileno(), *self._names]
        far = [theirs.detach(), *(write for _, write in pipes.values())]
        main = partial(rank.main, task, index, placement, rank.Pipes(*far), store, native_stack, hold)
        self.pid = process.start(main, keep=far, close=[*close, *self.descriptors])
        self._reaped = False
        for descriptor in far:
            os.close(descriptor)
        for descriptor in self._names:
            os.set_blocking(descriptor, False)

    def log(self) -> RankLog:
        text = {name: self.decoded(name) for name in self.text}
        return RankLog(self.index, self.events, text | {"native stack": self.native_stack})

    def decoded(self, name: str) -> str:
        return self.text[name].decode(errors="replace")

    def read(self, descriptor: int) -> bool:
        """Take in what is ready on one descriptor. False when it has closed."""
        if descriptor in self._names:
            return self._read_text(descriptor) != b""
        try:
            messages = self._channel.receive_ready()
        except EOFError:
            self.notice_death()
            return False
        for message in messages:
            self._take(message)
        return True

    def _read_text(self, descriptor: int) -> bytes | None:
        try:
            data = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return None
        text = self.text[self._names[descriptor]]
        text += data
        del text[:-_KEPT_OUTPUT]
        self.printed += len(data)
        return data

    def _take(self, message: object) -> None:
        match message:
            case rank.Control.AT_BARRIER:
                self.at_barrier = True
            case rank.Imported(modules):
                self.imported = modules
            case Progress(text):
                self.progress = text
            case Paused(_, event):
                self.paused.append(message)
                self.events.append(event)
            case Position():
                self.position = message
            case _:
                self.events.append(message)
        if isinstance(message, Finished | Skipped | Raised | Died):
            self.ended_at, self.has_failed = time.monotonic(), not isinstance(message, Finished)

    def is_gone(self) -> bool:
        """Whether the process has exited, though a child of it may hold its descriptors open."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return hasattr(os, "waitid") and not self._reaped and os.waitid(os.P_PID, self.pid, flags) is not None

    def notice_death(self, exit_code: int | None = None) -> None:
        if self.ended_at is None:
            reaped = self._reap()
            self._take(Died(exit_code or reaped, time.monotonic()))

    def send(self, message: rank.Control | Resume) -> None:
        with suppress(ConnectionError):
            self._channel.send(message)

    def signal(self, number: int) -> None:
        if not self._reaped:
            os.kill(self.pid, number)

    def _reap(self) -> int:
        self._reaped = True
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def stop(self) -> None:
        self.signal(signal.SIGKILL)

    def close(self) -> None:
        """After `stop`: collect the last output, and leave neither a zombie nor a descriptor."""
        if not self._reaped:
            self._reap()
        for descriptor in self._names:
            for _ in range(32):  # Bounded, as a child of the rank may still be printing.
                if not self._read_text(descriptor):
                    break
            os.close(descriptor)
        self._channel.close()
