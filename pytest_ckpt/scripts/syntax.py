"""What a piece of a script's source names, calls and assigns."""

import ast
import functools
from collections.abc import Callable, Iterable, Iterator

ROLE = "role"
"""An attribute of a node, by which it goes in place of its own name."""


@functools.lru_cache(maxsize=4)
def nodes_in(tree: ast.AST) -> list[ast.AST]:
    """Those of a file as it was before any lowering, which looks through them some thirty times."""
    return list(ast.walk(tree))


def name_of(node: ast.AST) -> str:
    """The last name in `every`, `args.every`, `config["every"]` or `int(config.get("every"))`."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
            return getattr(node, ROLE, name)
        case ast.Call(ast.Attribute(attr="get"), [ast.Constant(str(name)), *_]):
            return name
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            return name
        case ast.Call(ast.Name("int"), [inner]):
            return name_of(inner)
    return ""


def names_in(expression: ast.expr) -> Iterator[str]:
    """Of `(self.step + 1)`, that is `step`."""
    if name := name_of(expression):
        yield name
    else:
        for child in ast.iter_child_nodes(expression):
            yield from names_in(child) if isinstance(child, ast.expr) else ()


def conditions_of(branch: ast.If) -> list[ast.expr]:
    """All of these have to hold."""
    match branch.test:
        case ast.BoolOp(ast.And(), conditions):
            return conditions
    return [branch.test]


def calls_in(body: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in body for node in ast.walk(statement))
    return {name_of(node.func) for node in nodes if isinstance(node, ast.Call)}


def assigned_in(body: list[ast.stmt]) -> set[str]:
    """The variables, attributes and keys that get a value, and the lists that get one more."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    lists = {
        name_of(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr == "append"
    }
    return lists | {name_of(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}


def attributes_set_in(body: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in body for node in ast.walk(statement))
    return {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }


def filled_in(body: list[ast.stmt]) -> set[str]:
    """The dicts that get an entry."""
    owners = set()
    for node in (node for statement in body for node in ast.walk(statement)):
        match node:
            case ast.Subscript(owner, ctx=ast.Store()) | ast.Call(ast.Attribute(owner, "update")):
                owners.add(name_of(owner))
    return owners


def only_read_around(branch: ast.If, loop: ast.stmt) -> set[str]:
    """The variables that the rest of the loop reads, and does not assign."""
    rest = [node for node in {*ast.walk(loop)} - {*ast.walk(branch)} if isinstance(node, ast.Name)]
    return {*map(name_of, rest)} - {name_of(node) for node in rest if isinstance(node.ctx, ast.Store)}


def factor_beside(value: ast.expr, is_the_other: Callable[[ast.expr], bool]) -> ast.expr | None:
    for node in ast.walk(value):
        match node:
            case ast.BinOp(left, ast.Mult(), right) if is_the_other(left) != is_the_other(right):
                return right if is_the_other(left) else left
    return None


def is_around(statement: ast.stmt, lines: Iterable[int]) -> bool:
    return any(statement.lineno < line <= (statement.end_lineno or 0) for line in lines)


def is_over_parts(loop: ast.stmt) -> bool:
    """Whether it goes through a few things that belong together, such as optimizers or phases."""
    match loop:
        case ast.For(
            iter=ast.List() | ast.Tuple() | ast.Call(ast.Attribute(attr="items" | "values" | "keys"))
        ):
            return True
    return isinstance(loop, ast.For) and any(
        "optim" in name or "opts" in name for name in names_in(loop.iter)
    )


def is_compiled(node: ast.AST) -> bool:
    """As a function is by Numba."""
    return any("jit" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))


def is_a_read_of(name: str, node: ast.AST) -> bool:
    return bool(name) and name_of(node) == name and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
