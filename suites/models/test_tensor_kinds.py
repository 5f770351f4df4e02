"""Weights that are not plain dense tensors."""

from functools import partial

import pytest
import torch
from torch import nn

from pytest_ckpt import Case
from suites.subjects import by, codes, finding


def quantized(kind="Int8WeightOnlyConfig", **options):
    from torchao import quantization

    torch.manual_seed(0)  # As a model that is loaded does, every build has the same weights.
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
    quantization.quantize_(model, getattr(quantization, kind)(**options))
    return model


def case(build, **options):
    return Case("mine", build, inputs=lambda model: (torch.randn(2, 32),), **options)


@pytest.fixture(params=["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def build(request):
    pytest.importorskip("torchao")
    return partial(quantized, request.param)


@pytest.mark.parametrize("scenario", ["roundtrip", "overwrite"])
def test_quantized_weights_come_back(ckpt_roundtrip, build, scenario):
    result = ckpt_roundtrip(case(build), route="torch", scenario=scenario, check=False)
    assert (result.outcome, result.findings, result.outputs_compared) == ("passed", [], True)


@pytest.mark.parametrize("fill", [True, False])
def test_a_load_that_skips_the_quantized_weights_fails(ckpt_roundtrip, build, fill):
    def load(fresh, path):
        state = torch.load(path / "model.pt")
        for name, parameter in fresh.named_parameters():
            if type(parameter) is nn.Parameter:
                parameter.data.copy_(state[name])
        return fresh

    found = finding(ckpt_roundtrip(case(build, fill=fill), route=by(load=load), check=False), "bits-changed")
    assert {"0.weight.qdata", "0.weight.scale", "2.weight.qdata", "2.weight.scale"} <= set(found.names)
    assert "the load never set it" in found.cause


def test_a_wrapper_that_cannot_take_a_subclass_is_a_skip(ckpt_roundtrip):
    pytest.importorskip("torchao")
    result = ckpt_roundtrip(case(quantized), route="torch", topology="fsdp2", check=False)
    assert (result.outcome, result.reason) == ("skipped", "Int8Tensor lacks an operation that fsdp2 needs")


def test_a_setting_of_a_tensor_subclass_is_compared(ckpt_roundtrip):
    def load(fresh, path):
        fresh.load_state_dict(torch.load(path / "model.pt"), assign=True)
        fresh[0].weight.act_quant_kwargs = None
        return fresh

    pytest.importorskip("torchao")
    model = Case("mine", partial(quantized, "Int8DynamicActivationInt8WeightConfig"))
    found = finding(ckpt_roundtrip(model, route=by(load=load), check=False), "config-changed")
    assert found.names[0].startswith("0.weight.act_quant_kwargs")


def test_safetensors_refusal_of_a_subclass_is_explained(ckpt_roundtrip, build):
    result = ckpt_roundtrip(case(build), route="safetensors", check=False)
    assert "torch.save" in finding(result, "save-raised").fix


def test_a_lazy_module_is_told_to_run_once(ckpt_roundtrip):
    def lazy(runs):
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
        if runs:
            model(torch.randn(2, 32))
        return model

    result = ckpt_roundtrip(case(partial(lazy, False)), route="torch", check=False)
    assert codes(result) == ["build-raised"]
    assert "0.weight" in result.findings[0].message
    assert "Call the model once" in result.findings[0].fix
    ckpt_roundtrip(case(partial(lazy, True)), route="torch")
