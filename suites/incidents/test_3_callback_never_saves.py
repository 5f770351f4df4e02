"""A callback calls an overridden `save_model` under FSDP, and the save never starts, in four ways."""

import pytest
import transformers

from pytest_ckpt import Route
from suites.incidents.trainers import full_state, trainer_for
from suites.incidents.versions import FSDP_VERSIONS, installed
from suites.subjects import codes, llama, load_pretrained

pytestmark = pytest.mark.parametrize("fsdp", FSDP_VERSIONS)


class OwnTrainer(transformers.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        if installed("accelerate", "==0.34.*"):  # Its own fault, of flat shards, is not this incident's.
            self.accelerator.get_state_dict = full_state
        super().save_model(output_dir, _internal_call=True)


class SaveEvery(transformers.TrainerCallback):
    trainer = None

    def __init__(self, share=0.5, only_on_rank_zero=False):
        self.share, self.only_on_rank_zero = share, only_on_rank_zero

    def on_step_end(self, args, state, control, **kwargs):
        interval = int(state.max_steps * self.share)
        is_due = interval and state.global_step % interval == 0
        if is_due and (state.is_world_process_zero or not self.only_on_rank_zero):
            self.trainer.save_model(self.path)


def run(ckpt_roundtrip, fsdp, callback, state="FULL_STATE_DICT", sets_trainer=True, before=None):
    def train(trainer, path):
        callback.path = path
        if sets_trainer:
            callback.trainer = trainer
        if before:
            before(trainer)
        trainer.train()

    def wrap(model):
        return trainer_for(
            model,
            fsdp=fsdp,
            state=state,
            cls=OwnTrainer,
            callbacks=[callback],
            max_steps=1 if callback.only_on_rank_zero else 2,
        )

    return ckpt_roundtrip(
        llama, route=Route("callback", train, load_pretrained, wrap=wrap), topology=f"fsdp{fsdp}", check=False
    )


def test_the_code_as_posted_works(ckpt_roundtrip, fsdp):
    result = run(ckpt_roundtrip, fsdp, SaveEvery())
    assert (result.outcome, result.findings, result.outputs_compared) == ("passed", [], True)


def test_gathering_on_rank_zero_alone_hangs_or_aborts(ckpt_roundtrip, fsdp):
    result = run(ckpt_roundtrip, fsdp, SaveEvery(1, only_on_rank_zero=True))
    finding = result.findings[0]
    assert "did not call the same collectives" in finding.cause
    if finding.code == "hung":
        assert "rank 0 waits in" in finding.message
        assert "in on_step_end" in finding.message
        assert "rank 1 " in finding.message
    else:
        assert (finding.code, finding.signal) == ("crashed", "SIGABRT")


def test_a_sharded_state_dict_writes_nothing_until_it_is_switched(ckpt_roundtrip, fsdp):
    result = run(ckpt_roundtrip, fsdp, SaveEvery(), state="SHARDED_STATE_DICT")
    assert codes(result) == ["nothing-written"]
    assert "SHARDED_STATE_DICT" in result.findings[0].cause

    def switch(trainer):
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")

    assert (
        run(ckpt_roundtrip, fsdp, SaveEvery(), state="SHARDED_STATE_DICT", before=switch).outcome == "passed"
    )


def test_a_callback_without_its_trainer_raises(ckpt_roundtrip, fsdp):
    result = run(ckpt_roundtrip, fsdp, SaveEvery(), sets_trainer=False)
    assert codes(result) == ["save-raised"]
    assert "'NoneType' object has no attribute 'save_model'" in result.findings[0].message


def test_an_interval_that_rounds_down_to_zero_writes_nothing(ckpt_roundtrip, fsdp):
    result = run(ckpt_roundtrip, fsdp, SaveEvery(0.1))
    assert codes(result) == ["nothing-written"]
    assert "rounds down to zero" in result.findings[0].fix
