"""How the parts of two models differ."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_ckpt.state.parts import Aspects


@dataclass(frozen=True)
class Change:
    """One value that differs. `keys` lead to it from its aspect."""

    part: str
    aspect: str
    keys: tuple[str | int, ...]
    saved: Any
    loaded: Any

    @property
    def is_lost_part(self) -> bool:
        return self.loaded is ABSENT and not self.aspect and not self.keys

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.part, self.aspect)))


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


def changes(loaded: Mapping[str, Aspects | str], saved: Mapping[str, Aspects | str]) -> Iterator[Change]:
    """How each saved part differs. A part that only the load has does no harm."""
    for part, before in saved.items():
        after = loaded.get(part, ABSENT)
        if isinstance(before, dict) and isinstance(after, dict):
            for keys, old, new in _differences(before, after):
                yield Change(part, str(keys[0]), keys[1:], old, new)
        elif isinstance(before, dict) or after is ABSENT:
            yield Change(part, "", (), before, after)


def _differences(old: Any, new: Any) -> Iterator[tuple[tuple[str | int, ...], Any, Any]]:
    if old == new:
        return
    pairs: list[tuple[Any, Any, Any]]
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = list(zip(range(len(old)), old, new, strict=True))
    else:
        if old == old or new == new:  # NaN equals NaN.
            yield (), old, new
        return
    for key, one, other in pairs:
        yield from (((key, *keys), a, b) for keys, a, b in _differences(one, other))
