"""Small models and sound save code that many tests start from."""

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from pytest_ckpt import Route, tiny_model
from pytest_ckpt.reports.text import describe


class Net(nn.Module):
    """Tied, with float and integer buffers, and two layers of one shape."""

    def __init__(self, tied=True):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.layers = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])
        self.norm = nn.BatchNorm1d(6)
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(6, 11, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, input_ids):
        hidden = self.embed(input_ids).flatten(0, 1)
        for layer in self.layers:
            hidden = self.drop(layer(hidden).tanh())
        return self.head(self.norm(hidden))


def llama():
    return tiny_model("llama", tied=False)


def tied_llama():
    return tiny_model("llama", tied=True)


def gathered(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def save(model, path, ctx):
    state = gathered(model)
    if ctx.rank == 0:
        torch.save(state, path / "model.pt")


def load(fresh, path, **options):
    fresh.load_state_dict(torch.load(path / "model.pt"), **options)
    return fresh


def load_pretrained(fresh, path):
    return type(fresh).from_pretrained(path)


def by(save=save, load=load, **options):
    return Route("mine", save, load, **options)


def codes(result):
    return [finding.code for finding in result.findings]


def finding(result, code):
    found = [each for each in result.findings if each.code == code]
    assert found, f"no {code} in {result.outcome}: {result.findings or result.notes}"
    return found[0]


def passed(result):
    """Unlike `check=True`, this does not take a skip or an expected failure for a pass."""
    assert result.outcome == "passed", describe(result)
    return result
