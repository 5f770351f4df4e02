"""A pretend GPU, on which a script takes its GPU path on a CPU.

Tensors stay CPU tensors, and their storage carries a mark that says where they would be (`places`). A torch
function mode keeps the marks and answers from them (`operations`, `moves`). The other files are what a GPU
brings besides: `torch.cuda`, generators, device tags in files, NCCL, and memory.
"""

from collections.abc import Callable

from pytest_ckpt.core.result import CardRow
from pytest_ckpt.scripts.gpu import (
    autocast,
    collectives,
    cuda,
    files,
    generators,
    libraries,
    memory,
    operations,
)
from pytest_ckpt.workers.rank import Rank


def pretend_gpus(count: int, rank: Rank, note: Callable[[str], None]) -> None:
    """Have every thread of this process see `count` GPUs from now on. `note` hears what changes values."""
    if not count:
        rank.emit(CardRow("device", "CPU", "the command leaves no GPU visible"))
        return
    rank.emit(CardRow("device", "pretend GPU"))
    cuda.install(count)
    autocast.install()
    generators.install()
    files.install(rank.emit)
    collectives.install()
    libraries.install(note)
    rank.until_exit.callback(memory.Phases(rank.emit).install().finish)
    operations.install()
