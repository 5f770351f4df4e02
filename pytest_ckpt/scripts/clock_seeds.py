"""Take a seed that a script makes from the clock out of the run's entropy, so that a run can be repeated."""

import ast
import builtins
import datetime
import random
import re
from collections.abc import Callable
from typing import Any

from pytest_ckpt.scripts.syntax import name_of

MAY_HAVE_A_SEED = re.compile(rb"seed(?s:.){0,200}(time|now|getpid|urandom)", re.IGNORECASE)
_STAND_IN = "__pytest_ckpt_chance__"
_SOURCES = (
    "time.time",
    "time",
    "time.time_ns",
    "os.getpid",
    "os.urandom",
    "datetime.now",
    "datetime.datetime.now",
)
_SOME_DAY = 1.7e9


def install(source: random.Random, on_use: Callable[[], None]) -> None:
    def stand_in(name: str, real: Any) -> Any:
        on_use()
        seconds = _SOME_DAY + 1e7 * source.random()
        match real:
            case float():
                return seconds
            case int():
                return int(seconds * 1e9) if name.endswith("_ns") else int(seconds) % 30_000
            case bytes():
                return source.randbytes(len(real))
            case datetime.datetime():
                return type(real).fromtimestamp(seconds, real.tzinfo)
        return real

    setattr(builtins, _STAND_IN, stand_in)


def replace_clocks(tree: ast.Module) -> None:
    """In what is assigned or passed as a seed, and in what a function that seeds is given."""
    for node in list(ast.walk(tree)):
        match node:
            case ast.Assign([name], _) | ast.Call(func=name) if "seed" in name_of(name).lower():
                _Replacing().visit(node)
            case ast.keyword(str(keyword)) if "seed" in keyword.lower():
                _Replacing().visit(node)


class _Replacing(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (name := ast.unparse(node.func)) in _SOURCES:
            return ast.copy_location(
                ast.Call(ast.Name(_STAND_IN, ast.Load()), [ast.Constant(name), node], []), node
            )
        return node if name == _STAND_IN else self.generic_visit(node)
