"""Work out the numbers that a script has as settings, or computes from them as in `epochs - 10`."""

import ast
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from pytest_ckpt.scripts.stages import LENGTH, RESUMED, stage_in
from pytest_ckpt.scripts.syntax import assigned_in, is_a_read_of, name_of, names_in, nodes_in

_END = re.compile(rf"max|total|num|end|^({LENGTH.pattern})$", re.IGNORECASE)
_ARITHMETIC: dict[object, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_ROUNDING: dict[str, Callable[[float], int]] = {"int": int, "round": round, "ceil": math.ceil}


class Shares:
    """The `values` of those in one file. One that is kept in a variable has them at each read."""

    def __init__(self, tree: ast.Module, constants: Mapping[str, int]) -> None:
        self._nodes = [node for node in nodes_in(tree) if isinstance(node, ast.expr)]
        changing = _changing_in(tree)
        self._settings: dict[str, float] = {
            name: value
            for name, value in constants.items()
            if value > 1  # A count of epochs is constant too in the first steps.
            if LENGTH.fullmatch(name) or not (name in changing or RESUMED.match(name))
        }
        given = [(name_of(n.targets[0]), n.value) for n in nodes_in(tree) if isinstance(n, ast.Assign)]
        self._passed_on = {value for name, value in given if name and name == name_of(value)}
        """As in `self.late = args.late`."""
        self._named = {
            name: value
            for name, value in given
            if name and name not in changing and not LENGTH.fullmatch(name) and self._is_a_share(value)
        }
        self._settings |= {name: self._value_of(value) for name, value in self._named.items()}
        shares = [each for each in self._nodes if self._is_a_share(each) or self._is_named(each)]
        shares += [side for each in self._nodes for side in self._settings_compared_in(each)]
        inner = {part for each in shares for part in ast.walk(each) if part is not each}
        self.values = {each: self._value_of(each) for each in {*shares} - inner - {*self._named.values()}}

    def terms_of(self, share: ast.expr) -> set[Any]:
        """Its numbers and its settings, less the length of the run."""
        parts = [part for each in (share, self._named.get(name_of(share), share)) for part in ast.walk(each)]
        names = self._settings.keys() & map(name_of, parts)
        numbers = {
            part.value for part in parts if isinstance(part, ast.Constant) and type(part.value) is not str
        }
        return {*itertools.filterfalse(LENGTH.fullmatch, names), *numbers}

    def can_move(self, shares: set[ast.expr]) -> bool:
        """Not if one of their settings is read elsewhere, or if the file works out the stage otherwise."""
        terms = {term for share in shares for term in self.terms_of(share)}
        own = {part for each in (*shares, *self._named.values(), *self._passed_on) for part in ast.walk(each)}
        others = [each for each in self._nodes if each not in own]
        is_read = any(name_of(each) in terms and is_a_read_of(name_of(each), each) for each in others)
        return not (is_read or any(map(self._tells_how_far, others)))

    def _tells_how_far(self, node: ast.expr) -> bool:
        """As `epochs - epoch < 10`, `2 * start > epochs` and `start / epochs` do."""
        match node:
            case ast.Compare(left, _, others):
                sums = [each for each in (left, *others) if isinstance(each, ast.BinOp)]
                if any(_has(LENGTH.fullmatch, each) and math.isnan(self._value_of(each)) for each in sums):
                    return True
                return _has(LENGTH.fullmatch, node) and any(_has(RESUMED.match, each) for each in sums)
            case ast.BinOp(left, ast.Div() | ast.FloorDiv(), right):
                return _has(RESUMED.match, left) and _has(LENGTH.fullmatch, right)
        return False

    def _settings_compared_in(self, node: ast.expr) -> list[ast.expr]:
        """Less the run's end, and those that are moved by their names."""
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        names = {each: name_of(each) for each in sides if name_of(each) in self._settings}
        return [each for each, name in names.items() if not (stage_in(name) or _END.search(name))]

    def _is_named(self, node: ast.expr) -> bool:
        return name_of(node) in self._named and is_a_read_of(name_of(node), node)

    def _is_a_share(self, node: ast.expr) -> bool:
        is_computed = isinstance(node, ast.BinOp | ast.Call) and not name_of(node)
        return is_computed and not math.isnan(self._value_of(node)) and _has(LENGTH.fullmatch, node)

    def _value_of(self, node: ast.expr) -> float:
        """NaN if it is not known."""
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC and (by := self._value_of(right)):
                return _ARITHMETIC[type(op)](self._value_of(left), by)
            case ast.Call(function, [inner]) if name_of(function) in _ROUNDING:
                value = self._value_of(inner)
                return _ROUNDING[name_of(function)](value) if math.isfinite(value) else value
        return self._settings.get(name_of(node), math.nan)


def _changing_in(tree: ast.Module) -> set[str]:
    """The names that are assigned twice, in a loop, or by an `if` that tests them."""
    nodes = nodes_in(tree)
    stores = Counter(name_of(each) for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store))
    changing = {name for name, count in stores.items() if count > 1}
    for node in nodes:
        match node:
            case ast.AugAssign(target):
                changing.add(name_of(target))
            case ast.For(body=body) | ast.While(body=body):
                changing |= assigned_in(body)
            case ast.If(test, body):
                changing |= assigned_in(body) & {*names_in(test)}
    return changing


def _has(matches: Callable[[str], object], code: ast.expr) -> bool:
    return any(map(matches, names_in(code)))
