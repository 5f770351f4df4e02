"""`assert_bitwise_equal` and `tiny_model`."""

import pytest
import torch

from pytest_ckpt import assert_bitwise_equal, tiny_model
from pytest_ckpt.checks.assertion import differences
from pytest_ckpt.state.state import read_module
from pytest_ckpt.state.tensors import find_ties


@pytest.mark.parametrize(
    ("actual", "expected", "said"),
    [
        (torch.tensor([0.0]), torch.tensor([-0.0]), r"-0\.0 became 0\.0"),
        (torch.ones(2).bfloat16(), torch.ones(2), "float32 came back as bfloat16"),
        (torch.ones(2, 1), torch.ones(2), r"\[2\] came back as \[2, 1\]"),
        (
            torch.tensor([[1, 5], [9, 4]]),
            torch.tensor([[1, 2], [3, 4]]),
            r"2 of 4 elements.*worst at \[1, 0\]: 3 became 9",
        ),
        (torch.eye(2).to_sparse(), torch.eye(2), "sparse_coo"),
        (torch.ones(2, device="meta"), torch.ones(2), "meta device"),
        ({"a": torch.ones(1)}, {"b": torch.ones(1)}, "tensor-missing  b"),
        ({"state": {0: {"step": 1}}}, {"state": {0: {"step": 2}}}, r"state\.0\.step: 2 became 1"),
    ],
)
def test_there_is_no_tolerance(actual, expected, said):
    with pytest.raises(AssertionError, match=said):
        assert_bitwise_equal(actual, expected)


def test_equal_nans_match_and_a_state_dict_has_no_ties():
    assert differences(torch.tensor(torch.nan), torch.tensor(torch.nan)) == []
    model = tiny_model("gpt2", tied=True)
    assert differences({name: each.clone() for name, each in model.state_dict().items()}, model) == []


@pytest.mark.parametrize("other", [None, [1.0], {}])
def test_what_cannot_be_compared_is_refused(other):
    with pytest.raises(TypeError):
        assert_bitwise_equal(torch.ones(1), other)


def test_interleaved_views_are_not_a_tie():
    matrix = torch.ones(3, 2)
    assert find_ties({"a": matrix[:, 0], "b": matrix[:, 1], "c": matrix[0]}).share_memory == [
        ("a", "c"),
        ("b", "c"),
    ]


def digests(model):
    return read_module(model).digests()


def test_a_tiny_model_is_filled_alike_every_time_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    model = tiny_model("llama", tied=False, dtype="bfloat16")
    assert torch.equal(torch.get_rng_state(), state)
    assert digests(model) == digests(tiny_model("Llama", tied=False, dtype=torch.bfloat16))
    assert len({digests(model)[name] for name in model.state_dict()}) == len(model.state_dict())
