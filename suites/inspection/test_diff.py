"""`diff` finds one flipped bit between any two formats, and nothing between equal ones."""

import itertools
import json
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from transformers import AutoModelForCausalLM

from pytest_ckpt import assert_bitwise_equal, inspect_checkpoint, tiny_model
from pytest_ckpt.formats import readers
from pytest_ckpt.inspection.diff import diff_paths


def in_training(model):
    model(input_ids=torch.arange(4)[None]).logits.sum().backward()
    (optimizer := torch.optim.AdamW(model.parameters(), lr=0)).step()
    return optimizer.state_dict()


WRITERS = {
    "pretrained": lambda model, path: model.save_pretrained(path),
    "shards": lambda model, path: model.save_pretrained(path, max_shard_size="30KB"),
    "safetensors": lambda model, path: save_model(model, path / "weights.safetensors"),
    "torch": lambda model, path: torch.save(model.state_dict(), path / "model.pt"),
    "legacy": lambda model, path: torch.save(
        model.state_dict(), path / "a.bin", _use_new_zipfile_serialization=False
    ),
    "nested": lambda model, path: torch.save(
        {"state_dict": model.state_dict(), "optimizer_states": [in_training(model)], "epoch": 1},
        path / "a.ckpt",
    ),
    "dcp": lambda model, path: dcp.save({"model": model.state_dict()}, checkpoint_id=path),
}


def write_all(model, path, writers=WRITERS):
    for name in writers:
        (path / name).mkdir(parents=True)
        WRITERS[name](model, path / name)


def flip(tensor, index):
    tensor.data.view(torch.uint8)[(*index[:-1], index[-1] * tensor.itemsize)] ^= 1


def found(a, b):
    return [(finding.code, finding.names) for finding in diff_paths(a, b).findings]


@pytest.mark.parametrize("tied", [False, True])
def test_one_bit_is_found_between_any_two_formats(tmp_path, tied):
    model, name = tiny_model("llama", tied=tied), "model.layers.1.mlp.up_proj.weight"
    write_all(model, tmp_path / "a")
    flip(model.get_parameter(name), (5, 7))
    write_all(model, tmp_path / "b")
    for one, other in itertools.product(WRITERS, repeat=2):
        assert found(tmp_path / "a" / one, tmp_path / "a" / other) == [], (one, other)
        (finding,) = diff_paths(tmp_path / "a" / one, tmp_path / "b" / other).findings
        assert (finding.code, finding.names[0].endswith(name)) == ("bits-changed", True), (one, other)
        assert "elements differ, the worst at [5, 7]" in finding.message


def test_fused_experts_equal_the_separate_ones_that_save_pretrained_writes(tmp_path):
    model = tiny_model("mixtral", tied=False)
    write_all(model, tmp_path, ["pretrained", "torch"])
    assert found(tmp_path / "torch", tmp_path / "pretrained") == []
    assert_bitwise_equal(model, tmp_path / "pretrained")
    expert = next(each for name, each in model.named_parameters() if "experts" in name)
    flip(expert, (1,) * expert.dim())
    with pytest.raises(AssertionError, match=r"bits-changed .*experts.*: 1 of"):
        assert_bitwise_equal(tmp_path / "pretrained", model)


def test_a_model_that_save_pretrained_renames_equals_its_state_dict(tmp_path):
    write_all(tiny_model("qwen2_vl"), tmp_path, ["pretrained", "dcp"])
    assert found(tmp_path / "pretrained", tmp_path / "dcp") == []


@pytest.mark.slow
def test_the_built_in_routes_write_sound_checkpoints_that_equal_each_other(run, pytester):
    options = (
        "--ckpt-model=llama",
        "--ckpt-route=all",
        "--ckpt-topology=ddp,fsdp2",
        "-k",
        "llama-tied",
    )
    run(
        "--ckpt-roundtrip", *options, "--ckpt-scenario=golden", "--ckpt-golden=stored", "--ckpt-golden-update"
    )
    folders = sorted(pytester.path.glob("stored/*/*/*/data-*/checkpoint"))
    assert len(folders) >= 12
    assert {str(each): said for each in folders if not (said := inspect_checkpoint(each))} == {}
    untrained = [each for each in folders if each.parts[-4] not in ("peft", "trainer")]
    assert {str(each): wrong for each in untrained if (wrong := found(untrained[0], each))} == {}


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_gives_the_live_weights_and_their_float32_copies(written, stage):
    folder = written("zero")
    for name in (f"live{stage}.pt", f"float{stage}.pt"):
        state = torch.load(folder / name)
        assert_bitwise_equal(folder / f"stage{stage}", folder / name)
        assert_bitwise_equal(folder / f"universal{stage}", folder / name)
        flip(state["transformer.h.1.mlp.c_fc.weight"], (31, 2))
        with pytest.raises(
            AssertionError, match=r"c_fc.weight: 1 of \d+ elements differ, the worst at \[31, 2\]"
        ):
            assert_bitwise_equal(folder / f"stage{stage}", state)


@pytest.mark.parametrize("lost", ["model.norm.weight", "lm_head.weight", "model.layers.0.mlp.up_proj.weight"])
def test_a_lost_tensor_does_not_pass_for_a_tied_one(tmp_path, lost):
    model = tiny_model("llama", tied=False)
    state = {key: each.fill_(1) if "norm" in key else each for key, each in model.state_dict().items()}
    save_file(state, tmp_path / "a.safetensors")
    torch.save({"model": {key: each for key, each in state.items() if key != lost}}, tmp_path / "b.pt")
    assert found(tmp_path / "a.safetensors", tmp_path / "b.pt") == [("tensor-missing", [lost])]
    assert found(tmp_path / "b.pt", tmp_path / "a.safetensors") == [("tensor-unexpected", [lost])]


