"""What the arguments of a `DataLoader` say of its epoch, and the limit on its workers."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch.utils import data

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.scripts.events import PersistentWorkers

LOADERS = [
    patch(target, "A loader gets few workers and a short dataset.")
    for target in (
        "torch.utils.data.dataloader:DataLoader.__init__",
        "torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader.__init__",
    )
]
_POSITION = re.compile(r"state_dict|start|offset|consumed|skip|resum|posit|cursor")
_WORKERS = 2


def limit_workers(note: Callable[[str], None], emit: Callable[[object], None], forks: bool) -> None:
    """Those of a node would take minutes to start and fill the memory. A stream may be split among them.

    A program sets the start method `spawn` for CUDA's sake, and each short epoch would then import torch
    anew. So a run without CUDA `forks` them, unless the loader names a method itself.
    """

    def limit(given: dict[str, Any]) -> None:
        asked = given.get("num_workers") or 0
        if asked > _WORKERS and not isinstance(given["dataset"], data.IterableDataset):
            given["num_workers"] = _WORKERS
            note(f"{_WORKERS} workers stood for a loader's {asked}")
        if given.get("persistent_workers") and shuffles(given):
            emit(PersistentWorkers(users_line()))
        if asked and forks:
            given["multiprocessing_context"] = given.get("multiprocessing_context") or "fork"

    for loader in LOADERS:
        loader.with_arguments(limit)


def batch_size_of(loader: Mapping[str, Any]) -> int:
    """By its arguments. It is 0 unless an epoch takes each sample of the dataset once."""
    dataset, (batcher, sampler, size) = loader["dataset"], draws_of(loader)
    is_plain = batcher is None or isinstance(batcher, data.BatchSampler)
    return (
        size if is_plain and has_a_length(dataset) and (sampler is None or _follows(sampler, dataset)) else 0
    )


def drops_last(loader: Mapping[str, Any]) -> bool:
    return bool(loader.get("drop_last") or getattr(draws_of(loader)[0], "drop_last", False))


def shuffles(loader: Mapping[str, Any]) -> bool:
    sampler = draws_of(loader)[1]
    return bool(loader.get("shuffle") or getattr(sampler, "shuffle", isinstance(sampler, data.RandomSampler)))


def is_in_order(batcher: object) -> bool:
    """As an evaluation's is. A sampler of the user's own may shuffle in ways that do not show."""
    sampler = draws_of({"batch_sampler": batcher})[1]
    return isinstance(sampler, data.SequentialSampler) or getattr(sampler, "shuffle", None) is False


def keeps_a_position(sampler: object) -> bool:
    return any(map(_POSITION.search, [type(sampler).__name__.lower(), *dir(sampler)]))


def has_a_length(source: Any) -> bool:
    """An endless dataset or sampler may have a `__len__` that raises, or that gives no whole number."""
    with suppress(Exception):
        return not isinstance(source, data.IterableDataset) and len(source) >= 0
    return False


def draws_of(loader: Mapping[str, Any]) -> tuple[Any, Any, int]:
    """Its batch sampler, less Accelerate's wrappers, and its sampler and the size of its batches."""
    batcher: Any = loader.get("batch_sampler")
    while type(batcher).__module__.startswith("accelerate."):
        batcher = batcher.batch_sampler
    if batcher is None:
        return None, loader.get("sampler"), loader.get("batch_size") or 1
    return batcher, getattr(batcher, "sampler", batcher), getattr(batcher, "batch_size", 1) or 1


def _follows(sampler: Any, dataset: object) -> bool:
    """Whether the sampler draws as many samples as the dataset has."""
    is_torchs = getattr(getattr(type(sampler), "__iter__", None), "__module__", "").startswith("torch.")
    if isinstance(sampler, data.RandomSampler | data.SequentialSampler):
        if not (is_torchs or keeps_a_position(sampler)):  # It may draw from a list of its own.
            return False
        return getattr(sampler, "data_source", None) is dataset and not getattr(sampler, "_num_samples", None)
    return isinstance(sampler, data.DistributedSampler) and getattr(sampler, "dataset", None) is dataset
