"""Change a training loop as it is compiled, so that it saves early or ends early.

A loop says when it saves by a test such as `step % args.save_every == 0`. Each read of `save_every` is
passed through `Loops.lower`, so all of the script's arithmetic agrees, as if the option had been lowered.
"""

import ast
import builtins
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.events import Launch
from pytest_ckpt.recording.disruptions import FolderChange
from pytest_ckpt.recording.variables import is_users_file
from pytest_ckpt.scripts.clock_seeds import MAY_HAVE_A_SEED, replace_clocks
from pytest_ckpt.scripts.decays import MAY_HAVE_MILESTONES, milestones_in
from pytest_ckpt.scripts.divisions import PERIOD, SAVING
from pytest_ckpt.scripts.imports import compiled_once, is_framework
from pytest_ckpt.scripts.insisting import LeavingLoops, insist_on_saves
from pytest_ckpt.scripts.intervals import (
    CLEAR_NAME,
    IN_EPOCHS,
    IN_STEPS,
    LOOPS,
    MAY_HAVE_ONE,
    Lowering,
    call_of_loops,
)
from pytest_ckpt.scripts.long_epochs import loops_to_leave
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.scripts.pace import ENDLESS, Counters, Pace, count_in
from pytest_ckpt.scripts.roles import mark_roles
from pytest_ckpt.scripts.save_sites import branches_that_save, switches_of_saves
from pytest_ckpt.scripts.spec import epoch_within
from pytest_ckpt.scripts.stages import (
    BY_THEIR_USE,
    MAY_USE_A_STAGE,
    early_milestones,
    early_stages,
    stages_used_in,
)
from pytest_ckpt.scripts.syntax import conditions_of, is_around, is_over_parts, name_of

_EPOCHS_APART = 2
_GET_CODE = patch("importlib.machinery:SourceFileLoader.get_code", "A loop may be in a module of its own.")

_SAVES_AT_AN_INTERVAL = re.compile(rb"%% *[\w.]*(%b|period == 0:\s+[\w.]*save)" % CLEAR_NAME.pattern)
"""In a library that only helps the loop, as PyG's `is_ckpt_epoch` and fvcore's `PeriodicCheckpointer` do."""
_EVALUATED_BATCHES, _MOST_READS = 2, 16
# A shorter epoch is reached as it is, so nothing that counts on its length can go wrong.
_LONG_EPOCH, _LONG_EPOCH_SECONDS = 1000, 20.0


@dataclass(frozen=True)
class SaveInLoop:
    """An `if` that saves, which a loop has come to within its budget. Unless the loop is left early, only
    one with an interval is noticed.
    """

    line: str
    was_taken: bool


@dataclass(frozen=True)
class SwitchedOff:
    """An `if` that saves, and that a setting such as `save_every=0` keeps from ever doing so."""

    line: str


@dataclass(frozen=True)
class EarlyStage:
    """An `if` that begins a stage, and has been made to do so early."""

    line: str


def skips_a_save(launch: Launch) -> bool:
    """Whether a loop was left or stopped before it had made one of its own saves."""
    events = launch.events(SaveInLoop)
    taken, off = {each.line for each in events if each.was_taken}, launch.events(SwitchedOff)
    return bool({each.line for each in events} - taken - {each.line for each in off})


