"""The five incidents as their reporters had them: a script, a launcher, and a model at its real size."""

import json
import os
from pathlib import Path

import pytest

from pytest_ckpt.compat.accelerate import FORGETS_THE_EPOCH
from pytest_ckpt.reports.text import describe
from suites.incidents.versions import installed
from suites.subjects import codes, finding

SCRIPTS = Path(__file__).parent / "scripts"
FSDP = f"accelerate launch --config_file {SCRIPTS / 'fsdp.yaml'} train.py {{out}}"
LLAMA_13B = {"model_type": "llama", "hidden_size": 5120, "num_hidden_layers": 40, "num_attention_heads": 40}
gathers = pytest.mark.skipif(
    installed("accelerate", "==0.34.*"),
    reason="its get_state_dict returns flat shards; see test_library_faults",
)
variant = pytest.mark.skipif(installed("transformers", "<5"), reason="the routes test it on the older stacks")


@pytest.fixture
def incident(play, project):
    def incident(number, config, command="python train.py {out}", **options):
        (project / "base").mkdir(exist_ok=True)
        (project / "base" / "config.json").write_text(json.dumps({"vocab_size": 512} | config))
        (script,) = SCRIPTS.glob(f"{number}_*.py")
        return play(script.read_text(), command, **options)

    return incident


def assert_passes(result, topology):
    assert (result.outcome, result.topology) == ("passed", topology), describe(result)
    assert result.checks["tensors"] == "passed"


def test_1_a_wrapper_hides_the_tie(incident):
    result = incident(1, {"model_type": "gemma2"})
    assert codes(result) == ["save-raised"], describe(result)
    assert result.findings[0].names == ["text_model.lm_head.weight", "text_model.model.embed_tokens.weight"]
    assert "wrapper hides the tie" in result.findings[0].cause


def test_1_corrected(incident):
    own_trainer = """class TieAware(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        import os, safetensors.torch
        os.makedirs(output_dir, exist_ok=True)
        safetensors.torch.save_model(self.model, f"{output_dir}/model.safetensors")

TieAware(model="""
    assert_passes(incident(1, {"model_type": "gemma2"}, edits={"Trainer(model=": own_trainer}), "single")


def test_2_the_state_is_not_gathered(incident):
    result = incident(2, LLAMA_13B, FSDP)
    assert "model.embed_tokens.weight" in finding(result, "shape-changed").names, describe(result)
    assert "model.norm.weight" in finding(result, "tensor-missing").names
    assert "written at train.py:20" in result.findings[0].message
    assert "not gathered" in result.findings[0].cause
    assert any("Removed shared tensor" in said for said in result.while_saving)


@gathers
def test_2_corrected(incident):
    edits = {"accelerator.unwrap_model(model).state_dict()": "accelerator.get_state_dict(model)"}
    assert_passes(incident(2, LLAMA_13B, FSDP, edits=edits), "fsdp1")


@variant
@pytest.mark.parametrize(
    ("edits", "code", "text"),
    [
        (
            {"if interval and": "if state.global_step == 2 and state.is_world_process_zero and"},
            "hung",
            "did not call the same collectives",
        ),
        ({"max_steps * 0.5": "max_steps * 0.1"}, "nothing-written", "2 optimizer steps"),
        ({"callback.trainer = trainer": ""}, "raised", "has no attribute 'trainer'"),
        (
            {
                "trainer.train()": "plugin = trainer.accelerator.state.fsdp_plugin\n"
                "plugin.set_state_dict_type('SHARDED_STATE_DICT')\ntrainer.train()"
            },
            "nothing-written",
            "SHARDED_STATE_DICT",
        ),
    ],
    ids=["on rank 0", "an interval of 0", "no trainer", "a sharded state dict"],
)
def test_3_the_save_never_starts(incident, edits, code, text):
    result = incident(3, LLAMA_13B, FSDP, edits=edits)
    # gloo aborts if the other rank is in another collective, and waits if it is in none.
    assert [each.replace("crashed", "hung") for each in codes(result)] == [code], describe(result)
    assert text in describe(result)


@gathers
def test_3_as_posted_it_works(incident):
    assert_passes(incident(3, LLAMA_13B, FSDP), "fsdp1")


def test_4_the_reported_arguments_do_not_crash_on_cpu(incident):
    """The report's cause is unconfirmed, and its optimizer cannot run here. The result says so."""
    result = incident(4, {"model_type": "gpt2"})
    assert_passes(result, "single")
    assert result.device == "cuda" or any("paged_adamw_32bit needs a GPU" in note for note in result.notes)


SAVING_AGAIN = """torch.save(model.state_dict(), file)
model.load_state_dict(torch.load(file, mmap=True, map_location="cpu"), assign=True)
"""


def test_4_a_crash_in_checkpoint_code_has_its_signal_and_line(incident):
    edits = {
        "torch.save(model.state_dict(), file)\n": f"{SAVING_AGAIN}torch.save(model.state_dict(), file)\n"
    }
    result = incident(4, {"model_type": "gpt2"}, edits=edits)
    assert (codes(result), result.findings[0].signal) == (["crashed"], "SIGBUS"), describe(result)
    assert "at train.py:25" in result.findings[0].message


def test_4_corrected(incident):
    renaming = "torch.save(model.state_dict(), file + '.new')\nimport os\nos.replace(file + '.new', file)\n"
    edits = {"torch.save(model.state_dict(), file)\n": SAVING_AGAIN + renaming}
    assert_passes(incident(4, {"model_type": "gpt2"}, edits=edits), "single")


@pytest.fixture
def copying(incident, project, monkeypatch):
    """Were the copy carried out, it would reach only this stand-in, which fails."""
    (project / "gsutil").write_text("#!/bin/sh\nexit 1\n")
    (project / "gsutil").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}{os.pathsep}{os.environ['PATH']}")
    command = "torchrun --nproc_per_node 4 train.py {out}"
    return lambda edits: incident(5, {"model_type": "xlm-roberta"}, command, edits=edits)


def test_5_every_rank_copies(copying):
    result = copying({})
    assert "train.py:15" in finding(result, "race").message, describe(result)
    found = finding(result, "many-writers")
    assert (found.names, found.ranks) == (["gs://bucket/model"], [0, 1])
    assert "rank 1 at train.py:16" in found.message


def test_5_corrected(copying):
    guarded = (
        "trainer.accelerator.wait_for_everyone()\nif trainer.is_world_process_zero():\n    subprocess.run"
    )
    assert_passes(copying({"subprocess.run": guarded}), "ddp")


THREE_EPOCHS = """
import sys, transformers
transformers.set_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=32))
data = [dict(input_ids=[token, 1], labels=[token, 1]) for token in range(12)]
args = transformers.TrainingArguments(sys.argv[1], per_device_train_batch_size=2, save_steps=2, report_to=[])
transformers.Trainer(model, args, train_dataset=data).train(*sys.argv[2:])
"""


@pytest.mark.slow
def test_a_later_epochs_order_is_blamed_on_the_accelerate_that_forgets_it(play):
    result = play(THREE_EPOCHS, "torchrun --nproc_per_node 2 train.py {out}", "resume", resume="{checkpoint}")
    assert ("Upgrade Accelerate" in describe(result)) == FORGETS_THE_EPOCH
