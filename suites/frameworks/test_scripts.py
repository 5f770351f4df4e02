"""Unchanged scripts for DeepSpeed, Lightning and Fabric, and scripts on several nodes."""

import json
from pathlib import Path

import pytest

from pytest_ckpt import Script
from suites.incidents.versions import installed
from suites.subjects import codes, finding, passed

TRAINER = "train.py --output_dir {out} --max_steps 4 --save_steps 2"
RESUME = "--resume_from_checkpoint {checkpoint}"


@pytest.fixture
def script(tmp_path, monkeypatch, ckpt_roundtrip):
    """Run one of the `scripts` as `train.py`, with each of `edits` made in it."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def script(name, command, resume=None, edits=None, **options):
        source = (Path(__file__).parent / "scripts" / f"{name}.py").read_text()
        for old, new in (edits or {}).items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        Path("train.py").write_text(source)
        scenario = "resume" if resume else "roundtrip"
        return ckpt_roundtrip(Script(name, command, resume=resume), scenario=scenario, check=False, **options)

    return script


@pytest.mark.parametrize(
    ("strategy", "topology"), [("ddp", "ddp"), ("fsdp", "fsdp1"), ("deepspeed_stage_3", "zero3")]
)
@pytest.mark.sampled
def test_a_lightning_script_gets_the_ranks_that_it_would_start(script, strategy, topology):
    result = passed(script("fit", f"python train.py {{out}} {strategy}", "{checkpoint}"))
    assert (result.topology, result.world_size, result.checks["training"]) == (topology, 2, "passed")


@pytest.mark.skipif(not installed("pytorch-lightning", "<2"), reason=".ci/run puts Lightning 1 on PYTHONPATH")
def test_lightning_1_takes_its_devices_as_gpus_and_is_a_library_wherever_it_is_installed(script):
    edits = {
        "import lightning\n": "import pytorch_lightning as lightning\n",
        "from lightning.pytorch": "from pytorch_lightning",
        'accelerator="gpu", devices=8': "gpus=8",
        "(self, batch)": "(self, batch, index)",
    }
    result = passed(script("fit", "python train.py {out} ddp_spawn", "{checkpoint}", edits))
    assert (result.topology, result.world_size, result.checks["training"]) == ("ddp", 2, "passed")


def test_a_fabric_script_does_too(script):
    result = passed(script("fabric", "python train.py {out}", "auto"))
    assert (result.topology, result.checks["training"]) == ("fsdp1", "passed")


def test_fabric_run_gives_its_options_to_the_ranks(script):
    command = "fabric run train.py --accelerator=cuda --devices=8 --strategy=fsdp {out}"
    result = passed(
        script(
            "fabric",
            command,
            "auto",
            edits={'accelerator="cuda", devices=4, strategy="fsdp"': "", "fabric.launch()": ""},
        )
    )
    assert (result.topology, result.world_size) == ("fsdp1", 2)


ONE_DEVICE = {"devices=8": "devices=1"}


@pytest.mark.parametrize("apart", [False, True])
def test_a_last_checkpoint_that_follows_the_best_one_loses_work(script, apart):
    """Lightning-AI/pytorch-lightning#19325"""
    savers = (
        "monitor='score'), ModelCheckpoint(out, save_last=True"
        if apart
        else "monitor='score', save_last=True"
    )
    result = script("fit", "python train.py {out} auto", edits={"save_last=True": savers, **ONE_DEVICE})
    if apart:
        passed(result)
    else:
        assert finding(result, "work-lost").names == ["{out}/last.ckpt"]
        assert "best by score" in result.findings[0].cause


def test_such_a_last_checkpoint_is_a_caution_while_every_score_is_the_best(script):
    edits = {"save_last=True": "monitor='score', mode='max', save_last=True", **ONE_DEVICE}
    (caution,) = passed(script("fit", "python train.py {out} auto", edits=edits)).cautions
    assert (caution.code, caution.names) == ("work-lost", ["{out}/last.ckpt"])


@pytest.mark.slow
def test_load_from_checkpoint_restores_only_the_weights(script):
    """Lightning-AI/pytorch-lightning#2576"""
    edits = {
        "model = Model()": "model = Model.load_from_checkpoint(checkpoint.pop()) if checkpoint else Model()",
        **ONE_DEVICE,
    }
    found = finding(script("fit", "python train.py {out} auto", "{checkpoint}", edits), "resume-diverged")
    assert "The optimizer has no state" in found.cause


