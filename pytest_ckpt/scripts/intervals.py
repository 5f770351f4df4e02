"""Find the intervals of a training loop in its source, and hand each read of one to `Loops`.

Names only decide what is tried: no verdict rests on them, and a loop that they miss runs as it is.
"""

import ast
import copy
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pytest_ckpt.scripts.decays import reads_of_milestones
from pytest_ckpt.scripts.divisions import (
    PERIOD,
    SAVING,
    WHOLE_RUN,
    division_in,
    divisions_in,
    is_a_time,
    is_true_between,
    less_its_unit,
    time_between_saves,
)
from pytest_ckpt.scripts.pace import Counters, Pace, count_in
from pytest_ckpt.scripts.save_sites import (
    branches_that_save,
    epochs_before_a_save,
    exits_before_a_save,
)
from pytest_ckpt.scripts.stages import MAY_NAME_A_STAGE, stage_in
from pytest_ckpt.scripts.syntax import (
    assigned_in,
    calls_in,
    factor_beside,
    filled_in,
    is_a_read_of,
    is_compiled,
    name_of,
    names_in,
    nodes_in,
    only_read_around,
)
from pytest_ckpt.scripts.thresholds import Elsewhere, counting_by, early_numbers, is_alone_in
from pytest_ckpt.scripts.updates import updates_state

LOOPS = "__pytest_ckpt_loops__"
_EVALUATION = re.compile(
    r"(^|_)(eval(uation)?|val|valid|validation|test)_\w*(iters|batches|steps)$", re.IGNORECASE
)
_EPISODES = re.compile(r"((n|num)_)?(eval(uation)?|test)_(num_episodes|episodes|episode_num|nepisode)")
_EPOCH = re.compile(
    r"(step|iter|batch|update)\w*_per_(epoch|iter|round)|epoch_(\w*steps|len|size)", re.IGNORECASE
)
_COPYING = re.compile(r"load_state_dict|^copy_$|target|polyak|(hard|soft)_update", re.IGNORECASE)
CLEAR_NAME = re.compile(
    rb"(sav|ckpt|checkpoint|snapshot)\w*(every|interval|freq|period|steps|iters)|(steps|iters)_per_epoch"
)
MAY_HAVE_ONE = re.compile(
    rb"%%[^\n]*[=!]=|if [^\n]*%%|_every|_interval|>[^\n]*(sav|ckpt|checkpoint)"
    rb"|episode|_per_(sav|tick|epoch|iter|round)|epoch_\w*(steps|len|size)"
    rb"|len\([\w.]*(data|set|ds|train)|/[^\n]*(batch|\bbs)|%b|%b" % (CLEAR_NAME.pattern, MAY_NAME_A_STAGE)
)
_OF_A_SCORE = re.compile(r"(^|_)(eval|val|test|log|print)", re.IGNORECASE)
_WHETHER = re.compile(r"should_(save|checkpoint)")
_DATASET = re.compile(r"data|set|ds|train", re.IGNORECASE)
_BATCH = re.compile(r"batch|(^|_)bsz?$", re.IGNORECASE)
_OF_SIZES = ast.Mod | ast.Lt | ast.LtE | ast.Gt | ast.GtE
_ACCUMULATION = re.compile(r"accum|^(?!.*(target|ema|teacher)).*update_(interval|freq)", re.IGNORECASE)
IN_EPOCHS, IN_STEPS = ("whole epochs",), ("whole steps",)


