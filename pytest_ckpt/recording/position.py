"""How far the user's running loop has come, by its counter and the bounds that its source gives it."""

import ast
import functools
import itertools
import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from types import (
    FrameType,
)
from typing import Any, NamedTuple, cast

from pytest_ckpt.recording.variables import locals_of, nodes_of, users_frames

_EXITS = ("exit", "_exit", "quit")


@dataclass(frozen=True)
class Position:
    """The counter of a training loop. `end` is that of its range, which `may_begin_later` in a restart."""

    name: str
    value: int
    line: str
    end: int | None = None
    may_break: bool = False
    may_begin_later: bool = False


def position() -> Position | None:
    """The outermost running loop that counts, if its counter says how much of training is left.

    It does in `while epoch < end`, in a range with a variable start, and in one that nothing breaks off.
    """
    return next(itertools.starmap(_position_in, _running()), None)


class Running(NamedTuple):
    """A loop that counts, and its `end` if that is known."""

    counter: str
    end: int | None


def running_loops() -> Iterator[Running]:
    """The outermost first."""
    for loop, frame in _running():
        if isinstance(loop, ast.While):
            counter, bounds = _counter_of(loop), cast(ast.Compare, _bound_of(loop)).comparators
        else:
            counter, bounds = _count_of(loop)
        is_plain = bounds and not _has_effects(bounds[-1])
        end = _whole_number(ast.unparse(bounds[-1]), frame.f_globals | locals_of(frame)) if is_plain else None
        yield Running(counter.rpartition(".")[2], end)


def _running() -> Iterator[tuple[ast.For | ast.While, FrameType]]:
    for frame in users_frames():
        code = frame.f_code
        for loop in _loops_in(code.co_filename):
            if code.co_firstlineno <= loop.lineno < frame.f_lineno <= (loop.end_lineno or 0):
                yield loop, frame


def _has_effects(code: ast.expr) -> bool:
    return any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(code))


def _position_in(loop: ast.For | ast.While, frame: FrameType) -> Position | None:
    variables, line = frame.f_globals | locals_of(frame), f"{frame.f_code.co_filename}:{loop.lineno}"
    if isinstance(loop, ast.While):
        value = variables.get(name := _counter_of(loop))
        return Position(name, value, line, may_break=_ends_otherwise(loop)) if type(value) is int else None
    name, bounds = _count_of(loop)
    if not bounds or (value := _whole_number(name, variables)) is None:
        return None
    leaves = any(map(_leaves, ast.walk(loop)))
    is_free = len(bounds) == 2 and not isinstance(bounds[0], ast.Constant)
    shown = ast.unparse(bounds[0]) if name == "_" and is_free else name
    found = Position(shown, value, line, may_break=leaves, may_begin_later=is_free)
    if not (leaves or _has_effects(bounds[-1])):
        found = replace(found, end=_whole_number(ast.unparse(bounds[-1]), variables))
    return found if is_free or found.end is not None else None


def _whole_number(code: str, variables: dict[str, Any]) -> int | None:
    with suppress(Exception):  # A name in it may be gone by now.
        return operator.index(eval(code, variables))
    return None


def _ends_otherwise(loop: ast.While) -> bool:
    """Whether it may run over one epoch's data alone, or be left by a test of anything but its counter."""
    nodes = [node for statement in loop.body for node in ast.walk(statement)]
    exits = {node for node in nodes if _leaves(node) and not isinstance(node, ast.Raise)}
    for node in nodes:
        match node:
            case ast.For() | ast.While():
                exits -= {inner for inner in ast.walk(node) if isinstance(inner, ast.Break)}
            case ast.If(ast.Compare(ast.Name(name)), body) if name == _counter_of(loop):
                exits -= {*body}
    return bool(exits) or any(isinstance(node, ast.Call | ast.BoolOp) for node in ast.walk(loop.test))


def _leaves(node: ast.AST) -> bool:
    is_exit = isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _EXITS
    return is_exit or isinstance(node, ast.Break | ast.Return | ast.Raise)


@functools.cache
def _loops_in(file: str) -> list[ast.For | ast.While]:
    """The outermost first. One over a variable, such as a progress bar, is over that variable's value."""
    nodes = nodes_of(file)
    for loop in (node for node in nodes if isinstance(node, ast.For) and isinstance(node.iter, ast.Name)):
        name = ast.unparse(loop.iter)
        values = (_value_given(node, name) for node in nodes)
        earlier = [value for value in values if value and value.lineno < loop.lineno]
        loop.iter = max(earlier, key=lambda value: value.lineno, default=loop.iter)
    return [n for n in nodes if isinstance(n, ast.For) or (isinstance(n, ast.While) and _counter_of(n))]


def _value_given(node: ast.AST, name: str) -> ast.expr | None:
    match node:
        case ast.Assign([ast.Name(target)], value) | ast.withitem(value, ast.Name(target)) if target == name:
            return value
    return None


def _bound_of(loop: ast.While) -> ast.expr:
    """The first part of a test such as `epoch < epochs and not stop`."""
    match loop.test:
        case ast.BoolOp(ast.And(), [first, *_]):
            return first
    return loop.test


def _counter_of(loop: ast.While) -> str:
    match _bound_of(loop):
        case ast.Compare(ast.Name(name), [ast.Lt() | ast.LtE()]):
            return name
    return ""


def _count_of(loop: ast.For) -> tuple[str, list[ast.expr]]:
    """Its counter, and the bounds of that if the source has them."""
    targets, bounds = getattr(loop.target, "elts", [loop.target]), _bounds_of(loop.iter)
    match loop.iter:
        case ast.Call(ast.Name("enumerate"), [_, *rest], keywords) if not bounds:
            start = next(iter([*rest, *(each.value for each in keywords)]), ast.Constant(0))
            if not isinstance(start, ast.Constant):
                return ast.unparse(targets[0]), [start, loop.iter]
    return ast.unparse(targets[-1 if bounds else 0]), bounds


def _bounds_of(values: ast.expr) -> list[ast.expr]:
    match values:
        case ast.Call(ast.Name("range" | "trange") | ast.Attribute(attr="arange" | "trange"), bounds):
            # A stride from a fixed start walks through the data.
            is_plain = len(bounds) < 3 or not isinstance(bounds[0], ast.Constant)
            return bounds[:2] if is_plain and not isinstance(bounds[-1], ast.UnaryOp) else []
        case ast.Call(ast.Name("count") | ast.Attribute(attr="count"), [start]):
            return [start, values]
        case ast.Call(args=[inner, *_]):  # A progress bar.
            return _bounds_of(inner)
    return []
