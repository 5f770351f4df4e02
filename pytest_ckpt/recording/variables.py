"""Walk the variables of the user's code that is running on this thread, and set one for an experiment."""

import argparse
import ast
import ctypes
import dis
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from pytest_ckpt.state.containers import without_its_ways
from pytest_ckpt.workers.pickling import is_library_file

_DEPTH, _MOST_PLACES = 3, 3000
_MOST_CALLBACKS = 12
_MOST_ITEMS, _MOST_SETTINGS = 64, 512
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_modules"}
_STORES = ("STORE_NAME", "STORE_FAST", "STORE_GLOBAL", "STORE_DEREF")
_HAS_LIVE_LOCALS = sys.version_info >= (3, 13)


@dataclass(frozen=True)
class Place:
    """Where a value is kept: under `key` in a frame, a closure's cell, a dict or an object.

    `name` is how the user would write it, and `line` is where the variable at its root is first assigned.
    `key_in_run` tells it from a variable of the same name in another function.
    """

    name: str
    scope: str
    line: str
    holder: Any
    key: Any
    value: Any

    @property
    def key_in_run(self) -> str:
        return f"{self.scope}:{self.name}"

    def assign(self, value: Any) -> None:
        if isinstance(self.holder, FrameType):
            self.holder.f_locals[self.key] = value
            if not _HAS_LIVE_LOCALS:
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.holder), ctypes.c_int(0))
        elif isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, dict):
            self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


def users_frames() -> list[FrameType]:
    """The outermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_users_file(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def is_users_file(file: str) -> bool:
    return not (file.startswith("<") or is_library_file(file))


def users_files() -> list[str]:
    """Those of the modules that have been imported."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return sorted({file for file in files if isinstance(file, str) and is_users_file(file)})


