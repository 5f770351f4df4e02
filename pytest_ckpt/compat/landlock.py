"""Have the kernel refuse changes to files, by this thread and by whatever it starts. See landlock(7)."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER = 1 << 13  # Renaming between folders, which the first version refuses everywhere.

_libc = ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """The kernel's version of Landlock, or 0 if it has none under which a file can be moved."""
    found = _libc.syscall(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    return int(found) if found >= 2 else 0


def restrict(folders: Iterable[Path], files: Iterable[Path]) -> None:
    """Allow any change below `folders`, writing to what exists at or below `files`, and nothing else."""
    writing = _WRITE_FILE | (_TRUNCATE if version() >= 3 else 0)
    changing = writing | _REMOVE_AND_MAKE | _REFER
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, struct.pack("=Q", changing), ctypes.c_size_t(8), 0))
    for path, rights in (dict.fromkeys(files, writing) | dict.fromkeys(folders, changing)).items():
        if path.exists():
            descriptor = os.open(path, os.O_PATH)
            _checked(
                _libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            )
            os.close(descriptor)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
