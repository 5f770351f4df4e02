"""What the server does once, so that no fork has to, and what it runs on."""

import copy
import importlib
import os
import platform
import tempfile
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch
import tqdm
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from pytest_ckpt.compat.cgroups import memory_limits
from pytest_ckpt.compat.deepspeed_cpu import import_deepspeed_only_when_used
from pytest_ckpt.compat.torch_distributed import pretended_mesh
from pytest_ckpt.core.declared import Context
from pytest_ckpt.core.job import Machine
from pytest_ckpt.plan.faults import FAULTS
from pytest_ckpt.plan.limits import GPU_WORKER_MEMORY
from pytest_ckpt.recording import outputs
from pytest_ckpt.routes import DEFAULTS, ROUTES
from pytest_ckpt.state.fill import fill
from pytest_ckpt.state.state import read_module
from pytest_ckpt.topologies.fsdp import shard_on
from pytest_ckpt.workers.preloading import Step, get_ahead
from pytest_ckpt.zoo.build import build_tiny
from pytest_ckpt.zoo.inputs import infer_inputs

_MODULES = (
    "runner.cases",
    "runner.execute",
    "runner.scripts",
)
_ALONE = Context(0, 1, "single", torch.device("cpu"))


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


def warm_up() -> None:
    """Import all that a test needs, down to what the libraries leave until first use."""
    torch.set_num_threads(1)
    # A fork makes torch's thread pool anew on first use, and aborts if two threads get there at once.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
    # tqdm would start a thread, and make a lock that all forks share and that a killed one never releases.
    tqdm.tqdm.monitor_interval = 0
    tqdm.tqdm.set_lock(threading.RLock())
    transformers.utils.logging.disable_progress_bar()
    import_deepspeed_only_when_used()
    for name in _MODULES:
        importlib.import_module(f"pytest_ckpt.{name}")
    steps: list[Step] = [
        ("model", _model),
        ("sharding", _try_sharding),
        *((name, partial(_try_route, name)) for name in DEFAULTS),
    ]
    get_ahead([*steps, *((fault.key, fault.is_installed) for fault in FAULTS)])


@cache
def _model() -> nn.Module:
    model = build_tiny("llama")
    fill(model, 0)
    outputs.compute(model, infer_inputs(model), _ALONE.device)
    return model


def _try_sharding() -> None:
    with pretended_mesh() as mesh:
        model = shard_on(copy.deepcopy(_model()), mesh)
        read_module(model).digests()
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def _try_route(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        read_module(_model()).stored(Path(folder, "values"))
        _ALONE.call(ROUTES[name].save, _model(), Path(folder))
        _ALONE.call(ROUTES[name].load, _model(), Path(folder))
