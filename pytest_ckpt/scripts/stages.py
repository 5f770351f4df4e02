"""Bring forward what a long run begins late, such as training of frozen layers, an average, or its saves.

A stage is known by the name and the value of its setting, so every file and function gets the same number.
One whose beginning is a number in the source is known by what its `if` does.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_ckpt.scripts.pace import Pace
from pytest_ckpt.scripts.syntax import names_in

WARM_UP = "warm-up"
_KINDS = {
    "freezing": r"freez\w*(epoch|step|iter)|(epoch|step|iter)\w*freez",
    "average": r"(?<![a-z])(ema|swa)_\w*(start|begin|after)|(start|begin)_(ema|swa)",
    "decay": r"(lr|decay)_(every|interval|period)",
    "discriminator": r"(?<![a-z])(disc|discriminator|gan|adv)_\w*start",
    WARM_UP: r"warm_?(up)?_?epoch",
    "saving": r"(save|saving|ckpt|checkpoint)\w*_(after|start|begin)|(start|begin)_sav",
}
_SCHEDULES_STEP = r"sched\w*\.step\("
_BEGINNING = re.compile(
    f"requires_grad|unfreeze|add_param_group|update_parameters|{_SCHEDULES_STEP}", re.IGNORECASE
)
MAY_WAIT_FOR_A_WARM_UP = re.compile(rb"if [^\n]*warm", re.IGNORECASE)
_RESUMED = re.compile(r"start|first|init|resum|last|cur")
_UNIT = re.compile(r"epoch|step|iter")
MAY_NAME_A_STAGE = f"(?i:{'|'.join(_KINDS.values())}|{_BEGINNING.pattern})".encode()
_LENGTH = re.compile(r"((max|num|total|n|train)_)*(?P<unit>epoch|step|iter)(s|ations)", re.IGNORECASE)
_EARLY_STEP = 3  # It lies between two saves.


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
            early[kind, start] = 1
        elif _EARLY_STEP < start < steps and "epoch" not in name:
            early[kind, start] = _EARLY_STEP
    return early


def waits_for_a_warm_up(tree: ast.Module) -> bool:
    """Whether a schedule is stepped only on one side of it. Any other warm-up is better seen as it is."""
    return any(
        WARM_UP in map(stage_in, names_in(branch.test)) and re.search(_SCHEDULES_STEP, ast.unparse(branch))
        for branch in ast.walk(tree)
        if isinstance(branch, ast.If) and isinstance(branch.test, ast.Compare)
        if any("epoch" in name and stage_in(name) != WARM_UP for name in names_in(branch.test))
    )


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


def early_numbers(tree: ast.Module, pace: Pace) -> dict[ast.expr, tuple[int, int]]:
    """What stands for each number that begins the file's first stage, as in `if epoch == 10`, and its line.

    A restart may ask for the same stage by `start_epoch > 9`, so such numbers move along. None moves if the
    file tests or computes with one in any other way.
    """
    starts = [
        count
        for branch in ast.walk(tree)
        if isinstance(branch, ast.If)
        for count in _counts_in(branch.test)
        if count.name in pace.strides and any(_BEGINNING.search(ast.unparse(each)) for each in branch.body)
    ]
    if not starts:
        return {}
    first = min(starts, key=lambda count: (count.is_in_steps, count.number.value))
    start, (epochs, steps) = first.number.value, _ends(pace.constants)
    early, end = (
        (_EARLY_STEP, steps) if first.is_in_steps else (pace.constants.get(first.name, 0) + 1, epochs)
    )
    alike = {each for each in _operands(tree) if abs(each.value - start) <= 1}
    moving = {
        count.number
        for count in _counts_in(tree)
        if count.is_in_steps == first.is_in_steps and (count.name == first.name or _RESUMED.match(count.name))
    }
    if not (early + 2 < start < (end or math.inf) and alike <= moving):
        return {}
    return {number: (number.value - start + early, first.number.lineno) for number in alike}


def _counts_in(code: ast.AST) -> Iterator[_Count]:
    for node in (node for node in ast.walk(code) if isinstance(node, ast.Compare)):
        sides = [node.left, *node.comparators]
        units = (_UNIT.search(name) for side in sides for name in names_in(side))
        is_periodic = any(isinstance(getattr(side, "op", None), ast.Mod) for side in sides)
        if (unit := next(filter(None, units), None)) and not is_periodic:
            yield from (_Count(unit.string, unit[0] != "epoch", side) for side in filter(_is_a_number, sides))


def _operands(tree: ast.Module) -> Iterator[Any]:
    """The whole numbers that are compared, added or subtracted."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) or isinstance(
            getattr(node, "op", None), ast.Add | ast.Sub | ast.USub
        ):
            yield from filter(_is_a_number, ast.iter_child_nodes(node))


def _is_a_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int


def _ends(constants: Mapping[str, int]) -> tuple[int, int]:
    """The epochs and the steps of the real run, or 0 where no setting gives them."""
    ends = {match["unit"].lower(): n for name, n in constants.items() if (match := _LENGTH.fullmatch(name))}
    return ends.pop("epoch", 0), max(ends.values(), default=0)
