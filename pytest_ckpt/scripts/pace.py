"""What the first attempt shows of a script's loop, by which later runs are shortened."""

import argparse
import dataclasses
import itertools
import json
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any, Self, cast

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import data

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.events import Launch
from pytest_ckpt.recording.position import running_loops
from pytest_ckpt.recording.variables import is_users_file, loop_counters, places, users_files
from pytest_ckpt.scripts.imports import is_framework
from pytest_ckpt.scripts.loaders import LOADERS, batch_size_of, drops_last, has_a_length, shuffles
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.scripts.roles import UNIT, roles_of
from pytest_ckpt.scripts.short_fit import FITS, saved_epoch
from pytest_ckpt.scripts.stages import ends_in
from pytest_ckpt.state.containers import without_its_ways

_NEXT_BATCH = patch("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", "It counts a step's batches.")
_MEASURED_STEPS = 6
_INTERVAL = re.compile(
    r"(save|saving|ckpt|checkpoint|snapshot|eval|val)\w*?(step|iter|epoch|every|freq|interval|period)"
    r"|^(max|num|total|n|train)_\w*(step|iter|epoch)|^epochs$|_per_(epoch|iter|round)$|^epoch_\w*(steps|len|size)|per_tick$",
    re.IGNORECASE,
)
_WHEN = re.compile(r"epoch|step|iter|start|begin|after", re.IGNORECASE)

ENDLESS = 10**9
"""No run comes to the end of so many steps: such an interval is switched off, and such a sampler a stream."""

Counters = tuple[str, ...]
"""The variables that an interval is counted in. There are none for the length of an evaluation."""


@dataclass
class Pace:
    """What a step of the script takes, as its first attempt has shown.

    It takes `batches` of a loader and `seconds` of a core, and moves each counter by one of the `strides`.
    It was seen in so many `steps`. The other numbers are `constants`, and the user's code is in the `files`.
    By file, `stack` has the lines from which the step is called, less those of frameworks. `libraries` are
    the installed packages among them. Its dataset has `samples`, and is drawn from by `batch_size`.
    A loader that `drops_last` gives no short batch, and one that `shuffles` is no evaluation's.
    `companions` has the length of each other dataset that a step draws from. If the loop `is_a_fit` of
    Lightning, it has a `saved_epoch`. `roles` has a further name for each count whose own says nothing,
    and `rounds` the end of each inner loop around the step, by its counter.
    """

    batches: int = 1
    seconds: float = 0.0
    steps: int = 0
    strides: dict[str, int] = field(default_factory=dict)
    stack: dict[str, list[int]] = field(default_factory=dict)
    libraries: list[str] = field(default_factory=list)
    samples: int = 0
    batch_size: int = 0
    drops_last: bool = False
    shuffles: bool = False
    is_a_stream: bool = False
    companions: list[int] = field(default_factory=list)
    saved_epoch: int = 0
    is_a_fit: bool = False
    constants: dict[str, int] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    roles: dict[str, str] = field(default_factory=dict)
    rounds: dict[str, int] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls(**json.loads(file.read_text() or "{}")) if file.exists() else cls()

    def stride_of(self, counters: Counters) -> int:
        return max(self.strides.get(counter, 0) for counter in counters)

    def stand_still(self, counters: Counters) -> bool:
        """Whether they were seen and did not move, as the count of an outer loop does not."""
        return self.steps > 1 and {self.strides.get(counter) for counter in counters} == {0}


def count_in(value: object) -> int:
    """A positive whole number, which a config may spell as `5e3`, or else 0."""
    is_number = issubclass(type(value), int | float | numpy.integer) and type(value) is not bool
    number = float(cast(float, value)) if is_number else 0.0
    return int(cast(float, value)) if number > 0 and number.is_integer() else 0


@dataclass(frozen=True)
class Options:
    """The script's settings that look as if they say when it saves or ends, with their values."""

    values: Mapping[str, int]


def options_to_lower(launch: Launch) -> list[str]:
    """The script's own names for them, each with its value. This is advice, and no verdict rests on it."""
    values = {name: value for event in launch.events(Options) for name, value in event.values.items()}
    return [f"{name} (now {value})" for name, value in values.items()]


