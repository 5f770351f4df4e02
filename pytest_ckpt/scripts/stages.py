"""Bring forward what a long run begins late, such as training of frozen layers, an average, or its saves.

A stage is known by the name and the value of its setting, so every file and function gets the same number.
One whose beginning is a number in the source is known by what its `if` does.
"""

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.scripts.pace import Pace
from pytest_ckpt.scripts.syntax import assigned_in, calls_in, name_of, names_in

WARM_UP, SWITCH = "warm-up", "switch"
BY_THEIR_USE = (WARM_UP, SWITCH)
"""These kinds are moved only if the source has a use of them that a restart can get wrong."""
_KINDS = {
    "freezing": r"freez\w*(epoch|step|iter)|(epoch|step|iter)\w*freez",
    "average": r"(?<![a-z])(ema|swa)_\w*(start|begin|after)|(start|begin)_(ema|swa)",
    "decay": r"(lr|decay)_(every|interval|period)",
    "discriminator": r"(?<![a-z])(disc|discriminator|gan|adv)_\w*start",
    WARM_UP: r"warm_?(up)?_?epoch",
    SWITCH: r"(switch|stage|phase|fine_?tun|change|close|stop_aug)\w*epoch|epoch\w*(switch|stage|phase)",
    "saving": r"(save|saving|ckpt|checkpoint)\w*_(after|start|begin)|(start|begin)_sav",
}
SCHEDULES_STEP = r"sched\w*\.step\("
_BEGINNING = re.compile(
    f"requires_grad|unfreeze|add_param_group|update_parameters|{SCHEDULES_STEP}", re.IGNORECASE
)
MAY_USE_A_STAGE = re.compile(
    f"if .*({'|'.join(map(_KINDS.__getitem__, BY_THEIR_USE))})".encode(), re.IGNORECASE
)
_FINAL = re.compile(r"sav|dump|export|exit|quit|done|finish|stop|test|eval", re.IGNORECASE)
_RESUMED = re.compile(r"start|first|init|resum|last|cur")
_UNIT = re.compile(r"epoch|step|iter")
MAY_NAME_A_STAGE = f"(?i:{'|'.join(_KINDS.values())}|{_BEGINNING.pattern}|epoch.* (==|>=?) [0-9])".encode()
_LENGTH = re.compile(r"((max|num|total|n|train)_)*(?P<unit>epoch|step|iter)(s|ations)", re.IGNORECASE)
_TIMED_STEPS = 200  # Up to here, a switch more likely starts a clock or a profiler.
_EARLY_STEP = 3  # It lies between two saves.

Elsewhere = Callable[[re.Pattern[bytes]], bool]
"""Says whether another file of the user's has the pattern."""


def stage_in(name: str) -> str:
    """The kind of stage whose beginning a setting of this name gives, if any."""
    return next((kind for kind, names in _KINDS.items() if re.search(names, name, re.IGNORECASE)), "")


def early_stages(constants: Mapping[str, int]) -> dict[tuple[str, int], int]:
    """By its kind and its real beginning, when the first stage of each kind begins in a short run.

    Later ones keep their order by staying where they are. One beyond the run's end is switched off.
    """
    epochs, steps = _ends(constants)
    latest_first = sorted(
        ((start, name.lower()) for name, start in constants.items() if start > 0), reverse=True
    )
    firsts = {kind: (start, name) for start, name in latest_first if (kind := stage_in(name))}
    early = {}
    for kind, (start, name) in firsts.items():
        if kind == "saving" or (start < epochs and not re.search("step|iter", name)):
            early[kind, start] = min(start, 2) if kind == WARM_UP else 1  # A ramp divides by one less.
        elif _EARLY_STEP < start < steps and "epoch" not in name:
            early[kind, start] = _EARLY_STEP
    return early


def stages_used_in(tree: ast.Module) -> Iterator[str]:
    """A warm-up on one side of which a schedule is stepped, and a switch that is made in one epoch alone."""
    for branch in (node for node in ast.walk(tree) if isinstance(node, ast.If)):
        names = list(names_in(branch.test))
        if any("epoch" in name and not stage_in(name) for name in names):
            kinds = set(map(stage_in, names))
            if WARM_UP in kinds and re.search(SCHEDULES_STEP, ast.unparse(branch)):
                yield WARM_UP
            if SWITCH in kinds and _is_a_switch(branch):
                yield SWITCH


def _is_a_switch(branch: ast.If) -> bool:
    """Whether it sets something once, at some count, and neither saves nor ends the training."""
    nodes = [node for statement in branch.body for node in ast.walk(statement)]
    leaves = any(isinstance(node, ast.Break | ast.Continue | ast.Return | ast.Raise) for node in nodes)
    is_exact = isinstance(branch.test, ast.Compare) and isinstance(branch.test.ops[0], ast.Eq)
    flags = {name_of(node.operand) for node in ast.walk(branch.test) if isinstance(node, ast.UnaryOp)}
    is_once = is_exact or not flags.isdisjoint(assigned_in(branch.body) - {""})
    is_final = leaves or any(map(_FINAL.search, calls_in(branch.body) | assigned_in(branch.body)))
    return is_once and bool(assigned_in(branch.body)) and not is_final


