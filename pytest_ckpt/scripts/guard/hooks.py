"""The guard inside a Python process.

It names the line of what is refused, and makes a view's links look like the files that they stand for. Where
the kernel has no monitor, it is also what replaces those links, and it keeps other programs from starting.
"""

import mmap
import os
import re
import shlex
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy
from torch.optim.optimizer import register_optimizer_step_post_hook

from pytest_ckpt.compat import native_writers
from pytest_ckpt.compat.patches import patch, realpath
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.scripts.guard.rules import Rules, Stopped
from pytest_ckpt.scripts.own_work import is_own_work, own_work

_REALPATH = patch("posixpath:realpath", "A relative path that was resolved has to stay in the view.")
_MEMMAP = patch("numpy:memmap.__new__", "It opens a file for writing by default, which would copy it.")
_MEMMAP_FLUSH = patch("numpy:memmap.flush", "It writes back what was changed in a private mapping.")
_FORK_EXEC = patch(
    "_posixsubprocess:fork_exec", "multiprocessing and joblib start a program by it, unaudited."
)
_SIGNAL = patch("signal:signal", "A child's end must not interrupt a call that waits for the monitor.")


class _Change(NamedTuple):
    """The positions of a path and of its folder's descriptor among an audit event's arguments."""

    path: int
    folder: int | None = None
    follows_link: bool = False


_CHANGES = {
    "os.mkdir": [_Change(0, 2)],
    "os.remove": [_Change(0, 1)],
    "os.rmdir": [_Change(0, 1, True)],
    "os.rename": [_Change(0, 2), _Change(1, 3)],
    "os.symlink": [_Change(1, 2)],
    "os.link": [_Change(0, 2, True), _Change(1, 3)],  # The new name would lead to the old file's bytes.
    "os.truncate": [_Change(0, None, True)],
    "os.chmod": [_Change(0, 2, True)],
    "os.chown": [_Change(0, 3, True)],
    "os.utime": [_Change(0, 3, True)],
    "os.setxattr": [_Change(0, None, True)],
    "os.removexattr": [_Change(0, None, True)],
    "shutil.rmtree": [_Change(0, 1, True)],
}
# These look at a link before they change anything, so the monitor would be too late to replace it.
_LOOKING_FIRST = ("shutil.rmtree", "sqlite3.connect", "os.chdir")
_STARTS = {"subprocess.Popen": 1, "os.system": 0, "os.posix_spawn": 1, "os.exec": 1}
_OTHER_PROTOCOLS = ("smtplib.connect", "ftplib.connect")
_HEARD = frozenset({"open", *_CHANGES, *_LOOKING_FIRST, *_STARTS, *_OTHER_PROTOCOLS})
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LARGE = 16 << 20
_PAGE_MAP = "/proc/self/pagemap"


