"""`Trainer.save_model`, and Trainer's own checkpoints for `resume`."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from pytest_ckpt.compat.transformers_distributed import allow_own_checkpoints, fsdp_arguments
from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.routes.accelerate import fsdp_wanted
from pytest_ckpt.routes.pretrained import load_pretrained, refuse_adapters
from pytest_ckpt.topologies.fsdp import unit_classes
from pytest_ckpt.topologies.zero import STAGES, zero_config

_EPOCH = 3  # Steps. One run then resumes within an epoch and crosses its end, and one resumes at an end.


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
