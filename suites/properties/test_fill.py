"""No lossy save gets past the fill, and the filled models still compute something."""

import copy
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_ckpt import assert_bitwise_equal, tiny_model
from pytest_ckpt.recording import outputs
from pytest_ckpt.state.fill import Fallback, fill, find_fallbacks
from pytest_ckpt.zoo.catalog import CORE, model_types
from pytest_ckpt.zoo.inputs import infer_inputs

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=1000)

# Each float dtype, with the bits of its mantissa.
MANTISSA = {
    torch.float32: 23,
    torch.bfloat16: 7,
    torch.float16: 10,
    torch.float64: 52,
    torch.float8_e4m3fn: 3,
    torch.float8_e4m3fnuz: 3,
    torch.float8_e5m2: 2,
    torch.float8_e5m2fnuz: 2,
}
COMPLEX = {torch.float16: torch.complex32, torch.float32: torch.complex64, torch.float64: torch.complex128}
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def on_bits(change):
    return lambda x: change(x.view(INTEGERS[x.itemsize])).view(x.dtype)


def exactly(change):
    """Computed in float64, so that the loss is the change's own."""
    return lambda x: change(x.double()).to(x.dtype)


def by_way_of(there, back):
    """What `there` makes is stored in the tensor's own dtype."""
    return lambda x: exactly(back)(exactly(there)(x))


def quantized(x):
    step = x.abs().max() / 127
    return (x / step).round() * step


def pruned(x):
    return x.masked_fill(x.abs() == x.abs().min(), 0)


@st.composite
def losses(draw, dtype, count):
    """A lossy transform that a tensor of so many elements can show. A scalar is neither large nor tiny."""
    narrower = [each for each in MANTISSA if MANTISSA[each] < MANTISSA[dtype]]
    bit, limit = 1 << draw(st.integers(0, MANTISSA[dtype] - 1)), draw(st.floats(0.5, 31))
    threshold = draw(st.sampled_from([1e-2, 1e-6, 1e-12, 1e-30, 0]))
    kinds = {
        "drop the last bit": on_bits(lambda bits: bits & ~1),
        "abs": exactly(torch.abs),
        "relu": exactly(torch.relu),
        "store x - 1": by_way_of(lambda x: x - 1, lambda x: x + 1),
        "store x + 1": by_way_of(lambda x: x + 1, lambda x: x - 1),
        **{f"cast to {each}": lambda x, each=each: x.to(each).to(dtype) for each in narrower},
    }
    if count > 1:
        small = max(threshold, torch.finfo(dtype).smallest_normal)
        kinds |= {
            f"clip at {limit}": exactly(lambda x: x.clamp(-min(limit, 28), min(limit, 28))),
            f"flush below {small}": exactly(lambda x: x * (x.abs() >= small)),
            "round to two decimals": exactly(lambda x: x.round(decimals=2)),
            "quantize to int8": exactly(quantized),
            "prune the smallest": exactly(pruned),
            "store a difference from a base": by_way_of(lambda x: x - 0.75, lambda x: x + 0.75),
            "store an exponential": by_way_of(lambda x: (x / 16).exp(), lambda x: x.log() * 16),
            "divide by a loss scale": by_way_of(lambda x: x / 1024, lambda x: x * 1024),
            "clip the norm": exactly(lambda x: x * min(1, 10 / x.norm())),
            "sort": exactly(lambda x: x.flatten().sort().values.reshape(x.shape)),
            "reverse": exactly(lambda x: x.flatten().flip(0).reshape(x.shape)),
        }
        if dtype == torch.bfloat16:
            kinds["cast to float16"] = lambda x: x.half().bfloat16()
    if count > 2:
        kinds[f"clear bit {bit}"] = on_bits(lambda bits: bits & ~bit)
        kinds[f"set bit {bit}"] = on_bits(lambda bits: bits | bit)
    name = draw(st.sampled_from(sorted(kinds)))
    return name, kinds[name]


@seeded
@given(
    name=st.sampled_from(["weight", "bias", "running_mean", "A_log", "gamma"]),
    shape=st.lists(st.integers(1, 4), max_size=3),
    dtype=st.sampled_from(list(MANTISSA)),
    is_complex=st.booleans(),
    seed=st.integers(0, 1000),
    data=st.data(),
)
def test_every_lossy_save_of_a_single_tensor_is_caught(name, shape, dtype, is_complex, seed, data):
    model = nn.Module()
    model.register_buffer(name, torch.zeros(shape, dtype=COMPLEX.get(dtype, dtype) if is_complex else dtype))
    fill(model, seed)
    loaded = copy.deepcopy(model)
    tensor = loaded.get_buffer(name)
    floats = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    assert floats.double().isfinite().all()
    floats.copy_(data.draw(losses(dtype, floats.numel()))[1](floats))
    with pytest.raises(AssertionError, match="bits-changed"):
        assert_bitwise_equal(loaded, model)


def test_a_deep_model_has_an_outlier_in_every_matrix_and_in_each_kind_of_vector():
    state = tiny_model("bert").state_dict()
    large = {name for name, tensor in state.items() if tensor.min() <= -32}
    assert large > {name for name, tensor in state.items() if tensor.dim() == 2}
    assert {name.rpartition(".")[2] for name in large if state[name].dim() == 1} == {"weight", "bias"}
    assert all(0 < tensor.abs().min() < 1e-38 and tensor.min() < 0 for tensor in state.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("model_type", [each for each in CORE if each in model_types()])
def test_outputs_are_finite_and_depend_on_the_embeddings(model_type, dtype):
    model = tiny_model(model_type, dtype=dtype)
    inputs = infer_inputs(model)
    before = outputs.compute(model, inputs, torch.device("cpu"))
    assert outputs.is_finite(before)
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.Conv2d):
            layer.register_forward_hook(lambda module, _, output: output.roll(1, -1))
    after = outputs.compute(model, inputs, torch.device("cpu"))
    name = next(iter(before))
    assert (before[name] != after[name]).float().mean() > 0.5


@pytest.mark.parametrize("shape", [(3, 5), (300, 1000), (2, 70_000), (1, 2, 70_000)])
def test_values_do_not_depend_on_the_layout(shape):
    plain, permuted = nn.Module(), nn.Module()
    plain.register_buffer("weight", torch.zeros(shape))
    permuted.register_buffer("weight", torch.zeros(shape[::-1]).permute(*reversed(range(len(shape)))))
    fill(plain, 1), fill(permuted, 1)
    assert plain.weight.equal(permuted.weight)
    assert plain.weight.all()
    assert plain.weight.min() <= -32


def test_a_large_tensor_is_filled_a_piece_at_a_time():
    model = nn.Linear(2048, 2048)
    tracemalloc.start()
    fill(model, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.weight.nbytes / 8


@settings(seeded, max_examples=100)
@given(st.dictionaries(st.integers(0, 39).map(str), st.sampled_from(Fallback), max_size=4))
def test_the_search_gives_each_tensor_the_best_values_that_it_can_take(needs):
    order = [None, *Fallback]

    def not_finite(fallbacks):
        is_met = all(order.index(fallbacks.get(name)) >= order.index(each) for name, each in needs.items())
        return {"masked logits"} if is_met else None

    assert find_fallbacks([str(each) for each in range(40)], not_finite) == needs