class Hooks:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._sandbox = rules, rules.sandbox
        self._mappings: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()

    @contextmanager
    def installed(self) -> Iterator[None]:
        _REALPATH.in_place(self._realpath)
        if os.path.exists(_PAGE_MAP):
            _MEMMAP.around(self._map_privately)
            _MEMMAP_FLUSH.around(self._flush)
        if self._rules.lack:
            _FORK_EXEC.around(self._fork_exec)
        else:
            _SIGNAL.around(_restarting_calls)
        sys.addaudithook(self._hear)
        with (
            native_writers.announcing(self._before_opening),
            register_optimizer_step_post_hook(self._on_step),
        ):
            yield
        for mapping in list(self._mappings):
            self._write_back(mapping)

    def _on_step(self, *_: object) -> None:
        with own_work():
            self._rules.note_step()

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _HEARD or is_own_work() or (event == "open" and not args[2] & _WRITING):
            return
        with own_work():
            if event == "open" and not isinstance(args[0], int):
                self._open(args[0], content=not args[2] & os.O_TRUNC)
            elif event in _STARTS:
                words = args[_STARTS[event]]
                words = words if isinstance(words, list | tuple) else [words]
                self._start(os.fsdecode(words[0]) if len(words) == 1 else shlex.join(map(os.fsdecode, words)))
            elif event in _OTHER_PROTOCOLS and not self._rules.is_own_port(args[1], args[2]):
                raise self._rules.stop(
                    Stopped("send", f"{event.partition('lib')[0]}://{args[1]}:{args[2]}", users_line())
                )
            for change in _CHANGES.get(event, ()):
                folder = None if change.folder is None else args[change.folder]
                self._change(event, self._resolve(args[change.path], folder, change.follows_link), change)
            if event == "sqlite3.connect":
                name, _, query = os.fsdecode(args[0]).removeprefix("file:").partition("?")
                if "mode=ro" not in query:
                    self._make_own(self._resolve(name))
            elif event in _LOOKING_FIRST and not isinstance(args[0], int):
                self._make_own(self._resolve(args[0], args[1] if event == "shutil.rmtree" else None))

    def _before_opening(self, verb: str, path: Any) -> None:
        """For native code. What writes replaces the file's whole content."""
        if verb == "write" and not is_own_work():
            with own_work():
                self._open(path, content=False)

    def _open(self, name: Any, content: bool) -> None:
        if not self._rules.may_open(path := self._resolve(name)):
            raise self._rules.stop(Stopped("write", path, users_line()))
        if self._rules.lack:
            self._sandbox.make_own(path, content=content)

    def _change(self, event: str, path: str, change: _Change) -> None:
        exists = os.path.lexists(path)
        if (
            exists
            if event == "os.mkdir"
            else not exists and event in ("os.remove", "os.rmdir", "shutil.rmtree")
        ):
            return  # It fails, as it would without the plugin.
        if not self._rules.may_change(path):
            raise self._rules.stop(Stopped("write", path, users_line()))
        if self._rules.lack:
            self._sandbox.make_own(path, itself=change.follows_link)

    def _make_own(self, path: str) -> None:
        if self._rules.lack:
            self._sandbox.make_own(path)
        elif self._sandbox.holds(path) and realpath(path) != path and os.path.exists(path):
            # The monitor has to do it, or each would wait for the other. It does so before any change.
            os.chown(path, -1, -1)

    def _start(self, command: str) -> None:
        if not self._rules.lack or command == "true":
            return
        if not self._rules.unconfined:
            raise self._rules.stop(Stopped("start", command, users_line(), self._rules.lack))
        # Nothing will see its writes, so whatever it names has to be the view's own beforehand.
        for word in re.findall(r"[^\s'\"=<>;|&]+", command):
            self._sandbox.make_own(self._resolve(os.path.expanduser(word)))

    def _fork_exec(self, start: Callable[..., int], words: Any, *args: Any) -> int:
        if "resource_tracker" not in (command := shlex.join(map(os.fsdecode, words))):
            with own_work():
                self._start(command)
        return start(words, *args)

    def _resolve(self, path: Any, folder: int | None = None, follow: bool = True) -> str:
        if isinstance(path, int):
            return realpath(f"/proc/self/fd/{path}")
        name = os.fsdecode(path)
        if not name.startswith("/"):
            start = realpath(f"/proc/self/fd/{folder}") if folder is not None and folder >= 0 else os.getcwd()
            name = f"{start}/{name}"
        return self._sandbox.resolve(name, follow=follow)

    def _realpath(self, original: Callable[..., Any], filename: Any, **options: Any) -> Any:
        real = original(filename, **options)
        if isinstance(real, bytes) or self._sandbox.holds(real):
            return real
        return in_view if self._sandbox.holds(in_view := self._resolve(filename)) else real

    def _map_privately(self, new: Callable[..., Any], cls: type, *args: Any, **options: Any) -> Any:
        """A large file of the user's is mapped in place. It is copied only once the array has changed."""
        given = (
            dict(zip(("filename", "dtype", "mode", "offset", "shape", "order"), args, strict=False)) | options
        )
        name = given.get("filename")
        if given.get("mode", "r+") not in ("r+", "readwrite") or not isinstance(name, str | os.PathLike):
            return new(cls, *args, **options)
        if self._rules.may_change(realpath(name)) or (
            self._sandbox.holds(self._resolve(name)) and os.path.getsize(name) < _LARGE
        ):
            return new(cls, *args, **options)
        # The kernel refuses a private mapping that memory could not hold.
        fits = os.path.getsize(name) < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        array = new(cls, **given | {"mode": "c" if fits else "r"})
        start = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
        self._mappings[array._mmap] = self._resolve(name), start
        weakref.finalize(array, self._write_back, array._mmap)
        return array

    def _flush(self, flush: Callable[[Any], None], array: Any) -> None:
        if array._mmap is not None and array._mmap in self._mappings:
            self._write_back(array._mmap)
        flush(array)

    def _write_back(self, mapping: mmap.mmap) -> None:
        """A page that has been written to no longer belongs to the file. See proc_pid_pagemap(5)."""
        if mapping.closed:
            return
        (path, start), size = self._mappings[mapping], mmap.PAGESIZE
        first = numpy.frombuffer(mapping, numpy.uint8).ctypes.data // size
        with own_work(), open(_PAGE_MAP, "rb") as table:
            table.seek(8 * first)
            pages = numpy.frombuffer(table.read(8 * -(-len(mapping) // size)), numpy.uint64) >> numpy.uint64(
                61
            )
        if changed := numpy.flatnonzero((pages == 0b100) | (pages == 0b010)).tolist():
            with open(path, "r+b") as file:
                for page in changed:
                    file.seek(start + page * size)
                    file.write(mapping[page * size : (page + 1) * size])


def _restarting_calls(handle: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    before = handle(signalnum, handler)
    if signalnum == signal.SIGCHLD:
        signal.siginterrupt(signalnum, False)
    return before
