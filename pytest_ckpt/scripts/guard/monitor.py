"""Judge each system call by which a script's processes could change a file, send data or end a process.

The monitor is a thread of the process that starts the run. It has to be their ancestor, as many systems let
no other process read a call's arguments. It guards against accidents: a program could change them afterwards.
"""

import ctypes
import errno
import ipaddress
import os
import select
import socket
import struct
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from pytest_ckpt.compat import seccomp
from pytest_ckpt.compat.seccomp import SystemCall, When
from pytest_ckpt.scripts.guard.programs import SCHEDULERS
from pytest_ckpt.scripts.guard.relay import Relay
from pytest_ckpt.scripts.guard.rules import Act, Rules, Stopped


class _Path(NamedTuple):
    """The positions of a path, its folder's descriptor and its flags among a call's arguments."""

    name: int | None
    folder: int | None = None
    follows_link: bool = False
    flags: int | None = None


_FIRST, _FOLLOWED, _AT, _OPEN_FILE = _Path(0), _Path(0, None, True), _Path(1, 0), _Path(None, 0)
_CHANGES = {
    **{name: [_FIRST] for name in ("mkdir", "mknod", "unlink", "lchown", "lsetxattr", "lremovexattr")},
    **{name: [_FOLLOWED] for name in ("rmdir", "truncate", "chmod", "chown", "utime", "utimes")},
    **{name: [_FOLLOWED] for name in ("setxattr", "removexattr")},
    **{name: [_OPEN_FILE] for name in ("fchmod", "fchown", "fsetxattr", "fremovexattr")},
    **{name: [_AT] for name in ("mkdirat", "mknodat", "unlinkat")},
    **{name: [_Path(1, 0, True)] for name in ("fchmodat", "futimesat")},
    **{name: [_Path(1, 0, True, 3)] for name in ("fchmodat2", "utimensat")},
    **{name: [_AT, _Path(3, 2)] for name in ("renameat", "renameat2")},
    "fchownat": [_Path(1, 0, True, 4)],
    "rename": [_FIRST, _Path(1)],
    # The new name would lead to the old file's bytes.
    "link": [_FOLLOWED, _Path(1)],
    "linkat": [_Path(1, 0, True), _Path(3, 2)],
    "symlink": [_Path(1)],
    "symlinkat": [_Path(2, 1)],
}
_OPENS = {"open": _Path(0, None, True, 1), "openat": _Path(1, 0, True, 2), "creat": _FOLLOWED}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_UNHEARD = socket.MSG_DONTROUTE  # Marks the one message that is sent before the monitor can answer.
_HEARD: dict[str, When | None] = {
    **dict.fromkeys([*_CHANGES, "creat", "chdir", "execve", "bind", "listen", "connect", "sendmmsg"]),
    "open": When(1, _WRITING | os.O_NOFOLLOW),
    "openat": When(2, _WRITING | os.O_NOFOLLOW),
    "sendto": When(4),
    "sendmsg": When(2, _UNHEARD, unless=True),
    "kill": When(1),
}
# Programs do without these, and use the calls above.
_ABSENT = (
    "openat2",
    "io_uring_setup",
    "pidfd_send_signal",
    "setxattrat",
    "removexattrat",
    "file_setattr",
    "reboot",
)
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR = -100, 0x100, 0x200
_PR_SET_CHILD_SUBREAPER = 36
# Programs that would follow a view's link out of the view, and whether they then write to a file there.
_RESOLVERS = {"realpath": False, "readlink": False, "sqlite3": True}
_DNS = 53
# They look up names and users, or lead to the GPU.
_SYSTEM_SOCKETS = (
    "/run/nscd/",
    "/run/systemd/resolve/",
    "/run/systemd/userdb/",
    "/var/lib/sss/",
    "/run/nvidia",
    "/tmp/nvidia-mps/",
)


def submit(rules: Rules) -> None:
    """Put the calls of this thread, and of all that it starts, before the monitor."""
    with socket.socket(socket.AF_UNIX) as connection, _address(rules) as address:
        connection.connect(address)
        listener = seccomp.install(_HEARD, _ABSENT)
        connection.sendmsg(
            [b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))], _UNHEARD
        )
        os.close(listener)


