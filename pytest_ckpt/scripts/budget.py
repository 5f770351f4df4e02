"""Shorten a long run, so that within its budget of steps it ends an epoch and saves several times.

The first attempt measures the script's pace. Later ones get short epochs, short fits and lower intervals.
"""

import argparse
import dataclasses
import itertools
import json
import re
import statistics
import sys
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import data

from pytest_ckpt.compat.lightning_cpu import NEW_TRAINERS
from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.events import Launch, Note
from pytest_ckpt.recording.variables import is_users_file, loop_counters, places
from pytest_ckpt.scripts.imports import is_framework
from pytest_ckpt.scripts.loops import Loops, Pace, count_in
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.scripts.short_epochs import LOADERS, ShortEpochs, batch_size_of
from pytest_ckpt.scripts.short_fit import ShortFit, accumulation_in
from pytest_ckpt.scripts.spec import epoch_within

_NEXT_BATCH = patch("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", "It counts a step's batches.")
_TRAINING_ARGUMENTS = patch(
    "transformers.training_args:TrainingArguments.__post_init__", "A long run has to end and save early."
)
_SCALER = patch("torch.amp:GradScaler.__init__", "Steps that it skips would use up the budget.")

_HIGH_SCALE = 1024
_WORKERS = 2
_MEASURED_STEPS = 6
_INTERVAL = re.compile(
    r"(save|saving|ckpt|checkpoint|snapshot|eval|val)\w*?(step|iter|epoch|every|freq|interval|period)"
    r"|^(max|num|total|n|train)_\w*(step|iter|epoch)|^epochs$|_per_epoch$|^epoch_\w*(steps|len)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Shortened:
    """The run was made shorter than its command asks for."""

    what: str
    is_of_data: bool = False


@dataclass(frozen=True)
class Options:
    """The script's settings that look as if they say when it saves or ends, with their values."""

    values: Mapping[str, int]


def options_to_lower(launch: Launch) -> list[str]:
    """The script's own names for them, each with its value. This is advice, and no verdict rests on it."""
    values = {name: value for event in launch.events(Options) for name, value in event.values.items()}
    return [f"{name} (now {value})" for name, value in values.items()]


def measure_steps(file: Path | None, emit: Callable[[object], None]) -> None:
    """Emit the script's `Options` at its first step, and write its `Pace` to `file`.

    Of several optimizers, the steps of the first are counted.
    """
    batches, counts, optimizers = [0], dict[tuple[str, str], list[int]](), list[int]()
    times: list[float] = []
    sizes, datasets = dict[int, tuple[int, int]](), list[object]([None])

    def notice_loader(given: dict[str, Any]) -> None:
        if size := batch_size_of(given):
            sizes[id(given["dataset"])] = len(given["dataset"]), size

    def count(next_batch: Callable[..., Any], iterator: Any) -> Any:
        batch = next_batch(iterator)
        batches[-1] += 1
        if not optimizers:
            datasets[0] = iterator._dataset
        return batch

    def after_step(optimizer: object, *_: object) -> None:
        if not optimizers:
            optimizers.append(id(optimizer))
            emit(Options(_options()))
        if file and id(optimizer) in optimizers and len(batches) <= _MEASURED_STEPS:
            for place in (place for place in (*places(), *loop_counters()) if type(place.value) is int):
                counts.setdefault((str(place.key), place.key_in_run), []).append(place.value)
            times.append(time.process_time())
            pace = _pace_of(batches, counts)
            pace.samples, pace.batch_size = sizes.get(id(datasets[0]), (0, 0))
            pace.is_a_stream = isinstance(datasets[0], data.IterableDataset)
            pace.seconds = min((later - earlier for earlier, later in itertools.pairwise(times)), default=0.0)
            with own_work():
                file.write_text(json.dumps(vars(pace)))
            batches.append(0)

    if file:
        _NEXT_BATCH.around(count)
        for loader in LOADERS:
            loader.with_arguments(notice_loader)
    register_optimizer_step_post_hook(after_step)


def _pace_of(batches: Sequence[int], counts: Mapping[tuple[str, str], Sequence[int]]) -> Pace:
    """From the batches of each step so far, and each counter's values, by its name and its place."""
    # The first step may have fetched ahead, and an evaluation may come between any two.
    pace = Pace(statistics.median_low([*filter(None, batches[1:])] or batches[:1]) or 1)
    for (name, _), values in counts.items():
        moves = [later - earlier for earlier, later in itertools.pairwise(values)]
        pace.strides[name] = max(statistics.median_high(moves or [0]), pace.strides.get(name, 0))
    for frame in _frames_of_the_loop():
        pace.stack.setdefault(frame.f_code.co_filename, []).append(frame.f_lineno)
        if not is_users_file(frame.f_code.co_filename):
            pace.libraries.append(_package_of(frame))
    return pace


def _frames_of_the_loop() -> Iterator[FrameType]:
    """The user's, and those of a library that has a training loop of its own."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users_file(frame.f_code.co_filename) or not is_framework(_package_of(frame)):
            yield frame


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _options() -> dict[str, int]:
    found: dict[str, int] = {}

    def look(values: Mapping[Any, Any], prefix: str, depth: int) -> None:
        for name, value in list(values.items())[:500]:
            if count_in(value) > 2 and _INTERVAL.search(str(name)):
                found.setdefault(f"{prefix}{name}", count_in(value))
            elif depth and isinstance(value, argparse.Namespace):
                look(vars(value), "--", 0)
            elif depth and dataclasses.is_dataclass(value) and not isinstance(value, type):
                look(getattr(value, "__dict__", {}), "", depth - 1)
            elif depth and type(value) in (dict, OrderedDict):
                look(value, "", depth - 1)

    for frame in _frames_of_the_loop():
        look(frame.f_globals | frame.f_locals | getattr(frame.f_locals.get("self"), "__dict__", {}), "", 2)
    return {name: value for name, value in found.items() if f"--{name}" not in found}


def limit_workers(note: Callable[[str], None], forks: bool) -> None:
    """Those of a node would take minutes to start and fill the memory. A stream may be split among them.

    A program sets the start method `spawn` for CUDA's sake, and each short epoch would then import torch
    anew. So a run without CUDA `forks` them, unless the loader names a method itself.
    """

    def limit(given: dict[str, Any]) -> None:
        asked = given.get("num_workers") or 0
        if asked > _WORKERS and not isinstance(given["dataset"], data.IterableDataset):
            given["num_workers"] = _WORKERS
            note(f"{_WORKERS} workers stood for a loader's {asked}")
        if asked and forks:
            given["multiprocessing_context"] = given.get("multiprocessing_context") or "fork"

    for loader in LOADERS:
        loader.with_arguments(limit)


class Budget:
    """A run of about `steps` optimizer steps."""

    def __init__(
        self, steps: int, ranks: int, pace: Pace, emit: Callable[[object], None], ends_loops: bool = False
    ) -> None:
        self._steps, self._pace, self._emit, self._ends_loops = steps, pace, emit, ends_loops
        self._epoch, self._interval = epoch_within(steps), max(steps // 6, 1)
        self._epochs = ShortEpochs(self._epoch, ranks, pace, partial(self._say, is_of_data=True))
        self._loops = Loops(steps, self._interval, pace, ends_loops, self._say, emit)
        self._said: set[str] = set()

    def install(
        self, bytecode: Path, cuts_data: bool = True, ends_at: Callable[[int], None] = lambda _: None
    ) -> None:
        """For the rest of this process. `bytecode` is the folder of `keep_bytecode`.

        `ends_at` hears of a step at which the run is known to end by itself.
        """
        self._loops.install(bytecode)
        if cuts_data:
            self._epochs.install()
            self._loops.length = self._epochs.length
        if self._pace.is_a_stream:
            self._emit(Note("a stream is not cut, so the run may have reached no end of an epoch"))
        _SCALER.with_arguments(self._lower_the_scale)
        _TRAINING_ARGUMENTS.around(self._shorten_trainer)
        for trainer in NEW_TRAINERS:
            trainer.with_arguments(self._notice_accumulation)
        ShortFit(self._steps, self._epoch, self._interval, self._ends_loops, self._say, ends_at).install()

    def _say(self, what: str, is_of_data: bool = False) -> None:
        if what not in self._said:
            self._said.add(what)
            self._emit(Shortened(what, is_of_data))
            self._emit(Note(f"{what} (see --ckpt-steps)"))

    def _lower_the_scale(self, given: dict[str, Any]) -> None:
        """A low one may come from a checkpoint."""
        if given.get("enabled", True) and given.get("init_scale", _HIGH_SCALE) >= _HIGH_SCALE:
            given["init_scale"] = 1.0
            self._emit(Note("the loss scale began at 1, as a high one skips steps"))

    def _notice_accumulation(self, given: dict[str, Any]) -> None:
        self._epochs.accumulation = accumulation_in(given)

    def _shorten_trainer(self, validate: Callable[[Any], None], arguments: Any) -> None:
        self._epochs.accumulation = max(arguments.gradient_accumulation_steps, 1)
        if not 0 < arguments.max_steps <= self._steps:
            arguments.max_steps = self._steps
        # Both alike, as `load_best_model_at_end` demands.
        arguments.save_steps = arguments.eval_steps = self._interval
        arguments.eval_delay = 0
        by_steps = getattr(arguments.save_strategy, "value", arguments.save_strategy) == "steps"
        self._say(
            f"Trainer got max_steps={arguments.max_steps}" + f" and save_steps={self._interval}" * by_steps
        )
        validate(arguments)
