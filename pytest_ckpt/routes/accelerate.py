"""The routes of Accelerate, and of transformers' Trainer, which is built on it."""

import tempfile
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
from safetensors.torch import load_file
from torch import nn

from pytest_ckpt.compat.accelerate import HAS_FSDP2
from pytest_ckpt.compat.transformers import allow_own_checkpoints, fsdp_arguments
from pytest_ckpt.core.declared import Context, Route
from pytest_ckpt.routes.pretrained import load_pretrained, refuse_adapters
from pytest_ckpt.state.wrappers import unwrap
from pytest_ckpt.topologies.fsdp import unit_classes
from pytest_ckpt.topologies.zero import STAGES, idle_optimizer, zero_config

Prepared = tuple[Any, nn.Module]

_EPOCH = 3  # Steps. One run then resumes within an epoch and crosses its end, and one resumes at an end.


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


def make_trainer(model: nn.Module, ctx: Context, state_dict_type: str, **arguments: Any) -> Any:
    if version := fsdp_wanted(ctx):
        arguments |= fsdp_arguments(version, state_dict_type, unit_classes(model))
    if ctx.sharding in STAGES:
        arguments["deepspeed"] = zero_config(model, ctx)
        arguments |= {name: arguments["deepspeed"][name]["enabled"] for name in ("bf16", "fp16")}
        arguments["deepspeed"]["gradient_clipping"] = "auto"
    settings = transformers.TrainingArguments(
        per_device_train_batch_size=1,
        remove_unused_columns=False,
        ddp_find_unused_parameters=True,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        logging_strategy="no",
        report_to=[],
        save_on_each_node=ctx.nodes > 1,
        **arguments,
    )
    # The batches only say where in the data a step is: each use of this Trainer brings its own loss.
    batches = [{"index": index} for index in range(_EPOCH * ctx.world_size)]
    return transformers.Trainer(model=model, args=settings, train_dataset=batches)


def start_trainer(model: nn.Module, ctx: Context, state_dict_type: str = "FULL_STATE_DICT") -> Any:
    """A Trainer wraps its model only in `train`, so take one step that computes and changes nothing."""
    arguments = {"output_dir": tempfile.mkdtemp(), "max_steps": 1, "max_grad_norm": 0, "save_strategy": "no"}
    trainer = make_trainer(model, ctx, state_dict_type, **arguments)
    trainer.training_step = lambda *_, **__: torch.zeros((), device=ctx.device)
    trainer.train()
    return trainer


def save_by_trainer(trainer: Any, path: Path) -> None:
    trainer.save_model(str(path))


def load_from_trainer(fresh: nn.Module, path: Path) -> Any:
    if isinstance(fresh, transformers.PreTrainedModel):
        return load_pretrained(fresh, path)
    fresh.load_state_dict(load_file(path / "model.safetensors"))
    return fresh


def train_by_trainer(
    model: nn.Module, path: Path, ctx: Context, state_dict_type: str = "FULL_STATE_DICT"
) -> None:
    run = ctx.training
    assert run is not None
    allow_own_checkpoints()
    arguments = {
        "output_dir": str(path),
        "max_steps": run.steps,
        "save_strategy": "no",
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # The default is zero in float16.
    }
    trainer = make_trainer(model, ctx, state_dict_type, **arguments)

    def compute_loss(wrapped: nn.Module, batch: Any, *_: Any, **__: Any) -> Any:
        return run.loss(wrapped, trainer.state.global_step, trainer.optimizer, trainer.lr_scheduler, batch)

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_save = run is not None and state.global_step == run.save_at

    trainer.add_callback(SaveOnce())
    trainer.compute_loss = compute_loss
    trainer.train(resume_from_checkpoint=str(path / f"checkpoint-{run.save_at}") if run.resuming else None)


TRAINER = Route(
    "trainer",
    save_by_trainer,
    load_from_trainer,
    prepare=refuse_adapters,
    wrap=start_trainer,
    resumable=True,
    train=train_by_trainer,
)
TRAINER_SHARDED = Route(
    "trainer-sharded",
    save_by_trainer,
    load_from_trainer,
    prepare=refuse_adapters,
    wrap=partial(start_trainer, state_dict_type="SHARDED_STATE_DICT"),
    topologies=["fsdp1", "fsdp2"],
    resumable=True,
    train=partial(train_by_trainer, state_dict_type="SHARDED_STATE_DICT"),
)
