"""Find what a loop updates only now and then, such as an average, a target network or a decaying number."""

import ast
import re

from pytest_ckpt.scripts.stages import SCHEDULES_STEP
from pytest_ckpt.scripts.syntax import calls_in, name_of

_UPDATES = re.compile(
    r"load_state_dict|^(copy|lerp|mul)_$|target|polyak|(hard|soft)_update|update_parameters|(^|_)ema(_|$)",
    re.IGNORECASE,
)
_OF_AN_OWNER = re.compile(rf"{SCHEDULES_STEP}|(?<![a-z])ema\w*\.(update|step)\(", re.IGNORECASE)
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


def _decays(node: ast.AST) -> bool:
    """A division may only take the mean of a log, unless it is that of a rate."""
    match node:
        case ast.AugAssign(target, ast.Div()):
            return "lr" in name_of(target).split("_")
    return isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult)
