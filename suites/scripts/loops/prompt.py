"""A sound loop that trains a soft prompt and one number, which no module holds, beside a frozen model."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

out = Path(sys.argv[1])
torch.manual_seed(0)
data = torch.randn(6, 3, 4)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).requires_grad_(False)
prompt, scale = nn.Parameter(torch.randn(3, 4)), torch.ones(()).requires_grad_()
optimizer = torch.optim.Adam([prompt, scale])

done = 0
if (out / "latest.pt").exists():
    state = torch.load(out / "latest.pt")
    optimizer.load_state_dict(state["optimizer"])
    prompt.data = state["prompt"]
    scale.data = state["scale"]
    done = state["step"]

for step in range(done + 1, 7):
    optimizer.zero_grad()
    (model(data[step - 1] + prompt) * scale).pow(2).mean().backward()
    optimizer.step()
    if step % 2 == 0:
        state = {"prompt": prompt, "scale": scale, "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, out / "unfinished")
        os.replace(out / "unfinished", out / "latest.pt")
