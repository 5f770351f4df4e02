"""Load a pickle with a stand-in for everything that it names, so that none of its code runs."""

import pickle
import pickletools
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Reference:
    """A persistent id: something that is stored outside the pickle."""

    id: Any


class StandIn:
    """Keeps what an object or a call was given. Its class has the `module` and `name` of the real one."""

    module = name = ""
    args: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.items = args, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    def __call__(self, *args: Any) -> "StandIn":
        return StandIn(self, *args)


class _Dict(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """A state dict has the attribute `_metadata`, which is of no use here."""


class _Unpickler(pickle.Unpickler):
    references: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr":  # How a nested class is named.
            return lambda _, inner: self.find_class("", inner)
        return (
            _Dict if name == "OrderedDict" else type("StandIn", (StandIn,), {"module": module, "name": name})
        )

    def persistent_load(self, pid: Any) -> Reference:
        self.references.append(pid)
        return Reference(pid)


def load(stream: Any) -> tuple[Any, list[Any]]:
    """The next pickle and its persistent ids. Raises ValueError if it is damaged."""
    start, unpickler = stream.tell(), _Unpickler(stream, errors="replace")
    unpickler.references = []
    try:
        return unpickler.load(), unpickler.references
    except Exception:  # A pickle that needs real classes still parses.
        stream.seek(start)
        list(pickletools.genops(stream))
        return Reference(None), []
