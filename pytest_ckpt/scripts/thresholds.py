"""Bring forward a stage that no setting names, as in `if epoch == 10` or `if epoch > epochs // 2`.

It is known by what its `if` does. Nothing moves unless all that counts with the same number can follow.
"""

import ast
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self, TypeGuard

from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.scripts.decays import milestones_in
from pytest_ckpt.scripts.pace import Pace
from pytest_ckpt.scripts.roles import UNIT
from pytest_ckpt.scripts.shares import Shares
from pytest_ckpt.scripts.stages import BEGINNING, EARLY_STEP, RESUMED, ends_in, is_a_switch
from pytest_ckpt.scripts.syntax import assigned_in, calls_in, name_of, names_in, nodes_in
from pytest_ckpt.scripts.updates import keeps_state_up

_TIMED_STEPS = 200  # Up to here, a switch more likely starts a clock or a profiler.
_NEAR = 2  # Numbers that are no further apart may mean the same stage.
_LAST = 3  # What happens in so many last epochs or steps closes the run, and is no stage of it.

Elsewhere = Callable[[re.Pattern[bytes]], bool]
"""Says whether another file of the user's has the pattern."""


class _Count(NamedTuple):
    """A count of epochs or steps that is compared with a `number`, which has the `value`."""

    name: str
    is_in_steps: bool
    number: ast.expr
    value: float


class _Stage(NamedTuple):
    at: _Count
    branch: ast.If

    @property
    def is_an_epochs_switch(self) -> bool:
        return not self.at.is_in_steps and is_a_switch(self.branch)

    def is_near(self, other: Self) -> bool:
        return abs(self.at.value - other.at.value) <= _NEAR

    def repeats(self, other: Self) -> bool:
        sets_the_same = assigned_in(self.branch.body) == assigned_in(other.branch.body)
        return self.at.value > other.at.value and is_a_switch(self.branch) and sets_the_same

    def lies_between(self, one: Self, other: Self) -> bool:
        low, high = sorted(each.at.value for each in (one, other))
        return self.at.is_in_steps == one.at.is_in_steps and low + _NEAR < self.at.value < high - _NEAR


class Moved(NamedTuple):
    """What stands for a number that begins the stage on a `line`, with a `delay` of so many epochs."""

    early: float
    line: int
    delay: int


def early_numbers(tree: ast.Module, pace: Pace, is_elsewhere: Elsewhere) -> dict[ast.expr, Moved]:
    """Those of two stages of the file, or else of one."""
    numbers = _Numbers(tree, pace, is_elsewhere)
    stages = numbers.stages()
    for chosen in (sorted(stages, key=lambda each: each.at.value), stages[:1]):
        # A restart may wrongly make a switch that has yet to come, so one has to fall before it.
        waits = not pace.is_a_fit and any(each.is_an_epochs_switch for each in chosen[:1])
        moves = [numbers.moves(stage, delay) for delay, stage in enumerate(chosen, waits)]
        if all(moves):
            return {number: moved for each in moves for number, moved in each.items()}
    return {}


class _Numbers:
    """Those that a file has written out, and those that it computes."""

    def __init__(self, tree: ast.Module, pace: Pace, is_elsewhere: Elsewhere) -> None:
        self._tree, self._pace, self._is_elsewhere = tree, pace, is_elsewhere
        self._shares = Shares(tree, pace.constants)
        decays = {node for milestones in milestones_in(tree) for node in ast.walk(milestones)}
        written = (each for each in nodes_in(tree) if _is_a_number(each) and each not in decays)
        self._values = {each: each.value for each in written} | self._shares.values

    def stages(self) -> list[_Stage]:
        """The first of the plainest kind, and a further one of the same count.

        If the first comes again, as a decay does, that is the further one. A restart may have miscounted it.
        """
        counts = (
            _Stage(count, branch)
            for branch in _branches_in(self._tree)
            for count in _counts_in(branch.test, self._values)
            if count.name in self._pace.strides and EARLY_STEP < count.value < self._end_of(count)
        )
        late = sorted(counts, key=lambda each: (each.at.is_in_steps, each.at.value))
        untimed = [each for each in late if not each.at.is_in_steps or each.at.value > _TIMED_STEPS]
        stages = [
            *(each for each in late if _begins_a_stage(each.branch)),
            *(each for each in untimed if is_a_switch(each.branch)),
            *(each for each in untimed if keeps_state_up(each.branch, self._tree, each.at.is_in_steps)),
        ]
        if not stages:
            return []
        first = stages[0]
        others = [each for each in stages if each.at.name == first.at.name and not each.is_near(first)]
        again = (each for each in others if each.repeats(first))
        beside = (
            each
            for each in others
            if each.branch is not first.branch
            if not any(third.lies_between(first, each) for third in late)  # The later one may need it.
        )
        return [first, *itertools.islice(itertools.chain(again, beside), 1)]

    def moves(self, stage: _Stage, delay: int) -> dict[ast.expr, Moved]:
        count, branch = stage
        epoch = self._pace.constants.get(count.name, 0) + 1 + delay
        early = EARLY_STEP + delay * (EARLY_STEP + 1) if count.is_in_steps else epoch
        # A stage that begins at 22.5 goes on beginning between two epochs.
        return {
            number: Moved(value - int(count.value) + early, branch.lineno, delay)
            for number, value in self._moving_with(count, branch, early).items()
        }

    def _end_of(self, count: _Count) -> float:
        end = ends_in(self._pace.constants)[count.is_in_steps] or math.inf
        return end - (_LAST if count.number in self._shares.values else 1)

    def _moving_with(self, stage: _Count, branch: ast.If, early: int) -> dict[ast.expr, float]:
        """A restart may ask for the same stage by `start_epoch > 9`, so such numbers move along.

        None moves if the file tests or computes with one in any other way, or if another file does at all.
        """
        tree, shares, start = self._tree, self._shares, stage.value
        written = {each for each in _numbers_in(tree, _is_a_sum_or_test) if abs(each.value - start) <= 1}
        if not _begins_a_stage(branch):
            written |= {each for each in _numbers_in(tree, _is_a_formula) if each.value == start}
        computed = {each for each, value in shares.values.items() if abs(value - start) <= 1}
        alike = (written - {part for each in computed for part in ast.walk(each)}) | computed
        moving = {
            count.number
            for count in _counts_in(tree, self._values, dict(_starts_of_loops(tree)))
            if count.is_in_steps == stage.is_in_steps
            if count.name == stage.name or RESUMED.match(count.name)
        }
        if not (early < start and alike <= moving):
            return {}
        if computed and not shares.can_move(computed):
            return {}
        terms = {int(start), *(term for each in computed for term in shares.terms_of(each))}
        patterns = [counting_by(term, stage.is_in_steps) for term in terms]
        patterns += [_reading(term) for term in terms if isinstance(term, str)]
        is_shared = any(map(self._is_elsewhere, patterns))
        return {} if is_shared else {each: self._values[each] for each in alike}


