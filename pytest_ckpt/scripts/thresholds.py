"""Bring forward a stage that no setting names, as in `if epoch == 10` or `if epoch > epochs // 2`.

It is known by what its `if` does. Nothing moves unless all that counts with the same number can follow.
"""

import ast
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.scripts.pace import Pace
from pytest_ckpt.scripts.stages import BEGINNING, EARLY_STEP, LENGTH, ends_in, is_a_switch
from pytest_ckpt.scripts.syntax import calls_in, is_a_read_of, name_of, names_in

_RESUMED = re.compile(r"start|first|init|resum|last|cur")
_UNIT = re.compile(r"epoch|step|iter")
_TIMED_STEPS = 200  # Up to here, a switch more likely starts a clock or a profiler.
_LAST = 3  # What happens in so many last epochs or steps closes the run, and is no stage of it.
_ARITHMETIC: dict[object, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_ROUNDING: dict[str, Callable[[float], int]] = {"int": int, "round": round, "ceil": math.ceil}

Elsewhere = Callable[[re.Pattern[bytes]], bool]
"""Says whether another file of the user's has the pattern."""


class _Count(NamedTuple):
    """A count of epochs or steps that is compared with a `number`, which has the `value`."""

    name: str
    is_in_steps: bool
    number: ast.expr
    value: float


def early_numbers(tree: ast.Module, pace: Pace, is_elsewhere: Elsewhere) -> dict[ast.expr, tuple[float, int]]:
    """What stands for each number that begins the file's first stage, and the line of that stage.

    A restart may ask for the same stage by `start_epoch > 9`, so such numbers move along. None moves if the
    file tests or computes with one in any other way, or if another file does at all.
    """
    shares = _Shares(tree, pace.constants)
    values = {each: each.value for each in ast.walk(tree) if _is_a_number(each)} | shares.values
    if not (first := _first_stage(tree, pace, values)):
        return {}
    start, (epochs, steps) = first.value, ends_in(pace.constants)
    early, end = (EARLY_STEP, steps) if first.is_in_steps else (pace.constants.get(first.name, 0) + 1, epochs)
    written = {each for each in _numbers_in(tree, _is_a_sum_or_test) if abs(each.value - start) <= 1}
    if not any(
        _begins_a_stage(branch) for branch in _branches_in(tree) if first.number in ast.walk(branch.test)
    ):
        written |= {each for each in _numbers_in(tree, _is_a_formula) if each.value == start}
    computed = {each for each, value in shares.values.items() if abs(value - start) <= 1}
    alike = (written - {part for each in computed for part in ast.walk(each)}) | computed
    moving = {
        count.number
        for count in _counts_in(tree, values)
        if count.is_in_steps == first.is_in_steps and (count.name == first.name or _RESUMED.match(count.name))
    }
    if not (early + 2 < start < (end or math.inf) and alike <= moving):
        return {}
    if computed and (start >= end - _LAST or not shares.can_move(computed)):
        return {}
    terms = {int(start), *(term for each in computed for term in shares.terms_of(each))}
    if any(is_elsewhere(counting_by(term, first.is_in_steps)) for term in terms):
        return {}
    # A stage that begins at 22.5 goes on beginning between two epochs.
    return {each: (values[each] - int(start) + early, first.number.lineno) for each in alike}


def _first_stage(tree: ast.Module, pace: Pace, values: Mapping[Any, float]) -> _Count | None:
    counts = [
        (count, branch)
        for branch in _branches_in(tree)
        for count in _counts_in(branch.test, values)
        if count.name in pace.strides
    ]
    starts = [count for count, branch in counts if _begins_a_stage(branch)]
    switches = [count for count, branch in counts if is_a_switch(branch)]
    late = [each for each in switches if each.value > (_TIMED_STEPS if each.is_in_steps else EARLY_STEP)]
    return min(starts or late, key=lambda count: (count.is_in_steps, count.value), default=None)


def _branches_in(code: ast.AST) -> Iterator[ast.If]:
    return (node for node in ast.walk(code) if isinstance(node, ast.If))


def _begins_a_stage(branch: ast.If) -> bool:
    tests = [
        each.test for each in _branches_in(branch) if each is not branch or isinstance(each.test, ast.BoolOp)
    ]
    picks_the_best = any(is_the_best(name) for test in tests for name in names_in(test))
    is_saved = picks_the_best and any("save" in name for name in calls_in(branch.body))
    return is_saved or any(map(BEGINNING.search, map(ast.unparse, branch.body)))


def _counts_in(code: ast.AST, values: Mapping[Any, float]) -> Iterator[_Count]:
    for node in (node for node in ast.walk(code) if isinstance(node, ast.Compare)):
        sides = [node.left, *node.comparators]
        units = (_UNIT.search(name) for side in sides if side not in values for name in names_in(side))
        is_periodic = any(isinstance(getattr(side, "op", None), ast.Mod) for side in sides)
        if (unit := next(filter(None, units), None)) and not is_periodic:
            for side in (side for side in sides if side in values):
                yield _Count(unit.string, unit[0] != "epoch", side, values[side])


class _Shares:
    """The `values` that a file computes from the length of its run, such as `epochs - 10`."""

    def __init__(self, tree: ast.Module, constants: Mapping[str, int]) -> None:
        self._nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
        stores = Counter(
            name_of(each) for each in self._nodes if isinstance(getattr(each, "ctx", 0), ast.Store)
        )
        self._settings: dict[str, float] = {
            name: value
            for name, value in constants.items()
            if value > 1  # A count of epochs is constant too in the first steps.
            if LENGTH.fullmatch(name) or (stores[name] < 2 and not _RESUMED.match(name))
        }
        self._named = {
            name_of(node.targets[0]): node.value
            for node in ast.walk(tree)
            if isinstance(node, ast.Assign) and stores[name_of(node.targets[0])] == 1
            if self._is_a_share(node.value) and not LENGTH.fullmatch(name_of(node.targets[0]))
        }
        self._settings |= {name: self._value_of(value) for name, value in self._named.items()}
        shares = [each for each in self._nodes if self._is_a_share(each) or self._is_named(each)]
        inner = {part for each in shares for part in ast.walk(each) if part is not each}
        self.values = {each: self._value_of(each) for each in {*shares} - inner - {*self._named.values()}}

    def terms_of(self, share: ast.expr) -> set[Any]:
        """Its numbers and its settings, less the length of the run."""
        parts = [part for each in (share, self._named.get(name_of(share), share)) for part in ast.walk(each)]
        names = {
            name for name in map(name_of, parts) if name in self._settings and not LENGTH.fullmatch(name)
        }
        return names | {part.value for part in parts if _is_a_number(part) or _is_a_fraction(part)}

    def can_move(self, shares: set[ast.expr]) -> bool:
        """Not if one of their settings is read elsewhere, or if the file works out the stage otherwise."""
        terms = {term for share in shares for term in self.terms_of(share)}
        own = {part for each in (*shares, *self._named.values()) for part in ast.walk(each)}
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
                return _has(LENGTH.fullmatch, node) and any(_has(_RESUMED.match, each) for each in sums)
            case ast.BinOp(left, ast.Div() | ast.FloorDiv(), right):
                return _has(_RESUMED.match, left) and _has(LENGTH.fullmatch, right)
        return False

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
                return (
                    _ROUNDING[name_of(function)](value)
                    if math.isfinite(value := self._value_of(inner))
                    else math.nan
                )
        return self._settings.get(name_of(node), math.nan)


def _has(matches: Callable[[str], object], code: ast.expr) -> bool:
    return any(map(matches, names_in(code)))


def is_alone_in(tree: ast.Module, number: ast.Constant) -> bool:
    return all(each is number for each in _numbers_in(tree, _is_a_formula) if each.value == number.value)


def counting_by(value: float | str, is_in_steps: bool) -> re.Pattern[bytes]:
    """Finds code that computes with a count and with this setting, or this number or one next to it."""
    term = rf"[\w.]*{value}" if isinstance(value, str) else f"({value - 1}|{value}|{value + 1})"
    count, sign = "(step|iter)" if is_in_steps else "epoch", r"([<>]=?|[=!]=|//?|[%+*-])"
    after, before = rf"{count}\w*[^,=\n]{{0,8}}{sign} *{term}\b", rf"\b{term} *\* *[\w.]*{count}"
    return re.compile(rf"{after}|{before}|range\({term},.*{count}".encode())


def _numbers_in(tree: ast.Module, is_wanted: Callable[[ast.AST], bool]) -> Iterator[Any]:
    for node in filter(is_wanted, ast.walk(tree)):
        yield from filter(_is_a_number, ast.iter_child_nodes(node))


def _is_a_sum_or_test(node: ast.AST) -> bool:
    """Or a call such as `range(5, start_epoch)`."""
    if isinstance(node, ast.Call) and name_of(node.func) in ("range", "divmod", "min", "max"):
        return any(_UNIT.search(name) or _RESUMED.match(name) for name in names_in(node))
    is_a_sum = isinstance(getattr(node, "op", None), ast.Add | ast.Sub | ast.USub)
    return is_a_sum or isinstance(node, ast.Compare)


def _is_a_formula(node: ast.AST) -> bool:
    """Or a list, from which a restart may work out a rate."""
    is_a_call = isinstance(node, ast.Call) and _is_a_sum_or_test(node)
    return is_a_call or isinstance(node, ast.BinOp | ast.List | ast.Tuple | ast.Set | ast.Dict)


def _is_a_number(node: ast.AST) -> TypeGuard[Any]:
    return isinstance(node, ast.Constant) and type(node.value) is int


def _is_a_fraction(node: ast.AST) -> TypeGuard[Any]:
    return isinstance(node, ast.Constant) and type(node.value) is float
