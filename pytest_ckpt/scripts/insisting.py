"""Get a save from a loop whose interval or epoch has no form that can be lowered.

A test of the count that guards a save is then true after each step, and a long epoch is left early.
No setting follows suit, so this is the last resort, for a run that has not saved soon.
"""

import ast
import builtins
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from pytest_ckpt.scripts.divisions import WHOLE_RUN, division_in, divisions_in, is_a_time
from pytest_ckpt.scripts.events import LeftEarly
from pytest_ckpt.scripts.intervals import LOOPS, call_of_loops
from pytest_ckpt.scripts.loaders import has_a_length
from pytest_ckpt.scripts.long_epochs import OF_AN_EPOCH, is_an_epoch
from pytest_ckpt.scripts.pace import Pace
from pytest_ckpt.scripts.save_sites import branches_that_save
from pytest_ckpt.scripts.stages import LENGTH, ends_the_training
from pytest_ckpt.scripts.syntax import assigned_in, calls_in, conditions_of, is_around, name_of, names_in
from pytest_ckpt.scripts.updates import sets_what_is_carried, updates_state

_INSISTENCE = "__pytest_ckpt_insistence__"
_OF_A_SCORE = re.compile(r"best|loss|acc(?!um)|score|metric|reward|err", re.IGNORECASE)
_OF_A_SHARE = ast.Mod | ast.Div | ast.FloorDiv | ast.Mult | ast.In

_call = partial(call_of_loops, owner=_INSISTENCE)


@dataclass
class _Epoch:
    """One pass of a loop, with the count of steps before it and after each of its rounds."""

    steps: list[int]
    length: int = 0

    @property
    def taken(self) -> int:
        return self.steps[-1] - self.steps[0]

    @property
    def ends_as_it_would(self) -> bool:
        """One that ends between two accumulated batches has to go on doing so."""
        stride = self.steps.count(self.steps[-1] - 1)
        return not (self.length and stride and (self.length - len(self.steps) + 1) % stride)


class Insistence:
    """What the changed code asks. Unless it `insists`, it only says that it `could`.

    `step` gives the steps so far, of which an `epoch` has so many.
    """

    def __init__(
        self,
        insists: bool,
        epoch: int,
        step: Callable[[], int],
        say: Callable[..., None],
        emit: Callable[[object], None],
        could: Callable[[], None],
    ) -> None:
        self._insists, self._epoch, self._step, self._say, self._could = insists, epoch, step, say, could
        self._emit = cache(emit)
        self._met_at: dict[str, int] = {}
        self._epochs: dict[str, _Epoch] = {}

    def install(self) -> None:
        """For the rest of this process."""
        setattr(builtins, _INSISTENCE, self)

    def is_due(self, test: object, line: int, place: str) -> bool:
        is_after_a_step = self._met_at.get(place, 0) < self._step()
        self._met_at[place] = self._step()
        if (is_true := bool(test)) or not is_after_a_step:
            return is_true
        self._could()
        if self._insists:
            self._say(f"the save on line {line} was made to wait for no count and no time")
        return self._insists

    def begin(self, place: str) -> None:
        self._epochs[place] = _Epoch([self._step()])

    def measure(self, batches: Any, place: str) -> Any:
        self._epochs[place].length = len(batches) if has_a_length(batches) and self._insists else 0
        return batches

    def is_over(self, line: int, place: str) -> bool:
        (epoch := self._epochs[place]).steps.append(self._step())
        if is_over := self._insists and epoch.taken >= self._epoch and epoch.ends_as_it_would:
            self._say(
                f"the loop on line {line} was left after {self._epoch} steps, short of its end",
                is_of_data=True,
            )
            self._emit(LeftEarly(place))
        if is_over or epoch.taken > self._epoch:
            self._could()
        return is_over


