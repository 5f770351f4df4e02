"""The state of a training run beside its weights, as values that two runs can be compared by."""

import hashlib
import pickle
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pytest_ckpt.compat.deepspeed_engine import inside_zero
from pytest_ckpt.state.kinds import local
from pytest_ckpt.state.settings import settings_in
from pytest_ckpt.state.state import lazily, store
from pytest_ckpt.state.tensors import digest
from pytest_ckpt.state.wrappers import clean_name, unwrap


def optimizer_state(model: nn.Module, optimizer: Any, file: Path) -> dict[str, Any]:
    """This rank's share, which is enough if both runs shard alike. The tensors are stored in `file`."""
    names = {id(parameter): clean_name(name) for name, parameter in unwrap(model).named_parameters()}
    optimizer, flats = inside_zero(optimizer)
    names |= {id(flat): f"partition {index}" for index, flat in enumerate(flats)}
    values: dict[str, Any] = {names[id(flat)]: flat for flat in flats}
    for index, group in enumerate(optimizer.param_groups):
        settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        values.update(settings_in(f"param_groups[{index}]", settings))
        for place, parameter in enumerate(flats or group["params"]):
            name = names.get(id(parameter), f"parameter {place} of group {index}")
            for key, value in state_for(optimizer, parameter).items():
                if not isinstance(value, Tensor):
                    values.update(settings_in(f"{name}.{key}", value))
                else:
                    values[f"{name}.{key}"] = value if value.dim() else float(local(value))
    return values | store(
        lazily({name: each for name, each in values.items() if isinstance(each, Tensor)}), file
    )


def state_for(optimizer: Any, parameter: Tensor) -> dict[str, Any]:
    """None of it is here if the rank holds no row, or if ZeroRedundancyOptimizer gave it to another."""
    return (optimizer.state.get(parameter) or {}) if local(parameter).numel() else {}


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    """Its position. Its whole state dict has counters that a sound restart may set anew."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # Inside Accelerate's.
    if hasattr(scheduler, "last_batch_iteration"):  # One of DeepSpeed's.
        return {"last_batch_iteration": repr(scheduler.last_batch_iteration)}
    return {name.lstrip("_"): repr(getattr(scheduler, name, None)) for name in ("last_epoch", "_last_lr")}


def random_state(device: torch.device) -> dict[str, str]:
    states = {"torch": digest(torch.get_rng_state()), "python": _hash(random.getstate())}
    states["numpy"] = _hash([np.asarray(part).tolist() for part in np.random.get_state()])
    return states | ({"cuda": digest(torch.cuda.get_rng_state())} if device.type == "cuda" else {})


def in_eval_mode(model: nn.Module) -> frozenset[str]:
    return frozenset(clean_name(name) for name, each in unwrap(model).named_modules() if not each.training)


def describe_batch(batch: Any) -> dict[str, Any]:
    return dict(settings_in("", batch))


def _hash(value: object) -> str:
    return hashlib.sha256(pickle.dumps(value)).hexdigest()