class Meter:
    """Emits the script's `Options` at its first step, and writes its `Pace` to `file`.

    Of several optimizers, the steps of the first are counted.
    """

    def __init__(self, file: Path | None, emit: Callable[[object], None]) -> None:
        self._file, self._emit = file, emit
        self._optimizer: int | None = None
        self._batches, self._times = [0], list[float]()
        self._counts: dict[tuple[str, str], list[int]] = {}
        """Each counter's values, by its name and its place."""
        self._sizes: dict[object, tuple[int, int, bool]] = {}
        """By a dataset's `id`, its length, the size of its batches, and whether a short one is dropped.

        A copy of a dataset finds them by its type and its length.
        """
        self._dataset: object = None
        self._shuffled: set[int] = set()
        """The length of each dataset that a loader shuffles."""
        self._drawn: list[tuple[int, int, bool]] = []
        """The sizes of each dataset that the second step has drawn from."""
        self._saved_epoch = 0
        self._ends_of_a_fit: dict[str, int] = {}

    def install(self) -> None:
        if self._file:
            _NEXT_BATCH.around(self._notice_batch)
            for loader in LOADERS:
                loader.with_arguments(self._notice_loader)
            for fit in FITS:
                fit.around(self._notice_fit)
        register_optimizer_step_post_hook(self._after_step)

    def _notice_loader(self, given: dict[str, Any]) -> None:
        if size := batch_size_of(given):
            dataset = given["dataset"]
            self._sizes[id(dataset)] = sizes = len(dataset), size, drops_last(given)
            self._sizes.setdefault((type(dataset), len(dataset)), sizes)
            self._shuffled.update([len(dataset)] if shuffles(given) else [])

    def _sizes_of(self, dataset: Any) -> tuple[int, int, bool]:
        key = type(dataset), has_a_length(dataset) and len(dataset)
        return self._sizes.get(id(dataset)) or self._sizes.get(key, (0, 0, False))

    def _notice_fit(self, start: Callable[[Any], None], fit: Any) -> None:
        start(fit)
        self._saved_epoch = saved_epoch(fit.trainer)
        self._ends_of_a_fit = {"epochs": count_in(fit.max_epochs), "steps": count_in(fit.trainer.max_steps)}

    def _notice_batch(self, next_batch: Callable[..., Any], iterator: Any) -> Any:
        batch = next_batch(iterator)
        self._batches[-1] += 1
        if self._optimizer is None:
            self._dataset = iterator._dataset
        elif len(self._times) == 1 and torch.is_grad_enabled():
            self._drawn.append(self._sizes_of(iterator._dataset))
        return batch

    def _after_step(self, optimizer: object, *_: object) -> None:
        if self._optimizer is None:
            self._optimizer = id(optimizer)
            with own_work():
                self._emit(Options(_options()))
        if self._file and id(optimizer) == self._optimizer and len(self._batches) <= _MEASURED_STEPS:
            for place in (
                place for place in (*places(), *loop_counters()) if _may_count(place.key, place.value)
            ):
                self._counts.setdefault((str(place.key), place.key_in_run), []).append(int(place.value))
            self._times.append(time.process_time())
            with own_work():
                self._file.write_text(json.dumps(vars(self._pace())))
            self._batches.append(0)

    @cached_property
    def _files(self) -> list[str]:
        return users_files()

    def _pace(self) -> Pace:
        # The first step may have fetched ahead, and an evaluation may come between any two.
        batches = statistics.median_low([*filter(None, self._batches[1:])] or self._batches[:1])
        pace = Pace(batches or 1, min(_moves(self._times), default=0.0), len(self._times))
        sizes = self._sizes_of(self._dataset)
        # Of several loaders, the first is the one whose end ends the epoch.
        pace.samples, pace.batch_size, pace.drops_last = self._drawn[0] if sizes in self._drawn else sizes
        pace.companions = sorted({length for length, _, _ in self._drawn} - {0, pace.samples})
        pace.shuffles = pace.samples in self._shuffled
        pace.is_a_stream = isinstance(self._dataset, data.IterableDataset)
        for (name, _), values in self._counts.items():
            pace.strides[name] = max(statistics.median_high(_moves(values) or [0]), pace.strides.get(name, 0))
            pace.constants |= {name: values[0]} if len(set(values)) == 1 else {}
        _name_the_counts(pace)
        if self._ends_of_a_fit:  # Its counts are no variables of the user's.
            pace.is_a_fit = True
            pace.strides = {"epoch": 0, "current_epoch": 0, "global_step": 1} | pace.strides
            pace.constants = self._ends_of_a_fit | pace.constants
        pace.files, pace.saved_epoch = self._files, self._saved_epoch
        for frame in _frames_of_the_loop():
            pace.stack.setdefault(frame.f_code.co_filename, []).append(frame.f_lineno)
            if not is_users_file(frame.f_code.co_filename):
                pace.libraries.append(_package_of(frame))
        return pace


def _name_the_counts(pace: Pace) -> None:
    """Their ends too, which may be settings of any name or plain numbers."""
    loops = list(running_loops())
    pace.roles = roles_of(loops, pace.strides) if pace.steps > 1 else {}
    pace.rounds = {counter: end for counter, end in loops[1:] if end and pace.strides.get(counter)}
    for name, role in pace.roles.items():
        pace.strides[role] = pace.strides[name]
        pace.constants |= {role: pace.constants[name]} if name in pace.constants else {}
    for counter, end in loops:
        unit = UNIT.search(pace.roles.get(counter, counter))
        if unit and end and (unit[0] == "epoch" or counter == loops[0].counter):
            is_in_steps = unit[0] != "epoch"
            if not ends_in(pace.constants)[is_in_steps]:
                pace.constants["steps" if is_in_steps else "epochs"] = end


def _may_count(name: object, value: object) -> bool:
    """A parser may give a number of epochs or steps as a float."""
    return type(value) is int or (
        type(value) is float and count_in(value) > 1 and bool(_WHEN.search(str(name)))
    )


def _moves(values: Sequence[Any]) -> list[Any]:
    return [later - earlier for earlier, later in itertools.pairwise(values)]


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
            elif depth and issubclass(type(value), argparse.Namespace):
                look(vars(value), "--", 0)
            elif depth and dataclasses.is_dataclass(type(value)):
                look(getattr(value, "__dict__", {}), "", depth - 1)
            elif depth and issubclass(type(value), dict):
                look(without_its_ways(value), "", depth - 1)

    for frame in _frames_of_the_loop():
        look(frame.f_globals | frame.f_locals | getattr(frame.f_locals.get("self"), "__dict__", {}), "", 2)
    # A Namespace does not say how its options are spelt, but the command does.
    spellings = {mark for word in sys.argv for mark in re.findall(r"^--[a-z]+([-_])", word)}
    mark = "-" if spellings == {"-"} else "_"
    return {
        name.replace("_", mark) if name.startswith("--") else name: value
        for name, value in found.items()
        if f"--{name}" not in found
    }
