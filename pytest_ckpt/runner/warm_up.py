"""What the server does once, so that no fork has to."""

import copy
import importlib
import os
import tempfile
import threading
import warnings
from functools import cache, partial
from pathlib import Path

import torch
import tqdm
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from pytest_ckpt.compat.deepspeed_cpu import import_deepspeed_only_when_used
from pytest_ckpt.compat.torch_distributed import pretended_mesh
from pytest_ckpt.core.route import Context
from pytest_ckpt.plan.faults import FAULTS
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
    "runner.machine",
    "runner.scripts",
)
_ALONE = Context(0, 1, "single", torch.device("cpu"))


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
