"""A server's private folder, in which each test has one of its own.

A Unix socket's path holds about 100 bytes, and DataLoader workers, among others, make theirs in `TMPDIR`. So
where the folder's own path is long, a link in `/tmp` leads to it. The files stay where the user wants them.
"""

import itertools
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_SHORT = Path("/tmp")
_LONG = 40  # Bytes. A test's folder and a socket's name take up to 60 more.


def make_scratch() -> Path:
    scratch = Path(tempfile.mkdtemp(prefix="pytest-ckpt-")).resolve()
    restore_scratch(scratch)
    return scratch


def restore_scratch(scratch: Path) -> None:
    """A server that dies takes its folder with it."""
    scratch.mkdir(0o700, exist_ok=True)
    if len(bytes(scratch)) > _LONG:
        with suppress(OSError):  # Only a test that makes a socket needs it.
            (_SHORT / scratch.name).symlink_to(scratch)


def remove_scratch(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    if _is_linked(scratch):
        (_SHORT / scratch.name).unlink(missing_ok=True)


def shortest(folder: Path) -> Path:
    """The shortest path to a folder inside a server's."""
    linked = next(filter(_is_linked, folder.parents), None)
    return _SHORT / folder.relative_to(linked.parent) if linked else folder


def _is_linked(scratch: Path) -> bool:
    try:
        return (_SHORT / scratch.name).readlink() == scratch
    except OSError:
        return False


def new_folder(root: Path, name: str) -> Path:
    """Never one that exists, so nothing is overwritten or deleted."""
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = root / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
