"""Lightning's Trainer with its own strategies: `save_checkpoint`, and `fit(ckpt_path=...)`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.utils.data import DataLoader

from pytest_ckpt.core.declared import Context, Route
from pytest_ckpt.topologies.fsdp import units


@dataclass(frozen=True)
class Fit:
    """A Trainer and its LightningModule. The strategy wraps the model only in `fit`."""

    trainer: Any
    module: Any

    @property
    def model_wrapped(self) -> nn.Module:
        model: nn.Module = self.module.model
        return model

    def run(self, ckpt_path: Path | None = None) -> None:
        # The batches are alike, as Lightning does not restore a loader's position, and fill one epoch.
        batches = DataLoader([0] * (self.trainer.max_steps + 1))  # type: ignore[arg-type, var-annotated]
        self.trainer.fit(self.module, batches, ckpt_path=ckpt_path)


def strategy_for(model: nn.Module, ctx: Context) -> Any:
    from lightning.pytorch import strategies

    if ctx.sharding == "FSDP1":
        chosen = {model, *units(model)}
        policy = CustomPolicy(lambda module: module in chosen)
        return strategies.FSDPStrategy(auto_wrap_policy=policy, mixed_precision=MixedPrecision())
    if ctx.sharding == "FSDP2":
        return strategies.ModelParallelStrategy(data_parallel_size=ctx.world_size, tensor_parallel_size=1)
    return "auto" if ctx.mesh is None else strategies.DDPStrategy(find_unused_parameters=True)


def prepare_fit(model: nn.Module, ctx: Context, steps: int = 0, callbacks: Any = None) -> Fit:
    import lightning

    from pytest_ckpt.routes.lightning_module import Holder

    trainer = lightning.Trainer(
        accelerator=ctx.device.type,
        devices=ctx.world_size // ctx.nodes,
        num_nodes=ctx.nodes,
        strategy=strategy_for(model, ctx),
        max_steps=steps,
        callbacks=callbacks,
        enable_checkpointing=bool(callbacks),
        use_distributed_sampler=False,
        limit_test_batches=0,
        inference_mode=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return Fit(trainer, Holder(model, ctx))


def save_by_lightning(fit: Fit, path: Path) -> None:
    fit.run()
    fit.trainer.save_checkpoint(path / "model.ckpt")


def load_by_lightning(fit: Fit, path: Path) -> nn.Module:
    fit.trainer.test(fit.module, DataLoader([0]), ckpt_path=path / "model.ckpt", verbose=False)  # type: ignore[arg-type]
    return fit.model_wrapped


def train_by_lightning(model: nn.Module, path: Path, ctx: Context) -> None:
    from pytest_ckpt.routes.lightning_module import SaveOnce

    run = ctx.training
    assert run is not None
    fit = prepare_fit(model, ctx, run.steps, [SaveOnce(path, run)])
    fit.run(path / f"step={run.save_at}.ckpt" if run.resuming else None)


LIGHTNING = Route(
    "lightning",
    save_by_lightning,
    load_by_lightning,
    wrap=prepare_fit,
    topologies=["single", "ddp", "fsdp1", "fsdp2"],
    sharded_load=True,
    resumable=True,
    train=train_by_lightning,
)
