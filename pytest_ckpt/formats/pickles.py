"""Load a pickle with a stand-in for everything that it names, so that none of its code runs."""

import io
import pickle
import pickletools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
"""What is raised when a pickle is malformed, or has another structure than its reader expects."""

_MOST_COST = 10**8
_STORAGES = {"Double": "float64", "Float": "float32", "Half": "float16", "Long": "int64", "Int": "int32"}
_STORAGES |= {"Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"}
_STORAGES |= {"ComplexFloat": "complex64", "ComplexDouble": "complex128"}


@dataclass(frozen=True)
class PersistentId:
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
    metadata: Any = None

    def __setstate__(self, state: Any) -> None:
        self.metadata = state.get("_metadata") if isinstance(state, dict) else None


def layers_of(state_dict: Mapping[Any, Any]) -> frozenset[str]:
    """The modules whose own `state_dict()` this is. A dict that a filter has made names none."""
    modules = state_dict.metadata if isinstance(state_dict, _Dict) else None
    return frozenset(map(str, modules) if isinstance(modules, dict) else ())


class _Unpickler(pickle.Unpickler):
    references: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr":  # How a nested class is named.
            return lambda _, inner: self.find_class("", inner)
        return (
            _Dict if name == "OrderedDict" else type("StandIn", (StandIn,), {"module": module, "name": name})
        )

    def persistent_load(self, pid: Any) -> PersistentId:
        self.references.append(pid)
        return PersistentId(pid)


def load(stream: Any) -> tuple[Any, list[Any]]:
    """The next pickle and its persistent ids. Raises one of `DAMAGE` if it is damaged."""
    start = stream.tell()
    _check_limits(stream)
    end = stream.tell()
    stream.seek(start)
    unpickler = _Unpickler(io.BytesIO(stream.read(end - start)), errors="replace")
    unpickler.references = []
    try:
        return unpickler.load(), unpickler.references
    except Exception:  # It is well formed, but needs real classes.
        return PersistentId(None), []


def _check_limits(stream: Any) -> None:
    """Follow the stack without building anything, as the unpickler trusts what a pickle claims.

    It would allocate for any length or memo index, and overflow the C stack to hash a deep tuple. So the
    stack here holds a cost, which for a tuple grows with its size and doubles with each level.
    """
    costs: list[int] = []
    marks: list[int] = []
    memo: dict[int, int] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        name, before = opcode.name, opcode.stack_before
        if name.endswith("PUT") or name == "MEMOIZE":
            index: Any = len(memo) if argument is None else argument
            if not 0 <= index <= len(memo) + 1:
                raise ValueError("its pickle has an impossible memo index")
            memo[index] = costs[-1]
        elif name.endswith("GET"):
            costs.append(memo[argument])  # type: ignore[index]
        elif name == "MARK":
            marks.append(len(costs))
        elif not before:
            costs += [1] * len(opcode.stack_after)
        else:
            is_marked = pickletools.markobject in before
            first = (
                marks.pop() - before.index(pickletools.markobject) if is_marked else len(costs) - len(before)
            )
            if first < 0:
                raise ValueError("its pickle is malformed")
            cost = (
                1 + 2 * sum(costs[first:]) if name.startswith("TUPLE") else costs[-1] if name == "DUP" else 1
            )
            if cost > _MOST_COST:
                raise ValueError("its pickle is nested too deeply")
            costs[first:] = [cost] * len(opcode.stack_after)


def dtype_of(named: type[StandIn]) -> str:
    """The dtype that a pickle names, or that of a storage class."""
    name = named.name.removesuffix("Storage")
    name = _STORAGES.get(name, name.lower())
    if not isinstance(vars(torch).get(name), torch.dtype):
        raise ValueError(f"it has the unknown dtype {name}")
    return name
