"""What the workers run on, and whether the settings fit it."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch
import transformers

from pytest_ckpt.core.job import Machine


def survey() -> Machine:
    environment = {"python": platform.python_version(), "torch": str(torch.__version__)}
    environment["transformers"] = transformers.__version__
    for name in ("accelerate", "safetensors", "peft", "pytest-ckpt"):
        with suppress(PackageNotFoundError):
            environment[name] = version(name)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Machine(environment, gpus, _memory(), torch.cuda.get_device_name(0) if gpus else "")


def _memory() -> int:
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
