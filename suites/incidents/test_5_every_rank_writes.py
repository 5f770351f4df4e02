"""Four ranks train XLM-RoBERTa, and each then copies the saved folder to a bucket."""

import shutil

from pytest_ckpt import Route, tiny_model
from suites.incidents.trainers import trainer_for
from suites.subjects import codes, load_pretrained


def run(ckpt_roundtrip, save):
    def build():
        return tiny_model("XLMRobertaForTokenClassification", config={"num_labels": 8})

    route = Route("upload", save, load_pretrained, wrap=trainer_for)
    return ckpt_roundtrip(build, route=route, topology="ddp", world_size=4, check=False)


def test_every_rank_is_named_with_its_line(ckpt_roundtrip, tmp_path):
    def save(trainer, path):
        trainer.train()
        trainer.save_model(path)
        shutil.copytree(path, tmp_path / "bucket", dirs_exist_ok=True)

    result = run(ckpt_roundtrip, save)
    assert codes(result)[0] == "many-writers"
    finding = result.findings[0]
    assert (finding.names[0], finding.ranks) == (str(tmp_path / "bucket"), [0, 1, 2, 3])
    assert f"rank 3 at {__file__}:{save.__code__.co_firstlineno + 3}" in finding.message
    assert "barrier" in finding.fix
    assert "race" in codes(result)


def test_a_guard_alone_still_copies_an_unfinished_folder(ckpt_roundtrip, tmp_path):
    def save(trainer, path):
        trainer.train()
        trainer.save_model(path)
        if trainer.args.process_index == 3:
            shutil.copytree(path, tmp_path / "bucket")

    finding = run(ckpt_roundtrip, save).findings[0]
    assert (finding.code, finding.ranks) == ("race", [0, 3])
    assert f"rank 3 at {__file__}:{save.__code__.co_firstlineno + 4}" in finding.message


def test_the_fix_is_a_barrier_and_a_guard(ckpt_roundtrip, tmp_path):
    def save(trainer, path):
        trainer.train()
        trainer.save_model(path)
        trainer.accelerator.wait_for_everyone()
        if trainer.is_world_process_zero():
            shutil.copytree(path, tmp_path / "bucket")

    result = run(ckpt_roundtrip, save)
    assert (result.outcome, result.findings, result.outputs_compared) == ("passed", [], True)
    assert (tmp_path / "bucket" / "model.safetensors").exists()
