"""What the user's code shows of a variable that counts."""

import ast
import dis
import functools
import itertools
from collections import Counter
from collections.abc import Iterable
from types import CodeType

from pytest_ckpt.recording.variables import nodes_of


@functools.cache
def counted_names(code: CodeType) -> frozenset[str]:
    """The variables and attributes that the code, or a function in it, counts up or down by one."""
    instructions = list(dis.get_instructions(code))
    runs = zip(*(instructions[skipped:] for skipped in range(4)), strict=False)
    names = {
        str(target.argval)
        for target, one, addition, store in runs
        if one.argval == 1 and addition.opname == "BINARY_OP"
        if addition.argrepr in ("+=", "-=") or store.argval == target.argval
    }
    inner = (counted_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(itertools.chain(names, *inner))


def added_to(name: object, files: Iterable[str]) -> frozenset[str]:
    """The variables and attributes that the files add to one of this name."""
    return frozenset(other for file in files for other in _sums_in(file).get(name, ()))


@functools.cache
def _sums_in(file: str) -> dict[object, set[str]]:
    sums: dict[object, set[str]] = {}
    for node in nodes_of(file):
        match node:
            case ast.BinOp(
                ast.Name(left) | ast.Attribute(attr=left),
                ast.Add(),
                ast.Name(right) | ast.Attribute(attr=right),
            ):
                sums.setdefault(left, set()).add(right)
                sums.setdefault(right, set()).add(left)
    return sums


def is_set_twice(name: object, files: Iterable[str]) -> bool:
    """Apart from where it counts."""
    return sum(_settings_in(file)[name] for file in files) > 1


@functools.cache
def _settings_in(file: str) -> Counter[object]:
    nodes = (node for node in nodes_of(file) if isinstance(node, ast.Assign | ast.AnnAssign))
    parts = (each for node in nodes if not isinstance(node.value, ast.BinOp) for each in ast.walk(node))
    stores = (each for each in parts if isinstance(getattr(each, "ctx", None), ast.Store))
    return Counter(getattr(each, "id", None) or getattr(each, "attr", None) for each in stores)