def early_milestones(real: Sequence[int], constants: Mapping[str, int]) -> dict[int, int]:
    """When a short run first decays its rate. A restart may keep the first decay, and miscount the second."""
    (epochs, steps), first = _ends(constants), min(real)
    early = (1, 2) if first < epochs else (_EARLY_STEP, 2 * _EARLY_STEP + 1)
    return dict(zip(sorted(real), early, strict=False)) if early[-1] < first < max(epochs, steps) else {}


class _Count(NamedTuple):
    """A count of epochs or steps that is compared with a `number`."""

    name: str
    is_in_steps: bool
    number: Any


def early_numbers(tree: ast.Module, pace: Pace, is_elsewhere: Elsewhere) -> dict[ast.expr, tuple[int, int]]:
    """What stands for each number that begins the file's first stage, as in `if epoch == 10`, and its line.

    A restart may ask for the same stage by `start_epoch > 9`, so such numbers move along. None moves if the
    file tests or computes with one in any other way, or if another file does at all.
    """
    branches = [node for node in ast.walk(tree) if isinstance(node, ast.If)]
    counts = [
        (count, each) for each in branches for count in _counts_in(each.test) if count.name in pace.strides
    ]
    starts = [count for count, branch in counts if _begins_a_stage(branch)]
    switches = [count for count, branch in counts if _is_a_switch(branch)]
    late = [
        each for each in switches if each.number.value > (_TIMED_STEPS if each.is_in_steps else _EARLY_STEP)
    ]
    if not (found := starts or late):
        return {}
    first = min(found, key=lambda count: (count.is_in_steps, count.number.value))
    start, (epochs, steps) = first.number.value, _ends(pace.constants)
    early, end = (
        (_EARLY_STEP, steps) if first.is_in_steps else (pace.constants.get(first.name, 0) + 1, epochs)
    )
    alike = {each for each in _numbers_in(tree, _is_a_sum_or_test) if abs(each.value - start) <= 1}
    alike |= set() if starts else {each for each in _numbers_in(tree, _is_a_formula) if each.value == start}
    moving = {
        count.number
        for count in _counts_in(tree)
        if count.is_in_steps == first.is_in_steps and (count.name == first.name or _RESUMED.match(count.name))
    }
    if not (early + 2 < start < (end or math.inf) and alike <= moving):
        return {}
    if is_elsewhere(counting_by(start, first.is_in_steps)):
        return {}
    return {number: (number.value - start + early, first.number.lineno) for number in alike}


def _begins_a_stage(branch: ast.If) -> bool:
    picks_the_best = isinstance(branch.test, ast.BoolOp) and any(map(is_the_best, names_in(branch.test)))
    is_saved = picks_the_best and any("save" in name for name in calls_in(branch.body))
    return is_saved or any(map(_BEGINNING.search, map(ast.unparse, branch.body)))


def _counts_in(code: ast.AST) -> Iterator[_Count]:
    for node in (node for node in ast.walk(code) if isinstance(node, ast.Compare)):
        sides = [node.left, *node.comparators]
        units = (_UNIT.search(name) for side in sides for name in names_in(side))
        is_periodic = any(isinstance(getattr(side, "op", None), ast.Mod) for side in sides)
        if (unit := next(filter(None, units), None)) and not is_periodic:
            yield from (_Count(unit.string, unit[0] != "epoch", side) for side in filter(_is_a_number, sides))


def is_alone_in(tree: ast.Module, number: ast.Constant) -> bool:
    return all(each is number for each in _numbers_in(tree, _is_a_formula) if each.value == number.value)


def counting_by(value: int | str, is_in_steps: bool) -> re.Pattern[bytes]:
    """Finds code that computes with a count and with this setting, or this number or one next to it."""
    term = rf"[\w.]*{value}" if isinstance(value, str) else f"({value - 1}|{value}|{value + 1})"
    count, operator = "(step|iter)" if is_in_steps else "epoch", r"([<>]=?|[=!]=|//?|[%+-])"
    return re.compile(rf"{count}\w*[^,=\n]{{0,8}}{operator} *{term}\b|range\({term},.*{count}".encode())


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


def _is_a_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int


def _ends(constants: Mapping[str, int]) -> tuple[int, int]:
    """The epochs and the steps of the real run, or 0 where no setting gives them."""
    ends = {match["unit"].lower(): n for name, n in constants.items() if (match := _LENGTH.fullmatch(name))}
    return ends.pop("epoch", 0), max(ends.values(), default=0)
