"""The scores that a script collects in order to pick its best, in a list or in any other container."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Self

import numpy as np
from torch import Tensor

from pytest_ckpt.recording.variables import Place
from pytest_ckpt.state.tensors import is_dense

_KEPT, _WIDEST_ROW, _MOST_ROWS = 8, 16, 4096
_DICTS, _OPAQUE = (dict, defaultdict), object()
_LONG = 64  # Longer than any window over which a script looks for a gain.
_SPAN = 100  # More than a score in percent can move, and less than a guard against an explosion stops at.


def number_in(value: Any) -> Any:
    """As a number of Python's, or else None."""
    kind = type(value)
    is_plain = kind is Tensor and is_dense(value)
    is_one = is_plain and (value.dim() == 0 or (value.shape == (1,) and value.is_floating_point()))
    if issubclass(kind, np.number | np.bool_) or (is_one and not value.is_meta):
        value = value.item()
    return value if type(value) in (int, float, bool) else None


@dataclass(frozen=True)
class Scores:
    """The last `entries` of a container that has `length` items, as plain values.

    An entry is a number, or a row such as `(loss, path)`. A tuple or a dict by name `is_one_row` itself.
    One that `may_be_data` is a history only if it grows.
    """

    entries: tuple[Any, ...]
    length: int
    may_be_data: bool
    is_one_row: bool = False

    @classmethod
    def of(cls, value: Any) -> Self | None:
        kind = type(value)
        is_by_name = kind in _DICTS and type(next(iter(value), 0)) is not int
        if kind is tuple or is_by_name:
            return (
                cls((row,), len(row), may_be_data=is_by_name, is_one_row=True)
                if (row := _row(value))
                else None
            )
        is_an_array = kind is np.ndarray and value.ndim == 1 and value.dtype.kind == "f"
        if not (is_an_array or kind in (list, deque, *_DICTS)):
            return None
        last = [*itertools.islice(reversed(value.values() if kind in _DICTS else value), _KEPT)][::-1]
        entries = tuple(_row(each) or number_in(each) for each in last)
        if {type(each) for each in entries} & {bool, type(None)}:
            return None
        return cls(entries, len(value), is_an_array or not all(type(each) is float for each in entries[-1:]))

    @property
    def last(self) -> Any:
        entry = self.entries[-1] if self.entries else None
        cells = (each[-1] if type(each) is list else each for each in _cells(entry))
        return next((each for each in cells if type(each) is float), entry)

    def moved(self, sign: int) -> Self:
        """With every score higher or lower, and the more so the older it is."""

        def shifted(score: Any, age: int = 0) -> Any:
            return type(score)(score + sign * (2 * abs(score) + _SPAN) * (1 + age / _LONG))

        def moved(cell: Any) -> Any:
            if type(cell) is list:
                return [shifted(cell[-1], age) for age in range(_LONG, 0, -1)]
            return shifted(cell) if type(cell) is float else cell

        if not _cells(self.entries[-1]):
            return replace(self, entries=tuple(moved([self.last])))
        rows = itertools.cycle(_changed(row, moved) for row in self.entries)
        return replace(self, entries=tuple(itertools.islice(rows, min(self.length, _MOST_ROWS))))

    def put_in(self, place: Place) -> None:
        """Into the container that is there, which other variables may share."""
        container, entries = place.value, self.entries
        if type(container) in _DICTS:
            container.clear()
            container.update(entries[0] if self.is_one_row else enumerate(entries, -len(entries)))
        elif type(container) in (list, deque):
            container.clear()
            container.extend(entries)
        elif type(container) is np.ndarray:
            place.assign(np.array(entries, container.dtype))
        else:
            place.assign(entries[0] if self.is_one_row else list(entries))


def _row(entry: Any) -> Any:
    """A copy, if it has a real number, and otherwise only numbers and text. Of a list it keeps the last."""

    def plain(cell: Any) -> Any:
        if type(cell) is list and cell and type(entry) in _DICTS:
            return [number] if (number := number_in(cell[-1])) is not None else _OPAQUE
        if type(cell) in (str, type(None)) or issubclass(type(cell), PurePath):
            return cell
        return _OPAQUE if (number := number_in(cell)) is None else number

    if not 0 < len(_cells(entry)) <= _WIDEST_ROW or (type(entry) in _DICTS and {*map(type, entry)} != {str}):
        return None
    cells = _cells(row := _changed(entry, plain))
    has_a_score = any(type(each[-1] if type(each) is list else each) is float for each in cells)
    return row if has_a_score and _OPAQUE not in cells else None


def _cells(row: Any) -> Any:
    return row.values() if type(row) in _DICTS else row if type(row) in (tuple, list) else ()


def _changed(row: Any, change: Callable[[Any], Any]) -> Any:
    if type(row) in _DICTS:
        return {key: change(each) for key, each in row.items()}
    return type(row)(map(change, row))
