"""Batches that are too heavy for a CPU are thinned, unless that would change the verdict."""

import pytest

from pytest_ckpt.reports.text import describe
from suites.subjects import codes, passed

THINNED = "batches were thinned to 2 samples, as whole ones are slow on a CPU"
HEAVY = """
import os, torch

class Widen(torch.nn.Module):
    def forward(self, values):
        return values.expand(-1, 1 << 22)

torch.manual_seed(0)
model, step, seen = torch.nn.Sequential(torch.nn.Linear(1, 1), Widen()), 0, 0
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step, seen = state["step"], state.get("seen", 0)
samples = torch.linspace(0, 1, 64)[16 * step :, None]
for batch in torch.utils.data.DataLoader(samples, 16, generator=torch.Generator()):
    loss = model(batch)[:, 0].square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    step, seen = step + 1, seen + len(batch)
    if step % 2 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, "last.pt")
"""
LOSS = "model(batch)[:, 0].square().mean()"


def test_a_sound_restart_passes_with_thin_batches(play):
    assert THINNED in passed(play(HEAVY, "python train.py", "resume", resume="auto")).notes


@pytest.mark.slow
def test_a_second_step_on_the_same_batch_is_weighed_too(play):
    again = "    model(batch)[:, 0].sum().backward()\n    optimizer.step()\n"
    edits = {"1 << 22": "3 << 18", "    loss =": f"{again}    loss ="}
    assert THINNED in passed(play(HEAVY, "python train.py", edits=edits)).notes


@pytest.mark.slow
def test_many_light_steps_on_one_batch_do_not_add_up(play):
    loader = "torch.utils.data.DataLoader(samples, 16, generator=torch.Generator())"
    edits = {"1 << 22": "1 << 18", loader: f"[next(iter({loader}))] * 8"}
    assert THINNED not in passed(play(HEAVY, "python train.py", edits=edits)).notes


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_the_scores_of_attention_are_weighed_too(play, dropout):
    attend = "long = values[:, None, None].expand(-1, 1, 1500, 8).contiguous()\n        "
    attend += (
        f"return torch.nn.functional.scaled_dot_product_attention(long, long, long, dropout_p={dropout})"
    )
    edits = {"return values.expand(-1, 1 << 22)": attend}
    assert THINNED in passed(play(HEAVY, "python train.py", edits=edits)).notes


def test_lost_data_shows_in_thin_batches(play):
    result = play(HEAVY, "python train.py", "resume", edits={"16 * step": "17 * step"}, resume="auto")
    assert (codes(result), result.restored["data"]) == (["resume-diverged"], "lost"), describe(result)
    assert THINNED in result.notes


@pytest.mark.sampled
@pytest.mark.parametrize(
    "edits",
    [
        pytest.param({"1 << 22": "1 << 19"}, id="light enough"),
        pytest.param({LOSS: "model(batch)[:, 0].dot(torch.ones(16))"}, id="a size that is written in"),
        pytest.param(
            {"    loss =": "    if len(batch) < 16:\n        break\n    loss ="}, id="no short batch"
        ),
        pytest.param({LOSS: "model(batch)[2:, 0].square().sum()"}, id="no gradient"),
        pytest.param({LOSS: "model(batch)[:, 0].sum() / (len(batch) - 2.0)"}, id="no finite loss"),
        pytest.param({"step % 2 == 0": "step % 2 == 0 and batch.std() > 0.05"}, id="no score to save for"),
    ],
)
def test_batches_stay_whole(play, edits):
    assert THINNED not in passed(play(HEAVY, "python train.py", edits=edits)).notes


def test_the_batches_of_two_loaders_keep_a_proportion_that_the_script_counts_on(play):
    unlabelled = "next(iter(torch.utils.data.DataLoader(torch.ones(48, 1), 48)))"
    edits = {"model(batch)": f"model(torch.cat([batch, {unlabelled}.view(3, -1, 1).sum(0) + batch]))"}
    notes = passed(play(HEAVY, "python train.py", "resume", edits=edits, resume="auto")).notes
    assert THINNED.replace("samples", "samples in 16") in notes


