"""Get a save from a loop whose interval or epoch has no form that can be lowered.

A test of the count that guards a save is then true after each step, and a long epoch is left early.
No setting follows suit, so this is the last resort, for a run that has not saved soon.
"""

import ast
import builtins
import re
from collections.abc import Callable, Collection
from functools import partial

from pytest_ckpt.scripts.divisions import WHOLE_RUN, divisions_in, is_a_time
from pytest_ckpt.scripts.intervals import LOOPS, call_of_loops
from pytest_ckpt.scripts.long_epochs import OF_AN_EPOCH, is_an_epoch
from pytest_ckpt.scripts.pace import Pace
from pytest_ckpt.scripts.save_sites import branches_that_save
from pytest_ckpt.scripts.stages import LENGTH, ends_the_training
from pytest_ckpt.scripts.syntax import assigned_in, conditions_of, is_around, name_of, names_in
from pytest_ckpt.scripts.updates import updates_state

_INSISTENCE = "__pytest_ckpt_insistence__"
_OF_A_SCORE = re.compile(r"best|loss|acc(?!um)|score|metric|reward|err", re.IGNORECASE)
_OF_A_SHARE = ast.Mod | ast.Div | ast.FloorDiv | ast.Mult | ast.In

_call = partial(call_of_loops, owner=_INSISTENCE)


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
        could: Callable[[], None],
    ) -> None:
        self._insists, self._epoch, self._step, self._say, self._could = insists, epoch, step, say, could
        self._met_at: dict[object, int] = {}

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
        self._met_at[place] = self._step()

    def is_over(self, line: int, place: str) -> bool:
        steps = self._step() - self._met_at[place]
        if is_over := self._insists and steps >= self._epoch:
            self._say(f"the loop on line {line} was left after {self._epoch} steps", is_of_data=True)
        if is_over or steps > self._epoch:
            self._could()
        return is_over


def insist_on_saves(tree: ast.Module, file: str, pace: Pace) -> None:
    """In a tree whose intervals have been lowered."""
    if not (saves := branches_that_save(tree)):
        return
    nodes = list(ast.walk(tree))
    flags = {name_of(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    counts = {name for name, stride in pace.strides.items() if stride or is_an_epoch(name)}
    counts |= {name_of(node.target) for node in nodes if isinstance(node, ast.AugAssign)}
    # Each real save may fall on a rare update, as of a target network.
    others = (
        node for node in nodes if isinstance(node, ast.If) and node not in saves and divisions_in([node])
    )
    if any(updates_state(each, tree, is_in_epochs=False) for each in others):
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
        leaving = ast.If(_call("is_over", [ast.Constant(node.lineno), place]), [ast.Break()], [])
        node.body.append(ast.copy_location(leaving, node))
        return [ast.copy_location(ast.Expr(_call("begin", [place])), node), node]
