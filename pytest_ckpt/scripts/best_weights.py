"""Find best weights that are kept as `model.state_dict()` gives them, and so go on being trained."""

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_ckpt.recording.variables import nodes_of, users_files
from pytest_ckpt.scripts.syntax import assigned_in, calls_in, is_a_read_of, name_of


@dataclass(frozen=True)
class LiveBest:
    """`line` keeps the model's own tensors under `name`, and other code uses them later."""

    name: str
    line: str


def live_best(variable: str) -> Iterator[LiveBest]:
    """For a variable, such as `stopper.best['model']`, that has been seen to share the model's memory."""
    name = variable.partition("[")[0].rpartition(".")[2]
    for file in users_files():
        nodes = nodes_of(file)
        branches = [node for node in nodes if isinstance(node, ast.If)]
        for branch in branches:
            lines = [each.lineno for each in branch.body if _keeps_a_state_dict(each, name)]
            if lines and _is_read_apart_from(branch, name, nodes):
                yield LiveBest(name, f"{file}:{lines[0]}")


def _keeps_a_state_dict(statement: ast.stmt, name: str) -> bool:
    def is_bare(value: ast.expr | None) -> bool:
        match value:
            case ast.Tuple(parts) | ast.Dict(values=parts):
                return any(map(is_bare, parts))
        return isinstance(value, ast.Call) and name_of(value.func) == "state_dict"

    return isinstance(statement, ast.Assign) and name in assigned_in([statement]) and is_bare(statement.value)


def _is_read_apart_from(branch: ast.If, name: str, nodes: list[ast.AST]) -> bool:
    """A later `if` with the same test may save it before any further step, and a load may replace it."""
    test = ast.dump(branch.test)
    alike = (node for node in nodes if isinstance(node, ast.If) and ast.dump(node.test) == test)
    others = (
        node for node in nodes if isinstance(node, ast.FunctionDef) and _has_its_own(name, node, branch)
    )
    apart = {inner for each in (*alike, *others) for inner in ast.walk(each)}
    loads = (node for node in nodes if isinstance(node, ast.Assign) and node.lineno > branch.lineno)
    end = min(
        (each.lineno for each in loads if name in assigned_in([each]) and "load" in calls_in([each])),
        default=math.inf,
    )
    return any(
        is_a_read_of(name, node) and node.lineno < end
        for node in nodes
        if isinstance(node, ast.expr) and node not in apart
    )


def _has_its_own(name: str, function: ast.FunctionDef, branch: ast.If) -> bool:
    nodes = list(ast.walk(function))
    return branch not in nodes and any(isinstance(node, ast.arg) and node.arg == name for node in nodes)
