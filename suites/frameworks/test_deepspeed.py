"""ZeRO: the built-in routes, and mistakes from DeepSpeed's and transformers' issue trackers."""

import tempfile
from functools import partial

import pytest
import torch

from pytest_ckpt import Route
from suites.subjects import Net, by, codes, finding, llama, load, load_pretrained, passed, tied_llama


@pytest.mark.parametrize(
    ("route", "topology", "scenario", "build", "dtype"),
    [
        ("deepspeed", "zero2", "roundtrip", tied_llama, "bfloat16"),
        ("deepspeed", "zero3", "roundtrip", Net, None),
        ("deepspeed", "zero2", "resume", llama, None),
        ("deepspeed", "zero3", "resume", tied_llama, "bfloat16"),
        ("trainer", "zero2", "resume", tied_llama, None),
        ("trainer", "zero3", "roundtrip", tied_llama, None),
        ("trainer", "zero3", "resume", llama, None),
        ("accelerate", "zero2", "roundtrip", llama, None),
        ("accelerate", "zero3", "resume", tied_llama, None),
    ],
)
@pytest.mark.sampled
def test_the_built_in_routes_pass(ckpt_roundtrip, route, topology, scenario, build, dtype):
    result = ckpt_roundtrip(
        build, route=route, topology=topology, scenario=scenario, dtype=dtype, check=False
    )
    passed(result)


def engine_of(model, stage=3, gathers=True, **settings):
    """As its users configure it: with kernels that would be compiled, and with buckets of 2 GB."""
    import deepspeed

    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": gathers}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4}},
        "zero_optimization": zero | {"offload_optimizer": {"device": "cpu"}},
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config | settings)[0]


def save_16bit(engine, path):
    engine.save_16bit_model(path, "model.pt")


def save_placeholders(engine, path, ctx):
    if ctx.rank == 0:
        torch.save(engine.module.state_dict(), path / "model.pt")


def export_placeholders(engine, path, ctx):
    if ctx.rank == 0:
        engine.module.save_pretrained(path)


@pytest.mark.parametrize("route", [by(save_placeholders), by(export_placeholders, load_pretrained)])
def test_placeholders_that_are_saved_as_weights_get_their_cause(ckpt_roundtrip, route):
    """huggingface/transformers#20082"""
    found = finding(ckpt_roundtrip(llama, route=route, topology="zero3", check=False), "shape-changed")
    assert "ZeRO-3" in found.cause
    assert "save_16bit_model" in found.fix


def test_the_same_save_is_sound_under_zero2(ckpt_roundtrip):
    ckpt_roundtrip(llama, route=by(save_placeholders), topology="zero2")


def test_a_save_16bit_model_that_gathers_nothing_gets_its_cause(ckpt_roundtrip):
    """deepspeedai/DeepSpeed#1686"""
    route = by(save_16bit, wrap=partial(engine_of, gathers=False))
    found = finding(ckpt_roundtrip(llama, route=route, topology="zero3", check=False), "nothing-written")
    assert "stage3_gather_16bit_weights_on_model_save" in found.cause
    fixed = ckpt_roundtrip(llama, route=by(save_16bit, wrap=engine_of), topology="zero3")
    assert any("torch's Adam stood in" in note for note in fixed.notes)


def trainer_of(model, gathers):
    from transformers import Trainer, TrainingArguments

    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": gathers}
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
    settings = {"learning_rate": 0, "max_steps": 1, "save_strategy": "no", "deepspeed": config}
    arguments = TrainingArguments(tempfile.mkdtemp(), **settings)
    return Trainer(model, arguments, train_dataset=[{"input_ids": [3, 4], "labels": [3, 4]}] * 16)


def train_and_save_model(trainer, path):
    trainer.train()
    trainer.save_model(str(path))


def test_a_trainers_save_model_that_gathers_nothing_gets_its_cause(ckpt_roundtrip):
    """huggingface/transformers#21482"""
    broken, fixed = (
        by(train_and_save_model, load_pretrained, wrap=partial(trainer_of, gathers=each))
        for each in (False, True)
    )
    first = ckpt_roundtrip(llama, route=broken, topology="zero3", check=False).findings[0]
    assert "stage3_gather_16bit_weights_on_model_save" in first.cause
    ckpt_roundtrip(llama, route=fixed, topology="zero3")


def save_checkpoint(engine, path):
    engine.save_checkpoint(path)


def load_checkpoint(engine, path, **options):
    engine.load_checkpoint(path, **options)
    return engine


def test_save_checkpoint_on_rank_0_alone_hangs(ckpt_roundtrip):
    """deepspeedai/DeepSpeed#2993"""

    def save(engine, path, ctx):
        if ctx.rank == 0:
            engine.save_checkpoint(path)

    result = ckpt_roundtrip(
        llama, route=by(save, load_checkpoint, sharded_load=True), topology="zero2", check=False
    )
    assert codes(result) == ["hung"]
    assert "every rank" in result.findings[0].fix
    ckpt_roundtrip(llama, route=by(save_checkpoint, load_checkpoint, sharded_load=True), topology="zero2")


@pytest.mark.parametrize("whole", [True, False])
def test_a_users_engine_resumes_only_with_its_optimizers_state(ckpt_roundtrip, whole):
    def save(engine, path, ctx):
        engine.save_checkpoint(path)
        torch.save(torch.get_rng_state(), path / f"random-{ctx.rank}.pt")

    def resume(engine, path, ctx):
        engine.load_checkpoint(path, load_optimizer_states=whole)
        torch.set_rng_state(torch.load(path / f"random-{ctx.rank}.pt"))
        return engine

    route = by(save, resume, wrap=engine_of, resumable=True)
    result = ckpt_roundtrip(llama, route=route, topology="zero3", scenario="resume", check=False)
    assert codes(result) == ([] if whole else ["resume-diverged"])
    assert whole or result.findings[0].names[0].startswith("optimizer")


def test_an_engine_that_shards_nothing_proves_nothing(ckpt_roundtrip):
    route = Route("stage-0", save_16bit, load, wrap=partial(engine_of, zero_optimization={"stage": 0}))
    assert codes(ckpt_roundtrip(llama, route=route, topology="zero2", check=False)) == ["not-sharded"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"fp16": {"enabled": True}}, "cannot run fp16 on a CPU"),
        ({"optimizer": {"type": "Lion", "params": {"lr": 0.01}}}, "compile"),
    ],
)
def test_what_a_cpu_cannot_run_is_a_skip(ckpt_roundtrip, settings, reason):
    route = by(save_16bit, wrap=partial(engine_of, **settings))
    result = ckpt_roundtrip(llama, route=route, topology="zero2", check=False)
    if result.device == "cpu":
        assert result.outcome == "skipped", result.findings
        assert reason in result.reason
