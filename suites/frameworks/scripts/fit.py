"""A Lightning script as it is written for a machine with eight GPUs."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))

    def training_step(self, batch):
        self.log("score", float(self.current_epoch))
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


out, strategy, *checkpoint = sys.argv[1:]
lightning.seed_everything(0)
savers = [ModelCheckpoint(out, save_last=True)]
trainer = lightning.Trainer(accelerator="gpu", devices=8, strategy=strategy, max_epochs=2, callbacks=savers)
model = Model()
trainer.fit(model, torch.utils.data.DataLoader(torch.eye(4)), ckpt_path=next(iter(checkpoint), None))
trainer.save_checkpoint(f"{out}/final.ckpt")
