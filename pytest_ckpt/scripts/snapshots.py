"""What a script has made of its folders at one moment, kept so that they can be put back."""

import fcntl
import hashlib
import os
import shutil
import signal
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal

from xxhash import xxh3_128

from pytest_ckpt.scripts import guard
from pytest_ckpt.scripts.sandbox import Sandbox, link_to

_CLOCK_TICK = 20_000_000  # Nanoseconds within which two writes may get the same time.
_LARGE = 4 << 20


@dataclass(frozen=True)
class Entry:
    """`content` is a file's digest or a link's target. Scripts choose their newest checkpoint by `time`."""

    kind: Literal["file", "folder", "link"]
    content: str = ""
    size: int = 0
    time: int = field(default=0, compare=False)
    mode: int = field(default=0o755, compare=False)


Snapshot = Mapping[str, Entry | None]
"""The paths below the sandbox's root that differ from how it began. None stands for a removed one."""


class Snapshots:
    """Takes and restores the snapshots of a sandbox, which has to be as it was created.

    Each content is stored once. A file is read once for each change, by whichever process sees it first. An
    unchanged copy of one of the user's files is never read: it counts as the link that it has replaced.
    A large file is not copied either. The store shares its bytes, until the guard sees a change coming.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._root, self._store = sandbox, sandbox.root, sandbox.records / "files"
        self._store.mkdir()
        self._may_share = not guard.lack()
        self._known: dict[str, Entry] = {}
        self._start = self._scan()
        self._copies = {name for name in self._start if not (self._root / name).is_symlink()}

    def take(self) -> Snapshot:
        now = self._scan()
        changed: dict[str, Entry | None] = dict.fromkeys(self._start.keys() - now.keys())
        return changed | {
            name: entry for name, entry in now.items() if _differs(entry, self._start.get(name))
        }

    def restore(self, snapshot: Snapshot) -> None:
        wanted = {name: entry for name, entry in {**self._start, **snapshot}.items() if entry}
        now = self._scan()
        # The run may map a file and then write over it, which has to go as wrong as it does without us.
        for name in [name for name in now if now[name].size >= _LARGE]:
            if self._sandbox.is_shared(self._root / name):
                os.unlink(self._root / name)
                del now[name]
        for name in sorted(now, reverse=True):
            if now[name] != wanted.get(name):
                (os.rmdir if now[name].kind == "folder" else os.unlink)(self._root / name)
        for name, entry in sorted(wanted.items()):
            if entry != now.get(name):
                self._make(name, entry)
        for name, entry in wanted.items():
            if entry.kind == "folder" or name not in now or _differs(entry, now[name]):
                os.utime(self._root / name, ns=(entry.time, entry.time), follow_symlinks=False)
                if entry.kind == "file":
                    self._known[_version(os.stat(self._root / name))] = entry

    def lay_out(self, snapshot: Snapshot, folder: Path) -> None:
        """Put the snapshot's files, and no others, where they can be read."""
        folder.mkdir(parents=True)
        for name, entry in snapshot.items():
            if entry and entry.kind == "file":
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(self._store / entry.content, folder / name)

    def cut(self, entry: Entry, size: int) -> Entry:
        """The file as it is when only `size` bytes have been written."""
        return replace(entry, content=self._keep(self._store / entry.content, size)[0], size=size)

    def _make(self, name: str, entry: Entry) -> None:
        path = self._root / name
        if entry.kind == "folder":
            path.mkdir()
        elif name in self._copies and entry.kind == "link" and entry == self._start[name]:
            try:
                shutil.copy2(entry.content, path)
            except FileNotFoundError:  # A real run in the same project may have rotated it away.
                path.symlink_to(entry.content)
        elif entry.kind == "link":
            path.symlink_to(entry.content)
        else:
            shutil.copyfile(self._store / entry.content, path)
            path.chmod(entry.mode)

    def _scan(self) -> dict[str, Entry]:
        return dict(self._walk(str(self._root), ""))

    def _walk(self, folder: str, prefix: str) -> Iterator[tuple[str, Entry]]:
        for item in list(os.scandir(folder)):
            with suppress(FileNotFoundError):  # Another rank has just removed it.
                name, status = prefix + item.name, item.stat(follow_symlinks=False)
                if item.is_symlink():
                    yield name, Entry("link", os.readlink(item.path), time=status.st_mtime_ns)
                elif item.is_dir():
                    yield name, Entry("folder", time=status.st_mtime_ns)
                    yield from self._walk(item.path, f"{name}/")
                elif item.is_file():
                    yield name, self._file(item.path, status)

    def _file(self, path: str, status: os.stat_result) -> Entry:
        if (version := _version(status)) in self._known:
            return self._known[version]
        is_settled = status.st_mtime_ns < time.time_ns() - _CLOCK_TICK
        original = self._sandbox.original(Path(path))
        if original and self._sandbox.is_unchanged_copy(Path(path), status):
            entry = Entry("link", link_to(original), time=status.st_mtime_ns)
        else:
            content = self._content(path, status, is_settled)
            entry = Entry("file", *content, status.st_mtime_ns, stat.S_IMODE(status.st_mode))
        if is_settled:
            self._known[version] = entry
        return entry

    def _content(self, path: str, status: os.stat_result, is_settled: bool) -> tuple[str, int]:
        """The digest and the size of a file, which the store then has."""
        if (noted := self._store / _version(status)).is_symlink():
            return os.readlink(noted), status.st_size
        if self._may_share and status.st_size >= _LARGE and (shared := self._share(path, status)):
            return shared, status.st_size
        digest, size = self._keep(path, status.st_size)
        if is_settled and _version(os.stat(path)) == noted.name:
            with suppress(FileExistsError):
                noted.symlink_to(digest)
        return digest, size

    def _share(self, path: str, status: os.stat_result) -> str | None:
        """Keep a finished file by a hard link, and return its digest. None if it may still change."""
        twin = self._sandbox.twin(status)
        if (named := twin.with_suffix(".digest")).is_symlink():
            return os.readlink(named)
        with suppress(OSError), open(path, "rb") as file:
            if _is_being_written(file) or (status.st_nlink > 1 and not twin.exists()):
                return None
            if not twin.exists():
                os.link(path, twin)
            digest, now = hashlib.file_digest(file, xxh3_128).hexdigest(), twin.stat()
            # A writer may have got past the guard just before the link was made.
            if _is_being_written(file) or (now.st_ino, now.st_mtime_ns) != (
                status.st_ino,
                status.st_mtime_ns,
            ):
                twin.unlink()
                return None
            with suppress(FileExistsError):  # Another rank does the same.
                os.link(twin, self._store / digest)
            with suppress(FileExistsError):
                named.symlink_to(digest) if twin.samefile(self._store / digest) else twin.unlink()
            return digest
        return None

    def _keep(self, path: str | Path, most: int) -> tuple[str, int]:
        digest, size = xxh3_128(), 0
        with open(path, "rb") as source, tempfile.NamedTemporaryFile(dir=self._store) as copy:
            while chunk := source.read(min(most - size, 1 << 20)):
                digest.update(chunk)
                size += copy.write(chunk)
            copy.flush()
            with suppress(FileExistsError):
                os.link(copy.name, self._store / digest.hexdigest())
        return digest.hexdigest(), size


def _is_being_written(file: BinaryIO) -> bool:
    """The kernel grants no lease on a file that any process has open, or mapped, for writing."""
    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # The signal of a broken lease would otherwise kill.
    try:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def written(after: Snapshot, before: Snapshot) -> list[str]:
    """The files that were written between two snapshots."""
    return [
        name
        for name, entry in after.items()
        if entry and entry.kind == "file" and _differs(entry, before.get(name))
    ]


def together(snapshot: Snapshot, node: str) -> Snapshot:
    """The files of all nodes as if they were on this one. Of one name, the lowest node's counts."""
    if not node:
        return snapshot
    below = ((name.partition("/")[2], snapshot[name]) for name in sorted(snapshot, reverse=True))
    return {f"{node}/{name}": entry for name, entry in below if name}


def _differs(entry: Entry, other: Entry | None) -> bool:
    """A file that was written again with the same bytes differs too."""
    return other is None or entry != other or (entry.kind == "file" and entry.time != other.time)
