"""Cut each epoch to a few steps.

It is the dataset that is cut, and not the loop over it. So samplers, schedules and the script's arithmetic
all see the same short epoch, and a restart that skips some batches of it skips the right ones.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch.utils import data

from pytest_ckpt.scripts.events import EvaluationCut
from pytest_ckpt.scripts.loaders import (
    LOADERS,
    batch_size_of,
    draws_of,
    drops_last,
    has_a_length,
    keeps_a_position,
    shuffles,
)
from pytest_ckpt.scripts.pace import ENDLESS, Pace, count_in

_MOST_AHEAD = 200_000
_CUT = "_pytest_ckpt_length"


class ShortEpochs:
    """Of `steps` optimizer steps on each of the `ranks`."""

    def __init__(self, steps: int, ranks: int, pace: Pace, say: Callable[[str], None]) -> None:
        self._steps, self._ranks, self._pace, self._say = steps, ranks, pace, say
        self.accumulation = pace.batches
        self.real_accumulation = 0
        """What the command asks for, if that has been lowered."""
        self._lengths: dict[int, tuple[object, int]] = {}
        """By `id`, each dataset or sampler that has been seen, and the length that it was given."""
        self._whole: dict[int, int] = {}
        """By `id`, the length that each cut sampler had."""
        self._last_sizes: dict[int, int] = {}
        """By `id`, the size of the short batch with which a sampler's epoch ends."""
        self._shuffled = 0
        """The samples of the first loader that shuffles, which is taken for the training's."""
        self._first_cut, self._has_left_nothing = "", False
        self._adapted: set[tuple[type, str]] = set()

    def install(self, cuts_evaluations: bool, emit: Callable[[object], None]) -> None:
        def cut(given: dict[str, Any]) -> None:
            if not self._is_of_an_evaluation(given):
                self._cut_loader(given)
            elif cuts_evaluations:
                whole = len(given["dataset"])
                self._cut_loader(given)
                if len(given["dataset"]) < whole:
                    emit(EvaluationCut())

        for loader in LOADERS:
            loader.with_arguments(cut)

    def _is_of_an_evaluation(self, given: dict[str, Any]) -> bool:
        """It may have the training's samples, unshuffled, as the bank of a nearest-neighbour test does."""
        size, pace = batch_size_of(given), self._pace
        if not (size and pace.samples):
            return False
        if skipped := pace.samples - len(given["dataset"]):
            return not (self._is_the_rest(skipped, size) or len(given["dataset"]) in pace.companions)
        return pace.shuffles and not shuffles(given)

    def _is_the_rest(self, skipped: int, size: int) -> bool:
        """Whether a restart has made the dataset of what is left of the epoch."""
        epoch = self._samples_of(self._pace.samples, size)
        is_alike = size == self._pace.batch_size and skipped % size == 0
        return is_alike and 0 < skipped <= epoch < self._pace.samples - skipped

    def length(self, dataset: Any) -> int:
        """The script's own `len`, by which it may count an epoch's steps before it has made a loader."""
        is_a_dataset = isinstance(dataset, data.Dataset) or type(dataset).__module__.startswith("datasets.")
        return int(self.samples(len(dataset))) if is_a_dataset else len(dataset)

    def samples(self, size: Any) -> Any:
        """The size of the cut dataset for that of the whole one, which a config may give too."""
        return self._in_units_of(size, 1)

    def epoch(self, length: Any) -> Any:
        """The batches or steps of a cut epoch for those of a whole one."""
        batch = (self._pace.batch_size or 1) * self._ranks
        return self._in_units_of(length, batch, batch * self.accumulation)

    def _in_units_of(self, value: Any, *units: int) -> Any:
        whole = self._pace.samples
        cut = self._samples_of(whole, self._pace.batch_size or 1)
        ways = itertools.product(units, (math.floor, math.ceil)) if cut < whole else ()
        shorter = {rounded(whole / unit): rounded(cut / unit) for unit, rounded in ways}
        # One that the script has taken from the cut loader is right as it is.
        if not shorter.get(count := count_in(value)) or count in shorter.values():
            return value
        self._tell_of_a_cut(whole, cut)
        return type(value)(shorter[count])

    @property
    def _batches(self) -> int:
        return self._steps * self.accumulation * self._ranks

    def _samples_of(self, whole: int, size: int) -> int:
        """An epoch that ends in a short batch, or between two accumulated ones, has to go on doing so."""
        step = self.accumulation * self._ranks * size
        odd = whole % step
        if not odd and self.real_accumulation and whole % (self.real_accumulation * self._ranks * size):
            odd = self._ranks * size
        if self.accumulation > 1:
            return (self._steps - bool(odd)) * step + odd
        if not odd or whole != self._pace.samples or self._pace.drops_last:
            return self._steps * step
        # On the real number of ranks none may get a lone sample, which batch norm refuses.
        return (self._steps - 1) * step + min(max(odd, 2 * self._ranks), step)

    def _cut_loader(self, given: dict[str, Any]) -> None:
        dataset, (batcher, sampler, size) = given["dataset"], draws_of(given)
        if not has_a_length(dataset):
            return
        if batcher is not None and not isinstance(batcher, data.BatchSampler):
            self._cut_sampler(batcher, self._batches, self._pace.batch_size)
        elif batcher is not given.get("batch_sampler") and id(dataset) in self._lengths:
            return  # Accelerate has wrapped those of an earlier loader.
        elif batch_size_of(given):
            self._cut_dataset(given, sampler, size)
        else:
            is_a_ranks = getattr(sampler, "num_replicas", 1) > 1
            samples = self._batches if sampler is batcher else self._samples_of(self._pace.samples, size)
            self._cut_sampler(sampler, samples // self._ranks if is_a_ranks else samples)

    def _cut_dataset(self, given: dict[str, Any], sampler: Any, size: int) -> None:
        if len(given["dataset"]) == self._pace.samples:  # Another loader may go through it first.
            size = self._pace.batch_size
        dataset, epoch = given["dataset"], self._samples_of(self._pace.samples, size)
        samples, skipped = self._samples_of(len(dataset), size), self._pace.samples - len(dataset)
        if self._is_the_rest(skipped, size):
            samples = epoch - skipped
            if not samples and self._has_left_nothing and id(dataset) not in self._lengths:
                raise RuntimeError("the script's loader spans all of its run, and cannot be cut")
            self._has_left_nothing |= not samples
        elif self._ends_apart(given, size):
            samples += self.accumulation * self._ranks * size
        elif self._shuffled and skipped and size != self._pace.batch_size:
            # An evaluation in large batches would take longer than its epoch.
            samples = min(samples, max(self._shuffled, 2 * self.accumulation * self._ranks * size))
        elif shuffles(given):
            self._shuffled = self._shuffled or samples
        if id(dataset) not in self._lengths and len(dataset) > samples:
            self._tell_of_a_cut(len(dataset), samples)
            if isinstance(dataset, list | tuple | range | torch.Tensor | numpy.ndarray):
                given["dataset"] = dataset = dataset[:samples]
                for name in vars(sampler).keys() & {"data_source", "dataset"} if sampler else ():
                    setattr(sampler, name, dataset)
            else:
                self._limit(dataset, samples)
        self._lengths.setdefault(id(dataset), (dataset, len(dataset)))
        if isinstance(sampler, data.DistributedSampler):  # It has counted the samples already.
            rounded = math.floor if sampler.drop_last else math.ceil
            sampler.num_samples = min(sampler.num_samples, rounded(len(dataset) / sampler.num_replicas))
            sampler.total_size = sampler.num_samples * sampler.num_replicas

    def _ends_apart(self, given: dict[str, Any], size: int) -> bool:
        """A second loader of the training that does not end along with the first must not begin to."""

        def batches(samples: int, size: int, drops: bool) -> int:
            return max((math.floor if drops else math.ceil)(samples / size / self._ranks), 1)

        pace, whole = self._pace, len(given["dataset"])
        if whole not in pace.companions or not pace.samples:
            return False
        first = batches(pace.samples, pace.batch_size, pace.drops_last)
        return first % batches(whole, size, drops_last(given)) > 0

    def _tell_of_a_cut(self, whole: int, samples: int) -> None:
        cut = f"a dataset of {whole:,} samples was cut to {samples}"
        self._first_cut = self._first_cut or cut
        self._say(cut if cut == self._first_cut else "further datasets were cut too")

    def _cut_sampler(self, sampler: Any, length: int, size: int = 1) -> None:
        """Each of its draws is `size` samples.

        One that starts at a saved position is left, unless its length shows how many draws it skips.
        """
        if isinstance(sampler, list | tuple | range | torch.Tensor) or not has_a_length(sampler):
            return
        skipped = math.ceil(self._pace.samples / size) - len(sampler) if self._pace.samples else 0
        if 0 < skipped <= length:
            length -= skipped
            if size > 1 and (short := self._samples_of(self._pace.samples, size) // self._ranks % size):
                self._last_sizes[id(sampler)] = short
        elif keeps_a_position(sampler):
            return
        if length < len(sampler) < ENDLESS:
            self._say(f"an epoch of {len(sampler):,} draws was cut to {length}")
            self._whole.setdefault(id(sampler), len(sampler))
            self._limit(sampler, length)
            self._adapt(type(sampler), "__iter__", self._first_draws)

    def _first_draws(self, sampler: object, draws: Iterable[Any], count: int) -> Iterator[Any]:
        """A sampler that goes on far beyond its whole length is a stream, whose end a loop never expects."""
        rest, whole = iter(draws), self._whole.get(id(sampler), count)
        short = self._last_sizes.get(id(sampler))
        for number, draw in enumerate(itertools.islice(rest, count), 1):
            yield draw[:short] if short and number == count else draw
        ahead = list(itertools.islice(rest, 2 * whole if whole <= _MOST_AHEAD else 0))
        if len(ahead) == 2 * whole:
            yield from itertools.chain(ahead, rest)

    def _limit(self, owner: object, length: int) -> None:
        self._lengths[id(owner)] = owner, length
        if isinstance(owner, data.Dataset):  # A copy of it, as in a pool of processes, has to be short too.
            vars(owner)[_CUT] = length
        self._adapt(type(owner), "__len__", lambda _, whole, cut: min(whole, cut))

    def _adapt(self, kind: type, name: str, limit: Callable[[object, Any, int], Any]) -> None:
        """Python looks for such a method on the class, so an instance cannot have its own."""
        if (kind, name) in self._adapted:
            return
        self._adapted.add((kind, name))
        method = getattr(kind, name)

        def limited(owner: object) -> Any:
            _, cut = self._lengths.get(id(owner)) or (owner, getattr(owner, "__dict__", {}).get(_CUT))
            return method(owner) if cut is None else limit(owner, method(owner), cut)

        setattr(kind, name, limited)
