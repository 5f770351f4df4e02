"""Know a best score by its name, and tell from the source if it is not restored."""

import ast
import functools

from pytest_ckpt.recording.variables import nodes_of


def is_the_best(name: str) -> bool:
    """A variable by its name, and a file by its own or by its folder's."""
    return "best" in name.lower()


@functools.cache
def is_never_restored(name: str, file: str) -> bool:
    """Whether the file gives the variable only a number to begin with, and in one place a better score."""
    nodes = nodes_of(file)
    starts, updates = set[ast.AST](), set[ast.AST]()
    for node in nodes:
        match node:
            case ast.arg(parameter) if parameter == name:
                return False
            case ast.If(test, body) if _is_ranked_in(test, name):
                updates |= {each for statement in body for each in ast.walk(statement)}
            case ast.Assign([target], value) if _is_the_better(value, name):
                updates.add(target)
            case ast.Assign([target], value) if _is_a_start(value):
                starts |= {*ast.walk(target)}
    stores = {n for n in nodes if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store)}
    return len(stores - starts) == 1 and stores - starts <= updates


def _is_ranked_in(code: ast.AST, name: str) -> bool:
    tests = (node for node in ast.walk(code) if isinstance(node, ast.Compare))
    orders = (test for test in tests if isinstance(test.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE))
    return any(getattr(node, "id", "") == name for test in orders for node in ast.walk(test))


def _is_a_start(value: ast.expr) -> bool:
    """As `0`, `-1, 0` and `float("inf")` are."""
    names = {getattr(node, "id", "") or getattr(node, "attr", "") for node in ast.walk(value)}
    return names <= {"", "float", "math", "np", "inf"}


def _is_the_better(value: ast.expr, name: str) -> bool:
    match value:
        case ast.Call(ast.Name("max" | "min"), [ast.Name(one), ast.Name(other)]):
            return name in (one, other)
    return False
