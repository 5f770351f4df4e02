"""Watch one rank of a script: its steps, what it holds, its file operations and what it says while saving."""

import logging
import os
import re
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import psutil
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils import _pytree

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.events import Awaited, FileOperation, Note, Progress, Returned, Signalled, Stage, Warned
from pytest_ckpt.core.order import PASS, is_log
from pytest_ckpt.formats.folder import is_text
from pytest_ckpt.recording.disruptions import Disruptor, Handles, Phase
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.recording.listening import listening_to_loaders
from pytest_ckpt.recording.training import Step, random_state
from pytest_ckpt.recording.watch import Watch
from pytest_ckpt.scripts.best_weights import live_best
from pytest_ckpt.scripts.entropy import ChanceTracer, give_entropy
from pytest_ckpt.scripts.events import (
    Discarded,
    LoadEnded,
    Moment,
    NoOptimizer,
    OtherThread,
    OwnRanks,
    Passes,
    RandomLoaded,
    WeightsLoaded,
)
from pytest_ckpt.scripts.lockstep import Lockstep
from pytest_ckpt.scripts.own_work import is_own_work, own_work
from pytest_ckpt.scripts.save_sites import saves_on_an_interrupt
from pytest_ckpt.scripts.snapshots import Snapshot, written
from pytest_ckpt.scripts.spec import Halted, Purpose, RunSpec, Size, Stop, Stopper
from pytest_ckpt.scripts.steps import Steps, is_in_the_loop
from pytest_ckpt.scripts.thin_layers import Layers, ThinLayers
from pytest_ckpt.scripts.thinning import Scales, thin_batches
from pytest_ckpt.scripts.trained import WeightLog
from pytest_ckpt.state.state import State, digests_of
from pytest_ckpt.state.wrappers import sharded_by
from pytest_ckpt.workers.rank import Rank

_SAVING = re.compile(r"(?<!maybe_log)(^|_)save(_|$)")
_CACHING = (
    "datasets.load",
    "datasets.builder",
    "huggingface_hub.file_download",
    "huggingface_hub._snapshot_download",
    "numba.core.caching",
)
_MOST_PASSES = 20
_EXIT = patch("os:_exit", "A script may end by it, so as not to wait for the threads of its data.")
_LOGGING = patch("logging:Logger.handle", "What a library says while it saves belongs in the report.")
_FETCHING = patch(
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
    "A restart may load batches only to skip them.",
)
_LOADS = [
    patch(target, "A restart may catch the error of its load, and begin again.")
    for target in ("torch:load", "torch.nn:Module.load_state_dict")
]
_RANDOM_LOADS = [
    patch(
        f"{module}:set_rng_state", "A state may be loaded rightly, and differ by the next step all the same."
    )
    for module in ("torch", "torch.random", "torch.cuda", "torch.cuda.random")
]
_DESCENDING = patch("torch.autograd:backward", "A run that climbs its loss gets worse scores.")


def is_saving(stack: Iterable[tuple[FrameType, int]]) -> bool:
    return any(_SAVING.search(frame.f_code.co_name) for frame, _ in stack)


def _is_filling_a_cache() -> bool:
    """These libraries keep order in theirs by locks and renames, wherever those lie."""
    return any(frame.f_globals.get("__name__") in _CACHING for frame, _ in traceback.walk_stack(None))


