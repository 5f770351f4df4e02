"""A sound loop with two models, each with an optimizer of its own."""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import softplus

out = Path(sys.argv[1])
torch.manual_seed(0)
real = torch.randn(6, 4, 5)
generator = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 8)), nn.ReLU(), nn.Linear(8, 5))
critic = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 1))
for_generator, for_critic = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
parts = {"generator": generator, "critic": critic, "for_generator": for_generator, "for_critic": for_critic}

done = 0
if (out / "latest.pt").exists():
    state = torch.load(out / "latest.pt")
    for name, part in parts.items():
        part.load_state_dict(state[name])
    torch.set_rng_state(state["random"])
    done = state["step"]

for step in range(done + 1, 7):
    fake = generator(torch.randn(4, 3))
    for_critic.zero_grad()
    (softplus(critic(fake.detach())) + softplus(-critic(real[step - 1]))).mean().backward()
    for_critic.step()
    for_generator.zero_grad()
    softplus(-critic(fake)).mean().backward()
    for_generator.step()
    if step % 2 == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"step": step, "random": torch.get_rng_state()}, out / "unfinished")
        os.replace(out / "unfinished", out / "latest.pt")

torch.save(generator.state_dict(), out / "generator.pt")
