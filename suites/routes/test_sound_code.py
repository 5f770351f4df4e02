"""Sound models and save code that the plugin's own fill, calls and readers must not upset."""

import pytest
import torch
from torch import nn

from pytest_ckpt import Case
from suites.subjects import by, finding, passed


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def case(build=layers):
    return Case("layers", build, inputs=lambda model: (torch.randn(3, 4),))


def test_a_builder_may_train(ckpt_roundtrip):
    def build():
        model = layers()
        model(torch.ones(4)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        return model

    assert passed(ckpt_roundtrip(case(build), route="torch")).outputs_compared


def test_an_exported_program_has_no_eval_mode(ckpt_roundtrip):
    def export(model, path):
        torch.export.save(torch.export.export(model, (torch.ones(3, 4),)), path / "model.pt2")

    route = by(export, lambda fresh, path: torch.export.load(path / "model.pt2").module())
    assert passed(ckpt_roundtrip(case(), route=route)).outputs_compared


def test_a_load_may_make_inference_tensors(ckpt_roundtrip):
    def load(fresh, path):
        with torch.inference_mode():
            fresh.load_state_dict(torch.load(path / "model.pt"), assign=True)
        return fresh

    assert passed(ckpt_roundtrip(case(), route=by(load=load))).outputs_compared


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("doubled", self.bias.detach() * 2, persistent=False)
        self.register_load_state_dict_post_hook(lambda self, _: setattr(self, "doubled", self.bias.data * 2))


@pytest.mark.parametrize("scenario", ["roundtrip", "overwrite"])
def test_a_buffer_that_a_hook_derives_after_the_load(ckpt_roundtrip, scenario):
    assert passed(ckpt_roundtrip(case(Scaled), route=by(), scenario=scenario)).outputs_compared


def save_own(model, path, ctx):
    torch.save({name: each.to_local() for name, each in model.state_dict().items()}, path / f"{ctx.rank}.pt")


def load_from(fresh, file):
    for name, saved in torch.load(file).items():
        fresh.state_dict()[name].to_local().copy_(saved)
    return fresh


def test_a_file_for_each_rank_where_the_last_has_few_rows(ckpt_roundtrip):
    route = by(
        save_own, lambda fresh, path, ctx: load_from(fresh, path / f"{ctx.rank}.pt"), sharded_load=True
    )
    assert passed(ckpt_roundtrip(case(), route=route, topology="fsdp2", world_size=3)).outputs_compared


def test_such_files_are_not_blamed_for_a_load_that_takes_the_wrong_one(ckpt_roundtrip):
    route = by(save_own, lambda fresh, path: load_from(fresh, path / "0.pt"), sharded_load=True)
    result = ckpt_roundtrip(case(), route=route, topology="fsdp2", check=False)
    assert "its own piece" in finding(result, "bits-changed").fix
