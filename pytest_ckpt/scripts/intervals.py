"""Make a loop of the user's own save early, as if its option had been lowered.

A loop says when it saves by a test such as `step % args.save_every == 0`. As the script is compiled, each
read of `save_every` in that file is passed through `Intervals.lower`, so all of its arithmetic agrees. Names
only decide what is tried: no verdict rests on them, and a loop that they miss runs as it is.
"""

import ast
import builtins
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.recording.variables import is_users_file
from pytest_ckpt.scripts.imports import compiled_once

_GET_CODE = patch("importlib.machinery:SourceFileLoader.get_code", "A loop may be in a module of its own.")

_LOWER = "__pytest_ckpt_lower__"
_SAVING = re.compile(r"sav(e|ing)|ckpt|checkpoint|snapshot|dump", re.IGNORECASE)
_PERIOD = re.compile(r"every|interval|freq|period|^(eval|val|valid|validation|test)_steps?$", re.IGNORECASE)
_EVALUATION = re.compile(r"(^|_)(eval|val|valid|validation|test)_\w*(iters|batches|steps)$", re.IGNORECASE)
_MAY_HAVE_ONE = re.compile(rb"%[^\n]*[=!]=|if [^\n]*%|_every")
_EVALUATED_BATCHES = 2

Counters = tuple[str, ...]
"""The variables that an interval is counted in. There are none for the length of an evaluation."""


class Intervals:
    """Lowers to `interval` steps each one that is longer than `steps`.

    `strides` says how far each of the script's counters moves in a step. Any other may count batches, of
    which a step takes `accumulation`.
    """

    def __init__(
        self,
        steps: int,
        interval: int,
        strides: Mapping[str, int],
        accumulation: int,
        say: Callable[[str], None],
    ) -> None:
        self._steps, self._interval, self._say = steps, interval, say
        self._strides, self._accumulation = strides, accumulation

    def install(self, bytecode: Path) -> None:
        """For the modules that this process imports from now on, and for what `compiled` returns."""
        setattr(builtins, _LOWER, self.lower)
        _GET_CODE.around(partial(_code_of_module, bytecode))

    def lower(self, value: Any, name: str, counters: Counters) -> Any:
        if type(value) is not int or (lowered := self._lowered(value, counters)) >= value:
            return value
        self._say(f"{name} was lowered from {value:,} to {lowered}")
        return lowered

    def _lowered(self, value: int, counters: Counters) -> int:
        if not counters:
            return _EVALUATED_BATCHES
        stride = max(self._strides.get(counter, 0) for counter in counters)
        if not stride and any("epoch" in counter.lower() for counter in counters):
            return 1
        stride = stride or self._accumulation
        # A save that falls between two accumulated batches has to go on doing so, and no other may begin to.
        odd = math.gcd(value, stride) % stride
        return self._interval * stride + odd if value > self._steps * stride else value


def compiled(source: bytes, file: str) -> CodeType:
    """The code of a user's file, with its intervals lowered if this process has `Intervals`."""
    tree = ast.parse(source, file)
    if hasattr(builtins, _LOWER):
        tree = ast.fix_missing_locations(_Lowering(tree).visit(tree))
    return compile(tree, file, "exec", dont_inherit=True)


def _code_of_module(bytecode: Path, get_code: Callable[..., Any], loader: Any, name: str) -> Any:
    if is_users_file(loader.path) and _MAY_HAVE_ONE.search(source := loader.get_data(loader.path)):
        return compiled_once(bytecode, (_LOWER, source, loader.path), partial(compiled, source, loader.path))
    return get_code(loader, name)


class _Lowering(ast.NodeTransformer):
    """Finds a file's intervals, which are settings or plain numbers, and wraps each read of them."""

    def __init__(self, tree: ast.Module) -> None:
        self._settings: dict[str, Counters] = {}
        self._numbers: dict[ast.expr, Counters] = {}
        guards = set(_tests_before_a_save(tree))
        for node in ast.walk(tree):
            if (division := _division_in(node)) and (counters := tuple(_names_in(division[0]))):
                self._notice(division[1], counters, is_guard=node in guards)
            match node:
                case ast.Call(ast.Name("range"), [length]) if _EVALUATION.search(_name_of(length)):
                    self._settings.setdefault(_name_of(length), ())

    def _notice(self, divisor: ast.expr, counters: Counters, is_guard: bool) -> None:
        name = _name_of(divisor)
        if _SAVING.search(name) or (is_guard and _PERIOD.search(name)):
            self._settings[name] = (*self._settings.get(name, ()), *counters)
        elif is_guard and isinstance(divisor, ast.Constant):
            self._numbers[divisor] = counters

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern):  # It may have no call in it.
            return node
        if (
            isinstance(node, ast.Compare)
            and (division := _division_in(node))
            and division[1] in self._numbers
        ):
            # As in `batch % 2000 == 1999`.
            node.comparators[0] = ast.BinOp(node.comparators[0], ast.Mod(), division[1])
        self.generic_visit(node)
        if isinstance(node, ast.Constant) and node in self._numbers:
            return _lowered(node, f"the interval on line {node.lineno}", self._numbers[node])
        if isinstance(getattr(node, "ctx", None), ast.Load) and (name := _name_of(node)) in self._settings:
            return _lowered(node, name, self._settings[name])
        return node


def _lowered(node: Any, name: str, counters: Counters) -> ast.Call:
    names = ast.Tuple([ast.Constant(counter) for counter in counters], ast.Load())
    return ast.copy_location(
        ast.Call(ast.Name(_LOWER, ast.Load()), [node, ast.Constant(name), names], []), node
    )


def _division_in(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The counter and the divisor of `a % b == c`, `not a % b`, `if a % b` or `divides(a, save_every)`."""
    match node:
        case (
            ast.Compare(left=ast.BinOp(counter, ast.Mod(), divisor), ops=[ast.Eq() | ast.NotEq()])
            | ast.UnaryOp(ast.Not(), ast.BinOp(counter, ast.Mod(), divisor))
            | ast.If(test=ast.BinOp(counter, ast.Mod(), divisor))
        ):
            return counter, divisor
        case ast.Call(args=[counter, divisor]) if _PERIOD.search(_name_of(divisor)):
            return counter, divisor
    return None


def _tests_before_a_save(tree: ast.Module) -> Iterator[ast.AST]:
    """Every part of the test of an `if` that calls a save, itself or through a function of this file."""
    calls = {node.name: _calls_in(node.body) for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    saving = {name for name in _calls_in(tree.body) if _SAVING.search(name) and not _is_of_a_log(name)}
    while more := {name for name, called in calls.items() if called & saving} - saving:
        saving |= more
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and _calls_in(node.body) & saving:
            yield from ast.walk(node.test)


def _is_of_a_log(function: str) -> bool:
    """Drawing samples for a picture can take far longer than a step."""
    return function == "dumps" or bool(re.search("im(age|g|save)|fig|plot|sample|txt|audio|video", function))


def _calls_in(body: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in body for node in ast.walk(statement))
    return {_name_of(node.func) for node in nodes if isinstance(node, ast.Call)}


def _names_in(expression: ast.expr) -> Iterator[str]:
    """Of `(self.step + 1)`, that is `step`."""
    if name := _name_of(expression):
        yield name
    else:
        for child in ast.iter_child_nodes(expression):
            yield from _names_in(child) if isinstance(child, ast.expr) else ()


def _name_of(node: ast.AST) -> str:
    """The last name in `every`, `args.every` or `config["every"]`."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
            return name
    return ""
