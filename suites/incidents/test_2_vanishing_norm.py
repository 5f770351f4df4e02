"""Llama under Accelerate's FSDP loses its final norm, because the state dict was never gathered."""

import pytest
from accelerate import Accelerator, FullyShardedDataParallelPlugin

from pytest_ckpt import Route, tiny_model
from suites.incidents.trainers import full_state
from suites.incidents.versions import installed
from suites.subjects import finding, load_pretrained


def llama():
    return tiny_model("llama", tied=False)


def prepare(model):
    plugin = FullyShardedDataParallelPlugin(
        sharding_strategy="FULL_SHARD",
        auto_wrap_policy="TRANSFORMER_BASED_WRAP",
        state_dict_type="FULL_STATE_DICT",
        use_orig_params=True,
        sync_module_states=True,
    )
    accelerator = Accelerator(fsdp_plugin=plugin, mixed_precision="bf16")
    return accelerator, accelerator.prepare(model)


def run(ckpt_roundtrip, save):
    return ckpt_roundtrip(
        llama, route=Route("reported", save, load_pretrained, wrap=prepare), topology="fsdp1", check=False
    )


def save_by_accelerator(prepared, path):
    accelerator, model = prepared
    inner = accelerator.unwrap_model(model)
    accelerator.save(inner.state_dict(), path / "model.safetensors", safe_serialization=True)
    if accelerator.is_main_process:
        inner.config.save_pretrained(path)


def save_pretrained(prepared, path):
    accelerator, model = prepared
    inner = accelerator.unwrap_model(model)
    state = inner.state_dict()
    if accelerator.is_main_process:
        inner.save_pretrained(path, state_dict=state)


def test_the_norm_is_removed_as_a_shared_tensor(ckpt_roundtrip):
    result = run(ckpt_roundtrip, save_by_accelerator)
    assert "model.norm.weight" in finding(result, "tensor-missing").names
    assert any(
        "Removed shared tensor" in said and "model.norm.weight" in said for said in result.while_saving
    )
    assert "not gathered" in result.findings[0].cause
    assert "get_state_dict" in result.findings[0].fix


@pytest.mark.parametrize("save", [save_by_accelerator, save_pretrained])
def test_the_flat_shards_are_named_even_where_nothing_is_logged(ckpt_roundtrip, save):
    assert "model.embed_tokens.weight" in finding(run(ckpt_roundtrip, save), "shape-changed").names


def test_the_fix_gathers_on_every_rank(ckpt_roundtrip):
    def save(prepared, path):
        accelerator, model = prepared
        state = (
            full_state(model) if installed("accelerate", "==0.34.*") else accelerator.get_state_dict(model)
        )
        if accelerator.is_main_process:
            accelerator.unwrap_model(model).save_pretrained(path, state_dict=state)

    result = run(ckpt_roundtrip, save)
    assert (result.outcome, result.findings, result.outputs_compared) == ("passed", [], True)