def _branches_in(code: ast.AST) -> Iterator[ast.If]:
    return (node for node in ast.walk(code) if isinstance(node, ast.If))


def _begins_a_stage(branch: ast.If) -> bool:
    tests = [
        each.test for each in _branches_in(branch) if each is not branch or isinstance(each.test, ast.BoolOp)
    ]
    picks_the_best = any(is_the_best(name) for test in tests for name in names_in(test))
    is_saved = picks_the_best and any("save" in name for name in calls_in(branch.body))
    otherwise = [each for each in branch.orelse if not isinstance(each, ast.If)]
    return is_saved or any(map(BEGINNING.search, map(ast.unparse, (*branch.body, *otherwise))))


def _starts_of_loops(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """In `for epoch in range(first, 90)`, `first` is an epoch too."""
    for node in nodes_in(tree):
        match node:
            case ast.For(counter, ast.Call(ast.Name("range"), [start, _, *_])) if name_of(start):
                if not UNIT.search(name_of(start)):
                    yield name_of(start), name_of(counter)


def _counts_in(
    code: ast.AST, values: Mapping[Any, float], aliases: Mapping[str, str] | None = None
) -> Iterator[_Count]:
    for node in (node for node in ast.walk(code) if isinstance(node, ast.Compare)):
        sides = [node.left, *(side for each in node.comparators for side in getattr(each, "elts", [each]))]
        names = (name for side in sides if side not in values for name in names_in(side))
        units = (UNIT.search((aliases or {}).get(name, name)) for name in names)
        is_periodic = any(isinstance(getattr(side, "op", None), ast.Mod) for side in sides)
        if (unit := next(filter(None, units), None)) and not is_periodic:
            for side in (side for side in sides if side in values):
                yield _Count(unit.string, unit[0] != "epoch", side, values[side])


def is_alone_in(tree: ast.Module, number: ast.Constant) -> bool:
    return all(each is number for each in _numbers_in(tree, _is_a_formula) if each.value == number.value)


def counting_by(value: float | str, is_in_steps: bool) -> re.Pattern[bytes]:
    """Finds code that computes with a count and with this setting, or this number or one next to it."""
    term = rf"[\w.]*{value}" if isinstance(value, str) else f"({value - 1}|{value}|{value + 1})"
    count, sign = "(step|iter)" if is_in_steps else "epoch", r"([<>]=?|[=!]=|//?|[%+*-])"
    after, before = rf"{count}\w*[^,=\n]{{0,8}}{sign} *{term}\b", rf"\b{term} *\* *[\w.]*{count}"
    return re.compile(rf"{after}|{before}|range\({term},.*{count}".encode())


def _reading(setting: str) -> re.Pattern[bytes]:
    name = re.escape(setting)
    return re.compile(rf"""(\.{name}\b|(\[|get\()["']{name}["']\]?+)(?! *=[^=])""".encode())


def _numbers_in(tree: ast.Module, is_wanted: Callable[[ast.AST], bool]) -> Iterator[Any]:
    for node in filter(is_wanted, nodes_in(tree)):
        yield from filter(_is_a_number, ast.iter_child_nodes(node))


def _is_a_sum_or_test(node: ast.AST) -> bool:
    """Or a call such as `range(5, start_epoch)`."""
    if isinstance(node, ast.Call) and name_of(node.func) in ("range", "divmod", "min", "max"):
        return any(UNIT.search(name) or RESUMED.match(name) for name in names_in(node))
    is_a_sum = isinstance(getattr(node, "op", None), ast.Add | ast.Sub | ast.USub)
    return is_a_sum or isinstance(node, ast.Compare)


def _is_a_formula(node: ast.AST) -> bool:
    """Or a list, from which a restart may work out a rate."""
    is_a_call = isinstance(node, ast.Call) and _is_a_sum_or_test(node)
    return is_a_call or isinstance(node, ast.BinOp | ast.List | ast.Tuple | ast.Set | ast.Dict)


def _is_a_number(node: ast.AST) -> TypeGuard[Any]:
    return isinstance(node, ast.Constant) and type(node.value) is int
