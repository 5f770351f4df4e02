"""Ask about CUDA, limit it and steady it, all without initializing it."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_ckpt.core.job import Placement

_CUDA_SUCCESS = 0


def hide_gpus(keep: int) -> None:
    """Leave this process the first `keep` GPUs. CUDA reads the list once, when it is initialized."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:keep])


def show_the_nodes_gpus(placement: Placement, rank: int) -> None:
    """Give each node GPUs of its own, which its local ranks count from zero."""
    if placement.nodes > 1:
        every = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(placement.world_size)))
        own = every.split(",")[rank - placement.local_rank_of(rank) :][: placement.ranks_per_node]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """By default a GPU adds up in whatever order its threads finish, and two like runs differ by chance."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.use_deterministic_algorithms(was[0], warn_only=was[1])
        torch.backends.cudnn.benchmark = benchmark


def is_driver_initialized() -> bool:
    """True once any library has called `cuInit`, after which no fork of this process can use a GPU.

    The driver itself is asked. Its open device files prove nothing, since counting GPUs opens the same ones.
    """
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) == _CUDA_SUCCESS)


def has_gpu() -> bool:
    """Harmless only with PYTORCH_NVML_BASED_CUDA_CHECK=1, which the server has."""
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_available())
