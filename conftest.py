"""The public hooks in use. `ckpt_model = core` in pyproject.toml keeps the built-in cases beside these."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from pytest_ckpt import Case, Route, tiny_model


class RewardModel(nn.Module):
    """A tied language model inside a plain module, which hides the tie from the libraries."""

    def __init__(self):
        super().__init__()
        self.text_model = tiny_model("gemma2", tied=True)
        self.score = nn.Linear(self.text_model.config.vocab_size, 1)

    def forward(self, input_ids):
        return self.score(self.text_model(input_ids).logits[:, -1])


def save_atomically(model, path, ctx):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if ctx.rank == 0:
        torch.save(state, path / "model.tmp")
        os.replace(path / "model.tmp", path / "model.pt")


def load(fresh, path):
    fresh.load_state_dict(torch.load(path / "model.pt"))
    return fresh


def pytest_ckpt_cases():
    return [Case("reward-model", RewardModel)]


def pytest_ckpt_routes():
    return [Route("atomic", save_atomically, load)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tier is every test of `suites/unit` that starts no process."""
    for item in items:
        if item.get_closest_marker("sampled") and max(item.callspec.indices.values()) % 9 != 1:
            item.add_marker("slow")
        is_unit = item.path.parent.name == "unit"
        if is_unit and not {"ckpt_roundtrip", "ckpt_run"} & set(getattr(item, "fixturenames", ())):
            item.add_marker("quick")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("cuda"):
        if torch.cuda.device_count() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPU(s), and there are {torch.cuda.device_count()}")
