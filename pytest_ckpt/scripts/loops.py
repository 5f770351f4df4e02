"""Change a training loop as it is compiled, so that it saves early or ends early.

A loop says when it saves by a test such as `step % args.save_every == 0`. Each read of `save_every` in that
file is passed through `Loops.lower`, so all of its arithmetic agrees, as if the option had been lowered.
Names only decide what is tried: no verdict rests on them, and a loop that they miss runs as it is.
"""

import ast
import builtins
import copy
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any, Self, cast

import numpy
from torch.optim.optimizer import register_optimizer_step_post_hook

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.events import Launch
from pytest_ckpt.recording.variables import is_users_file
from pytest_ckpt.scripts.imports import compiled_once

_GET_CODE = patch("importlib.machinery:SourceFileLoader.get_code", "A loop may be in a module of its own.")

_LOOPS = "__pytest_ckpt_loops__"
_SAVING = re.compile(r"sav(e|ing)|ckpt|checkpoint|snapshot|dump", re.IGNORECASE)
_PERIOD = re.compile(r"every|interval|freq|period|^(eval|val|valid|validation|test)_steps?$", re.IGNORECASE)
_EVALUATION = re.compile(r"(^|_)(eval|val|valid|validation|test)_\w*(iters|batches|steps)$", re.IGNORECASE)
_EPOCH = re.compile(r"(step|iter|batch|update)\w*_per_epoch|epoch_(\w*steps|len)", re.IGNORECASE)
_TIME = re.compile(r"time|elapsed|second|minute|hour|monotonic|\bnow\b", re.IGNORECASE)
_COPYING = re.compile(r"load_state_dict|^copy_$|target|polyak|(hard|soft)_update", re.IGNORECASE)
_MAY_HAVE_ONE = re.compile(
    rb"%[^\n]*[=!]=|if [^\n]*%|_every|>[^\n]*(sav|ckpt|checkpoint)|_per_epoch|epoch_\w*(steps|len)"
    rb"|len\([\w.]*(data|set|ds|train)"
)
_WHETHER = re.compile(r"should_(save|checkpoint)")
_DATASET = re.compile(r"data|set|ds|train", re.IGNORECASE)
_EVALUATED_BATCHES, _MOST_EARLY_READS = 2, 16
# A shorter epoch is reached as it is, so nothing that counts on its length can go wrong.
_LONG_EPOCH, _LONG_EPOCH_SECONDS = 1000, 20.0

Counters = tuple[str, ...]
"""The variables that an interval is counted in. There are none for the length of an evaluation."""
_IN_EPOCHS = ("whole epochs",)


@dataclass
class Pace:
    """What a step of the script takes, as its first attempt has shown.

    It takes `batches` of a loader and `seconds` of a core, and moves each counter by one of the `strides`.
    By file, `stack` has the lines from which the step is called, less those of frameworks. `libraries` are
    the installed packages among them. Its dataset has `samples`, and is drawn from by `batch_size`.
    """

    batches: int = 1
    seconds: float = 0.0
    strides: dict[str, int] = field(default_factory=dict)
    stack: dict[str, list[int]] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)
    samples: int = 0
    batch_size: int = 0
    is_a_stream: bool = False

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls(**json.loads(file.read_text() or "{}")) if file.exists() else cls()

    def stride_of(self, counters: Counters) -> int:
        return max(self.strides.get(counter, 0) for counter in counters)


@dataclass(frozen=True)
class SaveInLoop:
    """An `if` that saves, which a loop has come to before it was left early."""

    line: str
    was_taken: bool


def skips_a_save(launch: Launch) -> bool:
    """Whether a loop was left before it had made one of its own saves."""
    events = launch.events(SaveInLoop)
    return bool({event.line for event in events} - {event.line for event in events if event.was_taken})