def _is_users_class(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return True
    return is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<built in>")


is_users_class: Callable[[type], bool] = functools.cache(_is_users_class)


def places(others: Iterable[object] = ()) -> Iterator[Place]:
    """Every value that the user's variables lead to, the nearest first, less the targets of `for` loops.

    The `others` are objects of the user's that only a library holds. Each goes by the name of its class.
    """
    waiting = deque((place, 0) for place in _roots(others))
    seen: set[int] = set()
    known = {place.key_in_run for place, _ in waiting}
    for _ in range(_MOST_PLACES):
        if not waiting:
            return
        place, depth = waiting.popleft()
        yield place
        if depth < _DEPTH and id(place.value) not in seen:
            seen.add(id(place.value))
            kept = {each.key_in_run: each for each in _kept_by_code(place) if each.key_in_run not in known}
            known |= kept.keys()
            waiting.extend((inner, depth + 1) for inner in (*_inside(place), *kept.values()))


def loop_counters() -> Iterator[Place]:
    """The whole numbers that `for` loops have assigned, those of the outermost function first."""
    for frame in users_frames():
        lines, looped = _assignments(code := frame.f_code)
        for name, value in locals_of(frame).items():
            if name in looped and type(value) is int:
                yield Place(name, code.co_qualname, f"{code.co_filename}:{lines[name]}", frame, name, value)


def nodes_of(file: str) -> list[ast.AST]:
    """Those of a source file, the module first."""
    with suppress(OSError, SyntaxError, ValueError):
        return list(ast.walk(ast.parse(Path(file).read_bytes())))
    return []


def locals_of(frame: FrameType) -> dict[str, Any]:
    variables = dict(snapshot := frame.f_locals)
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not _HAS_LIVE_LOCALS:
        snapshot.clear()  # It would keep alive what the function deletes.
    return variables


def _roots(others: Iterable[object]) -> Iterator[Place]:
    frames = users_frames()
    modules = {id(frame.f_globals): frame for frame in reversed(frames)}
    for frame in modules.values():
        yield from _variables(frame.f_globals, frame.f_globals, frame.f_code, frame.f_globals["__name__"])
    for frame in frames:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            yield from _variables(frame, locals_of(frame), frame.f_code, frame.f_code.co_qualname)
    for other in others:
        yield Place(type(other).__name__, "", "", {}, None, other)


def _variables(holder: Any, variables: Mapping[str, Any], code: CodeType, scope: str) -> Iterator[Place]:
    lines, looped = _assignments(code)
    for name, value in list(variables.items()):
        if not name.startswith("__") and not (name in looped and isinstance(value, int)):
            line = f"{code.co_filename}:{lines[name]}" if name in lines else ""
            yield Place(name, scope, line, holder, name, value)


def _inside(place: Place) -> Iterator[Place]:
    value, kind = place.value, type(place.value)
    if issubclass(kind, dict) and not _is_data(value):
        holder, spell = value, "{}[{!r}]".format
    elif issubclass(kind, list | tuple) and len(items := without_its_ways(value)) <= _MOST_ITEMS:
        # As of one average for each rate.
        holder, spell = (
            {i: each for i, each in enumerate(items) if _may_hold_state(each, len(items))},
            "{}[{!r}]".format,
        )
    elif issubclass(kind, argparse.Namespace | SimpleNamespace) or is_users_class(kind):
        holder, spell = getattr(value, "__dict__", {}), "{}.{}".format
    else:
        return
    held = without_its_ways(holder)
    is_an_optimizers = "param_groups" in held or ("params" in held and "lr" in held and kind is dict)
    if not is_an_optimizers and not issubclass(kind, type):
        for key, inner in list(held.items()):
            if issubclass(kind, nn.Module) and (key in _OF_EVERY_MODULE or key == "_modules"):
                continue
            if isinstance(key, str | int):
                yield Place(spell(place.name, key), place.scope, place.line, holder, key, inner)


def _is_data(table: dict[Any, Any]) -> bool:
    """A vocabulary has many values of one type, where a config has several types."""
    size = dict.__len__(table)
    return size > _MOST_SETTINGS or (size > _MOST_ITEMS and len({*map(type, dict.values(table))}) == 1)


def _kept_by_code(place: Place) -> Iterator[Place]:
    """What lasts from call to call in a user's class, function or module, or in an object's slots."""
    value, kind = place.value, type(place.value)
    if kind is FunctionType and is_users_file(value.__code__.co_filename):
        yield from _outer_variables(value)
        names = list(vars(value))
    elif kind is ModuleType and is_users_file(vars(value).get("__file__") or "<built in>"):
        functions = (each for each in list(vars(value).values()) if type(each) is FunctionType)
        yield from (
            each
            for function in functions
            if function.__globals__ is vars(value)
            for each in _outer_variables(function)
        )
        names = []
    elif issubclass(kind, type):
        names = (
            [name for name, each in vars(value).items() if _is_plain(each)] if is_users_class(value) else []
        )
    else:
        names = _beside_its_dict(value) if is_users_class(kind) else []
    for name in (name for name in names if not name.startswith("__") and hasattr(value, name)):
        yield Place(f"{place.name}.{name}", place.scope, place.line, value, name, getattr(value, name))


def _outer_variables(function: FunctionType) -> Iterator[Place]:
    """Those of its closure, and the globals that it assigns, by the keys that a running frame gives them."""
    code, module = function.__code__, function.__globals__
    line, scope = f"{code.co_filename}:{code.co_firstlineno}", code.co_qualname.rpartition(".<locals>")[0]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            if _is_plain(cell.cell_contents):
                yield Place(name, scope, line, cell, name, cell.cell_contents)
    for name in _assigned_globals(code):
        if name in module and _is_plain(module[name]):
            yield Place(name, module["__name__"], line, module, name, module[name])


@functools.cache
def _assigned_globals(code: CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL"]


def _beside_its_dict(instance: object) -> list[str]:
    """Its slots, and the numbers that it has from its class until it assigns its own."""
    own = getattr(instance, "__dict__", {})
    kinds = (MemberDescriptorType, int, float, type(None))
    return [name for name, each in vars(type(instance)).items() if type(each) in kinds and name not in own]


def _is_plain(value: object) -> bool:
    return type(value) in (int, float, bool, type(None), list, dict, deque) or issubclass(
        type(value), np.number
    )


def _may_hold_state(value: Any, among: int) -> bool:
    """Whether it is a collection of tensors, or one of a few objects of the user's, such as callbacks."""
    if is_users_class(type(value)) and not issubclass(type(value), nn.Module | dict):
        return among <= _MOST_CALLBACKS
    items = dict.values(value) if issubclass(type(value), dict) else value if type(value) is list else ()
    return bool(items) and all(issubclass(type(item), Tensor) for item in items)


@functools.cache
def _assignments(code: CodeType) -> tuple[dict[str, int], set[str]]:
    """The line on which each variable is first assigned, and the variables that a `for` loop assigns."""
    lines, looped, is_looping = dict[str, int](), set[str](), False
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(_STORES):
            # Python 3.13 joins two instructions into one, with a name for each.
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            for name in names[: instruction.opname.count("STORE")]:
                lines.setdefault(name, (instruction.positions and instruction.positions.lineno) or 0)
                looped.update([name] if is_looping else [])
        elif instruction.opname not in ("UNPACK_SEQUENCE", "EXTENDED_ARG"):
            is_looping = instruction.opname == "FOR_ITER"
    return lines, looped
