"""What a script's processes may do, and the record of what they were kept from.

The monitor and the hooks in each Python process apply the same rules, which they share through files.
"""

import errno
import ipaddress
import json
import os
import re
import socket
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol

import psutil

from pytest_ckpt.scripts.sandbox import Sandbox

Act = Literal["write", "send", "connect", "start", "hold", "signal"]

_SHARED_MEMORY = "/dev/shm"
_OF_A_PROCESS = re.compile(r"/proc/(\d+|self)/|.* \(deleted\)$")
# The Hub lists files by POST, and git fetches by it.
_READS_BY_POST = re.compile(r"/paths-info/|/git-upload-pack$|/info/lfs/objects/batch$")
_LISTENING = "0A"


class Record(Protocol):
    def __call__(self, destination: str, sources: Sequence[str], **patterns: tuple[str, ...]) -> None:
        """`sources` are the local paths that would have been sent, with the patterns of a `FileOperation`."""


@dataclass(frozen=True)
class Stopped:
    """Something that the plugin kept from happening to a path, a host or a process.

    `by` is the user's line, or else the program. To `start` is to start a program that could not be confined,
    and to `hold` is to have a stand-in take a program's place.
    """

    act: Act
    place: str
    by: str
    reason: str = ""
    at: float = field(default_factory=time.monotonic, compare=False)
    was_survived: bool = False
    """Whether the script has taken an optimizer step after such a stop, in this run or an earlier one."""


@dataclass(frozen=True)
class Rules:
    """Those of one run. `lack` says why no monitor judges its system calls, if none does."""

    sandbox: Sandbox
    lack: str
    unconfined: bool
    in_shared_memory: list[str]

    @classmethod
    def begin(cls, sandbox: Sandbox, lack: str, unconfined: bool) -> "Rules":
        (folder := sandbox.records / "guard").mkdir(exist_ok=True)
        if (folder / "rules").exists():  # What an earlier run of this test has left is the script's own.
            existing = cls.of(sandbox).in_shared_memory
        else:
            existing = [path.name for path in Path(_SHARED_MEMORY).glob("*")]
        (folder / "rules").write_text(json.dumps([lack, unconfined, existing]))
        for name in ("stopped", "listening", "stepped"):
            (folder / name).write_text("")
        return cls(sandbox, lack, unconfined, existing)

    @classmethod
    def of(cls, sandbox: Sandbox) -> "Rules":
        return cls(sandbox, *json.loads((sandbox.records / "guard" / "rules").read_text()))

    @property
    def folder(self) -> Path:
        return self.sandbox.records / "guard"

    def stop(self, stopped: Stopped) -> PermissionError:
        """Record it. Returns the error for a Python caller."""
        # A rank that is shown a full disk cannot write here either.
        with suppress(OSError), open(self.folder / "stopped", "a") as log:
            log.write(json.dumps(astuple(stopped)) + "\n")
        return PermissionError(
            errno.EACCES, f"pytest-ckpt does not let a script {_VERBS[stopped.act]}", stopped.place
        )

    def stopped(self) -> list[Stopped]:
        stepped_at = float((self.folder / "stepped").read_text() or 0)
        stops = [Stopped(*json.loads(line)) for line in (self.folder / "stopped").read_text().splitlines()]
        with open(self.folder / "survived", "a+") as log:  # It lasts from one run to the next.
            log.writelines(json.dumps(stop.place) + "\n" for stop in stops if stop.at < stepped_at)
            log.seek(0)
            survived = set(map(json.loads, log))
        return [replace(stop, was_survived=stop.place in survived) for stop in stops]

    def note_step(self) -> None:
        if (self.folder / "stopped").stat().st_size:
            with suppress(OSError), open(self.folder / "stepped", "r+") as log:
                log.write(f"{time.monotonic():020.6f}")

    def may_change(self, path: str) -> bool:
        """For a resolved path."""
        if self.sandbox.holds(path) or _OF_A_PROCESS.match(path):
            return True
        if f"{path}/".startswith(f"{_SHARED_MEMORY}/"):
            return path != _SHARED_MEMORY and path.split("/")[3] not in self.in_shared_memory
        return False

    def may_open(self, path: str) -> bool:
        """For writing. A device can be written to, but not removed."""
        with suppress(OSError):
            if not self.may_change(path):
                return path == _SHARED_MEMORY or stat.S_ISCHR(os.stat(path).st_mode)
        return self.may_change(path)

    def note_listener(self, inode: int) -> None:
        with open(self.folder / "listening", "a") as log:
            log.write(f"{inode}\n")

    def is_own_port(self, host: str, port: int) -> bool | None:
        """Whether it is a process of the run that listens there. None for a closed port of this machine."""
        if self.lack or not _is_local(host):
            return False
        inodes = set(_listeners(port))
        return inodes <= set((self.folder / "listening").read_text().split()) if inodes else None


_VERBS: dict[Act, str] = {
    "write": "write outside its sandbox",
    "send": "send data",
    "connect": "open this connection",
    "start": "start a program that it cannot confine",
    "hold": "run this program",
    "signal": "signal another process",
}


def only_reads(method: str, url: str) -> bool:
    """Whether an HTTP request only reads."""
    if method.upper() == "POST":
        return bool(_READS_BY_POST.search(url.partition("?")[0]))
    return method.upper() in ("GET", "HEAD", "OPTIONS", "CONNECT")


def _is_local(host: str) -> bool:
    with suppress(OSError, ValueError):
        address = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
        own = (entry.address for entries in psutil.net_if_addrs().values() for entry in entries)
        return address.is_loopback or address.is_unspecified or str(address) in own
    return False


def _listeners(port: int) -> Iterator[str]:
    for name in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:
            next(table)
            for columns in map(str.split, table):
                if columns[3] != _LISTENING:  # They come first.
                    break
                if int(columns[1].rpartition(":")[2], 16) == port:
                    yield columns[9]
