"""Find what a loop updates only now and then or only late, such as an average or a decaying number."""

import ast
import re

from pytest_ckpt.scripts.stages import SCHEDULES_STEP
from pytest_ckpt.scripts.syntax import calls_in, name_of, names_in

_UPDATES = re.compile(
    r"load_state_dict|^(copy|lerp|mul)_$|target|polyak|(hard|soft)_update|update_parameters|(^|_)ema(_|$)",
    re.IGNORECASE,
)
_OF_AN_OWNER = re.compile(rf"{SCHEDULES_STEP}|(?<![a-z])ema\w*\.(update|step)\(", re.IGNORECASE)
_OPTIMIZERS_STEP = re.compile(r"opt\w*\.step$", re.IGNORECASE)
_LEARNS = re.compile(r"step$|backward|train|learn|optimi|update$|sampl", re.IGNORECASE)
_EVALUATES = re.compile(r"eval|valid|test|sampl|generat|infer", re.IGNORECASE)


def updates_state(branch: ast.If, is_in_epochs: bool) -> bool:
    """An evaluation in every other step would take too long."""
    calls = calls_in(branch.body)
    if not is_in_epochs and any(map(_EVALUATES.search, calls)):
        return False
    nodes = (node for statement in branch.body for node in ast.walk(statement))
    is_called = any(map(_UPDATES.search, calls)) or any(
        map(_OF_AN_OWNER.search, map(ast.unparse, branch.body))
    )
    return is_called or any(map(_decays, nodes))


def keeps_state_up(branch: ast.If, is_in_steps: bool) -> bool:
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
    return steps or updates_state(branch, not is_in_steps) or any(map(_moves_a_number, nodes))


def _moves_a_number(node: ast.AST) -> bool:
    """As `lr -= decay` and `beta = min(1, beta + 0.01)` do. A loss lasts only for its step."""
    match node:
        case ast.AugAssign(target, _, value):
            is_from_itself = True
        case ast.Assign([target], value):
            is_from_itself = name_of(target) in names_in(value)
        case _:
            return False
    is_plain = calls_in([ast.Expr(value)]) <= {"min", "max"}
    return is_from_itself and is_plain and "loss" not in name_of(target).lower()


def _decays(node: ast.AST) -> bool:
    """A division may only take the mean of a log, unless it is that of a rate."""
    match node:
        case ast.AugAssign(target, ast.Div()):
            return "lr" in name_of(target).split("_")
    return isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult)
