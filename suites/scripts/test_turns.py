"""Models and optimizers that take turns, so that a restart may begin with any of them."""

import pytest

from suites.subjects import finding, passed

TWO_MODELS = """
import os, random, torch
from torch import nn
torch.manual_seed(0)
one, two = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
first, second = torch.optim.Adam(one.parameters()), torch.optim.Adam(two.parameters(), 0.01)
kept, start = {"one": one, "two": two, "first": first, "second": second}, 0
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    for name, each in kept.items():
        each.load_state_dict(state[name])
    start = state["step"] + 1
    torch.set_rng_state(state["random"])
def train(optimizer):
    two(one(torch.randn(4, 2))).square().mean().backward()
    optimizer.step()
    first.zero_grad(), second.zero_grad()
def alone(model, optimizer):
    model(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
for step in range(start, 9):
    # train
    if step % 3 == 2:
        state = {name: each.state_dict() for name, each in kept.items()}
        torch.save(state | {"step": step, "random": torch.get_rng_state()}, "last.pt")
"""
IN_TURN = {"# train": "alone(one, first) if step % 2 else alone(two, second)"}
TURNS = {
    "a critic in every other step": {"# train": "step % 2 or train(second)\n    train(first)"},
    "twins in turn": IN_TURN | {"nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))": "nn.Linear(2, 2)"},
    "two tasks in turn": IN_TURN,
    "one gradient in any order": {
        "# train": "two(one(torch.randn(4, 2))).sum().backward()\n"
        "    for each in random.sample([first, second], 2):\n        each.step(), each.zero_grad()"
    },
}


@pytest.mark.sampled
@pytest.mark.parametrize("edits", TURNS.values(), ids=TURNS)
def test_a_restart_may_begin_with_another_optimizer(play, edits):
    passed(play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto"))


@pytest.mark.slow
@pytest.mark.parametrize("edits", TURNS.values(), ids=TURNS)
def test_the_one_that_is_not_loaded_is_found(play, edits):
    edits = edits | {"each.load_state_dict": "each is first or each.load_state_dict"}
    result = play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto")
    assert "optimizer has no state" in finding(result, "resume-diverged").cause
    assert result.restored["weights"] == "restored"
