"""A stage that begins at one of Lightning's own counts is brought forward."""

import pytest

from suites.subjects import finding, passed

pytestmark = pytest.mark.slow
pytest.importorskip("lightning")

FIT = """
import sys, lightning, torch
from lightning.pytorch.callbacks import BaseFinetuning

class Thaw(BaseFinetuning):
    def __init__(self, milestones=(5, 10)):
        super().__init__()
        self.milestones = milestones
    def freeze_before_training(self, module):
        self.freeze(module.body)
    def finetune_function(self, module, epoch, optimizer):
        if epoch == self.milestones[0]:
            self.make_trainable(module.body)
            module.body.requires_grad_(True)

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.weight = torch.nn.Linear(8, 8), torch.nn.Linear(8, 1), 1.0
    def training_step(self, batch):
        # stage
        return self.weight * self.head(self.body(batch)).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

torch.manual_seed(0)
trainer = lightning.Trainer(max_epochs=40, callbacks=[], enable_progress_bar=False)
loader = torch.utils.data.DataLoader(torch.randn(800, 8), 8)
trainer.fit(Net(), loader, ckpt_path=(sys.argv[1:] or [None])[0])
"""


def resumed(play, edits):
    return play(FIT, "python train.py", "resume", edits=edits, resume="{checkpoint}")


def test_layers_that_a_callback_unfreezes_once_are_frozen_in_a_restart(play):
    edits = {"callbacks=[]": "callbacks=[Thaw()]"}
    assert "Only the resumed run has frozen body" in finding(resumed(play, edits), "resume-diverged").cause
    shuffled = resumed(play, edits | {"8), 8)": "8), 8, shuffle=True)"})
    assert any("has frozen body" in each.cause for each in shuffled.findings), shuffled.findings
    passed(resumed(play, edits | {"epoch == ": "epoch >= "}))


TEACHER = """        self.teacher = torch.nn.Linear(8, 8).requires_grad_(False)
    def on_train_epoch_end(self):
        if self.current_epoch == 1:
            self.teacher.load_state_dict(self.body.state_dict())
    def training_step"""


def test_a_teacher_that_is_copied_from_a_saved_student_later_is_not_lost(play):
    stage = "batch = self.teacher(batch) if self.current_epoch >= 2 else batch"
    passed(resumed(play, {"    def training_step": TEACHER, "# stage": stage}))


@pytest.mark.parametrize(("count", "start"), [("current_epoch", 20), ("global_step", 2000)])
def test_a_switch_at_one_of_its_counts_has_to_be_made_again(play, count, start):
    stage = f"if self.{count} == {start}:\n            self.weight = 0.5"
    assert finding(resumed(play, {"# stage": stage}), "resume-diverged")
    passed(resumed(play, {"# stage": stage.replace("==", ">=")}))


def test_a_slow_step_accumulates_two_batches_and_a_lost_order_still_shows(play):
    edits = {
        "callbacks=[]": "accumulate_grad_batches=10",
        "# stage": "began = __import__('time').process_time()\n"
        "        while __import__('time').process_time() < began + 0.12: pass",
    }
    assert any("accumulated 2 batches in place of 10" in note for note in passed(resumed(play, edits)).notes)
    assert resumed(play, edits | {"8), 8)": "8), 8, shuffle=True)"}).restored["data"] == "lost"
