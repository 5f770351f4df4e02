"""The folders in which a script runs: `{out}`, and views of the project, the home folder and the caches.

A view is made of links to the user's files. The guard replaces a link before anything is changed through it:
that to a file by a copy, and that to a folder by a folder of links.
"""

import ctypes
import fcntl
import hashlib
import os
import re
import shutil
import sys
import uuid
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_ckpt.compat.patches import realpath

LINK_PREFIX = "/./"
"""Begins the target of a view's link. That tells it from the script's own, even after it has been moved."""

_PARENTS = 2  # For `../data`.
_OF_A_ROOT = (".git",), ("pyproject.toml", "setup.py"), ("LICENSE", "LICENSE.txt", "LICENSE.md")
# How much of a project is laid out before the script starts. It is walked at every step.
_MOST_ENTRIES = 1500
_MOST_IN_A_FOLDER = 500
_MOST_BYTES = 16 << 20
_SMALL = 1 << 20
_NEVER_WRITTEN = {"__pycache__", "node_modules", "site-packages"}
# The other hidden entries have the credentials that an upload needs.
_OF_HOME = (".cache", ".local", ".conda", ".pyenv", ".venv", ".venvs", ".virtualenvs")
_SOURCED = (".bashrc", ".bash_profile", ".profile", ".zshrc")  # A job may begin by these, so they are empty.
_SAME_IN_A_COPY = ("st_size", "st_mtime_ns", "st_mode")
_MOST_LINKS = 40
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None


