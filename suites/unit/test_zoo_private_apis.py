"""The private parts of transformers that the zoo reads still behave as it expects."""

import pytest
import torch
import transformers

from pytest_ckpt.compat import transformers as compat

five = pytest.mark.skipif(transformers.__version__ < "5", reason="new in transformers 5")


def test_the_auto_tables_name_classes_by_task():
    tables = compat.auto_tables()
    assert tables[""]["llama"] == ("LlamaModel",)
    assert tables["CAUSAL_LM"]["llama"] == ("LlamaForCausalLM",)
    assert tables[""]["funnel"] == ("FunnelModel", "FunnelBaseModel")


def test_declared_settings_tell_a_derived_setting_by_its_default():
    declared = compat.declared_settings(transformers.LlamaConfig())
    assert (declared["hidden_size"], declared["num_key_value_heads"]) == (4096, None)


def test_the_outputs_of_a_backbone_are_read_under_the_name_that_sets_them():
    assert list(compat.stored_settings(transformers.ResNetConfig(out_indices=[2, 3]))["out_indices"]) == [
        2,
        3,
    ]


@five
def test_the_settings_of_single_layers_are_read_as_they_are_given():
    own = {1: {"intermediate_size": 8}}
    assert compat.stored_settings(transformers.LlamaConfig(per_layer_config=own))[compat.PER_LAYER] == own


@five
def test_a_config_tells_whether_it_takes_rotary_sections():
    assert compat.takes_mrope(transformers.Qwen2VLTextConfig())
    assert not compat.takes_mrope(transformers.Qwen2Config())


def test_a_constructor_runs_in_the_dtype_and_the_default_is_restored_even_if_it_raises():
    class Failing(transformers.LlamaPreTrainedModel):
        def __init__(self, config):
            raise RuntimeError(torch.get_default_dtype())

    with pytest.raises(RuntimeError, match="float16"):
        compat.construct(Failing, transformers.LlamaConfig(), torch.float16)
    assert torch.get_default_dtype() == torch.float32
