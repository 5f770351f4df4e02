"""Know the count of epochs or steps by how it moves, in a script that calls it `e` or `it`.

All that looks for intervals and stages goes by names, so such a count gets a name that tells.
"""

import ast
import re
from collections.abc import Collection, Mapping, Sequence

from pytest_ckpt.recording.position import Running
from pytest_ckpt.scripts.syntax import ROLE, name_of

UNIT = re.compile(r"epoch|step|iter")


def roles_of(loops: Sequence[Running], strides: Mapping[str, int]) -> dict[str, str]:
    """The `loops` lie around a step, and each number moves by one of the `strides` in a step."""
    outer = [loop.counter for loop in loops if strides.get(loop.counter) == 0]
    within = {loop.counter for loop in loops} if outer else set()  # These begin anew in each epoch.
    roles = {name: f"{name}_step" for name, stride in strides.items() if stride == 1 and name not in within}
    if outer and "epoch" not in strides and not any("epoch" in name for name in outer):
        roles[outer[-1]] = "epoch"
    return {name: role for name, role in roles.items() if name.isidentifier() and not UNIT.search(name)}


def mark_roles(code: ast.AST, roles: Mapping[str, str], lines: Collection[int]) -> None:
    """Not where the name is another loop's own. The step is taken from these `lines`."""
    is_around = any(getattr(code, "lineno", 0) <= line <= getattr(code, "end_lineno", 0) for line in lines)
    if not is_around and (own := _bound_by(code)):
        roles = {name: role for name, role in roles.items() if name not in own}
    if isinstance(code, ast.Name | ast.Attribute) and name_of(code) in roles:
        setattr(code, ROLE, roles[name_of(code)])
    for part in ast.iter_child_nodes(code) if roles else ():
        is_called = part is getattr(code, "func", None)  # A method may have its name, such as `update`.
        for each in ast.iter_child_nodes(part) if is_called else [part]:
            mark_roles(each, roles, lines)


def _bound_by(code: ast.AST) -> set[str]:
    loops = [code] if isinstance(code, ast.For) else getattr(code, "generators", [])
    return {name_of(node) for loop in loops for node in ast.walk(loop.target)}
