"""The folders in which a script runs: a view of the project and of the home folder, and `{out}`.

A view has copies of small files and links to the rest. A link gives way to a copy before it is written to.
"""

import fcntl
import os
import re
import shutil
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_PARENTS = 2  # For `../data`.
# How much of a project is laid out before the script starts. It is walked at every step.
_MOST_ENTRIES = 1500
_MOST_IN_A_FOLDER = 500
_MOST_BYTES = 16 << 20
_SMALL = 1 << 20
_NEVER_WRITTEN = {"__pycache__", "node_modules", "site-packages"}
_OF_HOME = (".cache", ".local")  # The other hidden entries have the credentials that an upload needs.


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
    def records(self) -> Path:
        """The plugin's own files."""
        return self.folder / "records"

    @property
    def _top(self) -> Path:
        return [self.project, *self.project.parents[:_PARENTS]][-1]

    def create(self) -> None:
        for folder in (self.out, self.home, self.temporary, self.records):
            folder.mkdir(parents=True, exist_ok=True)
        for entry in _entries(self.real_home):
            if entry.name in _OF_HOME or not entry.name.startswith("."):
                (self.home / entry.name).symlink_to(entry)
        (self.root / self.node / "work").symlink_to(self._top)
        self.make_own(self.work / "any")
        self._lay_out()

    def original(self, path: Path) -> Path | None:
        """The user's path that this one of a view stands for."""
        views = {self.root / self.node / "work": self._top, self.home: self.real_home}
        return next(
            (real / path.relative_to(view) for view, real in views.items() if path.is_relative_to(view)), None
        )

    def is_link(self, path: Path) -> bool:
        """Whether this is a link of a view, and not one that the script made."""
        return path.is_symlink() and path.readlink() == self.original(path)

    def is_new(self, path: Path) -> bool:
        """Whether the script has written this file."""
        real = path.resolve()
        if not real.is_file() or not real.is_relative_to(self.folder):
            return False
        original = self.original(real)
        return not (
            original and original.is_file() and original.stat().st_mtime_ns == real.stat().st_mtime_ns
        )

    def make_own(self, path: Path, *, itself: bool = False, content: bool = True) -> None:
        """Replace the links on the way to `path`, and with `itself` that one too, ahead of a change."""
        steps = [*reversed(path.parents), *[path] * itself]
        steps = [each for each in steps if each.is_relative_to(self.root)]
        if not any(map(self.is_link, steps)):
            return
        with open(self.records / "view.lock", "w") as lock:  # Every rank may be about to do the same.
            fcntl.flock(lock, fcntl.LOCK_EX)
            for link in filter(self.is_link, steps):
                if link.parent.resolve().is_relative_to(self.root):
                    self._replace(link, content)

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

    def _replace(self, link: Path, content: bool = True) -> None:
        original, new = link.readlink(), self.records / "replacement"
        if original.is_dir():
            new.mkdir()
            for entry in _entries(original):
                (new / entry.name).symlink_to(entry)
            link.unlink()
        elif not original.is_file():
            link.unlink()
            return
        elif content:
            shutil.copy2(original, new)
        else:
            new.touch()
        new.rename(link)

    def _lay_out(self) -> None:
        """Replace links ahead of time, nearest first, for the subprocesses whose writes no hook sees."""
        waiting, entries, size = deque(_entries(self.work)), 0, 0
        while waiting:
            link = waiting.popleft()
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


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
