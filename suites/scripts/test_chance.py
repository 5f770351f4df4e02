"""What a script's libraries draw by chance, and what can be judged though two runs differ."""

import pytest

from pytest_ckpt.reports.text import describe
from suites.scripts.test_late_faults import EPOCHS, STEPPED
from suites.subjects import codes, finding, passed

pytestmark = pytest.mark.slow

LIBRARY = """
import random
class Jitter:
    def __init__(self):
        self.generator = random.Random()
"""


def resumed(play, edits, **options):
    return play(EPOCHS, "python train.py", "resume", resume="{checkpoint}", edits=edits, **options)


def test_a_generator_that_a_library_makes_without_a_seed_is_judged_like_any_other(play, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "jitters.py").write_text(LIBRARY)
    edits = {
        "# make": "import jitters\njitter = jitters.Jitter()",
        "# feed": "batch = batch + jitter.generator.random()",
        "# end": "kept = jitter.generator.getstate()",
    }
    env = {"PYTHONPATH": str(folder)}
    assert codes(result := resumed(play, edits, env=env)) == ["resume-diverged"], describe(result)
    passed(resumed(play, edits | {"# load": "jitter.generator.setstate(kept)"}, env=env))


INSIDE_AN_EPOCH = {
    "# make": "schedule, stop = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 90), False",
    "# load": "schedule.load_state_dict(kept)",
    "for epoch in range(start, epochs):": "epoch = start\nwhile epoch < epochs and not stop:",
    "# begin": "epoch and schedule.step()",
    "for (batch,) in loader:": "for index, (batch,) in enumerate(loader):",
    STEPPED: f"""{STEPPED}        if index == 1:
            state = {{"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}}
            state |= {{"kept": schedule.state_dict(), "random": torch.get_rng_state()}}
            torch.save(state, f"epoch-{{epoch}}.pt")
""",
    EPOCHS[EPOCHS.index("    # end") :]: "    epoch += 1\n",
}


@pytest.mark.parametrize("noise", ["0", "random.SystemRandom().random()"])
def test_a_restart_that_skips_the_rest_of_its_epoch_is_not_told_to_mend_its_schedule(play, noise):
    result = resumed(play, INSIDE_AN_EPOCH | {"# feed": f"batch = batch + {noise}"})
    assert "never trained" in finding(result, "resume-diverged").cause
    assert "one step ahead" not in describe(result)


def test_noise_alone_is_not_taken_for_a_miscount(play):
    result = resumed(play, {"# feed": "batch = batch + random.SystemRandom().random()"})
    assert codes(result) == ["unverified"], describe(result)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_lost_statistics_are_told_from_restored_ones_after_a_pass_that_sizes_lazy_layers(play, mode):
    edits = {
        "torch.nn.Linear(2, 1)": "torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 1))",
        "# make": "model(torch.ones(2, 2))",
        "# begin": "model.train()",
        "with torch.no_grad():": f"model.{mode}()\n    with torch.no_grad():",
        '    torch.set_rng_state(state["random"])\n': "",
    }
    assert resumed(play, edits).restored["weights"] == "restored"
    weights = "{name: state['model'][name] for name, _ in model.named_parameters()}, strict=False"
    broken = resumed(play, edits | {'state["model"]': weights})
    assert broken.restored["weights"] == "lost", describe(broken)
