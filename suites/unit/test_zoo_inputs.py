"""Inputs are read off a model without running it."""

import pytest
import torch
import transformers
from torch import nn

from pytest_ckpt.zoo.build import build_tiny, is_tied
from pytest_ckpt.zoo.inputs import infer_inputs


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(40, 4), nn.Embedding(9, 4)
        self.head = nn.Linear(4, 40)

    def forward(self, tokens, targets=None):
        return self.head(self.words(tokens) + self.positions(tokens))


def test_a_plain_module_gets_tokens_that_fit_its_smallest_embedding():
    inputs = infer_inputs(Plain())
    assert list(inputs) == ["tokens"]
    assert inputs["tokens"].max() < 9


def test_a_plain_module_is_tied_if_any_parameter_is_shared():
    model = Plain()
    assert not is_tied(model)
    model.head.weight = model.words.weight
    assert is_tied(model)


class NeedsMore(Plain):
    def forward(self, input_ids, state):
        return state


class NoVocabulary(nn.Identity):
    def forward(self, input_ids):
        return input_ids


@pytest.mark.parametrize("model", [nn.Linear(2, 2), nn.ModuleList(), NeedsMore(), NoVocabulary()], ids=type)
def test_a_module_that_does_not_say_what_it_takes_gets_none(model):
    assert infer_inputs(model) is None


def test_inputs_are_fixed_and_leave_the_global_generator_alone():
    model = build_tiny("llava", dtype=torch.bfloat16)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model was run"))
    state = torch.get_rng_state()
    first = infer_inputs(model)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    torch.testing.assert_close(infer_inputs(model), first, rtol=0, atol=0)
    assert first["pixel_values"].dtype == torch.bfloat16


def test_llava_looks_at_its_image():
    model = build_tiny("llava").eval()
    inputs = infer_inputs(model)
    other = inputs | {"pixel_values": -inputs["pixel_values"]}
    assert not torch.equal(model(**inputs).logits[:, -1], model(**other).logits[:, -1])


@pytest.mark.parametrize(
    ("cls", "name", "shape"),
    [
        ("WhisperModel", "input_features", (80, 3000)),
        ("ViTModel", "pixel_values", (3, 224, 224)),
    ],
)
def test_a_full_size_model_gets_the_shape_that_it_insists_on(cls, name, shape):
    cls = getattr(transformers, cls)
    with torch.device("meta"):
        inputs = infer_inputs(cls(cls.config_class()))
    assert inputs[name].shape[1:] == shape
    assert inputs[name].device.type == "cpu"


@pytest.mark.parametrize(
    "cls", ["BartForSequenceClassification", "GPT2ForSequenceClassification", "BertForMultipleChoice"]
)
def test_heads_with_demands_of_their_own_run(cls):
    model = build_tiny(cls).eval()
    assert model(**infer_inputs(model)).logits.isfinite().all()


def test_a_subclass_that_passes_its_arguments_on_gets_those_of_its_parent():
    class Scaled(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs).logits

    assert "input_ids" in infer_inputs(Scaled(build_tiny("llama").config))


def test_an_adapter_gets_the_inputs_of_its_base():
    peft = pytest.importorskip("peft")
    base = build_tiny("whisper")
    expected = infer_inputs(base)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    torch.testing.assert_close(infer_inputs(model), expected, rtol=0, atol=0)
