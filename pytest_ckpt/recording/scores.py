"""The scores that a script collects in order to pick its best, in a list or in any other container."""

import itertools
from collections import deque
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Self

import numpy as np
from torch import Tensor

from pytest_ckpt.recording.variables import Place

_KEPT, _WIDEST_ROW, _MOST_ROWS = 8, 16, 4096
_LONG = 64  # Longer than any window over which a script looks for a gain.
_SPAN = 100  # More than a score in percent can move, and less than a guard against an explosion stops at.


def number_in(value: Any) -> Any:
    """As a number of Python's, or else None."""
    kind = type(value)
    is_one = kind is Tensor and (value.dim() == 0 or (value.shape == (1,) and value.is_floating_point()))
    if issubclass(kind, np.number | np.bool_) or (is_one and not value.is_meta):
        value = value.item()
    return value if type(value) in (int, float, bool) else None


@dataclass(frozen=True)
class Scores:
    """The last `entries` of `length`. Each is a number, or a row such as `(loss, path)`.

    One that `may_be_data` is a history only if it grows. A tuple is a single row.
    """

    entries: tuple[Any, ...]
    length: int
    may_be_data: bool

    @classmethod
    def of(cls, value: Any) -> Self | None:
        kind = type(value)
        if kind is tuple:
            return cls((row,), 1, False) if (row := _row(value)) else None
        is_an_array = kind is np.ndarray and value.ndim == 1 and value.dtype.kind == "f"
        if kind is dict and type(next(iter(value), 0)) is int:
            value = value.values()
        elif not (is_an_array or kind in (list, deque)):
            return None
        last = [*itertools.islice(reversed(value), _KEPT)][::-1]
        entries = tuple(_row(each) or number_in(each) for each in last)
        if {type(each) for each in entries} & {bool, type(None)}:
            return None
        return cls(entries, len(value), is_an_array or not all(type(each) is float for each in entries[-1:]))

    @property
    def last(self) -> Any:
        entry = self.entries[-1] if self.entries else None
        return next((each for each in _cells(entry) if type(each) is float), entry)

    def moved(self, sign: int) -> Self:
        """With every score higher or lower, and the more so the older it is."""

        def shift(score: Any, age: float = 0.0) -> Any:
            return type(score)(score + sign * (2 * abs(score) + _SPAN) * (1 + age))

        if not _cells(self.entries[-1]):
            return replace(self, entries=tuple(shift(self.last, age / _LONG) for age in range(_LONG, 0, -1)))
        rows = [
            _changed(row, lambda each: shift(each) if type(each) is float else each) for row in self.entries
        ]
        return replace(
            self, entries=tuple(itertools.islice(itertools.cycle(rows), min(self.length, _MOST_ROWS)))
        )

    def put_in(self, place: Place) -> None:
        """Into the container that is there, which other variables may share."""
        container = place.value
        if type(container) is np.ndarray:
            place.assign(np.array(self.entries, container.dtype))
        elif type(container) is dict:
            container.clear()
            container.update(enumerate(self.entries, -len(self.entries)))
        elif type(container) in (list, deque):
            container.clear()
            container.extend(self.entries)
        else:
            place.assign(self.entries[0] if self.length == 1 and not self.may_be_data else list(self.entries))


def _row(entry: Any) -> Any:
    """A copy, if it has a real number, and otherwise only numbers and text."""
    if not 0 < len(_cells(entry)) <= _WIDEST_ROW:
        return None
    row = _changed(entry, lambda each: each if (number := number_in(each)) is None else number)
    kinds = set(map(type, _cells(row)))
    is_plain = all(
        kind in (int, float, bool, str, type(None)) or issubclass(kind, PurePath) for kind in kinds
    )
    return row if is_plain and float in kinds else None


def _cells(row: Any) -> Any:
    return row.values() if type(row) is dict else row if type(row) in (tuple, list) else ()


def _changed(row: Any, change: Any) -> Any:
    if type(row) is dict:
        return {key: change(each) for key, each in row.items()}
    return type(row)(map(change, row))
