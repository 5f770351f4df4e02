"""Saves that lose only what tame values lack, and models that cannot compute with just any values."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, MultivariateNormal

from pytest_ckpt import Case, tiny_model
from suites.subjects import Net, by, codes, finding, gathered, llama, load

LOSSES = {
    "last bit": ("float32", lambda x: (x.view(torch.int32) & ~1).view(x.dtype)),
    "clip": ("float16", lambda x: x.clamp(-30, 30)),
    "flush": ("float32", lambda x: x * (x.abs() > 1e-30)),
    "abs": ("bfloat16", torch.abs),
    "minus one": ("bfloat16", lambda x: x - 1 + 1),
    "through float16": ("bfloat16", lambda x: x.half().bfloat16()),
}


def changing(name, change):
    def save(model, path, ctx):
        state = gathered(model)
        if ctx.rank == 0:
            torch.save(state | {name: change(state[name])}, path / "model.pt")

    return by(save)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("build", "name"), [(llama, "model.norm.weight"), (Net, "layers.0.bias")])
def test_a_loss_in_one_small_tensor_fails(ckpt_roundtrip, build, name, loss):
    dtype, change = LOSSES[loss]
    result = ckpt_roundtrip(build, route=changing(name, change), dtype=dtype, check=False)
    assert finding(result, "bits-changed").names == [name]


@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "mamba", "qwen3"])
def test_training_in_float16_stays_finite(ckpt_roundtrip, model_type):
    result = ckpt_roundtrip(lambda: tiny_model(model_type), route="torch", scenario="resume", dtype="float16")
    assert [note for note in result.notes if "NaN" in note or "the fill" in note] == []


class Particular(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("spread", torch.ones(4))
        self.register_buffer("lower", torch.eye(4))
        self.register_buffer("prior", torch.full([4], 0.25))

    def forward(self, x):
        assert self.prior.sum() == 1
        mean = super().forward(x)
        density = MultivariateNormal(mean, scale_tril=self.lower).log_prob(torch.zeros(4))
        return density + Categorical(self.prior).entropy(), mean * self.spread.log()


PARTICULAR = Case("particular", Particular, inputs=lambda model: torch.randn(2, 8))


@pytest.mark.parametrize(
    ("route", "topology", "scenario"),
    [
        ("torch", "single", "roundtrip"),
        ("dcp", "fsdp2", "roundtrip"),
        ("torch", "fsdp1", "overwrite"),
        ("torch", "ddp", "resume"),
    ],
)
def test_only_the_tensors_that_the_model_minds_fall_back(ckpt_roundtrip, route, topology, scenario):
    result = ckpt_roundtrip(PARTICULAR, route=route, topology=topology, scenario=scenario)
    assert result.outcome == "passed"
    assert result.outputs_compared or scenario == "resume"
    assert [note.partition(", so ")[2] for note in result.notes if "the fill" in note] == [
        "spread got only tame values",
        "lower got only a multiple of the values that it was built with",
        "prior kept the values that it was built with",
    ]


@pytest.mark.parametrize("name", ["spread", "lower", "prior"])
def test_a_tensor_that_fell_back_still_has_to_come_back(ckpt_roundtrip, name):
    def load_all_but_one(fresh, path):
        kept = fresh.get_buffer(name).clone()
        load(fresh, path).get_buffer(name).copy_(kept)
        return fresh

    result = ckpt_roundtrip(PARTICULAR, route=by(load=load_all_but_one), check=False)
    assert finding(result, "bits-changed").names == [name]


def test_the_other_tensors_keep_their_hard_values(ckpt_roundtrip):
    result = ckpt_roundtrip(PARTICULAR, route=changing("bias", lambda x: x.clamp(-30, 30)), check=False)
    assert codes(result) == ["bits-changed"]


def test_a_model_that_raises_whatever_its_values_is_not_excused(ckpt_roundtrip):
    case = Case("wrong inputs", lambda: nn.Linear(8, 4), inputs=lambda model: torch.randn(2, 7))
    result = ckpt_roundtrip(case, route="torch", check=False)
    assert "shapes cannot be multiplied" in finding(result, "raised").message
    assert not any("the fill" in note for note in result.notes)
