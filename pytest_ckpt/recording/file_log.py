"""A log of which rank reads or changes which path, so that a race is found without having to lose it."""

import glob
import os
import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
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
    "os.mkdir": ("make the folder", 0, 2, None),
    "shutil.rmtree": ("remove the folder", 0, 1, None),
    "shutil.copytree": ("copy a folder to", 1, None, 0),
}
_SPAWNS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork")
_LISTINGS = ("os.listdir", "os.scandir")
_HEARD = frozenset({"open", *_EVENTS, *_SPAWNS, *_LISTINGS})
_WRITING = os.O_WRONLY | os.O_RDWR
_SYSTEM = ("/proc/", "/dev/", "/sys/", "/etc/")
_WORD = re.compile(r"""[^\s'"=,;|&<>()]+""")
# Modules and functions that read source code, or that list a folder only to remove from it. Every rank runs
# those of the libraries, and only the main one goes on to remove anything.
_READERS_OF_CODE = ("importlib", "_frozen_importlib", "tokenize", "zipimport", "linecache")
_CLEANERS = {
    "shutil": ("_rmtree_safe_fd", "_rmtree_safe_fd_step", "_rmtree_unsafe"),
    "transformers": ("save_pretrained", "sort_checkpoints", "_sorted_checkpoints"),
    "diffusers": ("save_pretrained",),
    "accelerate": ("save_model",),
    "huggingface_hub": ("save_torch_state_dict",),
}
_GLOBS: dict[object, str] = {("glob", "_iglob"): "pathname", ("pathlib", "glob"): "pattern"}
_MOST_LOOKS = 20


@contextmanager
def logging_writes(log: Callable[[FileOperation], None], looks: bool = False) -> Iterator[None]:
    """Call `log` before each file operation of this process, on any thread.

    With `looks`, asking whether a path exists is an operation too.
    """
    active, busy, pid = True, threading.local(), os.getpid()
    looked: Counter[FileOperation] = Counter()

    def note(verb: str, path: str, source: str = "") -> None:
        is_scratch = "__pycache__" in path or path.endswith(".lock") or path.startswith(_SYSTEM)
        if os.getpid() != pid or (is_scratch and not path.startswith("/dev/shm/")):
            return
        operation = FileOperation(
            verb, path, users_line(), source, size_of(path), verb == "write" and _is_atomic(), _is_alike(path)
        )
        if verb == "list":
            operation = replace(operation, only=_wildcards())
        looked[operation] += verb == "look for"
        if looked[operation] <= _MOST_LOOKS:
            log(operation)

    def note_opening(verb: str, path: Any) -> None:
        name = os.fsdecode(path)
        if verb not in ("read", "list", "look for") or not (is_library_file(name) or _is_incidental(verb)):
            note(verb, os.path.realpath(name))

    def hear_native(verb: str, path: Any) -> None:
        if not vars(busy):
            busy.now = True
            try:
                note_opening(verb, path)
            finally:
                del busy.now

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if not active or event not in _HEARD or vars(busy):
            return
        busy.now = True
        try:
            if event in _SPAWNS:
                note("spawn", command := _command(event, args))
                for named in _paths_in(command, event, args):
                    note("run a command on", named)
            elif event in _EVENTS:
                verb, path, folder, source = _EVENTS[event]
                if not isinstance(args[path], int):
                    target = _absolute(args[path], None if folder is None else args[folder])
                    note(verb, target, "" if source is None else _absolute(args[source]))
            elif event in _LISTINGS:
                folder = args[0]
                note_opening("list", f"/proc/self/fd/{folder}" if isinstance(folder, int) else folder or ".")
            elif not isinstance(args[0], int) and (opening := _verb_of_open(*args)):
                note_opening(opening, args[0])
        finally:
            del busy.now

    sys.addaudithook(hear)
    try:
        with native_writers.announcing(hear_native, looks):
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


def _is_incidental(verb: str) -> bool:
    """Whether the code that reads, lists or looks is of a kind whose result no checkpoint depends on."""
    frame: FrameType | None = sys._getframe(3)
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("pathlib", "glob", "genericpath", "pytest_ckpt.compat")
    ):
        frame = frame.f_back
    while frame and frame.f_code.co_name == "<listcomp>":
        frame = frame.f_back
    module, function = (frame.f_globals.get("__name__", ""), frame.f_code.co_name) if frame else ("", "")
    cleans = verb != "read" and function in _CLEANERS.get(module.partition(".")[0], ())
    return cleans or module.startswith(_READERS_OF_CODE)


def _wildcards() -> tuple[str, ...]:
    """Those of the `glob` that is listing a folder, or else one that matches anything."""
    pattern = ""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if name := _GLOBS.get((frame.f_globals.get("__name__"), frame.f_code.co_name)):
            pattern = os.fsdecode(frame.f_locals[name])
    return tuple(part for part in pattern.split("/") if glob.has_magic(part)) or ("*",)


def _is_atomic() -> bool:
    """Whether the write is that of a safetensors which renames its file into place."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    caller = next((name for name in callers if not name.startswith("pytest_ckpt.")), "")
    return caller.startswith("safetensors.") and native_writers.safetensors_renames()


def _is_alike(path: str) -> bool:
    """Accelerate has each rank write its loss scaler, which all of them keep in step."""
    frames = traceback.walk_stack(sys._getframe(1)) if path.endswith("/scaler.pt") else ()
    return any(frame.f_code.co_name == "save_accelerator_state" for frame, _ in frames)


def size_of(path: str) -> int | None:
    try:
        return os.lstat(path).st_size
    except (OSError, ValueError):
        return None


def _paths_in(command: str, event: str, args: tuple[Any, ...]) -> list[str]:
    """The words of a command that could be paths, less the program. A pattern stands for its folder."""
    arguments, folder = (args[1], args[2] or ".") if event == "subprocess.Popen" else ((), ".")
    whole = map(os.fsdecode, arguments[1:] if isinstance(arguments, list | tuple) else ())
    found = []
    for word in () if event == "os.fork" else {*_WORD.findall(command)[1:], *whole}:
        path = os.path.join(os.fsdecode(folder), re.sub(r"[^/]*[*?].*", "", word) or ".")
        path = os.path.realpath(path)
        is_new = re.search(r"/|\w\.\w", word) and " " not in word and os.path.isdir(os.path.dirname(path))
        if path != "/" and not is_library_file(path) and (is_new or os.path.lexists(path)):
            found.append(path)
    return sorted(set(found))


def _command(event: str, args: tuple[Any, ...]) -> str:
    command = args[1] if event in ("subprocess.Popen", "os.posix_spawn") else args[0] if args else "a fork"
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
