"""Accelerate's two ways: `get_state_dict` for an export, and `save_state` with `load_state`."""

from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch
import transformers
from accelerate import (
    Accelerator,
    DeepSpeedPlugin,
    DistributedDataParallelKwargs,
    FullyShardedDataParallelPlugin,
)
from accelerate.utils import ProjectConfiguration
from torch import nn

from pytest_ckpt.compat.accelerate_cpu import HAS_FSDP2
from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.routes.pretrained import load_pretrained
from pytest_ckpt.state.wrappers import unwrap
from pytest_ckpt.topologies.fsdp import unit_classes
from pytest_ckpt.topologies.zero import STAGES, idle_optimizer, zero_config

Prepared = tuple[Any, nn.Module]


def fsdp_wanted(ctx: Context) -> int | None:
    """The version of FSDP that the topology asks of Accelerate."""
    version = {"FSDP1": 1, "FSDP2": 2}.get(ctx.sharding or "")
    if version == 2 and not HAS_FSDP2:
        raise SkipTest("this version of Accelerate has no FSDP2")
    return version


def accelerate(model: nn.Module, ctx: Context, state_dict_type: str = "FULL_STATE_DICT") -> Prepared:
    plugin = None
    if version := fsdp_wanted(ctx):
        layers = unit_classes(model)
        plugin = FullyShardedDataParallelPlugin(
            auto_wrap_policy="transformer_based_wrap" if layers else "no_wrap",
            transformer_cls_names_to_wrap=layers,
            state_dict_type=state_dict_type,
            **({"fsdp_version": 2} if version == 2 else {"use_orig_params": True}),
        )
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    zero = DeepSpeedPlugin(zero_config(model, ctx), zero3_init_flag=False) if ctx.sharding in STAGES else None
    accelerator = Accelerator(
        fsdp_plugin=plugin,
        deepspeed_plugin=zero,
        kwargs_handlers=handlers,
        project_config=ProjectConfiguration(save_on_each_node=ctx.nodes > 1),
    )
    if ctx.optimizer is not None:
        accelerator.register_for_checkpointing(ctx.scheduler)
        return accelerator, accelerator.prepare(model, ctx.optimizer)[0]
    if zero:
        return accelerator, accelerator.prepare(model, idle_optimizer(model))[0]
    if version == 2:
        # Some versions insist on an optimizer. `resume` tests a real one, so keep this one small.
        # Saving steps it on zero gradients, which with the default eps is 0 / 0 in float16.
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained[:1] or model.parameters(), eps=1e-3)
        return accelerator, accelerator.prepare(model, optimizer)[0]
    return accelerator, accelerator.prepare(model)


def save_state(prepared: Prepared, path: Path) -> None:
    prepared[0].save_state(str(path / "state"))


def load_state(prepared: Prepared, path: Path) -> nn.Module:
    prepared[0].load_state(str(path / "state"))
    return prepared[1]


def export_and_save_state(prepared: Prepared, path: Path, ctx: Context) -> None:
    accelerator, model = prepared
    inner = unwrap(model)
    if ctx.optimizer is None:
        state = accelerator.get_state_dict(model)
        if not isinstance(inner, transformers.PreTrainedModel):
            accelerator.save(state, path / "model.pt")
        elif accelerator.is_main_process:
            inner.save_pretrained(path, state_dict=state)
    save_state(prepared, path)


def load_export_and_state(prepared: Prepared, path: Path, ctx: Context) -> list[nn.Module]:
    model = load_state(prepared, path)
    is_exported = ctx.optimizer is None and isinstance(unwrap(model), transformers.PreTrainedModel)
    return [model, load_pretrained(model, path)] if is_exported else [model]


ACCELERATE = Route(
    "accelerate",
    export_and_save_state,
    load_export_and_state,
    wrap=accelerate,
    sharded_load=True,
    resumable=True,
)
ACCELERATE_SHARDED = Route(
    "accelerate-sharded",
    save_state,
    load_state,
    wrap=partial(accelerate, state_dict_type="SHARDED_STATE_DICT"),
    topologies=["fsdp1", "fsdp2"],
    sharded_load=True,
    resumable=True,
)
