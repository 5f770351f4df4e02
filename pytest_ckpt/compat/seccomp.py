"""Have the kernel put chosen system calls before another process. See seccomp_unotify(2).

A filter holds for the thread that installs it and for all that this starts, whatever the language. It needs
no privilege and no namespace, so it works in a container too.
"""

import ctypes
import errno
import fcntl
import functools
import itertools
import os
import platform
import re
import socket
import struct
import sys
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# For each machine: its name in a filter, and its column in the table of numbers.
_MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
_TABLE = """
    open 2 -            creat 85 -          openat 257 56       openat2 437 437     truncate 76 45
    mkdir 83 -          mkdirat 258 34      mknod 133 -         mknodat 259 33      chdir 80 49
    unlink 87 -         unlinkat 263 35     rmdir 84 -          symlink 88 -        symlinkat 266 36
    rename 82 -         renameat 264 38     renameat2 316 276   link 86 -           linkat 265 37
    chmod 90 -          fchmod 91 52        fchmodat 268 53     fchmodat2 452 452   file_setattr 469 469
    chown 92 -          fchown 93 55        fchownat 260 54     lchown 94 -
    utime 132 -         utimes 235 -        futimesat 261 -     utimensat 280 88
    setxattr 188 5      lsetxattr 189 6     fsetxattr 190 7     setxattrat 463 463
    removexattr 197 14  lremovexattr 198 15 fremovexattr 199 16 removexattrat 466 466
    bind 49 200         listen 50 201       connect 42 203
    sendto 44 206       sendmsg 46 211      sendmmsg 307 269
    kill 62 129         reboot 169 142      seccomp 317 277     execve 59 221
    io_uring_setup 425 425                  pidfd_send_signal 424 424
"""
_ARCHITECTURE, _COLUMN = _MACHINES.get(platform.machine(), (0, 0))
_NUMBERS = {
    name: int(columns[_COLUMN])
    for name, *columns in re.findall(r"(\w+) (\d+) (\d+|-)", _TABLE)
    if columns[_COLUMN] != "-"
}
_NAMES = {number: name for name, number in _NUMBERS.items()}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_PR_SET_NO_NEW_PRIVS, _SET_FILTER = 38, 1
_NEW_LISTENER, _WAIT_KILLABLE = 8, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE = _IN_PLACE = 1
_PAGE = 4096

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class When:
    """Only if the argument at this position has one of these bits, or with `unless`, none of them."""

    argument: int
    bits: int = 0xFFFFFFFF
    unless: bool = False


@functools.cache
def lack() -> str:
    """Why system calls cannot be judged here, or nothing if they can."""
    if sys.platform != "linux" or not _ARCHITECTURE:
        return f"{platform.system()} on {platform.machine()} has no seccomp filter that pytest-ckpt can use"
    if _kernel() < (5, 9):
        return f"Linux {platform.release()} is older than 5.9"
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > 1:
        return "kernel.yama.ptrace_scope keeps a process from reading its children's memory"
    with ThreadPoolExecutor(1) as thread:  # The filter ends with the thread.
        try:
            os.close(thread.submit(install, {}, ()).result())
        except OSError as error:
            return f"the kernel refuses a seccomp listener ({error.strerror})"
    return ""


def install(heard: Mapping[str, When | None], absent: Collection[str]) -> int:
    """Filter this thread for good. Returns the descriptor from which `receive` takes the `heard` calls.

    The `absent` calls fail as on a kernel that is too old for them.
    """
    code = b"".join(struct.pack("=HBBI", *line) for line in _program(heard, absent))
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    flags = _NEW_LISTENER | (_WAIT_KILLABLE if _kernel() >= (5, 19) else 0)
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if (listener := _libc.syscall(_NUMBERS["seccomp"], _SET_FILTER, flags, program)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(listener)


def _program(heard: Mapping[str, When | None], absent: Collection[str]) -> Iterator[tuple[int, ...]]:
    """Each line has an operation, how many lines to skip if it holds and if not, and a value."""
    yield from [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), (_RETURN, 0, 0, _NO_SUCH_CALL)]
    yield _LOAD, 0, 0, 0
    for name, number in _NUMBERS.items():
        if when := heard.get(name):
            body = [
                (_LOAD, 0, 0, 16 + 8 * when.argument),
                (_IF_ANY_BIT, when.unless, not when.unless, when.bits),
                (_RETURN, 0, 0, _NOTIFY),
                (_RETURN, 0, 0, _ALLOW),
            ]
        elif name in heard or name in absent:
            body = [(_RETURN, 0, 0, _NOTIFY if name in heard else _NO_SUCH_CALL)]
        else:
            continue
        yield from [(_IF_EQUAL, 0, len(body), number), *body]
    yield _RETURN, 0, 0, _ALLOW


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


@dataclass(frozen=True)
class SystemCall:
    """A system call in which `thread` waits for `proceed` or `end`. An OSError means that it has left."""

    listener: int
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def memory(self, address: int, size: int) -> bytes:
        descriptor = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, size, address)
        finally:
            os.close(descriptor)

    def text(self, position: int) -> str:
        return self._text_at(self.arguments[position])

    def texts(self, position: int) -> list[str]:
        """The first few hundred of a list that ends with a null pointer."""
        table = self.memory(self.arguments[position], _PAGE)
        pointers = (pointer for (pointer,) in struct.iter_unpack("Q", table))
        return list(map(self._text_at, itertools.takewhile(bool, pointers)))

    def _text_at(self, address: int) -> str:
        return os.fsdecode(self.memory(address, _PAGE).partition(b"\0")[0]) if address else ""

    def proceed(self) -> None:
        fcntl.ioctl(self.listener, _SEND, struct.pack("=QqiI", self.id, 0, 0, _CONTINUE))

    def end(self, error: int = 0) -> None:
        """Return from the call without making it."""
        fcntl.ioctl(self.listener, _SEND, struct.pack("=QqiI", self.id, 0, -error, 0))

    def replace_socket(self, descriptor: int, new: socket.socket) -> None:
        """Put `new` in the place of one of the caller's descriptors, with the same flags."""
        status = Path(f"/proc/{self.thread}/fdinfo/{descriptor}").read_text().split()
        flags = int(status[status.index("flags:") + 1], 8)
        new.setblocking(not flags & os.O_NONBLOCK)
        request = struct.pack("=QIIII", self.id, _IN_PLACE, new.fileno(), descriptor, flags & os.O_CLOEXEC)
        fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, request)


def receive(listener: int) -> SystemCall:
    fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
    identity, thread, number, *arguments = struct.unpack("=QI4xi12x6Q", notice)
    return SystemCall(listener, identity, thread, _NAMES[number], tuple(arguments))
