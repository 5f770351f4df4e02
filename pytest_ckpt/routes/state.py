"""The state that several routes save."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from pytest_ckpt.core.route import Context


def whole(ctx: Context) -> StateDictOptions:
    """Offloading leaves the state on rank 0 alone."""
    return StateDictOptions(full_state_dict=True, cpu_offload=ctx.nodes == 1)


def whole_state(model: nn.Module, ctx: Context) -> dict[str, Any]:
    """The gathered state dict, on the first rank of each node. Every rank must call this."""
    return get_model_state_dict(model, options=whole(ctx)) if dist.is_initialized() else model.state_dict()


def save_progress(path: Path, ctx: Context) -> None:
    """This rank's scheduler and random state."""
    torch.save((ctx.scheduler.state_dict(), random_state(ctx)), path / f"progress-{ctx.rank}.pt")


def load_progress(path: Path, ctx: Context) -> None:
    """A rank that the saving run did not have starts from rank 0's."""
    own = path / f"progress-{ctx.rank}.pt"
    scheduler, generators = torch.load(own if own.exists() else path / "progress-0.pt")
    ctx.scheduler.load_state_dict(scheduler)
    restore_random_state(generators)


def random_state(ctx: Context) -> dict[str, Any]:
    """As data that `torch.load` accepts."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if ctx.device.type == "cuda" else None,
    }


def restore_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"])
