"""Find where a script's source saves, by the names of the functions that it calls."""

import ast
import functools
import re
from collections.abc import Iterator
from typing import cast

from pytest_ckpt.recording.variables import nodes_of, users_frames
from pytest_ckpt.scripts.divisions import PERIOD, SAVING
from pytest_ckpt.scripts.syntax import calls_in, conditions_of, name_of, names_in, nodes_in

_OF_STATE = re.compile(r"^(save|dump)$|ch?kpt|checkpoint|snapshot|model|state|pretrained|weight|train")
_COMMON = ("train", "eval", "run", "step", "update")


@functools.lru_cache(maxsize=1)
def branches_that_save(tree: ast.Module) -> list[ast.If]:
    """Every `if` that calls a save."""
    saving = _functions_that_save(tree)
    branches = (node for node in nodes_in(tree) if isinstance(node, ast.If))
    return [branch for branch in branches if _callees(branch.body) & saving] if saving else []


def saves_within(tree: ast.AST, loop: ast.For | ast.While) -> bool:
    return bool(_callees(loop.body) & _functions_that_save(tree))


def switches_of_saves(tree: ast.Module) -> dict[ast.If, list[bool]]:
    """For each condition of a save, whether it only asks if an interval is set, as `save_every > 0` does."""
    given = (node for node in nodes_in(tree) if isinstance(node, ast.Assign))
    flags = {name_of(each.targets[0]) for each in given if isinstance(each.value, ast.Compare | ast.BoolOp)}

    def is_a_switch(condition: ast.expr) -> bool:
        match condition:
            case ast.Compare(setting, [_], [ast.Constant() | ast.UnaryOp(operand=ast.Constant())]):
                condition = setting
        name = name_of(condition)
        counts_saves = SAVING.search(name) and name.lower().endswith(("_steps", "_iters", "_epochs"))
        return bool(counts_saves or PERIOD.search(name)) and name not in flags

    return {branch: list(map(is_a_switch, conditions_of(branch))) for branch in branches_that_save(tree)}


def epochs_before_a_save(tree: ast.Module) -> Iterator[ast.For]:
    """Every loop that takes steps and does not save, inside one that does."""
    saving = _functions_that_save(tree)
    for outer in (node for node in nodes_in(tree) if isinstance(node, ast.For | ast.While)):
        for loop in (each for each in outer.body if isinstance(each, ast.For)):
            saves_after_it = (_callees(outer.body) - _callees(loop.body)) & saving
            if saves_after_it and {"step", "backward"} <= calls_in(loop.body):
                yield loop


def exits_before_a_save(tree: ast.Module) -> Iterator[ast.If]:
    """Every `if` that only returns or continues, and so leaves out a save and no training."""
    saving = _functions_that_save(tree)
    for block in (node for node in nodes_in(tree) if isinstance(node, ast.FunctionDef | ast.For | ast.While)):
        for index, statement in enumerate(block.body):
            match statement:
                case ast.If(body=[ast.Return() | ast.Continue()]):
                    later = calls_in(block.body[index:])
                    if _callees(block.body[index:]) & saving and later.isdisjoint({"step", "backward"}):
                        yield statement


def saves_on_an_interrupt() -> bool:
    """Whether the running code of the user's is inside a `try` that saves on `KeyboardInterrupt`."""
    for frame in users_frames():
        for node in (nodes := nodes_of(frame.f_code.co_filename)):
            if isinstance(node, ast.Try) and node.lineno < frame.f_lineno <= (node.body[-1].end_lineno or 0):
                saving = _functions_that_save(cast(ast.Module, nodes[0]))
                for handler in node.handlers:
                    caught = set(names_in(handler.type)) if handler.type else {"BaseException"}
                    if caught & {"KeyboardInterrupt", "BaseException"} and _callees(handler.body) & saving:
                        return True
    return False


@functools.lru_cache(maxsize=1)
def _functions_that_save(tree: ast.Module) -> set[str]:
    """Those that the file calls and that save, themselves or through another function of the file."""
    names = (name_of(node.func) for node in nodes_in(tree) if isinstance(node, ast.Call))
    if not (saving := {name for name in names if SAVING.search(name) and not _is_of_a_log(name)}):
        return saving
    calls = {node.name: _callees(node.body) for node in nodes_in(tree) if isinstance(node, ast.FunctionDef)}
    calls = {  # What draws samples may save them by any name.
        name: set(filter(_OF_STATE.search, called)) if _is_of_a_log(name) else called
        for name, called in calls.items()
    }
    while more := {name for name, called in calls.items() if called & saving} - saving:
        saving |= more
    return saving


def _callees(body: list[ast.stmt]) -> set[str]:
    """`model.train()` is no call of the file's own `train`, which may well save."""
    calls = (node.func for each in body for node in ast.walk(each) if isinstance(node, ast.Call))
    return {
        name_of(each)
        for each in calls
        if not (isinstance(each, ast.Attribute) and each.attr in _COMMON and name_of(each.value) != "self")
    }


def _is_of_a_log(function: str) -> bool:
    """Drawing samples for a picture can take far longer than a step."""
    return function == "dumps" or bool(re.search("im(age|g|save)|fig|plot|sample|txt|audio|video", function))
