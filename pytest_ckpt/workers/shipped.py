"""A case or route on its way to the ranks. Only they import the user's code."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pytest_ckpt.core.case import Case
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.route import Route
from pytest_ckpt.workers.inherited import Filter, filtered
from pytest_ckpt.workers.pickling import Pickled, pack

T = TypeVar("T", Case, Route)


@dataclass(frozen=True)
class Shipped(Generic[T]):
    """`spec` has every setting, for planning. Beside `pickled`, its functions are only stand-ins."""

    spec: T
    pickled: Pickled[T] | None = None

    def open(self) -> T:
        return self.spec if self.pickled is None else self.pickled.open()


def ship(value: T, filters: Sequence[Filter] = ()) -> Shipped[T]:
    """For a user's case or route. It travels as one piece, so that its closures go on sharing state."""
    functions = {name: filtered(each, filters) for name, each in vars(value).items() if callable(each)}
    stand_ins: dict[str, Any] = dict.fromkeys(functions, _in_a_rank)
    if isinstance(value, Route):
        stand_ins |= {name: [_in_a_rank] * len(getattr(value, name)) for name in ("earlier", "later")}
    try:
        return Shipped(dataclasses.replace(value, **stand_ins), pack(dataclasses.replace(value, **functions)))
    except Exception as error:
        raise BadInput(
            f"{type(value).__name__.lower()} {value.name!r} cannot be sent to a worker: {error}. "
            "Create that object inside the function that uses it."
        ) from None


def _in_a_rank(*_: Any) -> None:
    raise RuntimeError("a user's function can be called only in a rank")
