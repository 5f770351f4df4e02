"""A user's full-size config becomes a tiny model of the same structure and class."""

import copy
import logging

import pytest
import torch
import transformers
from torch import nn

from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.zoo.build import MOST_PARAMETERS, build_shrunk, is_tied
from pytest_ckpt.zoo.catalog import model_class, model_types
from pytest_ckpt.zoo.inputs import infer_inputs

# Settings in the style of published checkpoints, spelled as transformers 4 wrote them.
LARGE = {
    "llama": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "bos_token_id": 128000,
        "eos_token_id": [128001, 128008, 128009],
        "max_position_embeddings": 131072,
        "torch_dtype": "bfloat16",
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "phi3": {
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
    },
    "deepseek_v3": {
        "max_position_embeddings": 163840,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
    },
    "qwen2": {"use_sliding_window": True, "max_window_layers": 28, "num_key_value_heads": 4},
    "qwen2_5_vl": {
        "hidden_size": 3584,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    },
    "gemma3n_text": {"num_hidden_layers": 35, "num_kv_shared_layers": 15},
    "gemma4_text": {"num_hidden_layers": 36, "num_kv_shared_layers": 18},
    "nemotron_h": {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"},
    "llava": {
        "vision_config": {"model_type": "siglip_vision_model", "image_size": 384, "patch_size": 14},
        "text_config": {"model_type": "qwen2", "vocab_size": 152000},
        "image_token_index": 151646,
        "vision_feature_select_strategy": "full",
        "vision_feature_layer": -1,
    },
    "falcon": {
        "hidden_size": 8192,
        "num_attention_heads": 128,
        "num_kv_heads": 8,
        "new_decoder_architecture": True,
    },
    "gpt_neo": {"num_layers": 32, "attention_types": [[["global", "local"], 16]], "hidden_size": 2560},
    "whisper": {
        "d_model": 1280,
        "encoder_layers": 32,
        "decoder_layers": 4,
        "suppress_tokens": [1, 359, 50258],
    },
    "mamba2": {"hidden_size": 768, "num_heads": 24, "n_groups": 1},
}


def large(model_type):
    if model_type not in model_types():
        pytest.skip(f"this transformers has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(LARGE[model_type]))


@pytest.fixture
def said():
    """What transformers logs as a warning."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    yield messages
    logging.getLogger("transformers").removeHandler(handler)


@pytest.mark.parametrize("model_type", LARGE)
def test_a_large_config_gives_a_tiny_model_that_runs_and_is_left_unchanged(model_type):
    config = large(model_type)
    before = copy.deepcopy(config.to_dict())
    model = build_shrunk(config, model_class(model_type)).eval()
    assert type(model) is model_class(model_type)
    assert model.num_parameters() < MOST_PARAMETERS
    assert model(**infer_inputs(model))[0].isfinite().all()
    assert config.to_dict() == before


@pytest.mark.parametrize("model_type", ["llama", "phi3", "deepseek_v3"])
def test_scaled_rope_survives_and_is_read_back_without_a_warning(model_type, said, tmp_path):
    config = large(model_type)
    small = build_shrunk(config, model_class(model_type)).config
    small.save_pretrained(tmp_path)
    said.clear()
    loaded = type(config).from_pretrained(tmp_path)
    assert loaded.rope_scaling.keys() == config.rope_scaling.keys()
    assert said == []


def test_a_quantized_half_precision_checkpoint_gives_a_plain_model_with_distinct_special_tokens():
    model = build_shrunk(large("llama"), transformers.LlamaForCausalLM)
    config = model.config
    assert model.dtype == torch.float32
    assert not hasattr(config, "quantization_config")
    assert config.num_attention_heads > config.num_key_value_heads > 1
    assert len({config.bos_token_id, *config.eos_token_id} & set(range(config.vocab_size))) == 4


def test_the_class_that_is_asked_for_is_built_with_its_labels():
    config = transformers.BertConfig(id2label={0: "no", 1: "maybe", 2: "yes"})
    model = build_shrunk(config, transformers.BertForSequenceClassification)
    assert model(**infer_inputs(model)).logits.shape[-1] == 3
    assert model.config.id2label[1] == "maybe"


class ForeignConfig(transformers.PretrainedConfig):
    model_type = "foreign"

    def __init__(self, vocab_size=150_000, hidden_size=4096, num_layers=40, rows=1, **kwargs):
        self.vocab_size, self.hidden_size, self.num_layers = vocab_size, hidden_size, num_layers
        self.rows = rows
        super().__init__(**kwargs)


class Foreign(transformers.PreTrainedModel):
    config_class = ForeignConfig

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.embed = nn.Embedding(config.vocab_size, width)
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(config.num_layers)))
        self.table = nn.Parameter(torch.zeros(config.rows, width))
        self.post_init()

    def forward(self, input_ids):
        return self.layers(self.embed(input_ids))


def test_a_class_that_transformers_does_not_know_shrinks_by_the_general_rules():
    model = build_shrunk(ForeignConfig(), Foreign)
    assert model.num_parameters() < 10_000
    assert not is_tied(model)
    assert model(**infer_inputs(model)).isfinite().all()


def test_a_model_that_stays_large_is_refused_with_its_size_before_it_takes_memory():
    with pytest.raises(CannotRun, match=r"Foreign shrinks to 32,000,000,\d{3},\d{3} parameters"):
        build_shrunk(ForeignConfig(rows=10**12), Foreign)
