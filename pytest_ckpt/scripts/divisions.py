"""The ways in which a loop asks whether an interval is over, such as `step % every == 0`."""

import ast
import re
from collections.abc import Iterable

from pytest_ckpt.scripts.syntax import (
    name_of,
    names_in,
)

SAVING = re.compile(r"sav(e|ing)|ch?kpt|checkpoint|snapshot|dump", re.IGNORECASE)
PERIOD = re.compile(
    r"every|interval|freq|period|per_(sav|ckpt|checkpoint|tick)|^(eval|val|valid|validation|test)_steps?$",
    re.IGNORECASE,
)
_TIME = re.compile(r"time|elapsed|second|minute|hour|monotonic|\bnow\b", re.IGNORECASE)
_LENGTH = re.compile(r"steps|iters", re.IGNORECASE)
WHOLE_RUN = re.compile(r"max|total|(?<!per_)epochs?$", re.IGNORECASE)
_START = re.compile(r"(start|first|init|begin|resum)\w*", re.IGNORECASE)


def division_in(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The counter and the divisor of `a % b == c`, `not a % b`, `if a % b` or `divides(a, save_every)`.

    `step - last >= save_every` comes to the same, and so do `step < last + save_every` and
    `(step - last) / save_every >= 1`.
    """
    match node:
        case (
            ast.Compare(left=ast.BinOp(counter, ast.Mod(), divisor), ops=[ast.Eq() | ast.NotEq() | ast.Lt()])
            | ast.Compare(ast.BinOp(counter, ast.Mod(), divisor), [ast.Gt()], [ast.Constant(0)])
            | ast.Compare(ast.Constant(0), [ast.Eq() | ast.NotEq()], [ast.BinOp(counter, ast.Mod(), divisor)])
            | ast.UnaryOp(ast.Not(), ast.BinOp(counter, ast.Mod(), divisor))
            | ast.If(test=ast.BinOp(counter, ast.Mod(), divisor))
        ):
            return counter, divisor
        case ast.Compare(
            ast.BinOp(ast.BinOp(counter, ast.Sub()), ast.Div(), divisor),
            [ast.GtE() | ast.Gt()],
            [ast.Constant(1)],
        ):
            return (counter, divisor) if PERIOD.search(name_of(divisor)) and not is_a_time(counter) else None
        case ast.Call(args=[counter, divisor]) if PERIOD.search(name_of(divisor)):
            return counter, divisor
        case ast.Compare(
            ast.BinOp(counter, ast.Sub(), last), [ast.Gt() | ast.GtE() | ast.Lt()], [divisor]
        ) | ast.Compare(counter, [ast.GtE() | ast.Lt()], [ast.BinOp(last, ast.Add(), divisor)]):
            name = name_of(less_its_unit(divisor))
            is_of_time = is_a_time(counter) or is_a_time(last) or _TIME.search(name)
            is_an_end = WHOLE_RUN.search(name) or _START.fullmatch(name_of(last))
            if not is_of_time and (PERIOD.search(name) or (_LENGTH.search(name) and not is_an_end)):
                return counter, divisor
    return None


def less_its_unit(value: ast.expr) -> ast.expr:
    """The setting in `save_every * 1000`. In `5 * batches`, it is the number that says how often."""
    match value:
        case ast.BinOp(setting, ast.Mult(), ast.Constant()) | ast.BinOp(ast.Constant(), ast.Mult(), setting):
            return setting if PERIOD.search(name_of(setting)) else value
    return value


def is_a_time(value: ast.expr) -> bool:
    is_steps = re.search("step|iter", ast.unparse(value), re.IGNORECASE)  # As in `timesteps`.
    return bool(_TIME.search(ast.unparse(value))) and not is_steps


def divisions_in(branches: Iterable[ast.If]) -> list[tuple[ast.expr, ast.expr]]:
    return [division for each in branches for division in map(division_in, ast.walk(each.test)) if division]


def time_between_saves(node: ast.AST) -> str:
    """The setting in `time.time() - saved_at > 60 * args.save_minutes`."""
    match node:
        case ast.Compare(elapsed, [ast.Gt() | ast.GtE()], [time]) if is_a_time(elapsed):
            names = list(names_in(time))
            return names[0] if len(names) == 1 and SAVING.search(names[0]) else ""
    return ""


def is_true_between(node: ast.AST) -> bool:
    """Whether a division is tested for having a remainder, or an interval for not being over."""
    match node:
        case ast.Compare(ast.BinOp(op=ast.Mod()), [ast.Lt()]):  # As in `samples % save_every < batch_size`.
            return False
        case (
            ast.If()
            | ast.Compare(ops=[ast.NotEq() | ast.Lt()])
            | ast.Compare(ast.BinOp(op=ast.Mod()), [ast.Gt()])
        ):
            return True
    return False
