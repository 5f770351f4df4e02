"""Tiny models are tiny, are what they are called, and keep what makes them themselves."""

import re
import socket
import sys

import pytest
import torch
import transformers

from pytest_ckpt.compat.transformers import config_class
from pytest_ckpt.core.errors import BadInput, CannotRun
from pytest_ckpt.zoo.build import MOST_PARAMETERS, build_tiny, forms, is_tied
from pytest_ckpt.zoo.catalog import CORE, model_class, model_types, resolve
from pytest_ckpt.zoo.inputs import infer_inputs
from pytest_ckpt.zoo.quirks import QUIRKS, quirk_of
from pytest_ckpt.zoo.recipes import RECIPES

# One of each family, and of each general rule.
SAMPLE = [
    "bamba",
    "clip",
    "deepseek_v3",
    "detr",
    "dpt",
    "encodec",
    "gemma3",
    "gpt_oss",
    "jamba",
    "mamba2",
    "qwen2_vl",
    "qwen3_next",
    "recurrent_gemma",
    "resnet",
    "sam",
    "swin",
    "switch_transformers",
    "videomae",
    "wav2vec2",
]


def installed(model_type):
    if model_type not in model_types():
        pytest.skip(f"this transformers has no {model_type}")
    return model_type


def kinds_of_parameter(model):
    return {re.sub(r"\d+", "N", name) for name, _ in model.named_parameters(remove_duplicate=False)}


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("llama", ("llama", None)),
        (" XLM_Roberta ", ("xlm-roberta", None)),
        ("gpt-neox", ("gpt_neox", None)),
        ("llamaforcausallm", ("llama", "LlamaForCausalLM")),
        ("GPT2LMHeadModel", ("gpt2", "GPT2LMHeadModel")),
        ("BertForSequenceClassification", ("bert", "BertForSequenceClassification")),
    ],
)
def test_names_resolve_however_they_are_spelled(name, meaning):
    assert resolve(name) == meaning


def test_a_near_miss_is_refused_with_a_suggestion():
    with pytest.raises(BadInput, match=r"unknown model 'mixtrall'.*'mixtral'"):
        resolve("mixtrall")


@pytest.mark.parametrize("model_type", CORE)
def test_every_form_of_the_core_is_real_and_trains(model_type):
    for tied in forms(installed(model_type)):
        model = build_tiny(model_type, tied=tied).train()
        assert is_tied(model) == tied
        assert model.num_parameters() < 70_000
        model(**infer_inputs(model))[0].square().mean().backward()
        gradients = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
        assert 0 < torch.cat(gradients).norm() < torch.inf


def test_a_form_that_does_not_exist_is_left_out_and_refused():
    assert forms("llama") == [True, False]
    assert forms("vit") == [False]
    with pytest.raises(BadInput, match="ViTModel cannot be tied"):
        build_tiny("vit", tied=True)


def test_a_form_that_the_config_refuses_is_bad_input_and_not_a_skip():
    if transformers.__version__ < "5":
        pytest.skip("DBRX's parts cannot be rebuilt from their settings in transformers 4")
    assert forms("dbrx") == [False]
    with pytest.raises(BadInput, match=r"DbrxForCausalLM cannot be tied: .*not supported"):
        build_tiny("dbrx", tied=True)


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_tiny_model_runs(model_type):
    model = build_tiny(installed(model_type)).eval()
    assert model.num_parameters() <= MOST_PARAMETERS
    with torch.no_grad():
        assert model(**infer_inputs(model))[0].numel() > 0


@pytest.mark.skipif(
    transformers.__version__ < "5", reason="transformers 4 is slow on the meta device, or fails"
)
@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_tiny_model_has_every_kind_of_parameter_of_the_full_one(model_type):
    model = build_tiny(model_type)
    with torch.device("meta"):
        full = type(model)(config_class(model_type)(**quirk_of(model_type).start))
    assert kinds_of_parameter(model) == kinds_of_parameter(full)


def test_grouped_heads_and_routed_experts_stay():
    config = build_tiny("mixtral").config
    assert config.num_attention_heads > config.num_key_value_heads > 1
    assert config.num_local_experts > config.num_experts_per_tok > 1


