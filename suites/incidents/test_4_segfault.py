"""Training GPT-2 dies with only "Segmentation fault".

The reported arguments do not crash on CPU, and the cause is unconfirmed. The tests here run them in
isolation all the same, and reproduce and reduce a crash in checkpoint code that is real.
"""

import os
import tempfile

import pytest
import torch

from pytest_ckpt import Route, tiny_model
from suites.incidents.trainers import trainer_for
from suites.subjects import codes

REPORTED = {
    "bf16": True,
    "gradient_checkpointing": True,
    "gradient_accumulation_steps": 4,
    "learning_rate": 2e-4,
}


def train(**settings):
    model = tiny_model("gpt2", dtype="bfloat16").train()
    trainer = trainer_for(model, **REPORTED | settings)
    return trainer.train().global_step, trainer.args.n_gpu


def test_the_reported_arguments_do_not_crash_on_cpu(ckpt_run):
    assert ckpt_run(lambda: train(use_cpu=True)).values == [(2, 0)]


@pytest.mark.cuda(1)
def test_with_the_paged_optimizer(ckpt_run):
    pytest.importorskip("bitsandbytes")
    assert ckpt_run(lambda: train(optim="paged_adamw_32bit")).values[0][0] == 2


@pytest.mark.cuda(2)
def test_under_data_parallel(ckpt_run):
    assert ckpt_run(train).values == [(2, torch.cuda.device_count())]


def load_and_save_again(
    mmap=False, assign=False, same_path=False, dtype="float32", tied=True, strict=True, protocol=2, **_
):
    folder = tempfile.mkdtemp()
    model = tiny_model("gpt2", dtype=dtype, tied=tied)
    torch.save(model.state_dict(), f"{folder}/a.pt")
    model.load_state_dict(torch.load(f"{folder}/a.pt", mmap=mmap), assign=assign, strict=strict)
    torch.save(model.state_dict(), f"{folder}/{'a' if same_path else 'b'}.pt", pickle_protocol=protocol)


BAD = {
    "mmap": True,
    "assign": True,
    "same_path": True,
    "dtype": "bfloat16",
    "tied": False,
    "strict": False,
    "protocol": 4,
}


def test_saving_over_a_mapped_file_dies_of_sigbus_with_its_stack(ckpt_run):
    result = ckpt_run(lambda: load_and_save_again(**BAD), check=False)
    assert codes(result) == ["crashed"]
    assert result.findings[0].signal == "SIGBUS"
    assert "in load_and_save_again" in result.findings[0].message
    assert "mmap=True" in result.findings[0].cause


def test_three_of_the_differences_bring_it_on(ckpt_minimize):
    assert ckpt_minimize(load_and_save_again, {}, BAD) == {"mmap": True, "assign": True, "same_path": True}


def test_the_fix_writes_a_new_file_and_renames_it(ckpt_roundtrip):
    def save(model, path):
        torch.save(model.state_dict(), path / "new.pt")
        os.replace(path / "new.pt", path / "model.pt")

    def load(fresh, path):
        fresh.load_state_dict(torch.load(path / "model.pt", mmap=True), assign=True)
        fresh.tie_weights()
        return fresh

    route = Route("renames", save, load, resave=True)
    assert ckpt_roundtrip(lambda: tiny_model("gpt2"), route=route, scenario="overwrite").outputs_compared