def insist_on_saves(tree: ast.Module, file: str, pace: Pace) -> None:
    """In a tree whose intervals have been lowered."""
    if not (saves := branches_that_save(tree)):
        return
    nodes = list(ast.walk(tree))
    flags = {name_of(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    looped = {name for node in nodes if isinstance(node, ast.For) for name in names_in(node.target)}
    counts = {name for name, stride in pace.strides.items() if stride or is_an_epoch(name) or name in looped}
    counts |= {name_of(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    # Each real save may fall on a rare update, as of a target network or of the order of the data.
    others = (
        node for node in nodes if isinstance(node, ast.If) and node not in saves and divisions_in([node])
    )
    if any(
        updates_state(each, tree, is_in_epochs=False) or sets_what_is_carried(each, tree) for each in others
    ):
        counts = set(filter(is_an_epoch, counts))
    for branch in saves:
        is_of_the_training = is_around(branch, pace.stack.get(file, ())) or ends_the_training(branch)
        if is_of_the_training or _keeps_a_quotient(branch, counts):
            continue
        conditions = conditions_of(branch)
        for index, each in enumerate(conditions):
            if _only_waits(flags.get(each.id, each) if isinstance(each, ast.Name) else each, branch, counts):
                where = ast.Constant(branch.lineno), ast.Constant(f"{file}:{each.lineno}:{each.col_offset}")
                conditions[index] = ast.copy_location(_call("is_due", [each, *where]), each)
        branch.test = branch.test if conditions[1:] else conditions[0]


def _only_waits(test: ast.expr, branch: ast.If, counts: Collection[str]) -> bool:
    """For a count or for a time that begins anew, and not for a score or the end of an epoch or the run."""
    names = {*names_in(test)}
    is_a_test = isinstance(test, ast.Compare | ast.BoolOp | ast.UnaryOp | ast.Call)
    if not is_a_test or LOOPS in ast.unparse(test) or any(map(_OF_A_SCORE.search, names)):
        return False
    if is_a_time(test):
        return not names.isdisjoint(assigned_in(branch.body))
    own, settings = names.intersection(counts), names.difference(counts)
    is_a_share = any(isinstance(node, _OF_A_SHARE) for node in ast.walk(test))
    is_the_end = not is_a_share and any(WHOLE_RUN.search(name) or LENGTH.fullmatch(name) for name in settings)
    is_an_epochs_end = not all(map(is_an_epoch, own)) and any(map(OF_AN_EPOCH.search, settings))
    return bool(own) and not (is_the_end or is_an_epochs_end)


def _keeps_a_quotient(branch: ast.If, counts: Collection[str]) -> bool:
    """A restart may work out its step from the number of a save."""
    nodes = (node for statement in branch.body for node in ast.walk(statement))
    divided = (
        node.left for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv)
    )
    return any(name in counts for each in divided for name in names_in(each))


class LeavingLoops(ast.NodeTransformer):
    """Has each loop that begins on one of the `lines` ask, after each round, whether it is over."""

    def __init__(self, file: str, lines: Collection[int]) -> None:
        self._file, self._lines = file, lines

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if not (isinstance(node, ast.For | ast.While) and node.lineno in self._lines):
            return node
        place = ast.Constant(f"{self._file}:{node.lineno}")
        if isinstance(node, ast.For) and any(map(_accumulates, node.body)):
            node.iter = _measured(node.iter, place)
        leaving = ast.If(_call("is_over", [ast.Constant(node.lineno), place]), [ast.Break()], [])
        node.body.append(ast.copy_location(leaving, node))
        return [ast.copy_location(ast.Expr(_call("begin", [place])), node), node]


def _accumulates(statement: ast.stmt) -> bool:
    """As `if index % 4 == 0: optimizer.step()` does, with no step for the batches that are left over."""
    return (
        isinstance(statement, ast.If)
        and bool(division_in(statement.test))
        and "step" in calls_in(statement.body)
    )


def _measured(batches: ast.expr, place: ast.Constant) -> ast.expr:
    match batches:
        case ast.Call(ast.Name("enumerate"), [inner, *_]):
            batches.args[0] = _measured(inner, place)
            return batches
    return ast.copy_location(_call("measure", [batches, place]), batches)
