"""Make a new rank ready for the user's code."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from pytest_ckpt.compat.accelerate import adapt_accelerate_to_cpu, adapt_trainer_to_cpu
from pytest_ckpt.compat.cuda import hide_gpus
from pytest_ckpt.compat.deepspeed_cpu import adapt_deepspeed_to_cpu
from pytest_ckpt.compat.lightning_cpu import (
    adapt_lightning_to_cpu,
    keep_signal_handlers,
    renew_lightnings_rank,
)
from pytest_ckpt.compat.offloading import copy_when_offloading
from pytest_ckpt.compat.torch_distributed import adapt_torch_to_cpu
from pytest_ckpt.core.job import Placement
from pytest_ckpt.workers.scratch import shortest


def prepare_process(
    placement: Placement,
    temporary: Path,
    *,
    every_gpu: bool = False,
    pretends: bool = False,
    note: Callable[[str], object] = print,
) -> None:
    """Libraries are adapted to the CPU unless the rank `pretends` to have a GPU."""
    tempfile.tempdir = os.environ["TMPDIR"] = str(shortest(temporary))
    if placement.device == "cpu":
        hide_gpus(keep=0)  # Libraries would otherwise move the run to a GPU.
    elif placement.backend is None and not every_gpu:  # Trainer would spread it by DataParallel.
        hide_gpus(keep=1)
    if placement.device == "cpu" and not pretends:
        copy_when_offloading()
        adapt_trainer_to_cpu()
    if placement.backend == "gloo" and not pretends:
        adapt_torch_to_cpu()
        adapt_accelerate_to_cpu()
        adapt_deepspeed_to_cpu(note)
        adapt_lightning_to_cpu()
    renew_lightnings_rank()
    keep_signal_handlers()