class Lowering(ast.NodeTransformer):
    """Finds a file's intervals, which are settings or plain numbers, and wraps each read of them.

    It also wraps the reads of the `shared` settings, which other files have as their intervals, and those
    of the settings that list `milestones`.
    """

    def __init__(
        self,
        tree: ast.Module,
        pace: Pace,
        shared: Mapping[str, Counters] = {},
        milestones: Collection[str] = (),
        is_elsewhere: Elsewhere = lambda _: False,
    ) -> None:
        self._pace, self._milestones = pace, reads_of_milestones(tree, milestones)
        self._settings: dict[str, Counters] = {}
        self._numbers: dict[ast.expr, Counters] = {}
        self._periods: dict[ast.AST, tuple[Counters, ast.expr]] = {}
        self._values = {
            name_of(node.targets[0]): node.value for node in nodes_in(tree) if isinstance(node, ast.Assign)
        }
        self._functions = {node.name: node for node in nodes_in(tree) if isinstance(node, ast.FunctionDef)}
        self._counted = {name_of(node.target) for node in nodes_in(tree) if isinstance(node, ast.AugAssign)}
        self._divided = {
            name_of(node.left)
            for node in nodes_in(tree)
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Div)
        }
        self._clocks: dict[ast.AST, str] = {}
        self._lists: set[ast.AST] = set()
        self._notice_intervals(tree, saves := branches_that_save(tree))
        self._shortest = self._shortest_of(saves)
        self._updates = dict(self._of_updates(tree, saves, is_elsewhere))
        self._starts = early_numbers(tree, pace, is_elsewhere)
        self._sizes = {size for node in nodes_in(tree) for size in _divided_into_batches(node)}
        self._settings = {**shared, **self._settings}
        self._settings = {**dict(self._aliases()), **self._settings}
        self._unchanged = {node for check in self._checks_of_settings(tree) for node in ast.walk(check)}

    @property
    def clear_settings(self) -> dict[str, Counters]:
        """Those whose names are so clear that they mean the same in any file."""
        return {name: each for name, each in self._settings.items() if CLEAR_NAME.search(name.encode())}

    def _notice_intervals(self, tree: ast.Module, saves: list[ast.If]) -> None:
        exits = list(exits_before_a_save(tree))
        guards = {node for branch in (*saves, *exits) for node in (branch, *ast.walk(branch.test))}
        leaving = {node for branch in exits for node in (branch, *ast.walk(branch.test))}
        guards |= {node for test in self._tests_behind(guards) for node in ast.walk(test)}
        self._clocks = {node: name for node in guards if (name := time_between_saves(node))}
        self._lists = {
            node for each in saves for node in ast.walk(each.test) if self._is_in_a_list(node, each)
        }
        for node in nodes_in(tree):
            if node in guards and node not in leaving and is_true_between(node):
                continue  # It saves at nearly every step as it is.
            if (division := division_in(node)) and (counters := tuple(names_in(division[0]))):
                self._notice(division[1], counters, is_guard=node in guards)
            self._notice_count(node)
        for epoch in epochs_before_a_save(tree):
            self._notice_length(epoch)
        for loop in (node for node in nodes_in(tree) if isinstance(node, ast.For | ast.While)):
            self._notice_periods(loop, saves)
            self._notice_end_of_evaluation(loop)
        for branch in saves:
            self._notice_next_save(branch)
            self._notice_last_save(branch)

    def _aliases(self) -> Iterator[tuple[str, Counters]]:
        """A setting may be passed on under another name, which is known by its value and its meaning."""
        values = self._pace.constants
        clear = [name for name in values if CLEAR_NAME.search(name.encode())]
        for (name, counters), other in itertools.product(self._settings.items(), clear):
            is_alike = bool(_EPOCH.search(other)) == bool(_EPOCH.search(name))
            if counters and is_alike and values[other] == values.get(name):
                yield other, counters

    def _notice_count(self, node: ast.AST) -> None:
        """That of an evaluation's batches or episodes, or of an epoch's steps."""
        match node:
            case ast.Call(ast.Name("range"), [length]) if _EVALUATION.search(name_of(length)):
                self._settings.setdefault(name_of(length), ())
            case ast.For(counter, ast.Call(ast.Name("range" | "trange"), [length])) if _is_epoch(length):
                self._settings[name_of(length)] = tuple(names_in(counter))
            case ast.Attribute() | ast.Subscript() if _EPISODES.fullmatch(name := name_of(node)):
                if name not in self._counted | self._divided:
                    self._settings.setdefault(name, ())
            case ast.While(test):
                self._notice_epoch(test)

    def _notice_next_save(self, branch: ast.If) -> None:
        """As in `if step >= next_save:`, with `next_save += save_every` in its body."""
        match branch.test:
            case ast.Compare(counter, [ast.GtE() | ast.Gt() | ast.Eq()], [due]) if not is_a_time(counter):
                for each in (each for each in branch.body if name_of(due) in assigned_in([each])):
                    for name in {*names_in(getattr(each, "value", due))} - {name_of(due)}:
                        if PERIOD.search(name):
                            self._settings[name] = (*self._settings.get(name, ()), *names_in(counter))

    def _notice_last_save(self, branch: ast.If) -> None:
        """As in `if epoch % 5 == 0:`, with `remove(f"{epoch - 5}.pt")` in its body."""
        body = [node for each in branch.body for node in ast.walk(each)]
        for counter, interval in divisions_in([branch]):
            for node in body if interval in self._numbers else ():
                match node:
                    case ast.BinOp(left, ast.Sub(), right) if ast.dump(right) == ast.dump(interval):
                        if {*names_in(left)} == {*names_in(counter)}:
                            self._numbers[right] = self._numbers[interval]

    def _shortest_of(self, saves: list[ast.If]) -> dict[str | ast.expr, int]:
        """For each save's interval, the shortest one in the same counter. A best model's does not count."""
        known: dict[str | ast.expr, tuple[set[str], int]] = {}
        for counter, interval in divisions_in(saves):
            name = name_of(interval)
            value = self._pace.constants.get(name) if name else getattr(interval, "value", None)
            is_of_saves = SAVING.search(name) or not _OF_A_SCORE.search(name)
            if is_of_saves and (name in self._settings or interval in self._numbers) and count_in(value):
                known[name or interval] = set(names_in(counter)), count_in(value)
        return {
            key: min(value for others, value in known.values() if others & counters)
            for key, (counters, _) in known.items()
        }

    def _checks_of_settings(self, tree: ast.Module) -> Iterator[ast.expr]:
        """Such as `assert save_every % log_every == 0`, which only the real values pass.

        One of equality may compare a setting with its own lowered value, as a checkpoint has it.
        """
        counters = {counter for each in self._settings.values() for counter in each} - self._settings.keys()
        for node in nodes_in(tree):
            match node:
                case ast.Assert(test) | ast.If(test, [ast.Raise()]) if counters.isdisjoint(names_in(test)):
                    if any(isinstance(each, _OF_SIZES) for each in ast.walk(test)):
                        yield test

    def _tests_behind(self, guards: set[ast.AST]) -> Iterator[ast.AST]:
        """What a function or a flag gives to the test of a save, and all of one such as `should_save`."""
        flags = (self._values.get(node.id) for node in guards if isinstance(node, ast.Name))
        yield from (flag for flag in flags if isinstance(flag, ast.Compare | ast.BoolOp | ast.UnaryOp))
        asked = {name_of(node.func) for node in guards if isinstance(node, ast.Call)}
        for name, function in self._functions.items():
            if _WHETHER.search(name):
                yield function
            elif name in asked:
                yield from (node for node in ast.walk(function) if isinstance(node, ast.Return))

    def _is_in_a_list(self, node: ast.AST, branch: ast.If) -> bool:
        """As in `step in args.save_steps`, unless the branch goes on to look the step up there."""
        match node:
            case ast.Compare(counter, [ast.In()], [steps]) if SAVING.search(name_of(steps)):
                is_read = any(
                    is_a_read_of(name_of(steps), each) for line in branch.body for each in ast.walk(line)
                )
                return not is_read and not self._pace.strides.keys().isdisjoint(names_in(counter))
        return False

    def _notice_epoch(self, test: ast.expr) -> None:
        for node in ast.walk(test):
            match node:
                case ast.Compare(counter, [ast.Lt() | ast.LtE()], [length]) if _is_epoch(length):
                    self._settings[name_of(length)] = tuple(names_in(counter))

    def _notice_length(self, epoch: ast.For) -> None:
        """Unless it is the size of the data, or a part of it is taken, which could then be 0."""
        match epoch.iter:
            case ast.Call(ast.Name("range" | "trange"), [length]) if name := name_of(length):
                is_a_size = isinstance(self._values.get(name), ast.Call | ast.Subscript)
                if not (is_a_size or name in self._divided or WHOLE_RUN.search(name)):
                    self._settings[name] = tuple(names_in(epoch.target))

    def _notice_end_of_evaluation(self, loop: ast.For | ast.While) -> None:
        """As in `if batches >= eval_iters: break`."""
        for node in ast.walk(loop) if calls_in(loop.body).isdisjoint({"step", "backward"}) else ():
            match node:
                case ast.If(ast.Compare(ast.Name(), [_], [end]), [*_, ast.Break() | ast.Return()]):
                    if _EVALUATION.search(name := name_of(end)):
                        self._settings.setdefault(name, ())

    def _notice_periods(self, loop: ast.stmt, saves: list[ast.If]) -> None:
        """What comes along with each save may update a target network, or compute what is needed next."""
        branches = [node for node in ast.walk(loop) if isinstance(node, ast.If)]
        if not any(each in saves for each in branches):
            return
        bodies = [statement for each in branches if each in saves for statement in each.body]
        bodies += [self._functions[name] for name in calls_in(bodies) & self._functions.keys()]
        saved = {name_of(node) for statement in bodies for node in ast.walk(statement)}
        saved -= {"", *assigned_in(bodies)}
        others = [
            each
            for each in branches
            if each not in saves and divisions_in([each])
            if any(map(_COPYING.search, calls_in(each.body)))
            or (saved | only_read_around(each, loop)) & assigned_in(each.body)
            or saved & filled_in(each.body)
        ]
        for _, interval in divisions_in(each for each in branches if each in saves):
            counters = self._numbers.get(interval) or self._settings.get(name_of(interval), ())
            for counter, period in divisions_in(others):
                if name_of(period) not in self._settings and {*names_in(counter)} & {*counters}:
                    tests = (node for node in ast.walk(loop) if isinstance(node, ast.Compare))
                    reads = (
                        node
                        for test in tests
                        for node in ast.walk(test)
                        if is_a_read_of(name_of(period), node)
                    )
                    for read in (period, *reads):
                        self._periods[read] = counters, copy.deepcopy(interval)

    def _of_updates(
        self, tree: ast.Module, saves: list[ast.If], is_elsewhere: Elsewhere
    ) -> Iterator[tuple[object, Counters]]:
        """Each period by its name or as its node, unless a formula that would not follow has it too.

        One in the count of a save's interval is left to `_notice_periods`, which keeps the two in step.
        """
        taken = {name for counter, _ in divisions_in(saves) for name in names_in(counter)}
        for branch in (node for node in nodes_in(tree) if isinstance(node, ast.If) and node not in saves):
            for counter, period in divisions_in([branch]):
                counters = tuple(names_in(counter))
                is_in_epochs = self._pace.stand_still(counters) and any("epoch" in each for each in counters)
                is_counted = bool(counters) and (is_in_epochs or self._pace.stride_of(counters) > 0)
                if not (
                    is_counted and taken.isdisjoint(counters) and updates_state(branch, tree, is_in_epochs)
                ):
                    continue
                if (fixed := self._fixed(period, tree)) and not is_elsewhere(
                    counting_by(fixed, not is_in_epochs)
                ):
                    yield name_of(period) or period, IN_EPOCHS if is_in_epochs else counters

    def _fixed(self, period: ast.expr, tree: ast.Module) -> str | int:
        """The name of a setting, or a number that the file has only here, or else 0."""
        match period:
            case ast.Constant(int(number)):
                return number if is_alone_in(tree, period) else 0
        name = name_of(period)
        return 0 if name in self._counted or _ACCUMULATION.search(name) else name

    def _notice(self, divisor: ast.expr, counters: Counters, is_guard: bool) -> None:
        if steps := factor_beside(divisor, lambda each: bool(_ACCUMULATION.search(name_of(each)))):
            divisor, counters = steps, IN_STEPS
        name = name_of(divisor)
        is_counted = any(
            self._pace.strides.get(counter) or "epoch" in counter.lower() for counter in counters
        )
        epochs = _count_of_epochs(self._values.get(name, divisor) if name else divisor)
        if epochs and (is_guard or SAVING.search(name)):  # Its saves have to stay at the ends of epochs.
            self._numbers[epochs] = IN_EPOCHS
        elif SAVING.search(name) or (is_guard and name and (is_counted or PERIOD.search(name))):
            self._settings[name] = (*self._settings.get(name, ()), *counters)
        elif is_guard and (isinstance(divisor, ast.Constant) or less_its_unit(divisor) is not divisor):
            self._numbers[divisor] = counters

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern) or is_compiled(node):  # Neither may have a call of ours in it.
            return node
        if (
            isinstance(node, ast.Compare)
            and isinstance(node.ops[0], ast.Eq | ast.NotEq)
            and 0 not in (getattr(side, "value", None) for side in (node.left, node.comparators[0]))
            and (division := division_in(node))
            and self._is_lowered(division[1])
        ):
            # As in `batch % 2000 == 1999`.
            node.comparators[0] = ast.BinOp(node.comparators[0], ast.Mod(), division[1])
        name = name_of(node)
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("len"), [data]) if _may_be_a_dataset(data):
                length = ast.copy_location(call_of_loops("length", [data]), node)
                return _through("samples", length) if node in self._sizes else length
        if node in self._milestones:
            return _through("milestones", node)
        if node in self._sizes:
            return _through("samples", node)
        if isinstance(node, ast.Compare) and node in self._lists:
            steps, counter = node.comparators[0], node.left
            names = ast.Constant(name_of(steps)), _constants(names_in(counter))
            return _through("is_among", counter, steps, *names)
        if isinstance(node, ast.expr) and node in self._starts:
            return ast.copy_location(call_of_loops("begin", [*map(ast.Constant, self._starts[node])]), node)
        if isinstance(node, ast.Compare) and node in self._clocks:
            time = node.comparators[0]
            node.comparators[0] = call_of_loops("hasten", [time, ast.Constant(self._clocks[node])])
        if isinstance(node, ast.expr) and node in self._periods:
            counters, of_saves = self._periods[node]
            return self._wrapped(node, name or f"the period on line {node.lineno}", counters, of_saves)
        if isinstance(node, ast.expr) and node in self._numbers:
            return self._wrapped(node, name or f"the interval on line {node.lineno}", self._numbers[node])
        if isinstance(node, ast.Constant) and node in self._updates:
            return self._hurried(node, f"the period on line {node.lineno}", self._updates[node])
        if not is_a_read_of(name, node) or node in self._unchanged:
            return node
        if name in self._settings:
            return self._wrapped(node, name, self._settings[name])
        if name in self._counted:
            return node
        if stage := stage_in(name):
            return _through("stage", node, ast.Constant(name), ast.Constant(stage))
        if _EPOCH.search(name):
            return _through("epoch", node, ast.Constant(name))
        return self._hurried(node, name, self._updates[name]) if name in self._updates else node

    def _is_lowered(self, divisor: ast.expr) -> bool:
        keys = {*self._numbers, *self._periods, *self._settings, *self._updates}
        return divisor in keys or name_of(divisor) in keys - {""}

    def _hurried(self, node: Any, name: str, counters: Counters) -> ast.Call:
        return _through("hurry", node, ast.Constant(name), _constants(counters))

    def _wrapped(self, node: Any, name: str, counters: Counters, *of_saves: ast.expr) -> ast.Call:
        shortest = ast.Constant(self._shortest.get(name) or self._shortest.get(node, 0))
        return _through("lower", node, ast.Constant(name), _constants(counters), shortest, *of_saves)


