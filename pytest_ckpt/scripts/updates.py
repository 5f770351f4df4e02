"""Find what a loop updates only now and then or only late, such as an average or a decaying number."""

import ast
import re

from pytest_ckpt.scripts.stages import SCHEDULES_STEP
from pytest_ckpt.scripts.syntax import (
    assigned_in,
    attributes_set_in,
    calls_in,
    is_around,
    name_of,
    names_in,
    nodes_in,
    only_read_around,
)

_IN_PLACE = re.compile(r"load_state_dict|^(copy|lerp|mul)_$")
_UPDATES = re.compile(
    rf"{_IN_PLACE.pattern}|target|polyak|(hard|soft|momentum)_update|update_(parameters|teacher|av)|moving_av"
    r"|(^|_)ema(_|$)",
    re.IGNORECASE,
)
_OF_AN_OWNER = re.compile(rf"{SCHEDULES_STEP}|(?<![a-z])ema\w*\.(update|step)\(", re.IGNORECASE)
_OPTIMIZERS_STEP = re.compile(r"opt\w*\.step$", re.IGNORECASE)
_LEARNS = re.compile(r"step$|backward|train|learn|optimi|update$|sampl", re.IGNORECASE)
_EVALUATES = re.compile(r"eval|valid|test|sampl|generat|infer", re.IGNORECASE)
_BOUNDS = {"min", "max", "minimum", "maximum", "clip", "clamp"}
_ARITHMETIC = {*_BOUNDS, "exp", "sqrt", "pow", "int", "float", "item"}
_CHEAP = {*_ARITHMETIC, "deepcopy", "clone", "detach", "print", "info", "format"}


def updates_state(branch: ast.If, tree: ast.Module, is_in_epochs: bool) -> bool:
    """An evaluation in every other step would take too long."""
    calls = calls_in(branch.body)
    if not is_in_epochs and any(map(_EVALUATES.search, calls)):
        return False
    nodes = [node for statement in branch.body for node in ast.walk(statement)]
    lines = map(ast.unparse, branch.body)
    is_called = any(map(_UPDATES.search, calls)) or any(map(_OF_AN_OWNER.search, lines))
    is_carried = calls <= _CHEAP and sets_what_is_carried(branch, tree)
    return is_called or is_carried or any(map(_decays, nodes)) or _writes_weights(branch, tree)


def _writes_weights(branch: ast.If, tree: ast.Module) -> bool:
    """Itself, or by a function of the file that neither trains nor evaluates."""
    called = {name for name in calls_in(branch.body) if not (_EVALUATES.search(name) or _LEARNS.search(name))}
    functions = [node for node in nodes_in(tree) if isinstance(node, ast.FunctionDef) and node.name in called]
    body = [*branch.body, *functions]
    return "data" in attributes_set_in(body) or any(map(_IN_PLACE.search, calls_in(body)))


def sets_what_is_carried(branch: ast.If, tree: ast.Module) -> bool:
    """A variable that the rest of the loop only reads, or an attribute that moves on from its last value."""
    loops = (node for node in nodes_in(tree) if isinstance(node, ast.For | ast.While))
    around = next((each for each in loops if is_around(each, [branch.lineno])), branch)
    moved = (each for each in branch.body if _moves_a_number(each) and attributes_set_in([each]))
    return any(moved) or not only_read_around(branch, around).isdisjoint(assigned_in(branch.body))


def keeps_state_up(branch: ast.If, tree: ast.Module, is_in_steps: bool) -> bool:
    """Whether a stage goes on moving an average, a further optimizer or a number such as a rate.

    Training that waits for a step may need what has been collected by then, as an agent's does.
    """
    if any(isinstance(each, ast.Break | ast.Return | ast.Raise) for each in branch.body):
        return False
    nodes = [node for statement in branch.body for node in ast.walk(statement)]
    calls = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    if is_in_steps and any(_LEARNS.search(call) and not _OF_AN_OWNER.search(f"{call}(") for call in calls):
        return False
    steps = any(map(_OPTIMIZERS_STEP.search, calls))
    return steps or updates_state(branch, tree, not is_in_steps) or any(map(_moves_a_number, nodes))


def _moves_a_number(node: ast.AST) -> bool:
    """As `lr -= decay` and `beta = min(1, beta + 0.01)` do. A loss lasts only for its step."""
    match node:
        case ast.AugAssign(target, _, value):
            is_from_itself = True
        case ast.Assign([target], value):
            is_from_itself = name_of(target) in names_in(value)
        case _:
            return False
    is_plain = calls_in([ast.Expr(value)]) <= _ARITHMETIC
    return is_from_itself and is_plain and "loss" not in name_of(target).lower()


def _decays(node: ast.AST) -> bool:
    """A division may only take the mean of a log, unless it is that of a rate."""
    match node:
        case ast.AugAssign(target, ast.Div()):
            return "lr" in name_of(target).split("_")
    return isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult)
