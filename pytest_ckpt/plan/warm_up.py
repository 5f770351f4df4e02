"""What the server does once, so that no fork has to."""

import contextlib
import importlib
import tempfile
import threading
from pathlib import Path

import torch
import tqdm
import transformers

from pytest_ckpt.checks import outputs
from pytest_ckpt.checks.fill import fill
from pytest_ckpt.checks.snapshot import Snapshot
from pytest_ckpt.core.route import Context
from pytest_ckpt.routes import DEFAULTS, ROUTES
from pytest_ckpt.zoo.build import build_tiny
from pytest_ckpt.zoo.inputs import infer_inputs

_MODULES = ("plan.cases", "plan.execute", "plan.functions", "plan.machine", "compat.torch_distributed")


def warm_up() -> None:
    """Import all that a test needs, down to what the libraries leave until first use."""
    torch.set_num_threads(1)
    # tqdm would start a thread, and make a lock that all forks share and that a killed one never releases.
    tqdm.tqdm.monitor_interval = 0
    tqdm.tqdm.set_lock(threading.RLock())
    transformers.utils.logging.disable_progress_bar()
    for name in _MODULES:
        importlib.import_module(f"pytest_ckpt.{name}")
    with contextlib.suppress(Exception):  # If a library is broken, the tests will say how.
        _try_the_default_routes()


def _try_the_default_routes() -> None:
    ctx = Context(0, 1, "single", torch.device("cpu"))
    model = build_tiny("llama")
    fill(model, 0)
    outputs.compute(model, infer_inputs(model), ctx.device)
    for name in DEFAULTS:
        with tempfile.TemporaryDirectory() as folder:
            Snapshot.take(model, Path(folder, "truth")).write()
            ctx.call(ROUTES[name].save, model, Path(folder))
            ctx.call(ROUTES[name].load, model, Path(folder))
