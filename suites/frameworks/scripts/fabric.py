"""A loop under Fabric, which starts its own ranks."""

import sys
from pathlib import Path

import torch
from lightning.fabric import Fabric

out = Path(sys.argv[1])
fabric = Fabric(accelerator="cuda", devices=4, strategy="fsdp")
fabric.launch()
fabric.seed_everything(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
state = {"model": model, "optimizer": optimizer, "step": 0}
if saved := sorted(out.glob("step-*")):
    fabric.load(saved[-1], state)
while state["step"] < 4:
    fabric.backward(model(torch.eye(4)[state["step"]] + fabric.global_rank).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    state["step"] += 1
    if state["step"] % 2 == 0:
        fabric.save(out / f"step-{state['step']}", state)
