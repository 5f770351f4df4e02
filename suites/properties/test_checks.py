"""The checks find every single change, and never an untouched copy."""

import pytest
import torch
from hypothesis import assume, find, given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_ckpt import assert_bitwise_equal, strategies, tiny_model
from pytest_ckpt.checks.assertion import differences
from pytest_ckpt.state.fill import fill
from pytest_ckpt.state.state import read_module
from pytest_ckpt.state.tensors import as_bytes, dense, digest, named_tensors
from pytest_ckpt.workers.pickling import ModelCopier

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
models = strategies.module_trees() | strategies.tied_modules()


def copy_of(model):
    return ModelCopier.of(model)()


def named(findings, code):
    return {name for finding in findings if finding.code == code for name in finding.names}


def put(model, name, tensor):
    owner, _, attribute = name.rpartition(".")
    module = model.get_submodule(owner)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(
        module,
        attribute,
        nn.Parameter(tensor, requires_grad=False) if is_parameter and tensor is not None else tensor,
    )


@seeded
@given(models)
def test_an_untouched_copy_is_never_a_finding(model):
    assert differences(copy_of(model), model) == []


@seeded
@given(strategies.tensors())
def test_the_layout_does_not_count(tensor):
    assert_bitwise_equal(dense(tensor).clone(), tensor)


@seeded
@given(strategies.tensors().filter(torch.Tensor.numel), st.data())
def test_any_flipped_bit_is_found_at_its_element(tensor, data):
    flipped = as_bytes(tensor).clone()
    flipped[data.draw(st.integers(0, len(flipped) - 1))] ^= 1 << data.draw(
        st.integers(0, 0 if tensor.dtype == torch.bool else 7)
    )
    (finding,) = differences(flipped.view(tensor.dtype).reshape(tensor.shape), tensor)
    assert finding.code == "bits-changed"
    assert f"1 of {tensor.numel()} elements" in finding.message


@seeded
@given(models, st.data())
def test_any_dropped_tensor_is_found(model, data):
    name, broken = data.draw(st.sampled_from(list(named_tensors(model)))), copy_of(model)
    put(broken, name, None)
    assert name in named(differences(broken, model), "tensor-missing")


@seeded
@given(
    strategies.module_trees(strategies.tensors(torch.bfloat16, (1,), ["contiguous"]), ties=False), st.data()
)
def test_after_a_fill_any_swap_is_found(model, data):
    fill(model, seed=1)
    tensors, broken = named_tensors(model), copy_of(model)
    assume(len(tensors) > 1)
    first, second = data.draw(st.permutations(list(tensors)))[:2]
    put(broken, first, tensors[second].detach().clone())
    put(broken, second, tensors[first].detach().clone())
    assert named(differences(broken, model), "bits-changed") == {first, second}


@seeded
@given(strategies.tied_modules())
def test_any_broken_tie_is_found(model):
    broken = copy_of(model)
    broken.tied0 = copy_of(broken.tied0)
    findings = differences(broken, model)
    assert [finding.code for finding in findings] == ["tie-lost"]
    assert "tied0.weight" in findings[0].names
    assert "tied0.weight" in named(differences(model, broken), "tie-added")


@seeded
@given(model=models)
def test_a_stored_state_gives_back_every_byte(tmp_path_factory, model):
    state = read_module(model).stored(tmp_path_factory.getbasetemp() / "values")
    assert {name: digest(tensor.read()) for name, tensor in state.tensors.items()} == {
        name: digest(tensor) for name, tensor in named_tensors(model).items()
    }


@pytest.mark.parametrize(
    "trait",
    [
        lambda tensor: tensor.numel() == 0,
        lambda tensor: tensor.dim() == 0,
        lambda tensor: tensor.is_conj(),
        lambda tensor: not tensor.is_contiguous(),
        lambda tensor: tensor.numel() > 1 and tensor.untyped_storage().nbytes() < tensor.nbytes,
        lambda tensor: tensor.dtype == torch.float32 and bool(((tensor == 0) & tensor.signbit()).any()),
        lambda tensor: (
            tensor.dtype == torch.float32
            and bool((tensor.isnan() & (tensor.view(torch.int32) & 1 == 1)).any())
        ),
    ],
    ids=["empty", "scalar", "conjugate", "non-contiguous", "overlapping", "negative zero", "NaN payload"],
)
def test_the_strategy_reaches_each_hard_kind_of_tensor(trait):
    assert trait(find(strategies.tensors(), trait, settings=settings(seeded, max_examples=2000)))


@settings(seeded, max_examples=15)
@given(model=models)
def test_torch_save_keeps_any_drawn_model(ckpt_roundtrip, model):
    assert ckpt_roundtrip(model, route="torch").outcome == "passed"


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
@settings(seeded, max_examples=4)
@given(data=st.data())
def test_any_drawn_config_makes_a_model_that_comes_back(ckpt_roundtrip, architecture, data):
    config = data.draw(strategies.tiny_configs(architecture))
    model = tiny_model(architecture, config=config)
    assert {name: getattr(model.config, name) for name in config} == config
    assert ckpt_roundtrip(model).outputs_compared


def test_a_failure_shrinks_to_the_one_setting_that_matters():
    def has_biases(model):
        return any(name.endswith("q_proj.bias") for name, _ in model.named_parameters())

    found = find(
        strategies.tiny_configs("llama"),
        lambda config: has_biases(tiny_model("llama", config=config)),
        settings=seeded,
    )
    assert found == {"attention_bias": True}
    assert has_biases(find(strategies.tiny_models("llama"), has_biases, settings=seeded))
