"""A log of which rank reads or changes which path, so that a race is found without having to lose it."""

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
_LISTINGS = ("os.listdir", "os.scandir")
_HEARD = frozenset({"open", *_EVENTS, *_SPAWNS, *_LISTINGS})
_WRITING = os.O_WRONLY | os.O_RDWR
_SYSTEM = ("/proc/", "/dev/", "/sys/", "/etc/")


@contextmanager
def logging_writes(log: Callable[[FileOperation], None]) -> Iterator[None]:
    """Call `log` before each file operation of this process, on any thread."""
    active, busy = True, threading.local()

    def note(verb: str, path: str, source: str = "") -> None:
        is_scratch = "__pycache__" in path or path.endswith(".lock") or path.startswith(_SYSTEM)
        if not is_scratch or path.startswith("/dev/shm/"):
            log(FileOperation(verb, path, users_line(), source))

    def note_opening(verb: str, path: Any) -> None:
        name = os.fsdecode(path)
        if verb not in ("read", "list") or not (is_library_file(name) or _is_for_source_code()):
            note(verb, os.path.realpath(name))

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if not active or event not in _HEARD or vars(busy):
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
            elif event in _LISTINGS:
                folder = args[0]
                note_opening("list", f"/proc/self/fd/{folder}" if isinstance(folder, int) else folder or ".")
            elif not isinstance(args[0], int) and (verb := _verb_of_open(*args)):
                note_opening(verb, args[0])
        finally:
            del busy.now

    sys.addaudithook(hear)
    try:
        with native_writers.announcing(note_opening):
            yield
    finally:
        active = False


def _verb_of_open(path: Any, mode: str | None, flags: int) -> str | None:
    if os.path.isdir(path):
        return None
    if not flags & _WRITING:
        # The event of `os.open` leaves out the folder that a name is relative to, as in `shutil.rmtree`.
        return "read" if mode or os.path.isabs(path) or os.path.exists(path) else None
    if not flags & os.O_CREAT:
        return "update"
    # Appending ranks keep each other's lines, and only one rank can create a file exclusively.
    return "append to" if flags & os.O_APPEND else "create" if flags & os.O_EXCL else "write"


def _is_for_source_code() -> bool:
    """Whether the caller of our hook is the import system, or reads lines for a traceback."""
    frame = sys._getframe(3)
    return frame.f_globals.get("__name__", "").startswith(
        ("importlib", "_frozen_importlib", "tokenize", "zipimport")
    )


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


def users_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_library_file(frame.f_code.co_filename) and frame.f_code.co_filename != "<string>":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "library code"
