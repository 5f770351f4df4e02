"""The values that an experiment gives a variable, in order to see what depends on it."""

import enum
from typing import Any

import torch

from pytest_ckpt.recording.scores import Scores
from pytest_ckpt.recording.variables import Place

FAR = 720720
"""Every number up to 16 divides this, so a count that is only taken modulo one keeps its effect."""


class Count(enum.Enum):
    """Stands for a `Spent` one, which no pickle can carry."""

    UP_TO_ITS_LIMIT, DOWN_TO_0 = FAR, -FAR


Value = float | Scores | Count


def give(place: Place, value: Value) -> None:
    if isinstance(value, Scores):
        value.put_in(place)
    elif isinstance(value, Count):
        place.assign(Spent(value.value))
    elif isinstance(place.value, torch.Tensor):
        place.assign(torch.full(place.value.shape, value, device=place.value.device))
    else:
        place.assign(value)


class Spent(int):
    """A count of bad scores that has met its limit, also in a test such as `count == 20` or `count % 8 == 0`.

    A positive one counts up to any limit, and a negative one down to 0.
    """

    __hash__ = int.__hash__

    def __eq__(self, limit: object) -> bool:
        return isinstance(limit, int | float) and (limit == 0) == (self < 0)

    def __ne__(self, limit: object) -> bool:
        return not self == limit

    def __bool__(self) -> bool:
        return self > 0

    def __mod__(self, period: int) -> int:
        return int(self < 0)

    def __add__(self, by: Any) -> Any:
        return self if self > 0 and by == 1 else int(self) + by

    def __sub__(self, by: Any) -> Any:
        return self if self < 0 and by == 1 else int(self) - by

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)
