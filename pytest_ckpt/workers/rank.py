"""The inside of one rank: runs a task, and sends its events to the supervisor."""

import ctypes
import enum
import faulthandler
import gc
import itertools
import os
import queue
import resource
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

from pytest_ckpt.compat import patches
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import (
    Awaited,
    Began,
    FileOperation,
    Finished,
    Raised,
    Returned,
    Signalled,
    Skipped,
    Stage,
)
from pytest_ckpt.core.job import Placement
from pytest_ckpt.workers import process
from pytest_ckpt.workers.channel import Channel
from pytest_ckpt.workers.holding import Hold, Paused, Resume, report_sleeps
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.workers.process import measuring_coverage

STACK_SIGNAL = signal.SIGUSR2
FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
LISTENER = "pytest-ckpt"
PACKAGE = f"{Path(__file__).parents[1]}/"
OWN_ERROR = "_is_pytest_ckpts"
"""The attribute of an exception that came from the plugin's own work."""

_PR_SET_PTRACER = 0x59616D61


class Control(enum.Enum):
    """What a rank and its supervisor say to each other, beside events."""

    AT_BARRIER = enum.auto()
    RELEASE = enum.auto()
    ASK_POSITION = enum.auto()


@dataclass(frozen=True)
class Imported:
    modules: list[str]


@dataclass(frozen=True)
class Pipes:
    """The descriptors that lead from a rank to its supervisor."""

    channel: int
    stdout: int
    stderr: int
    stacks: int


class Rank:
    """What a task gets: its place in the group, and a line to the supervisor."""

    def __init__(
        self, index: int, placement: Placement, pipes: Pipes, native_stack: bool, hold: Hold | None
    ) -> None:
        self.index = index
        self.placement = placement
        self.hold = hold
        """What steers this launch, if it is one that holds an operation back."""
        self.paused: dict[int, threading.Event] = {}
        """The threads that wait for the supervisor's leave, by their `ident`."""
        self.until_exit = ExitStack()
        """Holds what must outlast the task, since threads and exit handlers run after it."""
        self._pipes = pipes
        self._native_stack = native_stack
        self._channel = Channel(socket.socket(fileno=pipes.channel))
        self._sending = threading.Lock()
        self._released: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._barriers = itertools.count()
        self._pid = os.getpid()
        self._modules = len(sys.modules)

    def stage(self, name: str) -> None:
        """Say what runs from now on. An exception in stage `save` becomes `save-raised`."""
        self.emit(Stage(name))

    def emit(self, event: object) -> None:
        """Hand the supervisor plain data, which it keeps even if this rank then dies."""
        if os.getpid() != self._pid:  # A process that the user's code has forked.
            return
        if self.hold and isinstance(event, FileOperation | Began):
            self.paused[thread := threading.get_ident()] = threading.Event()
            self.emit(Paused(thread, event))
            self.paused[thread].wait()
            del self.paused[thread]
            return
        with self._sending:
            self._channel.send(event)

    def barrier(self) -> None:
        """Wait for every rank, without a collective: ours must never pair with one of the user's."""
        if self.placement.world_size > 1:
            self.emit(Signalled(key := ("our barrier", next(self._barriers))))
            self.emit(Control.AT_BARRIER)
            self._released.get()
            self.emit(Awaited(key))

    def stop_early(self) -> None:
        """End well here, without unwinding the code that is running. The supervisor kills the process."""
        self._end(Finished())
        threading.Event().wait()

    def give_up(self) -> None:
        """As `stop_early`, in a launch that is thrown away. The other ranks are not waited for."""
        self._end(Skipped("the launch was given up"))
        threading.Event().wait()

    def _end(self, ending: Finished | Skipped | Raised) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        # From the end, since touching every name would copy the pages that hold them.
        imported = list(itertools.islice(reversed(sys.modules), max(len(sys.modules) - self._modules, 0)))
        self.emit(Imported(imported[::-1]))
        self.emit(ending)

    def watch_for_crashes(self) -> None:
        """Have a fatal signal print every thread's stack, and wait for gdb if a native one is wanted."""
        faulthandler.disable()
        if self._native_stack:
            libc = ctypes.CDLL(None)
            if sys.platform == "linux":
                libc.prctl(_PR_SET_PTRACER, os.getppid(), 0, 0, 0)
            for number in FATAL_SIGNALS:
                # faulthandler hands on to the handler that it found. `pause` holds the process there.
                libc.signal(int(number), libc.pause)
        faulthandler.enable(self._pipes.stacks, all_threads=True)
        faulthandler.register(STACK_SIGNAL, self._pipes.stacks, all_threads=True)

    def _listen(self) -> None:
        from pytest_ckpt.compat.torch_distributed import position

        with suppress(EOFError, ConnectionError):
            while True:
                match self._channel.receive():
                    case Control.RELEASE:
                        self._released.put(None)
                    case Resume(thread):
                        self.paused[thread].set()
                    case _:
                        self.emit(position())