class Watcher:
    """Turns what the hooks see into events, and carries out what the run's spec asks for."""

    def __init__(self, spec: RunSpec, rank: Rank) -> None:
        self._spec, self._rank, self._pid = spec, rank, os.getpid()
        self._steps = Steps(self)
        self._loading = ExitStack()
        self._notes, self._views = set[str](), set[str]()
        self._has_stepped, self._has_written = False, True
        self._saves_in_the_background = self._has_another_thread = False
        self._held_at: set[tuple[int, bool]] = set()
        self._weights = WeightLog(spec.sandbox.records, rank) if spec.keeps_weights else None
        self._stopper = Stopper(spec, rank.placement.world_size) if spec.most_steps is None else None
        self._last_snapshot: Snapshot = {}
        self._lockstep = Lockstep(spec.sandbox.meetings, rank)
        self._disruptor = Disruptor(spec.experiment.disruption, spec.sandbox.root, rank.index, rank.emit)
        self._handles, self._fetched = Handles(()), Discarded(0, "")

    def install(self) -> None:
        """For the rest of this process."""
        spec, experiment = self._spec, self._spec.experiment
        self._steps.install()
        _LOGGING.around(self._overhear)
        _EXIT.around(self._exit)
        _FETCHING.around(self._notice_batch)
        for row in _LOADS if spec.role is Purpose.RESTART else ():
            row.around(self._notice_load)
        for row in _RANDOM_LOADS if spec.role is Purpose.RESTART else ():
            row.around(self._notice_random_state)
        if experiment.worsens_after is not None:
            _DESCENDING.around(self._climb)
        self._rank.until_exit.callback(self._finish)  # After the watch has seen the background work end.
        self._watch = Watch(self._rank, self._on_operation)
        self._loading.enter_context(listening_to_loaders(self._rank.emit))
        give_entropy(1000 * spec.entropy + self._rank.index, self._rank.emit)
        if experiment.traces_chance:
            ChanceTracer(self._rank.emit, lambda: self._steps.count).install()

    def lighten(self) -> None:
        """On a CPU, have a reference find out what is too heavy, and thin that."""
        spec, steps, scales = self._spec, self._steps, Scales(self._give_up, lambda: self._steps.count)
        if spec.batches is Size.THIN:
            thin_batches(self._rank.emit, spec.unit, spec.thins_evaluations)
        elif spec.batches is Size.UNWEIGHED and self._stopper:
            scales.weigh_batches()
        if spec.layers is Size.THIN:
            self._rank.emit(ThinLayers())
            self.note(f"{ThinLayers.what}, as whole ones are slow on a CPU")
            Layers(steps.is_in_a_pass, lambda _: True).install()
        elif spec.layers is Size.UNWEIGHED and self._stopper:
            Layers(steps.is_in_a_pass, scales.weigh_product).install()

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._rank.emit(Note(text))

    def upload(self, destination: str, sources: Sequence[str], **patterns: Any) -> None:
        self.note(f"nothing was sent to {destination}")
        for source in map(os.path.realpath, sources):
            self._rank.emit(FileOperation("copy a folder to", destination, users_line(), source, **patterns))

    def await_the_end(self, step: int) -> None:
        if self._stopper:
            self._stopper.known_end = max(step, self._stopper.known_end)

    def could_insist(self) -> None:
        if self._stopper:
            self._stopper.could_insist = self._spec.insists is not False

    def _refuse_own_ranks(self) -> NoReturn:
        self._rank.emit(OwnRanks(self._spec.command.own_ranks_at or users_line()))
        raise SystemExit("pytest-ckpt cannot watch ranks that the script starts itself")

    def _give_up(self, why: Stop) -> None:
        if not self._is_a_fork:
            self._rank.emit(Halted(why))
            self._rank.give_up()

    def blame_the_save(self) -> None:
        if self._steps.count:
            self._rank.stage("save")

    def on_call(self) -> None:
        # The script or Numba may have asked for more threads, which wait for each other on a busy core.
        if torch.get_num_threads() > 1:
            torch.set_num_threads(1)
        if self._is_a_fork:
            return
        if self._fetched.batches and torch.is_grad_enabled():
            self._rank.emit(self._fetched)
        self._fetched = Discarded(0, "")
        if self._stopper and self._stopper.is_overdue():
            self._give_up(Stop.TOO_LONG)

    def on_load(self, module: nn.Module) -> None:
        if self._spec.role is Purpose.RESTART and not (self._steps.count or sharded_by(module)):
            with own_work():
                self._rank.emit(WeightsLoaded(frozenset(digests_of(module).values()), users_line()))

    def on_training(self) -> None:
        """The script has done whatever it does after a step, such as a save."""
        if self._is_a_fork:
            return
        count, has_stepped = self._steps.count, self._has_stepped
        passes = self._steps.passes
        if not count:
            self._watch.before_training()
            self._rank.emit(Passes(passes[0]))
            if passes[0] > 1:
                self._rank.emit(Progress(f"backward pass {passes[0]}, and no step yet"))
        if count and self._spec.experiment.variables and passes[count] > _MOST_PASSES + 4 * passes[0]:
            raise SystemExit("with these values of its variables, the script takes no further step")
        if has_stepped:
            self._watch.before_step()
            self._rank.emit(Signalled(("step", count + 1)))
        if self._has_written or (has_stepped and self._rank.index == 0):
            self._snapshot()
        self._has_stepped = self._has_written = False
        if count == self._spec.most_steps or (has_stepped and self._has_shown_enough()):
            if self._weights and self._saves_in_the_background:  # No further step will show its averages.
                self._record_the_live_state()
            self._watch.before_stop()
            self._rank.stop_early()
        self._disruptor.reach(count + 1, Phase.FORWARD)

    def on_other_thread(self) -> None:
        if not (self._has_another_thread or self._is_a_fork):
            self._has_another_thread = True
            self._rank.emit(OtherThread(users_line()))

    def before_step(self, optimizer: Optimizer, state: State) -> None:
        count, experiment = self._steps.count, self._spec.experiment
        if self._has_written:  # As a save does that comes between the last backward pass and its step.
            self._snapshot()
            self._has_written = False
        for rate in (group.get("lr") for group in getattr(optimizer, "param_groups", ())):
            if isinstance(rate, complex):  # torch's own error for this does not say so.
                self.note(
                    f"the learning rate became the complex number {rate:.3g}, as a schedule's does "
                    "past its end"
                )
        with own_work():
            if (count + 1, False) not in self._held_at:
                self._emit_holdings(count + 1, at_save=False)
                if experiment.variables and count + 1 == experiment.assigns_in_step:
                    self._steps.holdings.assign(experiment.variables)
            if self._weights:
                self._weights.add(count, state, self._steps.trained)
                self._weights.add_copies(count, self._steps.holdings.copies, self._steps.called, in_step=True)
                if experiment.keeps_optimizer and not count:
                    self._weights.add_optimizer(optimizer, state, self._steps.trained)
        self._disruptor.reach(count + 1, Phase.GRADIENTS)

    def after_step(self, step: Step, state: State) -> None:
        # Processes that are no group may share one model, which their parent saves.
        is_apart = self._rank.placement.world_size > 1 and not torch.distributed.is_initialized()
        if self._is_a_fork or (self._spec.command.own_ranks_at and is_apart):
            self._refuse_own_ranks()
        if step.number == 1:
            self._loading.close()
            self._rank.stage("script")
        if self._weights:
            with own_work():
                self._weights.add(step.number, state, self._steps.trained)
        if self._steps.is_shared:  # Its collectives are made in native code, where the watch sees none.
            self._rank.emit(Awaited(("step", step.number)))
        self._watch.after_step()
        self._has_stepped = True
        self._rank.emit(step)
        self._rank.emit(Progress(f"step {step.number} of {self._spec.description}"))
        if (handles := Handles.now(self._catches_interrupts)) != self._handles:
            self._handles = handles
            self._rank.emit(handles)
        with own_work():
            self._lockstep.meet(step.number)
        self._disruptor.reach(step.number, Phase.UPDATED)

    @cached_property
    def _catches_interrupts(self) -> bool:
        with own_work():
            return self._spec.role is Purpose.REFERENCE and saves_on_an_interrupt()

    @property
    def _is_a_fork(self) -> bool:
        """A process that the script has forked keeps the hooks, and must not stop or disrupt the run."""
        return os.getpid() != self._pid

    def _has_shown_enough(self) -> bool:
        if not self._stopper:
            return False
        with own_work():
            if self._rank.index == 0 and (why := self._stopper.decide(self._steps.count)):
                self._rank.emit(Halted(why))
            return self._stopper.is_due(self._steps.count)

    def _overhear(
        self, handle: Callable[..., None], logger: logging.Logger, record: logging.LogRecord
    ) -> None:
        if record.levelno >= logging.WARNING and self._steps.count and is_saving(traceback.walk_stack(None)):
            for event in (Stage("save"), Warned(str(record.msg)), Stage("script")):
                self._rank.emit(event)
        handle(logger, record)

    def _notice_batch(self, fetch: Callable[..., Any], batches: Any) -> Any:
        batch = fetch(batches)
        if not self._steps.count and is_in_the_loop():  # A thread fetches ahead, and discards nothing.
            self._fetched = Discarded(self._fetched.batches + 1, users_line())
        return batch

    def _notice_load(self, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._steps.count or is_own_work() or not (args and is_in_the_loop()):
            return load(*args, **kwargs)
        # A wrapper and the module inside it have the same first weight.
        own = id(next(args[0].parameters(), args[0])) if isinstance(args[0], nn.Module) else args[0]
        subject = str(getattr(own, "name", own))
        try:
            loaded = load(*args, **kwargs)
        except Exception as error:
            if not isinstance(error, FileNotFoundError):
                self._rank.emit(LoadEnded(subject, users_line(), f"{type(error).__name__}: {error}"))
            raise
        self._rank.emit(LoadEnded(subject, users_line()))
        return loaded

    def _notice_random_state(self, load: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        load(*args, **kwargs)
        if not (self._steps.count or self._is_a_fork or is_own_work()) and is_in_the_loop():
            with own_work():
                self._rank.emit(RandomLoaded(random_state(), users_line()))

    def _climb(self, backward: Callable[..., None], loss: Any, /, *args: Any, **kwargs: Any) -> None:
        is_due = self._steps.count >= (self._spec.experiment.worsens_after or 0) and is_in_the_loop()
        backward(_pytree.tree_map(lambda each: -each, loss) if is_due else loss, *args, **kwargs)

    def _exit(self, exit_: Callable[[int], NoReturn], status: int) -> None:
        """It is a clean end, unless it may cut off a save."""
        if status or self._is_a_fork or self._saves_in_the_background or not is_in_the_loop():
            exit_(status)
        self._rank.emit(Returned(None))
        self._rank.until_exit.close()
        self._rank.stop_early()

    def _finish(self) -> None:
        self._steps.notice_a_step_by_hand()
        self._loading.close()
        if self._steps.count:
            self._record_the_live_state()
        elif self._steps.lacks_an_optimizer:
            self._rank.emit(NoOptimizer())
        self._snapshot()

    def _on_operation(self, operation: FileOperation) -> None:
        is_lasting = Path(operation.path).is_relative_to(self._spec.sandbox.root)
        # A DataLoader forks its workers, and a command that was held back is replaced by `true`.
        is_command = operation.verb == "spawn" and operation.path not in ("a fork", "true")
        if is_own_work() or self._is_a_fork or not (is_lasting or is_command):
            return
        self._steps.notice_a_step_by_hand()
        if operation.changes or is_command:
            self._has_written = True
        if _is_filling_a_cache():
            return
        if self._steps.count and operation.changes:
            self._saves_in_the_background |= bool(operation.thread) and not is_log(operation.path)
            if self._spec.every_operation and not is_log(operation.path):
                self._snapshot(operation)
            if operation.verb == "write" and not (is_text(operation.path) or is_log(operation.path)):
                if self._weights:
                    with own_work():
                        self._weights.notice_save(self._steps.count)
                        if operation.path.endswith("/config.json") and not operation.thread:
                            self._weights.add_library_model(self._steps.count, self._steps.trained)
                # The script may have changed the model since the step. A sharded one may be in mid-gather.
                if not (operation.thread or any(map(sharded_by, self._steps.trained.models))):
                    self._record_the_live_state()
        # A command before training, such as `git diff .`, is no save.
        is_on_all = operation.verb == PASS and self._spec.sandbox.work.is_relative_to(operation.path)
        if self._steps.count or not (is_command or is_on_all):
            self._rank.emit(operation)
        if not is_log(operation.path):  # A thread may write one at any time.
            self._disruptor.before(operation, self._steps.count)

    def _record_the_live_state(self) -> None:
        steps = self._steps
        with own_work():
            if self._weights or (steps.count, True) not in self._held_at:
                self._emit_holdings(steps.count, at_save=True)
            if self._weights:
                self._weights.add(steps.count, steps.trained.state(), steps.trained)
                self._weights.add_copies(steps.count, steps.holdings.copies, steps.called, in_step=False)

    def _emit_holdings(self, step: int, at_save: bool) -> None:
        held = self._steps.holdings.read(step, self._steps.trained.tensors(), at_save)
        if (step, at_save) not in self._held_at:
            self._held_at.add((step, at_save))
            self._rank.emit(held)
        for name in self._steps.holdings.views - self._views if self._weights and not at_save else ():
            self._views.add(name)
            for event in live_best(name) if "best" in name.lower() else ():
                self._rank.emit(event)

    def _snapshot(self, operation: FileOperation | None = None) -> None:
        if self._disruptor.has_filled_the_disk:  # The conductor looks at what is left.
            return
        with own_work():
            at = time.monotonic()  # A look that begins later sees no less, however soon it ends.
            snapshot = self._spec.snapshots.take()
            if operation:
                return self._rank.emit(Moment(self._steps.count, at, snapshot, operation))
            new = written(snapshot, self._last_snapshot)
            still_open = (
                frozenset(file.path for file in psutil.Process().open_files()) if new else frozenset()
            )
            self._rank.emit(Moment(self._steps.count, at, snapshot, still_open=still_open))
            self._last_snapshot = snapshot
            if (
                self._stopper
                and self._steps.count
                and any(self._may_hold_weights(snapshot, name) for name in new)
            ):
                self._stopper.notice_save(self._steps.count)

    def _may_hold_weights(self, snapshot: Snapshot, name: str) -> bool:
        """By its size alone, which is enough to tell when to stop. The checks read the file."""
        trained = self._steps.trained
        least = sum(tensor.numel() for tensor in trained.tensors().values() if tensor.requires_grad)
        has_no_tensors = is_text(name) or is_log(name) or name.endswith(".json")
        return (
            not has_no_tensors
            and getattr(snapshot[name], "size", 0) >= least / self._rank.placement.world_size
        )