@dataclass(frozen=True)
class Sandbox:
    """`folder` is the test's own. `project` and `real_home` are the user's, and are only read."""

    folder: Path
    project: Path
    real_home: Path
    node: str = ""
    """Where there are several nodes, the folder of this one. Each has all three folders to itself."""

    @property
    def root(self) -> Path:
        """Holds all that outlasts one run of the script."""
        return self.folder / "run"

    @property
    def out(self) -> Path:
        return self.root / self.node / "out"

    @property
    def home(self) -> Path:
        return self.root / self.node / "home"

    @property
    def work(self) -> Path:
        return self.root / self.node / "work" / self.project.relative_to(self._top)

    @property
    def temporary(self) -> Path:
        return self.folder / "tmp"

    @property
    def meetings(self) -> Path:
        """How the names begin of the files by which the ranks of one launch meet."""
        return self.temporary / "group"

    @property
    def records(self) -> Path:
        """The plugin's own files."""
        return self.folder / "records"

    @property
    def shared(self) -> Path:
        """What all tests of a session have in common, such as the views of the caches."""
        return self.folder.parent / "scripts"

    @property
    def caches(self) -> Path:
        return self.shared / "caches"

    @cached_property
    def _top(self) -> Path:
        """An example deep in a repository may read any file of it, or one beside it."""
        above = [self.project, *self.project.parents]
        roots = (
            depth
            for marks in _OF_A_ROOT
            for depth, folder in enumerate(above)
            if any(os.path.exists(folder / mark) for mark in marks)
        )
        depth = next(roots, 0)
        return above[: max(_PARENTS, depth + 1) + 1][-1]

    def project_root(self) -> tuple[Path, Path]:
        """The highest folder in the project's view that is no parent of the scratch, and its place there."""
        above = (each for each in self.project.parents if each.is_relative_to(self._top))
        real = [self.project, *(each for each in above if not self.folder.is_relative_to(each))][-1]
        return real, self.root / self.node / "work" / real.relative_to(self._top)

    def create(self) -> None:
        for folder in (self.out, self.home, self.temporary, self.records, self.caches):
            folder.mkdir(parents=True, exist_ok=True)
        for entry in _entries(self.real_home):
            if entry.name in _OF_HOME or not entry.name.startswith("."):
                os.symlink(link_to(entry), self.home / entry.name)
        for name in _SOURCED:
            os.symlink(link_to(Path(os.devnull)), self.home / name)
        os.symlink(link_to(self._top), self.root / self.node / "work")
        self.make_own(str(self.work))
        self._lay_out()

    def view_of_cache(self, cache: Path) -> Path:
        """A view that lasts for the session, so that nothing is downloaded twice."""
        if self.holds(str(cache)):
            return cache
        view = self.caches / hashlib.sha256(bytes(cache)).hexdigest()[:12]
        with suppress(FileExistsError):
            if os.path.isdir(cache) and os.access(cache, os.R_OK):
                os.symlink(link_to(cache), view)
            else:
                view.mkdir()
        return view

    def holds(self, path: str) -> bool:
        """Whether a resolved path is the script's to change."""
        return f"{path}/".startswith((f"{self.folder}/", f"{self.caches}/"))

    def original(self, path: Path) -> Path | None:
        """The user's path that this one stands for, in the project or the home folder of any node."""
        if not path.is_relative_to(self.root):
            return None
        parts = path.relative_to(self.root).parts[bool(self.node) :]
        real = {"work": self._top, "home": self.real_home}.get(parts[0]) if parts else None
        return real and real.joinpath(*parts[1:])

    def is_unchanged_copy(self, path: Path, status: os.stat_result) -> bool:
        with suppress(OSError):
            if original := self.original(path):
                real = original.stat()
                return all(getattr(real, key) == getattr(status, key) for key in _SAME_IN_A_COPY)
        return False

    def twin(self, status: os.stat_result) -> Path:
        """The second name by which the snapshots keep a file without copying it."""
        return self.records / "files" / f"inode-{status.st_ino}"

    def is_shared(self, path: str | Path) -> bool:
        with suppress(OSError):
            return (status := os.lstat(path)).st_nlink > 1 and self.twin(status).exists()
        return False

    def is_new(self, path: Path) -> bool:
        """Whether the script has written this file."""
        real = Path(realpath(path))
        is_ours = real.is_file() and real.is_relative_to(self.folder)
        return is_ours and not self.is_unchanged_copy(real, real.stat())

    def resolve(self, path: str, *, follow: bool = True, process: int | None = None) -> str:
        """An absolute path without links, other than those of a view. `follow` is about its last part.

        `/proc/self` means `process`.
        """
        done, left, links, behind = "", path.split("/")[::-1], 0, None
        while left:
            name = left.pop()
            if name in ("", ".", ".."):
                done = done.rpartition("/")[0] if name == ".." else done
                continue
            if process and done == "/proc" and name in ("self", "thread-self"):
                name = str(process)
            step = f"{done}/{name}"
            target = _target(step) if (left or follow) and links < _MOST_LINKS else ""
            if self._is_link(step, target):
                done, behind = step, f"{step}/"
            elif not target or (behind and step.startswith(behind) and not _stays_below(target)):
                done = step
            else:
                done, links = "" if target.startswith("/") else done, links + 1
                left += target.split("/")[::-1]
        return done or "/"

    def make_own(self, path: str, *, itself: bool = True, content: bool = True) -> None:
        """Replace a view's links on the way to a resolved path, ahead of a change.

        A file whose bytes a snapshot shares is replaced too. Without `content`, a file is about to be
        emptied, so it is not copied.
        """
        if itself and path.startswith(f"{self.root}/") and self.is_shared(path):
            self._copy(Path(path), Path(path), content)
        last = path if itself else os.path.dirname(path)
        if self.holds(last) and realpath(last) != last:
            for step in [*reversed(Path(last).parents), Path(last)]:
                if self._is_link(str(step), _target(step)):
                    with open(self.caches / "lock", "w") as lock:  # Another process may be doing so too.
                        fcntl.flock(lock, fcntl.LOCK_EX)
                        if step.is_symlink():
                            self._replace(step, content)
                        fcntl.flock(lock, fcntl.LOCK_UN)  # A fork of another thread may hold the descriptor.

    def shown(self, text: str) -> str:
        """Text with the sandbox's paths as the user would write them."""
        names = {
            f"{self.work}/": "",
            self.out: "{out}",
            self.home: "~",
            self.work: ".",
            self.root / self.node / "work": self._top,
        }
        for path, name in names.items():
            text = text.replace(str(path), str(name))
        return re.sub(r"\b([a-z][a-z0-9]+):/(?!/)", r"\1://", text)  # A URL that was handled as a path.

    def _is_link(self, path: str, target: str) -> bool:
        return target.startswith(LINK_PREFIX) and self.holds(path)

    def _replace(self, link: Path, content: bool = True) -> None:
        if (original := link.readlink()).is_dir():
            (new := self.records / uuid.uuid4().hex).mkdir()
            for entry in _entries(original):
                # A link of the user's such as `latest -> step-3` is kept, so that it leads into the view.
                target = _target(entry)
                os.symlink(target if target and _stays_below(target) else link_to(entry), new / entry.name)
            if (original / "HEAD").is_file():  # Git takes no folder for its own in which that is a link.
                self._copy(original / "HEAD", new / "HEAD", content=True)
            status = original.stat()  # Scripts choose their newest checkpoint by its time.
            os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
            _swap(new, link)
        elif original.is_file():
            self._copy(original, link, content)
        elif not original.is_char_device():
            link.unlink()

    def _copy(self, original: Path, place: Path, content: bool) -> None:
        new = self.records / uuid.uuid4().hex
        if content:
            shutil.copy2(original, new)
        else:
            new.touch(original.stat().st_mode)
        new.rename(place)

    def _lay_out(self) -> None:
        """Replace links ahead of time, nearest first, for programs such as `find` that do not follow them."""
        waiting, entries, size = deque(_entries(self.work)), 0, 0
        while waiting:
            link = waiting.popleft()
            if not self._is_link(str(link), _target(link)):
                continue
            original = link.readlink()
            with suppress(PermissionError, FileNotFoundError):
                if original.is_file():
                    if (more := original.stat().st_size) <= _SMALL and size + more <= _MOST_BYTES:
                        size += more
                        self._replace(link)
                elif self._may_be_written(original):
                    more = len(os.listdir(original))
                    if more <= _MOST_IN_A_FOLDER and entries + more <= _MOST_ENTRIES:
                        entries += more
                        self._replace(link)
                        waiting += _entries(link)

    def _may_be_written(self, folder: Path) -> bool:
        if folder.is_symlink() or not folder.is_dir() or self.folder.is_relative_to(folder):
            return False
        is_tooling = folder.name.startswith(".") or (folder / "pyvenv.cfg").exists()
        return not is_tooling and folder.name not in _NEVER_WRITTEN


def link_to(original: Path) -> str:
    """The target of a view's link."""
    return LINK_PREFIX + str(original).lstrip("/")


def _stays_below(target: str) -> bool:
    return not target.startswith("/") and ".." not in target.split("/")


def _target(path: str | Path) -> str:
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return ""


def _swap(folder: Path, link: Path) -> None:
    """In one step where the file system can, since another rank may be reading through the link."""
    if _renameat2 and not _renameat2(_AT_FDCWD, bytes(folder), _AT_FDCWD, bytes(link), _RENAME_EXCHANGE):
        folder.unlink()
    else:
        link.unlink()
        folder.rename(link)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
