"""What the pretend GPU saw of a script: its memory, and copies that were saved before they had arrived."""

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_ckpt.checks.record import Record
from pytest_ckpt.core.events import RankLog, Stage
from pytest_ckpt.core.result import CardRow, Caution, Finding, NotRun, Remark
from pytest_ckpt.scripts.events import HOST, Footprint, Peak, UnfinishedCopy

_A_COPY = 0.9
"""The share of the weights that counts as a copy of them, in bytes and in tensors. Shards are uneven."""

_NO_PRETEND_GPU = NotRun("only a script that trains with a pretend GPU shows this")
_ON_THE_HOST = 'Load with map_location="cpu". load_state_dict then moves one tensor at a time.'
_LOADED_ONTO_THE_GPU = "The whole checkpoint is loaded onto the GPU, beside the live state.", _ON_THE_HOST
_HELD_TWICE = "While it loads, the restart holds a part of its state twice on the GPU.", ""


@dataclass(frozen=True)
class _Growth:
    what: str
    line: str
    cause: str
    fix: str


def memory_does_not_grow(record: Record) -> Iterator[Remark]:
    """Neither a save nor a restart may need a copy of the weights more than the uninterrupted run does.

    A copy is measured by the rank's own share of the weights, so that the verdict holds at any size.
    """
    if not record.events(Footprint):
        yield _NO_PRETEND_GPU
        return
    whole = {rank.index: rank for rank in record.launches[0].ranks if rank.of(Footprint)}
    found = [(growth, rank.index) for rank in whole.values() for growth in _in_saves(rank)]
    for launch in (*record.launches[1:], *record.experiments):
        if Stage("load") in launch.events(Stage) and len(launch.ranks) == len(record.launches[0].ranks):
            for rank in launch.ranks:
                if rank.index in whole and rank.of(Footprint):
                    found += [(growth, rank.index) for growth in _in_a_restart(rank, whole[rank.index])]
    for cause in dict.fromkeys(growth.cause for growth, _ in found):
        first = next(growth for growth, _ in found if growth.cause == cause)
        ranks = sorted({index for growth, index in found if growth.cause == cause})
        message = f"{first.what}, at {first.line}"
        yield Caution(Finding("memory-grew", [], message, first.cause, first.fix, ranks))
        yield CardRow("memory", "caution", first.what, first.line)
    if not found:
        yield CardRow("memory", "fits", "no more than training needs")


def _in_saves(rank: RankLog) -> Iterator[_Growth]:
    training = None
    for event in rank.events:
        training = event if isinstance(event, Footprint) else training
        if isinstance(event, Peak) and event.is_save and not event.is_loaded and training:
            more = event.size - training.sizes.get(event.place, 0)
            if _is_a_copy(more, event.tensors, training):
                yield _Growth(
                    f"a save needs {_copies(more, training)} more on the GPU than training does",
                    event.line,
                    "The state is copied or gathered on the GPU before it is written.",
                    "Copy each tensor straight to the host, by tensor.cpu(). Under FSDP, "
                    "gather with StateDictOptions(full_state_dict=True, cpu_offload=True).",
                )


def _in_a_restart(rank: RankLog, whole: RankLog) -> Iterator[_Growth]:
    training, last = whole.of(Footprint)[-1], rank.of(Footprint)[-1]

    def trained_with(place: int) -> int:
        return max(held.sizes.get(place, 0) for held in whole.of(Footprint))

    for peak in rank.of(Peak):
        if peak.is_save:
            continue
        at_first = [first.size for first in whole.of(Peak) if first.place == peak.place and not first.is_save]
        more = peak.size - max([trained_with(peak.place), *at_first])
        if not _is_as_large_as_a_copy(more, training):
            continue
        if training.place not in (peak.place, HOST):
            yield _Growth(
                f"every rank of the restart loads {_copies(more, training)} onto GPU {peak.place}",
                peak.line,
                "torch.load puts each tensor on the GPU from which it was saved, unless map_location says "
                "otherwise. That GPU then holds the checkpoint once for each rank of its node.",
                _ON_THE_HOST,
            )
        elif _is_a_copy(more, peak.tensors, training):
            yield _Growth(
                f"the restart needs {_copies(more, training)} more on the GPU than training does",
                peak.line,
                *(_LOADED_ONTO_THE_GPU if peak.is_loaded else _HELD_TWICE),
            )
    for place, (size, tensors, line) in last.loaded.items():
        more = min(size, last.sizes[place] - trained_with(place))
        if _is_a_copy(more, tensors, training):
            yield _Growth(
                f"the restart keeps what it loaded, as much as {_copies(more, training)}, "
                f"{'on the host' if place == HOST else f'on GPU {place}'} while it trains",
                line,
                "A variable still holds the loaded checkpoint, so a job that fits when it is new may run out "
                "of memory when it resumes.",
                "Delete the variable once its state is loaded, or load inside a function.",
            )


def _is_a_copy(size: int, tensors: int, training: Footprint) -> bool:
    """Other tensors, such as a replay buffer or one gathered layer, are no copy of the weights."""
    return _is_as_large_as_a_copy(size, training) and tensors >= _A_COPY * training.tensors


def _is_as_large_as_a_copy(size: int, training: Footprint) -> bool:
    return size >= _A_COPY * training.weights


def _copies(size: int, training: Footprint) -> str:
    return f"{size / training.weights:.1f} copies of its rank's weights"


def copies_arrive_before_they_are_saved(record: Record) -> Iterator[Remark]:
    if not record.events(Footprint):
        yield _NO_PRETEND_GPU
    for copy in dict.fromkeys(record.events(UnfinishedCopy)):
        yield Finding(
            "save-unfinished",
            [],
            f"{copy.saved_at} saves tensors that {copy.copied_at} may still be copying from the GPU",
            "With non_blocking=True, a copy to the host returns before the GPU has made it. The file then "
            "gets whatever was in that memory.",
            "Call torch.cuda.synchronize() between the copy and the save, or leave out non_blocking=True.",
        )
