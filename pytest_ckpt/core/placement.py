"""GPUs or CPU, NCCL or gloo."""

from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.job import Placement


def place(device: str, gpus: int, world_size: int, *, distributed: bool, spare: int = 0) -> Placement:
    """`auto` takes GPUs only if each rank gets its own, with `spare` left over. `cuda` never falls back."""
    ranks = world_size if distributed else 1
    if device != "cpu" and gpus >= ranks + (spare if device == "auto" else 0):
        return Placement("cuda", "nccl" if distributed else None, ranks)
    if device == "cuda":
        raise CannotRun(f"--ckpt-device=cuda needs a GPU for each of {ranks} ranks, and there are {gpus}")
    return Placement("cpu", "gloo" if distributed else None, ranks)