def test_save_checkpoint_on_rank_0_alone_hangs(script):
    """Lightning-AI/pytorch-lightning#18878"""
    edits = {"trainer.save_checkpoint": "if trainer.is_global_zero:\n    trainer.save_checkpoint"}
    result = script("fit", "python train.py {out} ddp", edits=edits)
    assert codes(result) == ["hung"], result.findings
    assert "on every rank" in result.findings[0].fix


def zero3(gathers=True, **settings):
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": gathers}
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero, **settings}
    Path("zero3.json").write_text(json.dumps(config))


ENGINE = "deepspeed --num_gpus 8 train.py --deepspeed_config zero3.json --out {out}"
OWN_SETTINGS = {"bf16": {"enabled": True}, "optimizer": {"type": "Adam", "params": {"lr": 0.01}}}


def test_an_engine_resumes_under_its_own_launcher(script):
    zero3(**OWN_SETTINGS)
    result = passed(script("engine", ENGINE, "auto"))
    assert (result.topology, result.checks["tensors"], result.checks["training"]) == (
        "zero3",
        "passed",
        "passed",
    )


@pytest.mark.slow
def test_a_small_model_may_get_each_gradient_twice(script):
    zero3(**OWN_SETTINGS)
    twice = """class Twice(torch.nn.Sequential):
    def forward(self, batch):
        inputs = (batch.requires_grad_(), batch + 1)
        return sum(checkpoint(super(Twice, self).forward, each, use_reentrant=True) for each in inputs)
model = Twice("""
    edits = {"model = torch.nn.Sequential(": f"from torch.utils.checkpoint import checkpoint\n{twice}"}
    passed(script("engine", ENGINE, edits=edits))


def test_a_script_that_exports_placeholders_gets_their_cause(script):
    zero3(**OWN_SETTINGS)
    export = 'torch.save(model.state_dict(), f"{args.out}/final-{args.local_rank}.pt")'
    result = script("engine", ENGINE, edits={'engine.save_16bit_model(args.out, "final.pt")': export})
    assert "empty placeholders" in finding(result, "shape-changed").cause


def test_trainer_resumes_under_accelerates_yaml_file(script):
    settings = {"zero_stage": 2, "gradient_accumulation_steps": 1}
    config = {"distributed_type": "DEEPSPEED", "num_processes": 8, "deepspeed_config": settings}
    Path("zero2.yaml").write_text(json.dumps(config))
    result = passed(script("trainer", f"accelerate launch --config_file zero2.yaml {TRAINER}", RESUME))
    assert (result.topology, result.checks["training"]) == ("zero2", "passed")


@pytest.mark.parametrize("gathers", [False, True])
def test_trainers_export_needs_zero3_to_gather(script, gathers):
    zero3(gathers)
    result = script("trainer", f"torchrun --nproc_per_node 8 {TRAINER} --deepspeed zero3.json")
    if gathers:
        passed(result)
    else:
        assert finding(result, "nothing-written").names == ["{out}/final"]
        assert "stage3_gather_16bit_weights_on_model_save" in result.findings[0].cause


@pytest.mark.skipif(not installed("transformers", "==5.27.*"), reason="the fault is of transformers 5.27")
def test_the_save_on_each_node_fault_is_found_in_a_script(script):
    command = f"torchrun --nnodes 2 --nproc_per_node 8 {TRAINER} --save_on_each_node"
    result = script("trainer", command, RESUME, nodes=2)
    assert codes(result) == ["not-portable"]
    assert "node 1 lacks" in result.findings[0].message
    assert "{out}/checkpoint-2/model.safetensors" in result.findings[0].names


def test_a_script_that_saves_on_each_node_passes(script):
    edits = {"trainer = Trainer": "model.should_save_on_this_rank = bool\ntrainer = Trainer"}
    command = f"torchrun --nnodes 2 --nproc_per_node 8 {TRAINER} --save_on_each_node"
    assert passed(script("trainer", command, RESUME, edits, nodes=2)).checks["nodes"] == "passed"


def test_an_engine_needs_every_ranks_files_on_each_node(script):
    zero3(**OWN_SETTINGS)
    found = finding(script("engine", ENGINE, "auto", nodes=2), "not-portable")
    assert "node 0 lacks {out}/global_step2/bf16_zero_pp_rank_1" in found.message