class Loops:
    """Lowers to `interval` steps each one that is longer than `steps`.

    If it `ends` them, the loops around the optimizer's step are left once it has taken `steps`.
    """

    def __init__(
        self,
        steps: int,
        interval: int,
        pace: Pace,
        ends: bool,
        say: Callable[[str], None],
        emit: Callable[[object], None],
    ) -> None:
        self._steps, self._interval, self._pace, self._ends, self._say = steps, interval, pace, ends, say
        self._emit, self._taken = cache(emit), Counter[int]()
        self._early_reads = Counter[str]()
        self.length: Callable[[Any], int] = len
        """Stands for the script's `len` of what may be a dataset."""

    def install(self, bytecode: Path) -> None:
        """For the modules that this process imports from now on, and for what `compiled` returns."""
        setattr(builtins, _LOOPS, self)
        _GET_CODE.around(partial(self._code_of_module, bytecode))
        register_optimizer_step_post_hook(lambda optimizer, *_: self._taken.update([id(optimizer)]))

    def compiled(self, source: bytes, file: str) -> CodeType:
        tree = ast.parse(source, file)
        tree = _Lowering(tree, self._pace).visit(tree)
        saves = {branch: f"{file}:{branch.lineno}" for branch in _branches_that_save(tree) if self._ends}
        for branch, line in saves.items():
            branch.test = ast.copy_location(_call("notice", [ast.Constant(line), branch.test]), branch.test)
        for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)):
            if any(loop.lineno < line <= (loop.end_lineno or 0) for line in self._lines_to_leave(file)):
                for branch in saves.keys() & ast.walk(loop):  # It may lie behind another test.
                    noticing = ast.Expr(_call("notice", [ast.Constant(saves[branch]), ast.Constant(False)]))
                    loop.body.insert(0, ast.copy_location(noticing, loop))
                loop.body.insert(0, ast.copy_location(ast.If(_call("is_spent", []), [ast.Break()], []), loop))
        return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)

    def _lines_to_leave(self, file: str) -> list[int]:
        return self._pace.stack.get(file, []) if self._ends else []

    def _code_of_module(self, bytecode: Path, get_code: Callable[..., Any], loader: Any, name: str) -> Any:
        file = loader.path
        is_of_the_loop = is_users_file(file) or name.partition(".")[0] in self._pace.libraries
        source = loader.get_data(file) if is_of_the_loop or file in self._pace.stack else b""
        if not (file in self._pace.stack or _MAY_HAVE_ONE.search(source) or (source and self._ends)):
            return get_code(loader, name)
        key = source, file, self._ends, self._lines_to_leave(file)
        return compiled_once(bytecode, key, partial(self.compiled, source, file))

    @property
    def _step(self) -> int:
        return max(self._taken.values(), default=0)

    def is_spent(self) -> bool:
        if is_spent := self._step >= self._steps:
            self._say(f"the loop had not saved, so it was left after {self._steps} steps for what follows it")
        return is_spent

    def notice(self, line: str, test: object) -> bool:
        if (is_taken := bool(test)) or 0 < self._step < self._steps:
            self._emit(SaveInLoop(line, is_taken))
        return is_taken

    def lower(self, value: Any, name: str, counters: Counters, of_saves: Any = None) -> Any:
        """A period that ends wherever the interval `of_saves` does has to go on doing so."""
        period, interval = count_in(value), count_in(value if of_saves is None else of_saves)
        if not (period and interval) or interval % period or (counters and self._is_warming_up(name)):
            return value
        is_an_interval = counters == _IN_EPOCHS or _SAVING.search(name) or _PERIOD.search(name)
        may_be_an_epoch = counters and of_saves is None and not is_an_interval
        if may_be_an_epoch and period < _LONG_EPOCH and not self._is_slow(period, counters):
            return value
        if (lowered := self._lowered(interval, counters)) % period == 0:
            return value
        lowered = lowered if of_saves is None else math.gcd(lowered, period)
        self._say(f"{name} was lowered from {period:,} to {lowered}")
        return type(value)(lowered)

    def hasten(self, time: Any, name: str) -> Any:
        """A save by the clock may come wherever the clock is read."""
        if not self._step or not time or time == math.inf:
            return time
        self._say(f"the time between saves, {name}, was lowered to 0")
        return time * 0

    def _is_warming_up(self, name: str) -> bool:
        """An agent may act for thousands of turns before its first step, and would save in every other."""
        self._early_reads[name] += not self._step
        has_an_optimizer = bool(self._pace.stack)
        return has_an_optimizer and not self._step and self._early_reads[name] > _MOST_EARLY_READS

    def _is_slow(self, period: int, counters: Counters) -> bool:
        stride = self._pace.stride_of(counters) or self._pace.batches
        return period / stride * self._pace.seconds > _LONG_EPOCH_SECONDS

    def _lowered(self, value: int, counters: Counters) -> int:
        if not counters:
            return _EVALUATED_BATCHES
        stride = self._pace.stride_of(counters)
        if not stride and any("epoch" in counter.lower() for counter in counters):
            return 1
        stride = stride or self._pace.batches
        # A save that falls between two accumulated batches has to go on doing so, and no other may begin to.
        odd = math.gcd(value, stride) % stride
        return self._interval * stride + odd if value > self._steps * stride else value


