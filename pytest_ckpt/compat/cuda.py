"""Whether this process has touched CUDA, asked without touching it."""

import os
import sys
from contextlib import suppress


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