@pytest.mark.slow
def test_an_evaluation_that_counts_its_samples_leaves_the_trainings_batches_thin(play):
    evaluation = "    assert len(torch.cat([*torch.utils.data.DataLoader(torch.ones(8), 4)])) == 8\n"
    edits = {"16, generator": "16, True, generator", "    if step % 2": f"{evaluation}    if step % 2"}
    assert THINNED in passed(play(HEAVY, "python train.py", edits=edits)).notes


def test_a_restart_may_skip_the_samples_that_it_has_counted(play):
    edits = {"16 * step": "seen", '"step": step}': '"step": step, "seen": seen}'}
    assert THINNED not in passed(play(HEAVY, "python train.py", "resume", edits=edits, resume="auto")).notes


def test_the_other_ranks_give_up_with_the_one_whose_batch_is_heavy(play):
    edits = {
        "1 << 22": "1 << (22 * rank)",
        "torch.manual_seed(0)": "torch.distributed.init_process_group()\n"
        "rank = torch.distributed.get_rank()\ntorch.manual_seed(0)",
        "optimizer = ": "model = torch.nn.parallel.DistributedDataParallel(model)\noptimizer = ",
        'if os.path.exists("last.pt")': "if False",
        "step % 2 == 0": "step % 2 == rank == 0",
    }
    assert THINNED in passed(play(HEAVY, "torchrun --nproc_per_node 2 train.py", edits=edits)).notes


def test_large_batches_are_thinned_before_a_few_workers_load_them(play):
    edits = {"1 << 22": "1", "64)[16": "2048)[512", "samples, 16,": "samples, 512, num_workers=32,"}
    notes = passed(play(HEAVY, "python train.py", edits=edits)).notes
    assert {THINNED, "2 workers stood for a loader's 32"} <= {*notes}


DENOISER = """
class Denoiser(torch.nn.Module):
    calls = 0

    def forward(self, values, time):
        Denoiser.calls += 1
        return values.sin() * time.sum()

@torch.no_grad()
def sample(times, denoiser=Denoiser()):
    values, Denoiser.calls = torch.ones(2, 1), 0
    for time in times:
        values = values - denoiser(values, torch.tensor(time)).div_(9999)
    return values, Denoiser.calls
"""


def test_sampling_computes_only_its_first_calls_and_a_restart_gets_the_same(play):
    edits = {
        "torch.manual_seed(0)": f"""{DENOISER}
assert sample(range(999, 0, -1))[1] == 4
assert sample([*[time // 2 for time in range(1, 50)], *range(50)])[1] == 5 + 4  # Two trajectories.
assert sample([time // 5 for time in range(50)])[1] == 11
assert sample([7] * 20)[1] == sample([3, 9] * 10)[1] == sample([[time, 0] for time in range(20)])[1] == 20
torch.manual_seed(0)""",
        "model(batch)": "model(batch + sample(range(50))[0].sum())",
    }
    result = passed(play(HEAVY, "python train.py", "resume", edits=edits, resume="auto"))
    assert [note for note in result.notes if note.startswith("in sampling")]


@pytest.mark.slow
def test_a_heavy_evaluation_before_the_first_step_is_thinned(play):
    evaluates = "with torch.no_grad():\n    for batch in torch.utils.data.DataLoader(samples, 16):\n"
    evaluates += "        [model(batch) for _ in range(80)]\nfor batch in"
    edits = {"1 << 22": "1 << 18", "\nfor batch in": f"\n{evaluates}"}
    assert THINNED in passed(play(HEAVY, "python train.py", edits=edits)).notes


@pytest.mark.slow
def test_a_model_that_is_still_called_at_the_timeout_is_not_taken_for_slow_data(play):
    waits = "import time\nslow = torch.nn.Identity()\nslow.forward = time.sleep\nslow(60)\nsamples ="
    (found,) = play(HEAVY, "python train.py", edits={"samples =": waits}, timeout=4).findings
    assert (found.code, "still calling a model" in found.cause) == ("unverified", True), found


@pytest.mark.slow
def test_a_model_computes_in_one_thread_though_the_script_asks_for_many(play):
    checks = "assert torch.get_num_threads() == 1\n        return values"
    edits = {"torch.manual_seed(0)": "torch.set_num_threads(20)", "return values.expand(-1, 1 << 22)": checks}
    passed(play(HEAVY, "python train.py", edits=edits))
