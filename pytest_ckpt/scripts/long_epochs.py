"""Find the loops that make up an epoch between two saves, and tell whether a run can leave them early."""

import ast
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from pytest_ckpt.recording.variables import nodes_of
from pytest_ckpt.scripts.save_sites import saves_within
from pytest_ckpt.scripts.stages import LENGTH, SCHEDULES_STEP, stage_in
from pytest_ckpt.scripts.syntax import is_around, is_over_parts, names_in

OF_AN_EPOCH = re.compile(r"epoch|batch|^len$|loader", re.IGNORECASE)
_AN_EPOCH = re.compile(r"(?<!per_)epoch(_?(i|id|idx|num|count))?$", re.IGNORECASE)
_A_STEP = re.compile(r"step|iter|^it$|update", re.IGNORECASE)


class _Loop(NamedTuple):
    file: str
    code: ast.For | ast.While
    saves: bool


def is_an_epoch(name: str) -> bool:
    """Whether it is the count of them, by its name."""
    return bool(_AN_EPOCH.search(name)) and not (LENGTH.fullmatch(name) or stage_in(name))


def loops_to_leave(stack: Mapping[str, Sequence[int]], files: Iterable[str]) -> set[tuple[str, int]]:
    """By file and line, those inside the nearest that saves. Without such a one, the innermost of several.

    There are none if one of the user's `files` counts on the length of an epoch.
    """
    around = _loops_around(stack)
    count = next((index for index, loop in enumerate(around) if loop.saves), int(len(around) > 1))
    if not count or _has_a_stride(outer := around[count].code):
        return set()
    if _has_a_warm_up(around[0].code):
        return set()
    if any(_counts_on_an_epoch(file, around, _counters_of(outer)) for file in files):
        return set()
    return {(file, code.lineno) for file, code, _ in around[:count] if not code.orelse}


def _loops_around(stack: Mapping[str, Sequence[int]]) -> list[_Loop]:
    """The innermost first."""
    around = []
    for file, lines in stack.items():
        nodes = nodes_of(file)
        loops = [node for node in nodes if isinstance(node, ast.For | ast.While) and not is_over_parts(node)]
        found = dict.fromkeys(loop for line in lines for loop in reversed(loops) if is_around(loop, [line]))
        around += [_Loop(file, loop, saves_within(nodes[0], loop)) for loop in found]
    return around


def _has_a_stride(loop: ast.For | ast.While) -> bool:
    """One that goes from save to save counts the steps of whole epochs."""
    return isinstance(loop, ast.For) and len(getattr(loop.iter, "args", ())) == 3


def _has_a_warm_up(loop: ast.For | ast.While) -> bool:
    """One that is over before the first real save need not be in it."""
    for node in ast.walk(loop):
        match node:
            case ast.If(ast.Compare(count, [ast.Lt() | ast.LtE()]), body) if _counts_steps(count):
                if any(re.search(rf"{SCHEDULES_STEP}|warm\w*\.step\(", ast.unparse(each)) for each in body):
                    return True
    return False


def _counters_of(loop: ast.For | ast.While) -> set[str]:
    """The names in `for chunk in range(start, 90)` or `while chunk < 90`, less those of its end."""
    if isinstance(loop, ast.While):
        return {*names_in(getattr(loop.test, "left", loop.test))}
    starts = (node.args[0] for node in ast.walk(loop.iter) if isinstance(node, ast.Call) and node.args[1:])
    return {name for each in (loop.target, *starts) for name in names_in(each)}


def _counts_on_an_epoch(file: str, around: Sequence[_Loop], counters: Collection[str]) -> bool:
    """As a restart does by `start * batches` or `step // batches`. Inside the loops, every run does alike."""
    loops = [loop.code for loop in around if loop.file == file]
    sums = (node for node in nodes_of(file) if isinstance(node, ast.BinOp | ast.Call))
    outside = (node for node in sums if not any(is_around(loop, [node.lineno]) for loop in loops))
    return any(_converts(node, counters if loops else ()) for node in outside)


def _converts(node: ast.expr, counters: Collection[str]) -> bool:
    """Between steps and epochs, which have these `counters`."""
    match node:
        case ast.BinOp(op=ast.Mult()):
            return any(name in counters or is_an_epoch(name) for name in names_in(node))
        case ast.BinOp(steps, ast.FloorDiv()) | ast.Call(ast.Name("divmod"), [steps, _]):
            return _counts_steps(steps)
        case ast.BinOp(steps, ast.Div() | ast.Mod(), length):
            return _counts_steps(steps) and any(map(OF_AN_EPOCH.search, names_in(length)))
    return False


def _counts_steps(value: ast.expr) -> bool:
    return any(_A_STEP.search(name) and not LENGTH.fullmatch(name) for name in names_in(value))
