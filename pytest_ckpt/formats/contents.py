"""What a file format promises."""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pytest_ckpt.state.tensors import LazyTensor


class Damage(enum.Enum):
    """The ways in which a file goes wrong. Each has a cause and a fix of its own."""

    CUT = "cut off, or never finished"
    ALTERED = "whole, but with other bytes than were written"
    LOST = "not there"
    STALE = "left from an earlier save"
    DANGLING = "a link to nothing"
    NOT_PULLED = "a Git LFS pointer"


class Invalid(Exception):
    """The file claims a format that it does not keep. The text reads on after the file's name."""

    def __init__(self, reason: str, damage: Damage = Damage.CUT) -> None:
        super().__init__(reason)
        self.damage = damage


@dataclass(frozen=True)
class Contents:
    """A file's tensors by dotted key, and the keys of its other values.

    `is_opaque` says that the file also holds objects that could hide tensors. `values` has those of the
    `others` that are plain data, and the plain attributes of the rest. `masters` has the float32 copies that
    a format keeps of weights in half precision. `aliases` has the tied names that were left out, each with
    the key that was kept. A file that `holds_module` has a whole pickled one, with all of its attributes.
    `parts` are the other files, relative to this one's folder, that hold a tensor each on its behalf.
    """

    tensors: dict[str, LazyTensor]
    others: frozenset[str] = frozenset()
    is_opaque: bool = False
    values: dict[str, Any] = field(default_factory=dict)
    masters: dict[str, LazyTensor] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    holds_module: bool = False
    has_checksums: bool = False
    parts: frozenset[str] = frozenset()


class Format(Protocol):
    def __call__(self, file: Path, /) -> Contents | None:
        """List a file without reading its tensors. Return None for another format's, or raise `Invalid`."""