def count_in(value: object) -> int:
    """A positive whole number, which a config may spell as `5e3`, or else 0."""
    is_number = issubclass(type(value), int | float | numpy.integer) and type(value) is not bool
    number = float(cast(float, value)) if is_number else 0.0
    return int(number) if number > 0 and number.is_integer() else 0


def compiled(source: bytes, file: str) -> CodeType:
    """The code of the script's own file, as the `Loops` of this process change it, if there are any."""
    loops: Loops | None = getattr(builtins, _LOOPS, None)
    return loops.compiled(source, file) if loops else compile(source, file, "exec", dont_inherit=True)


class _Lowering(ast.NodeTransformer):
    """Finds a file's intervals, which are settings or plain numbers, and wraps each read of them."""

    def __init__(self, tree: ast.Module, pace: Pace) -> None:
        self._pace = pace
        self._settings: dict[str, Counters] = {}
        self._numbers: dict[ast.expr, Counters] = {}
        self._periods: dict[ast.expr, tuple[Counters, ast.expr]] = {}
        self._values = {
            _name_of(node.targets[0]): node.value for node in ast.walk(tree) if isinstance(node, ast.Assign)
        }
        self._functions = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        saves = list(_branches_that_save(tree))
        guards = {node for branch in saves for node in (branch, *ast.walk(branch.test))}
        guards |= {node for test in self._tests_behind(guards) for node in ast.walk(test)}
        self._clocks = {node: name for node in guards if (name := _time_between_saves(node))}
        for node in ast.walk(tree):
            if node in guards and _is_true_between(node):  # It saves at nearly every step as it is.
                continue
            if (division := _division_in(node)) and (counters := tuple(_names_in(division[0]))):
                self._notice(division[1], counters, is_guard=node in guards)
            match node:
                case ast.Call(ast.Name("range"), [length]) if _EVALUATION.search(_name_of(length)):
                    self._settings.setdefault(_name_of(length), ())
                case ast.For(counter, ast.Call(ast.Name("range" | "trange"), [length])) if _is_epoch(length):
                    self._settings[_name_of(length)] = tuple(_names_in(counter))
                case ast.While(test):
                    self._notice_epoch(test)
        for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)):
            self._notice_periods(loop, saves)

    def _tests_behind(self, guards: set[ast.AST]) -> Iterator[ast.AST]:
        """What a function returns to the test of a save, and all of one such as `should_save`."""
        asked = {_name_of(node.func) for node in guards if isinstance(node, ast.Call)}
        for name, function in self._functions.items():
            if _WHETHER.search(name):
                yield function
            elif name in asked:
                yield from (node for node in ast.walk(function) if isinstance(node, ast.Return))

    def _notice_epoch(self, test: ast.expr) -> None:
        for node in ast.walk(test):
            match node:
                case ast.Compare(counter, [ast.Lt() | ast.LtE()], [length]) if _is_epoch(length):
                    self._settings[_name_of(length)] = tuple(_names_in(counter))

    def _notice_periods(self, loop: ast.stmt, saves: list[ast.If]) -> None:
        """What comes along with each save may update a target network, or compute what is needed next."""
        branches = [node for node in ast.walk(loop) if isinstance(node, ast.If)]
        if not any(each in saves for each in branches):
            return
        bodies = [statement for each in branches if each in saves for statement in each.body]
        bodies += [self._functions[name] for name in _calls_in(bodies) & self._functions.keys()]
        saved = {_name_of(node) for statement in bodies for node in ast.walk(statement)}
        saved -= {"", *_assigned_in(bodies)}
        others = [
            each
            for each in branches
            if each not in saves and _divisions_in([each])
            if any(map(_COPYING.search, _calls_in(each.body)))
            or (saved | _only_read_around(each, loop)) & _assigned_in(each.body)
        ]
        for _, interval in _divisions_in(each for each in branches if each in saves):
            counters = self._numbers.get(interval) or self._settings.get(_name_of(interval), ())
            for counter, period in _divisions_in(others):
                if _name_of(period) not in self._settings and {*_names_in(counter)} & {*counters}:
                    self._periods[period] = counters, copy.deepcopy(interval)

    def _notice(self, divisor: ast.expr, counters: Counters, is_guard: bool) -> None:
        name = _name_of(divisor)
        is_counted = any(
            self._pace.strides.get(counter) or "epoch" in counter.lower() for counter in counters
        )
        epochs = _count_of_epochs(self._values.get(name, divisor) if name else divisor)
        if epochs and (is_guard or _SAVING.search(name)):  # Its saves have to stay at the ends of epochs.
            self._numbers[epochs] = _IN_EPOCHS
        elif _SAVING.search(name) or (is_guard and name and (is_counted or _PERIOD.search(name))):
            self._settings[name] = (*self._settings.get(name, ()), *counters)
        elif is_guard and isinstance(divisor, ast.Constant):
            self._numbers[divisor] = counters

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern):  # It may have no call in it.
            return node
        if (
            isinstance(node, ast.Compare)
            and (division := _division_in(node))
            and division[1] in self._numbers | self._periods
        ):
            # As in `batch % 2000 == 1999`.
            node.comparators[0] = ast.BinOp(node.comparators[0], ast.Mod(), division[1])
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("len"), [data]) if _may_be_a_dataset(data):
                return ast.copy_location(_call("length", [data]), node)
        if isinstance(node, ast.Compare) and node in self._clocks:
            time = node.comparators[0]
            node.comparators[0] = _call("hasten", [time, ast.Constant(self._clocks[node])])
        if isinstance(node, ast.expr) and node in self._periods:
            return _lowered(node, _name_of(node) or f"the period on line {node.lineno}", *self._periods[node])
        if isinstance(node, ast.expr) and node in self._numbers:
            return _lowered(
                node, _name_of(node) or f"the interval on line {node.lineno}", self._numbers[node]
            )
        if isinstance(getattr(node, "ctx", None), ast.Load) and (name := _name_of(node)) in self._settings:
            return _lowered(node, name, self._settings[name])
        return node


