"""Make a new rank ready for the user's code."""

import os
import tempfile
from pathlib import Path

from pytest_ckpt.compat.accelerate_cpu import adapt_accelerate_to_cpu
from pytest_ckpt.compat.torch_fsdp import adapt_torch_to_cpu
from pytest_ckpt.core.job import Machine, Placement


def settle_in(placement: Placement, machine: Machine, temporary: Path) -> None:
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)
    if machine.gpus:
        # Otherwise libraries move a CPU run to a GPU, or spread a single process by DataParallel.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(machine.gpus)))
        used = placement.world_size if placement.device == "cuda" else 0
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:used])
    if placement.backend == "gloo":
        adapt_torch_to_cpu()
        adapt_accelerate_to_cpu()
