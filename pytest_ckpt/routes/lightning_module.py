"""The classes of the `lightning` route. Only that route imports this file, and Lightning with it."""

from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn

from pytest_ckpt.core.declared import Context, Training
from pytest_ckpt.routes.state_dicts import random_state, restore_random_state
from pytest_ckpt.topologies.fsdp import shard_on


class Holder(LightningModule):
    """Trains any model on `ctx.training`'s loss. It saves the random state, which Lightning does not."""

    def __init__(self, model: nn.Module, ctx: Context) -> None:
        super().__init__()
        self.model, self.ctx = model.train(ctx.training is not None), ctx
        self.restored: dict[str, Any] | None = None

    def configure_model(self) -> None:
        if self.ctx.sharding == "FSDP2":
            shard_on(self.model, self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(
            trained or self.parameters(), lr=0.01, eps=1e-4
        )  # 1e-8 is 0 in float16.
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, *_: Any) -> Tensor:
        assert self.ctx.training is not None
        if self.restored:  # Not earlier, as Lightning draws a seed for the loader.
            restore_random_state(self.restored)
            self.restored = None
        optimizer = self.trainer.optimizers[0]
        loss: Tensor = self.ctx.training.loss(self.model, self.global_step, optimizer, self.lr_schedulers())
        return loss

    def test_step(self, *_: Any) -> None:
        """`Trainer.test` asks for one, though it is called only to load the weights."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["random"] = [random_state(self.ctx)] * self.ctx.world_size
        if self.ctx.world_size > 1:
            torch.distributed.all_gather_object(checkpoint["random"], random_state(self.ctx))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.restored = checkpoint["random"][self.ctx.rank % len(checkpoint["random"])]


class SaveOnce(ModelCheckpoint):
    """Its interval is part of its name in a checkpoint, and so has to be the same in every run."""

    def __init__(self, path: Path, run: Training) -> None:
        super().__init__(path, "{step}", every_n_train_steps=1, save_top_k=-1)
        self.run = run

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step == self.run.save_at:
            super().on_train_batch_end(trainer, *args, **kwargs)
