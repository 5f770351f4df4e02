"""Have a schedule that decays in late steps do so after the first epoch, whether it is torch's or by hand.

A restart that decays twice, or forgets a decay, would otherwise show only long after a short run's end.
"""

import ast
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.scripts.divisions import SAVING
from pytest_ckpt.scripts.pace import ENDLESS
from pytest_ckpt.scripts.roles import UNIT
from pytest_ckpt.scripts.stages import BEGINNING, sets_something
from pytest_ckpt.scripts.syntax import assigned_in, calls_in, is_a_read_of, name_of, names_in, nodes_in

_WHY = "A short run has to reach a decay."
_KINDS = ("StepLR", "MultiStepLR")
_STEPWISE = [patch(f"torch.optim.lr_scheduler:{kind}.get_lr", _WHY) for kind in _KINDS]
_CLOSED = [patch(f"torch.optim.lr_scheduler:{kind}._get_closed_form_lr", _WHY) for kind in _KINDS]
_REACHED = 2  # The epochs that every short run ends.
_COUNTER = re.compile(UNIT.pattern, re.IGNORECASE)
_OF_THE_RATE = re.compile(r"(?<![a-z])lr(?![a-z])|learning_?rate", re.IGNORECASE)
_CALLBACK = re.compile(r"Callback|Finetuning|LightningModule")
_READS = ("index", "count", "copy", "get", "items", "keys")
DECAYS_BY_A_FORMULA = re.compile(rb"(lr|rate|gamma)[^\n]*\*\*[^\n]*(//|bisect|sum\(|len\()", re.IGNORECASE)
"""A script that works out the decays behind it would not know of an added one."""
MAY_HAVE_MILESTONES = re.compile(
    rb"if [^\n]*(epoch|step|iter)[^\n]*( in |[=>] *[\w.]+\[|milestone)", re.IGNORECASE
)


def decay_early(say: Callable[[str], None]) -> None:
    """For the rest of this process."""

    def rates(is_due: Callable[[int], bool], compute: Callable[[Any], list[Any]], schedule: Any) -> list[Any]:
        first = getattr(schedule, "step_size", None) or min(getattr(schedule, "milestones", ()), default=0)
        if not (_REACHED < first < ENDLESS and is_due(schedule.last_epoch)):
            return compute(schedule)
        say(f"{type(schedule).__name__} also decayed at its step 1, and not only from its step {first:,} on")
        return [rate * schedule.gamma for rate in compute(schedule)]

    for row in _STEPWISE:
        row.around(partial(rates, lambda position: position == 1))
    for row in _CLOSED:
        row.around(partial(rates, lambda position: position >= 1))


def milestones_in(tree: ast.Module) -> Iterator[ast.expr]:
    """The list of each `if epoch in args.schedule:` that changes a learning rate or sets something else."""
    for branch in (node for node in nodes_in(tree) if isinstance(node, ast.If)):
        for steps in (each for test in ast.walk(branch.test) for each in _lists_in(test, tree)):
            is_of_the_rate = any(map(_OF_THE_RATE.search, assigned_in(branch.body) | calls_in(branch.body)))
            is_a_stage = (name := name_of(steps)) and not SAVING.search(name) and _changes_something(branch)
            if (is_of_the_rate or is_a_stage) and not _cannot_be_followed(name, tree):
                yield steps


def _changes_something(branch: ast.If) -> bool:
    return sets_something(branch) or any(BEGINNING.search(ast.unparse(each)) for each in branch.body)


def _lists_in(test: ast.AST, tree: ast.Module) -> list[ast.expr]:
    """As in `epoch in marks`, in `epoch >= marks[index]`, and in `epoch == mark` for each of the `marks`."""
    if not (isinstance(test, ast.Compare) and any(map(_COUNTER.search, names_in(test.left)))):
        return []
    match test.ops, test.comparators:
        case [ast.In()], [steps]:
            return [steps]
        case [ast.Eq() | ast.GtE() | ast.Gt()], [ast.Subscript(steps) as one] if not name_of(one):
            return [steps] if name_of(steps) not in ("", "shape") else []
        case [ast.Eq()], [ast.Name(one)]:
            loops = (node for node in nodes_in(tree) if isinstance(node, ast.For) and name_of(node.iter))
            return [loop.iter for loop in loops if name_of(loop.target) == one]
    return []


def _cannot_be_followed(name: str, tree: ast.Module) -> bool:
    """Whether the file changes the list, or gets it from code that may call it otherwise.

    That code does not act for a framework's callback on a restart.
    """
    nodes = nodes_in(tree)
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    callbacks = (each for each in classes if any(_CALLBACK.search(name_of(base)) for base in each.bases))
    of_callbacks = {node for each in callbacks for node in ast.walk(each)}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    passed = {name_of(each) for call in calls for each in (*call.args, *(k.value for k in call.keywords))}
    for node in nodes:
        match node:
            case ast.Attribute(owner, "pop" | "remove") if name and name_of(owner) == name:
                return True
            case ast.Subscript(owner, ctx=ast.Store() | ast.Del()) if name and name_of(owner) == name:
                return True
            case ast.arg(parameter) if parameter == name and name not in passed and node not in of_callbacks:
                return True
            case ast.Assign([target], value) if name and name_of(target) == name != name_of(value) != "":
                return True
    return False


def reads_of_milestones(tree: ast.Module, names: Collection[str]) -> set[ast.AST]:
    """Those of the settings with these `names`, and the lists of numbers that the file has only once.

    A restart may make up for the decays that lie behind it, and has to do so by the same numbers.
    """
    nodes = nodes_in(tree)
    holders = (node for node in nodes if isinstance(node, ast.Compare | ast.List | ast.Tuple | ast.BinOp))
    numbers = Counter(ast.dump(each) for node in holders for each in ast.iter_child_nodes(node))
    literals = {
        each
        for each in milestones_in(tree)
        if isinstance(each, ast.List | ast.Tuple) and all(isinstance(n, ast.Constant) for n in each.elts)
        if all(numbers[ast.dump(number)] == 1 for number in each.elts)
    }
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr not in _READS}
    reads = {node for node in nodes if name_of(node) in names and is_a_read_of(name_of(node), node)}
    return literals | (reads - owners)