def _lowered(node: Any, name: str, counters: Counters, *of_saves: ast.expr) -> ast.Call:
    names = ast.Tuple([ast.Constant(counter) for counter in counters], ast.Load())
    return ast.copy_location(_call("lower", [node, ast.Constant(name), names, *of_saves]), node)


def _call(method: str, arguments: list[ast.expr]) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(_LOOPS, ast.Load()), method, ast.Load()), arguments, [])


def _division_in(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The counter and the divisor of `a % b == c`, `not a % b`, `if a % b` or `divides(a, save_every)`."""
    match node:
        case (
            ast.Compare(left=ast.BinOp(counter, ast.Mod(), divisor), ops=[ast.Eq() | ast.NotEq()])
            | ast.UnaryOp(ast.Not(), ast.BinOp(counter, ast.Mod(), divisor))
            | ast.If(test=ast.BinOp(counter, ast.Mod(), divisor))
        ):
            return counter, divisor
        case ast.Call(args=[counter, divisor]) if _PERIOD.search(_name_of(divisor)):
            return counter, divisor
    return None


def _divisions_in(branches: Iterable[ast.If]) -> list[tuple[ast.expr, ast.expr]]:
    return [division for each in branches for division in map(_division_in, ast.walk(each.test)) if division]


def _time_between_saves(node: ast.AST) -> str:
    """The setting in `time.time() - saved_at > 60 * args.save_minutes`."""
    match node:
        case ast.Compare(elapsed, [ast.Gt() | ast.GtE()], [time]) if _TIME.search(ast.unparse(elapsed)):
            names = list(_names_in(time))
            is_steps = re.search("step|iter", ast.unparse(elapsed), re.IGNORECASE)  # As in `timesteps`.
            return names[0] if len(names) == 1 and _SAVING.search(names[0]) and not is_steps else ""
    return ""


def _may_be_a_dataset(node: ast.expr) -> bool:
    return any(_DATASET.search(_name_of(each)) for each in ast.walk(node))


def _count_of_epochs(interval: ast.expr) -> ast.expr | None:
    """The first factor of `save_epochs * len(loader)`, or of `5 * steps_per_epoch`."""

    def is_a_length(factor: ast.expr) -> bool:
        return _is_epoch(factor) or (isinstance(factor, ast.Call) and _name_of(factor.func) == "len")

    for node in ast.walk(interval):
        match node:
            case ast.BinOp(left, ast.Mult(), right) if is_a_length(left) != is_a_length(right):
                return right if is_a_length(left) else left
    return None


def _is_epoch(length: ast.expr) -> bool:
    return bool(_EPOCH.search(_name_of(length)))


def _is_true_between(node: ast.AST) -> bool:
    """Whether a division is tested for having a remainder."""
    return isinstance(node, ast.If) or (isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.NotEq))


def _branches_that_save(tree: ast.Module) -> Iterator[ast.If]:
    """Every `if` that calls a save, itself or through a function of this file."""
    calls = {node.name: _calls_in(node.body) for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    saving = {name for name in _calls_in(tree.body) if _SAVING.search(name) and not _is_of_a_log(name)}
    while more := {name for name, called in calls.items() if called & saving} - saving:
        saving |= more
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and _calls_in(node.body) & saving:
            yield node


def _is_of_a_log(function: str) -> bool:
    """Drawing samples for a picture can take far longer than a step."""
    return function == "dumps" or bool(re.search("im(age|g|save)|fig|plot|sample|txt|audio|video", function))


def _calls_in(body: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in body for node in ast.walk(statement))
    return {_name_of(node.func) for node in nodes if isinstance(node, ast.Call)}


def _assigned_in(body: list[ast.stmt]) -> set[str]:
    """The variables, attributes and keys that get a value, and the lists that get one more."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    lists = {
        _name_of(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr == "append"
    }
    return lists | {_name_of(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)}


def _only_read_around(branch: ast.If, loop: ast.stmt) -> set[str]:
    """The variables that the rest of the loop reads, and does not assign."""
    rest = [node for node in {*ast.walk(loop)} - {*ast.walk(branch)} if isinstance(node, ast.Name)]
    return {node.id for node in rest} - {node.id for node in rest if isinstance(node.ctx, ast.Store)}


def _names_in(expression: ast.expr) -> Iterator[str]:
    """Of `(self.step + 1)`, that is `step`."""
    if name := _name_of(expression):
        yield name
    else:
        for child in ast.iter_child_nodes(expression):
            yield from _names_in(child) if isinstance(child, ast.expr) else ()


def _name_of(node: ast.AST) -> str:
    """The last name in `every`, `args.every` or `config["every"]`."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
            return name
    return ""