@contextmanager
def monitoring(rules: Rules) -> Iterator[None]:
    """Answer the processes that `submit`. After the block, the calls of any that are left fail."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # An orphan stays a descendant.
    (rules.folder / "socket").unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as server:
        with _address(rules) as address:
            server.bind(address)
        server.listen()
        thread = threading.Thread(target=_Monitor(rules).serve, args=[server], daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.shutdown(socket.SHUT_RDWR)
            thread.join()


@contextmanager
def _address(rules: Rules) -> Iterator[str]:
    """A socket's path holds only about 100 bytes."""
    folder = os.open(rules.folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/socket"
    finally:
        os.close(folder)


class _Monitor:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._sandbox, self._relay = rules, rules.sandbox, Relay(rules)
        self._walked: dict[str, str] = {}
        """The user's folders that were opened through a view, each with its path there."""

    def serve(self, server: socket.socket) -> None:
        poll = select.poll()
        poll.register(server, select.POLLIN)
        with ExitStack() as listeners:
            while True:
                for descriptor, events in poll.poll():
                    if descriptor != server.fileno():
                        self._hear(descriptor) if events & select.POLLIN else poll.unregister(descriptor)
                    elif events & select.POLLHUP:
                        return
                    else:
                        with server.accept()[0] as connection:
                            for listener in socket.recv_fds(connection, 1, 1)[1]:
                                listeners.callback(os.close, listener)
                                poll.register(listener, select.POLLIN)

    def _hear(self, listener: int) -> None:
        with suppress(OSError):  # The caller has been killed or interrupted.
            call = seccomp.receive(listener)
            try:
                self._judge(call)
            except OSError as error:
                call.end(error.errno or errno.EIO)
            except Exception:  # The run would otherwise hang.
                traceback.print_exc()
                call.end(errno.EINVAL)

    def _judge(self, call: SystemCall) -> None:
        """Answer the call, or raise the error that it is to end with."""
        if call.name in _OPENS:
            self._open(call)
        elif call.name == "unlinkat" and self._remove_from_view(call):
            return call.end()
        elif call.name in _CHANGES:
            for path in _CHANGES[call.name]:
                self._change(call, path)
        elif call.name == "chdir":
            self._enter(call)
        elif call.name == "execve":
            self._execute(call)
        elif call.name == "listen":
            self._rules.note_listener(os.stat(f"/proc/{call.thread}/fd/{call.integer(0)}").st_ino)
        elif call.name == "kill":
            self._signal(call)
        elif not self._may_proceed_to(call, _address_of(call)):
            return None
        return call.proceed()

    def _stop(self, call: SystemCall, act: Act, place: str) -> OSError:
        return self._rules.stop(Stopped(act, place, _program(call)))

    def _path(self, call: SystemCall, path: _Path, follow: bool) -> str:
        name = "" if path.name is None else call.text(path.name)
        return self._resolve(
            call, name, _AT_FDCWD if path.folder is None else call.integer(path.folder), follow
        )

    def _resolve(self, call: SystemCall, name: str, folder: int, follow: bool) -> str:
        if not name.startswith("/"):
            start = os.readlink(f"/proc/{call.thread}/" + ("cwd" if folder == _AT_FDCWD else f"fd/{folder}"))
            if not start.startswith("/"):  # A pipe or a socket.
                return f"/proc/{call.thread}/fd/{folder}"
            name = f"{start}/{name}" if name else start
        resolved = self._sandbox.resolve(name, follow=follow, process=call.thread)
        if "/../" in f"{name}/":  # The kernel would go up from the user's folder, and not from its link.
            for end in (index for index in range(len(name)) if f"{name}/".startswith("/../", index)):
                self._sandbox.make_own(self._sandbox.resolve(name[:end], process=call.thread))
        return resolved

    def _open(self, call: SystemCall) -> None:
        where = _OPENS[call.name]
        flags = os.O_CREAT | os.O_TRUNC if where.flags is None else call.integer(where.flags)
        if not flags & (_WRITING | os.O_DIRECTORY):
            return
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        path = self._path(call, where, follow=not is_exclusive)
        if not flags & _WRITING:
            if self._sandbox.holds(path) and (real := os.path.realpath(path)) != path:
                self._walked[real] = path
        elif self._rules.may_open(path):
            self._sandbox.make_own(path, itself=not is_exclusive, content=not flags & os.O_TRUNC)
        else:
            self._refuse_write(call, path, creates=bool(flags & os.O_CREAT))

    def _change(self, call: SystemCall, where: _Path) -> None:
        follow = where.follows_link and not (where.flags and call.integer(where.flags) & _AT_SYMLINK_NOFOLLOW)
        follow = follow or (call.name == "unlinkat" and bool(call.integer(2) & _AT_REMOVEDIR))
        path = self._path(call, where, follow)
        if call.name.startswith("mkdir") and os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, path)
        if not self._rules.may_change(path):
            self._refuse_write(call, path, creates=not call.name.startswith(("unlink", "rmdir")))
        self._sandbox.make_own(path, itself=follow)

    def _refuse_write(self, call: SystemCall, path: str, creates: bool) -> None:
        if not creates:
            os.lstat(path)  # `rm -f` has nothing to do.
        if "/__pycache__" in path or path.startswith("/var/lib/libuuid/"):  # Their writers do without them.
            raise PermissionError(errno.EACCES, path)
        raise self._stop(call, "write", path)

    def _enter(self, call: SystemCall) -> None:
        """Relative paths would otherwise begin in the user's own folder."""
        if os.path.isdir(path := self._path(call, _FOLLOWED, True)):
            self._sandbox.make_own(path)

    def _execute(self, call: SystemCall) -> None:
        program = os.path.basename(call.text(0))
        if program in SCHEDULERS:  # By its full path, or by a `PATH` that the script has set.
            path = self._path(call, _FOLLOWED, True)
            if os.path.exists(path) and not self._sandbox.holds(path):
                raise self._stop(call, "hold", path)
        elif program in _RESOLVERS:
            for word in filter(None, call.texts(1)[1:]):
                path = self._resolve(call, word, _AT_FDCWD, follow=True)
                self._sandbox.make_own(path, itself=_RESOLVERS[program] or os.path.isdir(path))

    def _remove_from_view(self, call: SystemCall) -> bool:
        """`rm -r` opens a folder, which may be the user's behind a link, and then removes names from it."""
        if call.integer(0) == _AT_FDCWD or not self._walked or "/" in (name := call.text(1)):
            return False
        folder = Path(os.readlink(f"/proc/{call.thread}/fd/{call.integer(0)}"))
        top = next((top for top in [folder, *folder.parents] if str(top) in self._walked), None)
        if top is None or self._sandbox.holds(str(folder)):
            return False
        is_folder = bool(call.integer(2) & _AT_REMOVEDIR)
        inside = Path(self._walked[str(top)], folder.relative_to(top), name)
        if not self._sandbox.holds(path := self._sandbox.resolve(str(inside), follow=False)):
            return False
        self._sandbox.make_own(path, itself=is_folder)
        os.rmdir(path) if is_folder else os.unlink(path)
        return True

    def _signal(self, call: SystemCall) -> None:
        """Only the run's processes descend from this one. A group goes by its leader."""
        target = abs(call.integer(0)) or os.getpgid(call.thread)
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(target)
            if os.getpid() not in [parent.pid for parent in process.parents()]:
                raise self._stop(call, "signal", f"{process.name()} (process {target})")

    def _may_proceed_to(self, call: SystemCall, address: bytes) -> bool:
        """False if the relay has taken the call over, and will answer it."""
        family = int.from_bytes(address[:2], "little")
        if family == socket.AF_UNIX and (name := os.fsdecode(address[2:].partition(b"\0")[0])):
            self._unix(call, self._resolve(call, name, _AT_FDCWD, follow=True))
        if family not in (socket.AF_INET, socket.AF_INET6) or call.name == "bind":
            return True
        ip = ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
        host, port = str(getattr(ip, "ipv4_mapped", None) or ip), int.from_bytes(address[2:4], "big")
        if port == _DNS:
            return True
        if call.name != "connect":
            raise self._stop(call, "connect", f"{host}:{port}")
        descriptor = call.integer(0)
        if not os.getxattr(f"/proc/{call.thread}/fd/{descriptor}", "system.sockprotoname").startswith(b"TCP"):
            # Programs connect such a socket to learn their own address. What they send on it stays here.
            with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as looped:
                looped.bind(("127.0.0.1", 0))
                looped.connect(looped.getsockname())
                call.replace_socket(descriptor, looped)
            call.end()
            return False
        if (is_own := self._rules.is_own_port(host, port)) is None:
            raise ConnectionRefusedError(errno.ECONNREFUSED, host)
        if not is_own:
            arguments = call, host, port, _program(call)
            threading.Thread(target=self._relay.connect, args=arguments, daemon=True).start()
        return is_own

    def _unix(self, call: SystemCall, path: str) -> None:
        if call.name == "bind":
            if not self._rules.may_change(path):
                raise self._stop(call, "write", path)
            self._sandbox.make_own(path, itself=False)
            return
        real = os.path.realpath(path)
        is_allowed = (
            self._rules.may_change(real) or real.startswith(_SYSTEM_SOCKETS) or self._rules.unconfined
        )
        if not is_allowed and os.path.exists(real):
            raise self._stop(call, "connect", real)


def _address_of(call: SystemCall) -> bytes:
    """Of a batch of messages, only the first is looked at."""
    if call.name in ("sendmsg", "sendmmsg"):
        pointer, size = struct.unpack("=QI", call.memory(call.arguments[1], 12))
    else:
        pointer, size = call.arguments[4:6] if call.name == "sendto" else call.arguments[1:3]
    return call.memory(pointer, min(size, 128)) if pointer else b""


def _program(call: SystemCall) -> str:
    return Path(f"/proc/{call.thread}/comm").read_text(errors="replace").strip()
