"""Fine-tuning Gemma 2 dies at Trainer's first save, because a plain module around it hides the tie."""

import pytest
import transformers
from safetensors.torch import load_model, save_model
from torch import nn

from pytest_ckpt import Route, tiny_model
from suites.incidents.trainers import trainer_for
from suites.subjects import codes


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.text_model = tiny_model("gemma2", tied=True)

    def forward(self, input_ids, labels=None):
        return self.text_model(input_ids=input_ids, labels=labels)


@pytest.mark.parametrize("topology", ["single", "ddp"])
def test_trainer_cannot_save_the_wrapped_model(ckpt_roundtrip, topology):
    result = ckpt_roundtrip(Wrapper, route="trainer", topology=topology, check=False)
    assert codes(result) == ["save-raised"]
    (finding,) = result.findings
    assert finding.names == ["text_model.lm_head.weight", "text_model.model.embed_tokens.weight"]
    assert "wrapper hides the tie" in finding.cause
    assert "save_model" in finding.fix


def test_a_bare_gemma_saves_well(ckpt_roundtrip):
    assert ckpt_roundtrip(lambda: tiny_model("gemma2", tied=True), route="trainer").outputs_compared


class TieAwareTrainer(transformers.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        if self.args.should_save:
            save_model(self.model, f"{output_dir}/model.safetensors")


def load(fresh, path):
    load_model(fresh, path / "model.safetensors")
    return fresh


@pytest.mark.parametrize("topology", ["single", "ddp"])
def test_the_fix_saves_by_a_function_that_knows_ties(ckpt_roundtrip, topology):
    def train_and_save(trainer, path):
        trainer.train()
        trainer.save_model(path)

    route = Route(
        "tie-aware", train_and_save, load, wrap=lambda model: trainer_for(model, cls=TieAwareTrainer)
    )
    assert ckpt_roundtrip(Wrapper, route=route, topology=topology).outputs_compared
