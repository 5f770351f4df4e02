"""Each fault of an architecture, shown by the library alone. The zoo only makes the model small."""

import logging

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from pytest_ckpt.plan.faults import ARCHITECTURE_FAULTS
from pytest_ckpt.zoo.build import build_tiny
from pytest_ckpt.zoo.catalog import model_types

ROWS = {fault.key: fault for fault in ARCHITECTURE_FAULTS}
SHOWN = set()


def shows(*keys):
    """Runs a test on each model of these rows, where the installed versions are among the row's."""
    SHOWN.update(keys)
    models = [
        pytest.param(
            name,
            marks=pytest.mark.skipif(
                not (fault.is_installed() and name in model_types()), reason="not in this transformers"
            ),
        )
        for fault in map(ROWS.get, keys)
        for name in fault.models
    ]
    return pytest.mark.parametrize("model_type", models)


@pytest.fixture
def reload(tmp_path):
    def save_and_load(model, **options):
        model.save_pretrained(tmp_path)
        return type(model).from_pretrained(tmp_path, **options)

    return save_and_load


@pytest.fixture
def warned():
    """Returns what transformers has logged, were it only once in a process."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)

    def during(action):
        messages.clear()
        logging.Logger.warning_once.cache_clear()
        action()
        return "\n".join(messages)

    yield during
    logging.getLogger("transformers").removeHandler(handler)


def test_every_row_of_the_table_is_reproduced_here():
    assert set(ROWS) == SHOWN


@shows("chinese-clip-padding-row")
def test_chinese_clip_loses_the_padding_row(model_type, reload):
    model = build_tiny(model_type)
    torch.nn.init.ones_(model.text_model.embeddings.word_embeddings.weight)
    words = reload(model).text_model.embeddings.word_embeddings
    assert words.weight.ne(1).any(dim=1).nonzero().flatten().tolist() == [words.padding_idx]


@shows("zaya-balancing-bias")
def test_zaya_loses_its_last_balancing_bias(model_type, reload):
    model = build_tiny(model_type)
    model.model.layers[0].mlp.gate.balancing_biases.fill_(0.5)
    *others, last = reload(model).model.layers[0].mlp.gate.balancing_biases.tolist()
    assert (set(others), last) == ({0.5}, -1)


@shows("shieldgemma2-renamed-keys")
def test_shieldgemma2_loses_its_language_model(model_type, tmp_path):
    auto = transformers.AutoModelForImageTextToText
    auto.from_config(build_tiny(model_type).config).save_pretrained(tmp_path)
    _, report = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert "model.language_model.embed_tokens.weight" in report["missing_keys"]


@shows("qwen-omni-speakers")
def test_qwen_omni_cannot_load_what_it_saved(model_type, reload):
    model = build_tiny(model_type)
    with pytest.raises((OSError, ValueError), match=r"spk_dict\.pt"):
        reload(model)


@shows("borrowed-class", "borrowed-class-4.57")
def test_a_model_of_a_borrowed_class_warns_when_that_class_loads_it(model_type, tmp_path, warned):
    model = build_tiny(model_type)
    model.save_pretrained(tmp_path)
    said = warned(lambda: type(model).from_pretrained(tmp_path))
    assert f"You are using a model of type {model_type} to instantiate" in said.replace("`", "")


@shows("levit-growing-config")
def test_levit_lengthens_its_config_on_every_load(model_type, reload):
    model = build_tiny(model_type)
    assert reload(model).config.down_ops == [*model.config.down_ops, [""]]


@shows("maskformer-own-backbone")
def test_maskformer_calls_the_backbone_that_it_saved_unsupported(model_type, tmp_path, warned):
    model = build_tiny(model_type)
    assert model.config.backbone_config.model_type == "swin"
    model.save_pretrained(tmp_path)
    assert "Backbone maskformer-swin is not a supported model" in warned(
        lambda: type(model).from_pretrained(tmp_path)
    )


@shows("cohere-compass-default-rope")
def test_cohere_compass_misses_rope_parameters_that_are_there(model_type, tmp_path, warned):
    model = build_tiny(model_type)
    model.save_pretrained(tmp_path)
    assert "rope_theta" in (tmp_path / "config.json").read_text()
    assert "no RoPE parameters were found" in warned(lambda: type(model).from_pretrained(tmp_path))


@shows("siglip-default-tokens")
def test_siglip_warns_of_tokens_that_the_checkpoint_does_not_have(model_type, tmp_path, warned):
    model = build_tiny(model_type)
    model.save_pretrained(tmp_path)
    assert "49406" not in (tmp_path / "config.json").read_text()
    assert "(between 0 and 31999), got 49406" in warned(lambda: type(model).from_pretrained(tmp_path))


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@shows("deepseek-v4-sharded-class")
def test_deepseek_v4_loses_its_embeddings_if_saved_from_a_sharded_model(model_type, mesh, tmp_path):
    model = build_tiny(model_type, tied=False)
    cls, state = type(model), {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def missing_after_save():
        model.save_pretrained(tmp_path, state_dict=dict(state))
        return cls.from_pretrained(tmp_path, output_loading_info=True)[1]["missing_keys"]

    assert not missing_after_save()
    fully_shard(model, mesh=mesh)
    assert model.is_custom_code()
    assert "model.embed_tokens.weight" in missing_after_save()


def changed(model, loaded):
    """The names whose dtype or values differ."""
    before, after = (
        dict([*each.named_parameters(remove_duplicate=False), *each.named_buffers()])
        for each in (model, loaded)
    )
    return [
        name
        for name, each in before.items()
        if each.dtype != after[name].dtype or not each.equal(after[name])
    ]


@shows("table-computed-in-half")
def test_a_table_that_was_computed_in_half_precision_comes_back_otherwise(model_type, reload):
    model = build_tiny(model_type, dtype=torch.bfloat16)
    loaded, exact = reload(model), build_tiny(model_type)
    names = changed(model, loaded)
    assert names
    assert all(
        loaded.get_buffer(name).equal(exact.get_buffer(name).to(model.get_buffer(name))) for name in names
    )
    assert not set(names) & set(model.state_dict())


@shows("first-parameter-float32")
def test_one_float32_parameter_makes_the_load_cast_all(model_type, reload):
    model = build_tiny(model_type, dtype=torch.bfloat16)
    assert torch.bfloat16 in {each.dtype for each in model.parameters()}
    assert {each.dtype for each in reload(model, dtype="auto").parameters()} == {torch.float32}


@shows("granite-counter-float32")
def test_granite_loads_an_integer_counter_as_float32(model_type, reload):
    loaded = reload(build_tiny(model_type, dtype=torch.bfloat16))
    assert {each.dtype for name, each in loaded.named_buffers() if "num_batches" in name} == {torch.float32}


@shows("untied-embeddings", "untied-embeddings-4.44", "untied-embeddings-4.57")
def test_an_untied_encoder_decoder_loses_its_shared_embeddings(model_type, reload):
    model = build_tiny(model_type, tied=False)
    assert any(name.endswith("decoder.embed_tokens.weight") for name in changed(model, reload(model)))


@shows("longt5-recovers-embeddings")
def test_longt5_warns_of_embeddings_that_it_has(model_type, reload, warned):
    model = build_tiny(model_type, tied=False)
    assert "are newly initialized" in warned(lambda: reload(model))
    assert changed(model, reload(model)) == []


@shows("output-bias-zeroed")
def test_the_output_bias_is_lost(model_type, reload):
    model = build_tiny(model_type)
    torch.nn.init.ones_(model.get_output_embeddings().bias)
    assert not reload(model).get_output_embeddings().bias.any()


@shows("tie-setting-lost")
def test_the_setting_for_a_tie_is_not_saved(model_type, reload):
    model = build_tiny(model_type, tied=True)
    assert (model.config.tie_word_embeddings, reload(model).config.tie_word_embeddings) == (True, False)


@shows("bark-heads-lost")
def test_bark_loses_its_fine_heads(model_type, reload):
    model = build_tiny(model_type, tied=True)
    assert "fine_acoustics.lm_heads.0.weight" in changed(model, reload(model))


@shows("undeclared-tie", "zamba2-shared-block")
def test_a_tie_that_is_not_declared_cannot_be_saved(model_type, tmp_path):
    with pytest.raises(RuntimeError, match="shared tensors"):
        build_tiny(model_type, tied=model_type != "zamba2").save_pretrained(tmp_path)


@shows("xcodec-semantic-type")
def test_xcodec_cannot_tell_the_type_that_it_saved(model_type, reload, warned):
    model = build_tiny(model_type)
    assert "Could not determine semantic model type" in warned(lambda: reload(model))


def test_xlm_roberta_keeps_its_output_bias_on_the_other_versions(reload):
    model = build_tiny("xlm-roberta")
    torch.nn.init.ones_(model.lm_head.bias)
    assert (not reload(model).lm_head.bias.any()) == ROWS["output-bias-zeroed"].is_installed()


def test_untied_bart_keeps_its_shared_embeddings_on_the_other_versions(reload):
    model = build_tiny("bart", tied=False)
    assert bool(changed(model, reload(model))) == ROWS["untied-embeddings"].is_installed()