def main(
    task: Callable[[Rank], Any],
    index: int,
    placement: Placement,
    pipes: Pipes,
    store: str,
    native: bool,
    hold: Hold | None,
) -> None:
    process.die_with_parent(signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for source, target in ((pipes.stdout, 1), (pipes.stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    os.set_inheritable(pipes.channel, False)
    os.set_inheritable(pipes.stacks, False)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(write_through=True, line_buffering=True)  # type: ignore[union-attr]
    patches.forget_exit_handlers()
    gc.freeze()
    gc.enable()
    rank = Rank(index, placement, pipes, native, hold)
    rank.watch_for_crashes()
    try:
        if placement.backend:
            from pytest_ckpt.compat.torch_distributed import join_group

            join_group(index, placement, store)
        if placement.backend or hold:
            threading.Thread(target=rank._listen, name=LISTENER, daemon=True).start()
        if hold:
            report_sleeps(rank.emit)
        with measuring_coverage():
            rank.emit(Returned(task(rank)))
            rank.stage("exit")
            patches.shut_down()
            rank.until_exit.close()
        ending: Finished | Skipped | Raised = Finished()
    except BaseException as error:
        if isinstance(error.__cause__, CannotRun):  # A library has passed on a refusal of ours.
            error = error.__cause__
        # By name, so as to import neither pytest nor unittest.
        skips = isinstance(error, CannotRun) or type(error).__name__ in ("Skipped", "SkipTest")
        ending = Skipped(str(error) or "skipped") if skips else describe(error)
    rank._end(ending)
    if placement.backend and os.getpid() == rank._pid:
        # Leaving would break the other ranks' connections, and turn their hang into an error.
        threading.Event().wait()


def describe(error: BaseException) -> Raised:
    """The exception, less the frames by which this package called the code that raised it."""
    start: TracebackType | None = error.__traceback__
    while start and start.tb_next and start.tb_frame.f_code.co_filename.startswith(PACKAGE):
        start = start.tb_next
    frames = traceback.extract_tb(start)
    trace, text = "".join(traceback.format_exception(type(error), error, start)), str(error)
    if type(error).__name__ == "CheckpointException":  # DCP's text is each rank's whole traceback.
        inner, frames_inside = next(iter(vars(error)["_failures"].values()))
        text = f"{type(inner).__name__}: {inner}"
        frames += frames_inside
    lines = [f"{frame.filename}:{frame.lineno}" for frame in frames]
    users = [line for line in lines if not is_library_file(line) and not line.startswith("<")]
    functions = tuple(frame.name for frame in frames)
    is_own = any(hasattr(each, OWN_ERROR) for each in (error, error.__cause__, error.__context__))
    return Raised(type(error).__name__, text, trace, lines[-1], users[-1] if users else "", functions, is_own)