def call_of_loops(method: str, arguments: list[ast.expr], owner: str = LOOPS) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(owner, ast.Load()), method, ast.Load()), arguments, [])


def _constants(names: Iterable[str]) -> ast.Tuple:
    return ast.Tuple([ast.Constant(name) for name in names], ast.Load())


def _through(method: str, node: Any, *arguments: ast.expr) -> ast.Call:
    return ast.copy_location(call_of_loops(method, [node, *arguments]), node)


def _divided_into_batches(node: ast.AST) -> Iterator[ast.expr]:
    """The `size` of `size // batch_size`, or of `(size + batch_size - 1) // batch_size`."""

    def terms(value: ast.expr) -> list[ast.expr]:
        return [*terms(value.left), *terms(value.right)] if isinstance(value, ast.BinOp) else [value]

    match node:
        case ast.BinOp(left, ast.Div() | ast.FloorDiv(), right) if any(map(_BATCH.search, names_in(right))):
            yield from (each for each in terms(left) if not any(map(_BATCH.search, names_in(each))))


def _may_be_a_dataset(node: ast.expr) -> bool:
    return any(_DATASET.search(name_of(each)) for each in ast.walk(node))


def _count_of_epochs(interval: ast.expr) -> ast.expr | None:
    """The first factor of `save_epochs * len(loader)`, or of `5 * steps_per_epoch`."""

    def is_a_length(factor: ast.expr) -> bool:
        return _is_epoch(factor) or (isinstance(factor, ast.Call) and name_of(factor.func) == "len")

    return factor_beside(interval, is_a_length)


def _is_epoch(length: ast.expr) -> bool:
    return bool(_EPOCH.search(name_of(length)))
