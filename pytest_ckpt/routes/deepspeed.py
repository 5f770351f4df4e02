"""DeepSpeed's `save_checkpoint`, loaded both by the engine and by `zero_to_fp32`."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from pytest_ckpt.core.declared import Context, Route
from pytest_ckpt.routes.state_dicts import load_progress, save_progress
from pytest_ckpt.topologies.zero import start_engine

Started = tuple[Any, nn.Module]


def start_beside_a_copy(model: nn.Module, ctx: Context) -> Started:
    """The engine takes its model apart, and `zero_to_fp32` needs a whole one to load into."""
    whole = copy.deepcopy(model)
    return start_engine(model, ctx), whole


def save_by_engine(started: Started, path: Path, ctx: Context) -> None:
    started[0].save_checkpoint(str(path))
    if ctx.optimizer is not None:  # The engine saves no random state.
        save_progress(path, ctx)


def load_both_ways(started: Started, path: Path, ctx: Context) -> list[nn.Module]:
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    engine, whole = started
    # The engine loads only on as many ranks as saved.
    fits = ctx.nodes > 1 or len(list(path.glob("*/*_optim_states.pt"))) == ctx.world_size
    if fits:
        engine.load_checkpoint(str(path))
    if ctx.optimizer is not None:
        load_progress(path, ctx)
    if ctx.optimizer is not None:
        return [engine]
    whole.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(str(path)))
    return [engine, whole] if fits else [whole]


DEEPSPEED = Route(
    "deepspeed",
    save_by_engine,
    load_both_ways,
    wrap=start_beside_a_copy,
    topologies=["zero2", "zero3"],
    sharded_load=True,
    resumable=True,
)