def test_a_buffer_that_is_named_like_the_state_of_training_is_compared(tmp_path):
    state = {"weight": torch.rand(2), "loss.scale": torch.rand(2)}
    save_file(state, file := tmp_path / "model.safetensors")
    assert_bitwise_equal(state, file)
    with pytest.raises(AssertionError, match=r"tensor-missing  loss\.scale"):
        assert_bitwise_equal({"weight": state["weight"]}, file)


def test_casts_shapes_settings_and_the_state_of_training_are_compared(written):
    run, a, b = written("trainer"), written("pretrained"), written("pretrained")
    differences = dict(found(run / "checkpoint-4", run / "checkpoint-8")[::-1])
    assert set(differences) == {"bits-changed", "config-changed"}
    assert "state.0.exp_avg" in str(found(run / "checkpoint-4", run / "checkpoint-8"))
    with pytest.raises(ValueError, match="has several checkpoints; name one"):
        diff_paths(run, a)
    model = tiny_model("llama", tied=False, config={"rms_norm_eps": 0.5})
    model.model.norm.half()
    model.lm_head.weight.data = model.lm_head.weight.data[1:]
    model.save_pretrained(b)
    (b / "tokenizer.json").write_text((a / "tokenizer.json").read_text().replace("w7", "x7"))
    assert dict(found(a, b)) == {
        "shape-changed": ["lm_head.weight"],
        "dtype-changed": ["model.norm.weight"],
        "config-changed": ["config.rms_norm_eps"],
        "part-changed": ["tokenizer.json"],
    }


def test_a_copy_of_a_training_checkpoint_needs_every_file_and_an_export_does_not(written):
    run = written("trainer")
    original, copy = run / "checkpoint-8", shutil.copytree(run / "checkpoint-8", run / "copy")
    same = diff_paths(original, copy)
    assert not same.findings
    assert {"model.safetensors", "optimizer.pt", "scheduler.pt", "config.json"} <= set(same.equal)
    shutil.copy(run / "checkpoint-4" / "trainer_state.json", copy)
    for name in ("config.json", "optimizer.pt", "rng_state_1.pth"):
        (copy / name).unlink()
    assert dict(found(original, copy)) == {
        "config-changed": ["trainer_state.json.global_step"],
        "part-changed": ["config.json", "optimizer.pt", "rng_state_1.pth"],
    }
    AutoModelForCausalLM.from_pretrained(original).save_pretrained(run / "export")
    assert found(original, run / "export") == []


def test_the_model_is_found_beside_its_average_and_under_a_wrapper(tmp_path):
    state = {f"{layer}.weight": torch.rand(2, 2) for layer in range(400)}
    save_file(state, export := tmp_path / "export.safetensors")
    wrapped = {f"_orig_mod.{key}": tensor for key, tensor in state.items()}
    torch.save(
        {"ema": {key: tensor + 1 for key, tensor in state.items()}, "model": wrapped},
        file := tmp_path / "a.pt",
    )
    assert found(export, file) == found(file, export) == []
    save_file({"1.weight": state["0.weight"]}, moved := tmp_path / "moved.safetensors")
    with pytest.raises(AssertionError, match="tensor-missing"):
        assert_bitwise_equal(moved, {"0.weight": state["0.weight"]})


def test_a_cast_is_told_from_other_values(tmp_path):
    weight = torch.rand(9, 9)
    for name, tensor in {
        "full": weight,
        "cast": weight.bfloat16(),
        "other": (weight + 0.1).bfloat16(),
    }.items():
        save_file({"weight": tensor}, tmp_path / f"{name}.safetensors")
    full, cast, other = (tmp_path / f"{name}.safetensors" for name in ("full", "cast", "other"))
    for pair in ((full, cast), (cast, full)):
        assert f"{cast} is exactly {full} after a cast to bfloat16" in diff_paths(*pair).findings[0].message
    assert "the values differ too" in diff_paths(full, other).findings[0].message


def test_a_pipeline_that_lacks_a_model_differs_and_a_damaged_one_equals_nothing(written):
    a, b = written("pipeline"), written("pipeline")
    (a / "vae").mkdir()
    save_file({"weight": torch.ones(1)}, a / "vae" / "model.safetensors")
    assert found(a, b) == [("tensor-missing", ["vae/model.safetensors"])]
    (a / "vae" / "model.safetensors").write_bytes(b"")
    assert found(a, a) == [("file-invalid", [str(a / "vae" / "model.safetensors")])]


def test_differences_add_up_over_blocks_in_any_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_CACHED", 64)
    monkeypatch.setattr(readers, "_LARGE", 64)
    values = torch.rand(7, 5, 21)
    dcp.save({"w": values}, checkpoint_id=tmp_path / "dcp")
    values = values.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    values[0, 0, 0] += 0.5
    values[6, 3, 20] += 2
    torch.save({"w": values}, tmp_path / "permuted.pt")
    (finding,) = diff_paths(tmp_path / "dcp", tmp_path / "permuted.pt").findings
    assert finding.message.startswith("w: 2 of 735 elements differ, the worst at [6, 3, 20]")


def test_the_command_reports_as_json_and_imports_neither_transformers_nor_a_file_from_here(tmp_path):
    save_file({"w": torch.tensor([0.0])}, tmp_path / "a.safetensors")
    torch.save({"w": torch.tensor([-0.0])}, tmp_path / "b.pt")
    (tmp_path / "tqdm.py").write_text("raise SystemExit('a file of the current folder was imported')")
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "pytest_ckpt",
        "diff",
        "--json",
        "a.safetensors",
        "b.pt",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert json.loads(done.stdout)["results"][0]["findings"][0]["message"].endswith("0.0 became -0.0")
    assert " transformers\n" not in done.stderr