def test_the_vocabulary_cannot_be_sharded_evenly():
    assert build_tiny("llama").get_input_embeddings().num_embeddings % 2 == 1


def test_a_model_is_built_in_its_dtype_and_not_cast_to_it():
    model = build_tiny("llama", dtype=torch.bfloat16)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert torch.get_default_dtype() == torch.float32


def test_derived_settings_follow_an_override():
    model = build_tiny("llama", config={"hidden_size": 64, "num_hidden_layers": 3})
    assert [layer.self_attn.head_dim for layer in model.model.layers] == [16] * 3


def test_lists_by_layer_follow_an_overridden_depth():
    model = build_tiny("gemma2", config={"num_hidden_layers": 5})
    assert len(model.model.layers) == 5
    assert model(**infer_inputs(model)).logits.isfinite().all()


def test_settings_that_the_config_restates_follow_an_override():
    model = build_tiny("LlamaForSequenceClassification", config={"num_labels": 5, "rope_theta": 1.0})
    assert model.score.out_features == len(model.config.id2label) == 5
    assert model.model.rotary_emb.inv_freq.eq(1).all()


def test_the_kinds_of_layer_follow_the_switches_that_choose_them():
    config = build_tiny(
        installed("qwen3"), config={"use_sliding_window": True, "max_window_layers": 1}
    ).config
    assert config.layer_types == ["full_attention", "sliding_attention"]


def test_the_depth_follows_a_list_of_layers():
    model = build_tiny(installed("qwen3"), config={"layer_types": ["full_attention"] * 3})
    assert len(model.model.layers) == 3


def test_an_override_reaches_an_alias_and_a_sub_config():
    assert build_tiny("gpt2", config={"hidden_size": 16}).config.n_embd == 16
    text = build_tiny("llava", config={"text_config": {"num_hidden_layers": 1}}).config.text_config
    assert (text.num_hidden_layers, text.hidden_size) == (1, 32)


def test_an_override_that_only_the_text_model_knows_goes_to_it():
    model = build_tiny("llava", config={"num_hidden_layers": 1})
    assert (model.config.text_config.num_hidden_layers, model.config.vision_config.num_hidden_layers) == (
        1,
        2,
    )


def test_key_value_heads_follow_fewer_query_heads():
    assert build_tiny("mixtral", config={"num_attention_heads": 1}).config.num_key_value_heads == 1


@pytest.mark.parametrize("name", ["attn_implementation", "_attn_implementation"])
def test_the_attention_kernel_can_be_chosen(name):
    assert build_tiny("llama", config={name: "eager"}).config._attn_implementation == "eager"


def test_special_tokens_follow_a_smaller_vocabulary():
    assert build_tiny("gpt2", config={"vocab_size": 11}).config.eos_token_id == 10


def test_an_override_that_the_library_refuses_is_bad_input():
    with pytest.raises(BadInput, match=r"'hidden_size': 30.*attention heads"):
        build_tiny("bert", config={"hidden_size": 30})


def test_a_missing_package_is_named():
    if transformers.utils.is_detectron2_available():
        pytest.skip("detectron2 is installed")
    with pytest.raises(CannotRun, match=r"requires the detectron2 library$"):
        build_tiny("layoutlmv2")


def test_a_backbone_is_not_downloaded(monkeypatch):
    calls = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **_: calls.append(arguments) or [])
    assert isinstance(build_tiny("detr"), model_class("detr"))
    assert calls == []


def test_every_row_and_recipe_names_a_type_that_exists():
    if transformers.__version__ < "5":
        pytest.skip("the tables also name the types of transformers 5")
    known = set()
    for name in transformers.CONFIG_MAPPING:
        module = sys.modules[config_class(name).__module__]
        known |= {
            name,
            *(vars(each).get("model_type") for each in vars(module).values() if isinstance(each, type)),
        }
    named = {name for row in QUIRKS if not row.versions for name in row.types.split()} | set(RECIPES)
    assert named - known == set()