def has_an_interval_between(launch: Launch, first: Path, second: Path) -> bool:
    """Whether a loop wrote one file, and then passed the test of a further save before it wrote the other."""
    events = launch.ranks[0].events
    writes = {
        Path(each.operation.path): index
        for index, each in reversed(list(enumerate(events)))
        if isinstance(each, FolderChange) and each.step
    }
    between = events[writes.get(first, len(events)) : writes.get(second, 0)]
    return any(isinstance(each, SaveInLoop) and each.was_taken for each in between)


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
        say: Callable[..., None],
        emit: Callable[[object], None],
    ) -> None:
        self._steps, self._interval, self._pace, self._ends, self._say = steps, interval, pace, ends, say
        self._emit, self._taken = cache(emit), Counter[int]()
        self._reads = Counter[tuple[str, int, int]]()
        self.length: Callable[[Any], int] = len
        """Stands for the script's `len` of what may be a dataset."""
        self.samples: Callable[[Any], Any] = lambda size: size
        """Gets what may be the size of the dataset."""
        self.cut_epoch: Callable[[Any], Any] = lambda length: length
        """Gets what may be the number of an epoch's batches or steps."""
        self._stages, self._milestones = early_stages(pace.constants, not pace.is_a_fit), dict[int, int]()

    def install(self, bytecode: Path, ends_at: Callable[[int], None]) -> None:
        """For the modules that this process imports from now on, and for what `compiled` returns."""
        setattr(builtins, LOOPS, self)
        self._bytecode, self._ends_at = bytecode, ends_at
        _GET_CODE.around(self._code_of_module)
        register_optimizer_step_post_hook(lambda optimizer, *_: self._taken.update([id(optimizer)]))

    def compiled(self, source: bytes, file: str) -> CodeType:
        key = source, file, self._ends, self._lines_to_leave(file)
        return compiled_once(self._bytecode, key, partial(self._compile, source, file))

    def _compile(self, source: bytes, file: str) -> CodeType:
        replace_clocks(tree := self._parsed(source, file))
        shared = (self._shared, self._names_of_milestones) if is_users_file(file) else ({}, set())
        switches = switches_of_saves(tree)
        tree = Lowering(tree, self._pace, *shared, partial(self.any_file_has, but=file)).visit(tree)
        insist_on_saves(tree, file, self._pace)
        if lines := {line for its_file, line in self._loops_to_leave if its_file == file}:
            LeavingLoops(file, lines).visit(tree)
        branches = [
            each for each in branches_that_save(tree) if self._ends or LOOPS in ast.unparse(each.test)
        ]
        saves = {branch: f"{file}:{branch.lineno}" for branch in branches}
        for branch, line in saves.items():
            inside = [ast.Constant(saves[each]) for each in branch.body if each in saves]
            conditions = [
                call_of_loops("is_on", [each, ast.Constant(line), *inside]) if is_a_switch else each
                for each, is_a_switch in zip(conditions_of(branch), switches[branch], strict=True)
            ]
            test = ast.BoolOp(ast.And(), [ast.Constant(True), *conditions])
            branch.test = ast.copy_location(call_of_loops("notice", [ast.Constant(line), test]), branch.test)
        loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
        for loop in (each for each in loops if not is_over_parts(each)):
            if is_around(loop, self._lines_to_leave(file)):
                for branch in saves.keys() & ast.walk(loop):  # It may lie behind another test.
                    noticing = ast.Expr(
                        call_of_loops("notice", [ast.Constant(saves[branch]), ast.Constant(False)])
                    )
                    loop.body.insert(0, ast.copy_location(noticing, loop))
                loop.body.insert(
                    0, ast.copy_location(ast.If(call_of_loops("is_spent", []), [ast.Break()], []), loop)
                )
        return compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)

    @cached_property
    def _loops_to_leave(self) -> set[tuple[str, int]]:
        with own_work():
            return loops_to_leave(self._pace.stack, self._pace.files)

    @cached_property
    def _shared(self) -> dict[str, Counters]:
        """The intervals of the user's files. Another of them may compute by one where a restart begins."""
        settings = (Lowering(tree, self._pace).clear_settings for tree in self._trees_with(CLEAR_NAME))
        return {name: counters for each in settings for name, counters in each.items()}

    @cached_property
    def _names_of_milestones(self) -> set[str]:
        trees = self._trees_with(MAY_HAVE_MILESTONES)
        return {name_of(each) for tree in trees for each in milestones_in(tree)} - {""}

    @cached_property
    def _used_stages(self) -> set[str]:
        return {kind for tree in self._trees_with(MAY_USE_A_STAGE) for kind in stages_used_in(tree)}

    def any_file_has(self, pattern: re.Pattern[bytes], but: str = "") -> bool:
        return any(pattern.search(source) for file, source in self._sources.items() if file != but)

    def _trees_with(self, pattern: re.Pattern[bytes]) -> Iterator[ast.Module]:
        """And those of the loop, whose counts may have names that no pattern knows."""
        for file, source in self._sources.items():
            if file in self._pace.stack or pattern.search(source):
                with suppress(SyntaxError):
                    yield self._parsed(source, file)

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        sources = {}
        for file in self._pace.files:
            with suppress(OSError), own_work():  # The script may have made it for one run.
                sources[file] = Path(file).read_bytes()
        return sources

    def _parsed(self, source: bytes, file: str) -> ast.Module:
        tree = ast.parse(source, file)
        if lines := self._pace.stack.get(file):
            mark_roles(tree, self._pace.roles, lines)
        return tree

    def _lines_to_leave(self, file: str) -> list[int]:
        return self._pace.stack.get(file, []) if self._ends else []

    def _code_of_module(self, get_code: Callable[..., Any], loader: Any, name: str) -> Any:
        file, package = loader.path, name.partition(".")[0]
        if file in self._pace.stack or is_users_file(file) or package in self._pace.libraries:
            source = loader.get_data(file)
            if file in self._pace.stack or (source and (self._ends or self._may_change(source))):
                return self.compiled(source, file)
        elif not is_framework(package) and _SAVES_AT_AN_INTERVAL.search(source := loader.get_data(file)):
            return self.compiled(source, file)
        return get_code(loader, name)

    def _may_change(self, source: bytes) -> bool:
        patterns = MAY_HAVE_ONE, MAY_HAVE_A_SEED, MAY_HAVE_MILESTONES
        has_milestones = any(name.encode() in source for name in self._names_of_milestones)
        return has_milestones or any(pattern.search(source) for pattern in patterns)

    @property
    def step(self) -> int:
        return max(self._taken.values(), default=0)

    def is_spent(self) -> bool:
        if is_spent := self.step >= self._steps:
            self._say(f"the loop had not saved, so it was left after {self._steps} steps for what follows it")
        return is_spent

    def notice(self, line: str, test: object) -> bool:
        if (is_taken := bool(test)) or 0 < self.step < self._steps:
            self._emit(SaveInLoop(line, is_taken))
        return is_taken

    def is_on(self, switch: object, *lines: str) -> bool:
        for line in () if (is_on := bool(switch)) else lines:
            self._emit(SwitchedOff(line))
        return is_on

    def lower(self, value: Any, name: str, counters: Counters, shortest: int, of_saves: Any = None) -> Any:
        """A period that ends wherever the interval `of_saves` does has to go on doing so.

        An interval stays longer than the `shortest` of another save, which it would otherwise hide.
        """
        period, interval = count_in(value), count_in(value if of_saves is None else of_saves)
        if (
            not (period and interval)
            or interval % period
            or (counters and self._is_acting(sys._getframe(1), counters))
        ):
            return value
        is_an_interval = counters == IN_EPOCHS or SAVING.search(name) or PERIOD.search(name)
        counts_epochs = self._pace.stand_still(counters) and all("epoch" in each for each in counters)
        may_be_an_epoch = counters and of_saves is None and not (is_an_interval or counts_epochs)
        if may_be_an_epoch and period < _LONG_EPOCH and not self._is_slow(period, counters):
            return value
        is_longer = interval > shortest > 0 and self._lowered(shortest, counters) != shortest
        if (lowered := self._lowered(interval, counters, 2 if is_longer else 1)) % period == 0:
            return value
        lowered = lowered if of_saves is None else math.gcd(lowered, period)
        self._say(f"{name} was lowered from {period:,} to {lowered}", lowered=name)
        return type(value)(lowered)

    def epoch(self, length: Any, name: str) -> Any:
        """The length of an epoch may reach its loop under another name, as an argument does."""
        counters = [counter for counter, end in self._pace.rounds.items() if end == count_in(length)]
        if (cut := self.cut_epoch(length)) is not length or not counters:
            return cut
        return self.lower(length, name, tuple(counters), 0)

    def hurry(self, value: Any, name: str, counters: Counters) -> Any:
        """An update comes to fall on some saves and between others, as it does in a long run."""
        period = count_in(value)
        lowered = min(period, _EPOCHS_APART) if counters == IN_EPOCHS else self._lowered(period, counters)
        if lowered == period:
            return value
        if counters == IN_EPOCHS:
            self._ends_at(2 * _EPOCHS_APART * epoch_within(self._steps))
        self._say(f"{name} was lowered from {period:,} to {lowered}")
        return type(value)(lowered)

    def is_among(self, count: Any, counts: Any, name: str, counters: Counters) -> bool:
        """Saves at a list of late steps are made at an interval too."""
        first = (
            min(filter(None, map(count_in, counts)), default=0)
            if isinstance(counts, list | tuple | set)
            else 0
        )
        if first and count_in(count) and (interval := self._lowered(first, counters)) != first:
            self._say(f"{name}, which begins with {first:,}, got every multiple of {interval}", lowered=name)
            return count % interval == 0 or count in counts
        return count in counts

    def stage(self, start: Any, name: str, kind: str) -> Any:
        if not (early := self._stages.get((kind, count_in(start)))):
            return start
        if kind in BY_THEIR_USE and kind not in self._used_stages:
            return start
        if kind == "average" or early == 2:
            # After `epoch > 1` it first moves in the third epoch, whose save is needed.
            self._ends_at((3 + (early == 2)) * epoch_within(self._steps))
        if early != start:
            self._say(f"{name} was lowered from {count_in(start):,} to {early}")
        return type(start)(early)

    def milestones(self, value: Any) -> Any:
        """The first list decides, so that one of the milestones which are left keeps its own."""
        if type(value) not in (list, tuple, dict) or not value or not all(map(count_in, value)):
            return value
        self._milestones = self._milestones or early_milestones(value, self._pace.constants)
        for real, early in self._milestones.items():
            self._ends_at(3 * epoch_within(self._steps))  # A restart right at one sets it anew.
            self._say(f"a milestone was moved from {real:,} to {early}")
        moved = [type(each)(self._milestones.get(each, each)) for each in value]
        return dict(zip(moved, value.values(), strict=True)) if type(value) is dict else type(value)(moved)

    def begin(self, early: float, line: int, delay: int) -> float:
        self._ends_at((3 + delay) * epoch_within(self._steps))
        self._emit(EarlyStage(f"{sys._getframe(1).f_code.co_filename}:{line}"))
        self._say(f"the stage that begins on line {line} was brought forward")
        return early

    def hasten(self, time: Any, name: str) -> Any:
        """A save by the clock may come wherever the clock is read."""
        if not self.step or not time or time == math.inf:
            return time
        self._say(f"the time between saves, {name}, was lowered to 0", lowered=name)
        return datetime.fromtimestamp(0, time.tzinfo) if isinstance(time, datetime) else time * 0

    def _is_acting(self, reader: FrameType, counters: Counters) -> bool:
        """An agent may act for thousands of turns before or between its steps, and would save in each."""
        if self.step and not self._pace.stand_still(counters):
            return False
        self._reads[place := (reader.f_code.co_filename, reader.f_lineno, self.step)] += 1
        has_an_optimizer = bool(self._pace.stack)
        return has_an_optimizer and self._reads[place] > _MOST_READS * (
            self._pace.batches if self.step else 1
        )

    def _is_slow(self, period: int, counters: Counters) -> bool:
        stride = self._pace.stride_of(counters) or self._pace.batches
        return period / stride * self._pace.seconds > _LONG_EPOCH_SECONDS

    def _lowered(self, value: int, counters: Counters, times: int = 1) -> int:
        if not counters:
            return _EVALUATED_BATCHES
        stride = 1 if IN_STEPS[0] in counters else self._pace.stride_of(counters)
        if value >= ENDLESS * (stride or self._pace.batches):
            return value
        is_outer = self._pace.stand_still(counters) and value > self._pace.batches
        if not stride and (is_outer or any("epoch" in counter.lower() for counter in counters)):
            return 1
        stride = stride or self._pace.batches
        # A save that falls between two accumulated batches has to go on doing so, and no other may begin to.
        odd = math.gcd(value, stride) % stride
        return times * self._interval * stride + odd if value > self._steps * stride else value


def compiled(source: bytes, file: str) -> CodeType:
    """The code of the script's own file, as the `Loops` of this process change it, if there are any."""
    loops: Loops | None = getattr(builtins, LOOPS, None)
    return loops.compiled(source, file) if loops else compile(source, file, "exec", dont_inherit=True)
