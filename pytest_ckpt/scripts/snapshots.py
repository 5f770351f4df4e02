"""What a script has made of its folders at one moment, kept so that they can be put back."""

import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from pytest_ckpt.scripts.sandbox import Sandbox, link_to

_CLOCK_TICK = 20_000_000  # Nanoseconds within which two writes may get the same time.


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
    """

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._root, self._store = sandbox, sandbox.root, sandbox.records / "files"
        self._store.mkdir()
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
            shutil.copy2(entry.content, path)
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
        original, stored = self._sandbox.original(Path(path)), self._store / version
        if original and self._sandbox.is_unchanged_copy(Path(path), status):
            entry = Entry("link", link_to(original), time=status.st_mtime_ns)
        else:
            is_stored = stored.is_symlink()
            digest, size = (
                (os.readlink(stored), status.st_size) if is_stored else self._keep(path, status.st_size)
            )
            entry = Entry("file", digest, size, status.st_mtime_ns, stat.S_IMODE(status.st_mode))
            if is_settled and not is_stored and _version(os.stat(path)) == version:
                with suppress(FileExistsError):
                    stored.symlink_to(digest)
        if is_settled:
            self._known[version] = entry
        return entry

    def _keep(self, path: str | Path, most: int) -> tuple[str, int]:
        digest, size = hashlib.sha256(), 0
        with open(path, "rb") as source, tempfile.NamedTemporaryFile(dir=self._store) as copy:
            while chunk := source.read(min(most - size, 1 << 20)):
                digest.update(chunk)
                size += copy.write(chunk)
            copy.flush()
            with suppress(FileExistsError):
                os.link(copy.name, self._store / digest.hexdigest())
        return digest.hexdigest(), size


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
