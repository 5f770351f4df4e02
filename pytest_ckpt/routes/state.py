"""The state that several routes save."""

import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from pytest_ckpt.core.route import Context

WHOLE = StateDictOptions(full_state_dict=True, cpu_offload=True)


def whole_state(model: nn.Module, ctx: Context) -> dict[str, Any]:
    """The gathered state dict, on rank 0. Every rank must call this."""
    return get_model_state_dict(model, options=WHOLE) if dist.is_initialized() else model.state_dict()


def progress(ctx: Context) -> dict[str, Any]:
    """This rank's scheduler and random state, as data that `torch.load` accepts."""
    kind, keys, *rest = np.random.get_state()
    return {
        "scheduler": ctx.scheduler.state_dict(),
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if ctx.device.type == "cuda" else None,
    }


def restore_progress(state: dict[str, Any], ctx: Context) -> None:
    ctx.scheduler.load_state_dict(state["scheduler"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"])
