"""What the workers run on."""

import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version

import psutil
import torch
import transformers

from pytest_ckpt.compat.cgroups import memory_limits
from pytest_ckpt.core.job import Machine
from pytest_ckpt.plan.limits import GPU_WORKER_MEMORY


def survey(device: str) -> Machine:
    environment = {"python": platform.python_version(), "torch": str(torch.__version__)}
    environment["transformers"] = transformers.__version__
    for name in ("accelerate", "safetensors", "peft", "pytest-ckpt"):
        with suppress(PackageNotFoundError):
            environment[name] = version(name)
    machine = Machine(environment, 0, min([psutil.virtual_memory().total, *memory_limits()]))
    return _with_gpus(machine) if device != "cpu" and torch.cuda.is_available() else machine


def _with_gpus(machine: Machine) -> Machine:
    """A GPU that is listed may yet be full, taken, or too old for this build of torch. So try each.

    Rank n takes GPU n, so those after one that fails do not count either.
    """
    for index in range(torch.cuda.device_count()):
        try:
            torch.ones(1, device=f"cuda:{index}").add(1).item()
            name, free = torch.cuda.get_device_name(index), torch.cuda.mem_get_info(index)[0]
        except RuntimeError as error:
            return replace(machine, gpu_fault=str(error).partition("\n")[0])
        if free < GPU_WORKER_MEMORY:
            return replace(machine, gpu_fault=f"only {free >> 20} MB of its memory is free")
        least = min(machine.gpu_memory or free, free)
        machine = replace(machine, gpus=index + 1, gpu_name=machine.gpu_name or name, gpu_memory=least)
    return machine
