"""A shortened fit of Lightning resumes as the whole one would, and gets fixes in Lightning's terms."""

import pytest

from suites.subjects import finding, passed

pytest.importorskip("lightning")

FIT = """
import sys, lightning, torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("score", -float(self.global_step))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return optimizer

lightning.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(900, 4), shuffle=False)
callbacks = [EarlyStopping("score"), ModelCheckpoint(sys.argv[1], save_top_k=-1)]
trainer = lightning.Trainer(devices=1, max_epochs=50, callbacks=callbacks, logger=False)
trainer.fit(Model(), loader, loader, ckpt_path=(sys.argv[2:] or [None])[0])
"""
PLATEAU = {
    "return optimizer": "scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)\n"
    "        return {'optimizer': optimizer, 'lr_scheduler': scheduler, 'monitor': 'score'}"
}
STEPS_IT_ITSELF = """
    def lr_scheduler_step(self, scheduler, metric):
        pass

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.lr_schedulers().step(self.trainer.callback_metrics["score"])

    def configure"""


@pytest.fixture
def resumed(play):
    return lambda edits: play(FIT, scenario="resume", resume="{checkpoint}", edits=edits)


def test_a_fit_that_counts_epochs_ends_with_a_whole_one_and_its_validation(resumed):
    result = passed(resumed({"[None])[0])": "[None])[0])\nassert trainer.global_step == 15"}))
    assert "Lightning got max_epochs=3 (see --ckpt-steps)" in result.notes


@pytest.mark.slow
def test_a_fit_that_counts_steps_overruns_its_epoch(resumed):
    edits = {"max_epochs=50": "max_steps=9000", 'EarlyStopping("score"), ': "", "loader, loader": "loader"}
    assert "one more batch" in finding(resumed(edits), "resume-diverged").cause


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"shuffle=False": "shuffle=True"}, "StatefulDataLoader"),
        ({"layer(batch)": "layer(batch + torch.rand_like(batch))"}, "on_save_checkpoint"),
    ],
)
def test_what_lightning_does_not_save_gets_a_fix_in_its_terms(resumed, edits, words):
    assert words in finding(resumed(edits), "resume-diverged").fix


@pytest.mark.slow
def test_a_scheduler_that_follows_a_score_loses_a_step_until_the_module_steps_it(resumed):
    assert "on_validation_epoch_end" in finding(resumed(PLATEAU), "resume-diverged").fix
    passed(resumed(PLATEAU | {"\n    def configure": STEPS_IT_ITSELF}))


@pytest.mark.slow
def test_an_interval_of_whole_epochs_stays_at_their_ends(resumed):
    edits = {"save_top_k=-1": "save_top_k=-1, every_n_train_steps=1800", 'EarlyStopping("score"), ': ""}
    result = resumed(edits)
    assert result.restored["data"] == "restored"
    assert "every_n_epochs" in finding(result, "work-lost").fix


@pytest.mark.slow
def test_a_stream_that_begins_anew_is_not_blamed_on_a_count(resumed):
    stream = "class Stream(torch.utils.data.IterableDataset):\n    __iter__ = torch.eye(4).__iter__\n"
    edits = {
        "loader = ": f"{stream}loader = ",
        "torch.randn(900, 4)": "Stream()",
        "save_top_k=-1": "save_top_k=-1, every_n_train_steps=50",
        'EarlyStopping("score"), ': "",
    }
    assert "StatefulDataLoader" in finding(resumed(edits), "work-lost").fix
