"""Ask about CUDA, and limit it, without initializing it."""

import os
import sys
from contextlib import suppress


def hide_gpus(keep: int) -> None:
    """Leave this process the first `keep` GPUs. CUDA reads the list once, when it is initialized."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:keep])


def is_driver_loaded() -> bool:
    """True once torch has a CUDA context, or any library has initialized the driver.

    The driver keeps its unified-memory device open. NVML, by which torch counts GPUs, does not open it.
    """
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return True
    if os.path.exists("/dev/nvidia-uvm"):
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/self/fd/{descriptor}") == "/dev/nvidia-uvm":
                    return True
    return False


def has_gpu() -> bool:
    """Harmless only with PYTORCH_NVML_BASED_CUDA_CHECK=1, which the server has."""
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_available())
