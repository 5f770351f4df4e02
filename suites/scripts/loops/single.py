"""A sound loop in one process, which resumes by itself."""

import copy
import os
import random
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

out = Path(sys.argv[1])
torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 8), torch.randn(32, 2))
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 2))
ema = copy.deepcopy(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
step = 0


def checkpoints():
    return sorted(out.glob("step-*.pt"), key=lambda path: int(path.stem[5:]))


def save():
    state = {
        "model": model.state_dict(),
        "ema": ema.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "step": step,
    }
    torch.save(state, out / "unfinished")
    os.replace(out / "unfinished", out / f"step-{step}.pt")
    for old in checkpoints()[:-2]:
        old.unlink()


if checkpoints():
    state = torch.load(checkpoints()[-1])
    model.load_state_dict(state["model"])
    ema.load_state_dict(state["ema"])
    optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["scheduler"])
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    step = state["step"]

while step < 12:
    epoch, done = divmod(step, 4)
    loader = DataLoader(data, batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(epoch))
    for index, (x, y) in enumerate(loader):
        if index < 2 * done or step == 12:
            continue
        loss = nn.functional.mse_loss(model(x), y) * random.uniform(0.5, 1.5)
        loss.backward()
        if index % 2 == 0:
            continue
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        step += 1
        for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1)
        if step % 3 == 0:
            save()

torch.save(model.state_dict(), out / "final.pt")
