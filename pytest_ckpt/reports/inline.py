"""Copy definitions out of this package, with all that they use, into one script that does not need it."""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[1]


Name = tuple[str, str]


def inline(stand_ins: Iterable[Name], wanted: Iterable[Name], provided: Iterable[str]) -> tuple[str, str]:
    """The imports and the definitions for each wanted `(module, name)`.

    `stand_ins` replace any other definition of their names, and names in `provided` are left to the caller.
    """
    imports: set[str] = set()
    definitions: list[str] = []
    homes = dict.fromkeys(provided, "")

    def need(module: str, name: str) -> None:
        source, nodes = _read(module)
        node = nodes.get(name)
        if node is None or homes.get(name) in (module, ""):
            return
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(_ROOT.name):
            need(str(node.module), name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            imports.add(ast.unparse(node))
        elif name in homes:
            raise ValueError(f"{module} and {homes[name]} both define {name}")
        else:
            homes[name] = module
            for used in _names_used(node):
                need(module, used)
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            definitions.append("\n".join(source[first - 1 : node.end_lineno]))

    for module, name in stand_ins:
        need(module, name)
        homes[name] = ""
    for module, name in wanted:
        need(module, name)
    return "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))), "\n\n\n".join(
        definitions
    )


def home_of(package: str, value: object) -> tuple[str, str]:
    """Where the table in `package` has imported `value` from."""
    names = vars(__import__(package, fromlist=["_"]))
    return package, next(name for name in names if names[name] is value)


@cache
def _read(module: str) -> tuple[list[str], dict[str, ast.stmt]]:
    """A module's lines, and the statement that binds each of its top-level names."""
    path = _ROOT.parent.joinpath(*module.split("."))
    text = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text(encoding="utf-8")
    nodes: dict[str, ast.stmt] = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import):
            nodes |= {each.asname or each.name.partition(".")[0]: ast.Import([each]) for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            nodes |= {each.asname or each.name: ast.ImportFrom(node.module, [each], 0) for each in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            nodes[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            nodes |= {each.id: node for each in ast.walk(target) if isinstance(each, ast.Name)}
    return text.splitlines(), nodes


def _names_used(node: ast.AST) -> Iterator[str]:
    """Annotations do not count: the script never evaluates them."""
    if isinstance(node, ast.Name):
        yield node.id
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _names_used(child)
