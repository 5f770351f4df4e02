"""What the workers run on."""

import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch
import transformers

from pytest_ckpt.core.job import Machine
from pytest_ckpt.plan.limits import GPU_WORKER_MEMORY


def survey(device: str) -> Machine:
    environment = {"python": platform.python_version(), "torch": str(torch.__version__)}
    environment["transformers"] = transformers.__version__
    for name in ("accelerate", "safetensors", "peft", "pytest-ckpt"):
        with suppress(PackageNotFoundError):
            environment[name] = version(name)
    machine = Machine(environment, 0, _memory())
    return _with_gpus(machine) if device != "cpu" and torch.cuda.is_available() else machine


def _with_gpus(machine: Machine) -> Machine:
    """A GPU that is listed may yet be full, taken, or too old for this build of torch. So try it."""
    try:
        torch.ones(1, device="cuda").add(1).item()
        name, free = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0]
    except RuntimeError as error:
        return replace(machine, gpu_fault=str(error).partition("\n")[0])
    if free < GPU_WORKER_MEMORY:
        return replace(machine, gpu_fault=f"only {free >> 20} MB of its memory is free")
    return replace(machine, gpus=torch.cuda.device_count(), gpu_name=name, gpu_memory=free)


def _memory() -> int:
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
