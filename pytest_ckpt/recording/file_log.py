"""A log of which rank changes which path, so that a race is found without having to lose it."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from pytest_ckpt.compat import native_writers
from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.workers.pickling import is_library_file

# For each audit event: our verb, and the positions of its path, that path's folder descriptor and its source.
_EVENTS: dict[str, tuple[str, int, int | None, int | None]] = {
    "os.rename": ("rename to", 1, 3, 0),
    "os.link": ("link", 1, 3, None),
    "os.symlink": ("link", 1, 2, None),
    "os.truncate": ("write", 0, None, None),
    "os.remove": ("remove", 0, 1, None),
    "os.rmdir": ("remove", 0, 1, None),
    "shutil.copytree": ("copy a folder to", 1, None, 0),
}
_SPAWNS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork")
_WRITING = os.O_WRONLY | os.O_RDWR


@contextmanager
def logging_writes(log: Callable[[FileOperation], None]) -> Iterator[None]:
    """Call `log` before each file operation of this process, on any thread."""
    active, busy = True, threading.local()

    def note(verb: str, path: str, source: str = "") -> None:
        is_scratch = "__pycache__" in path or path.endswith(".lock") or path.startswith(("/proc/", "/dev/"))
        if not is_scratch or path.startswith("/dev/shm/"):
            log(FileOperation(verb, path, _users_line(), source))

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if not active or not (event == "open" or event in _EVENTS or event in _SPAWNS) or vars(busy):
            return
        busy.now = True
        try:
            if event in _SPAWNS:
                note("spawn", _command(event, args))
            elif event in _EVENTS:
                verb, path, folder, source = _EVENTS[event]
                if not isinstance(args[path], int):
                    target = _absolute(args[path], None if folder is None else args[folder])
                    note(verb, target, "" if source is None else _absolute(args[source]))
            elif args[2] & _WRITING and not isinstance(args[0], int):
                # Appending ranks keep each other's lines, and only one rank can create a file exclusively.
                verb = "append to" if args[2] & os.O_APPEND else "create" if args[2] & os.O_EXCL else "write"
                if not os.path.isdir(args[0]):
                    note(verb if args[2] & os.O_CREAT else "update", os.path.realpath(os.fsdecode(args[0])))
        finally:
            del busy.now

    sys.addaudithook(hear)
    try:
        with native_writers.announcing(lambda path: note("write", os.path.realpath(os.fsdecode(path)))):
            yield
    finally:
        active = False


def _command(event: str, args: tuple[Any, ...]) -> str:
    command = args[1] if event == "subprocess.Popen" else args[0] if args else "a fork"
    return " ".join(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))


def _absolute(path: Any, folder: int | None = None) -> str:
    """The last part is not followed: these operations act on a link itself."""
    name = os.fsdecode(path)
    if folder is not None and folder >= 0:
        with suppress(OSError):
            name = os.path.join(os.readlink(f"/proc/self/fd/{folder}"), name)
    parent, last = os.path.split(os.path.abspath(name))
    return os.path.join(os.path.realpath(parent), last)


def _users_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_library_file(frame.f_code.co_filename) and frame.f_code.co_filename != "<string>":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "library code"
