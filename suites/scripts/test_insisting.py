"""A loop that does not save soon is made to, unless a sound restart could then go wrong."""

import pytest

from pytest_ckpt.reports.text import describe
from suites.subjects import codes, passed

LOOP = """
import copy, itertools, os, time, torch
torch.manual_seed(0)
model, data = torch.nn.Linear(2, 2), torch.randn(48000, 2)
optimizer = torch.optim.Adam(model.parameters())
step, start, length, max_steps = 0, 0, 6000, 1_000_000
def train(batch):
    global step
    model(batch).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
    step += 1
def save(number):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state | {"step": step, "number": number}, "last.pt")
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step, start = state["step"], state["number"]
# loop
"""
STEPS = """since, then = step, time.time()
while step < max_steps:
    train(data[step])
    if {}:
        save(0)
        then = time.time()"""
EPOCHS = """for number in range(start, 300):
    for {}:
        train(batch)
    save(number + 1)"""
LATE = """for epoch in range(start, 300):
    for batch in torch.utils.data.DataLoader(data, 8):
        train(batch)
    if epoch >= 100:
        save(epoch + 1)"""
STREAM = "stream = iter(data[step:])\n" + EPOCHS.format("batch in itertools.islice(stream, length)")
LOOPS = {
    "a share of the run": STEPS.format("step % (max_steps // 10) == 0"),
    "a tensor in slices": EPOCHS.format("batch in data.split(8)"),
    "a list of steps": STEPS.format("step in (10_000, 50_000)"),
    "a mask": STEPS.format("step & 4095 == 0"),
    "a stream that goes on from epoch to epoch": STREAM,
    "an hour": STEPS.format("time.time() - then > 3600"),
    "late epochs": LATE,
    "several steps in a round": STEPS.format("(index + 1) % (max_steps // 10) == 0")
    .replace("while step < max_steps", "for index in range(step // 5, max_steps)")
    .replace("train(data[step])", "for _ in range(5):\n        train(data[step])"),
}


def resumed(play, loop, edits=None):
    return play(LOOP, "python train.py", "resume", edits={"# loop": loop} | (edits or {}), resume="auto")


@pytest.mark.sampled
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_sound_restart_passes_and_a_lost_optimizer_is_found(play, loop):
    result = passed(resumed(play, loop))
    assert any("was left after 5 steps" in note or "made to wait" in note for note in result.notes)
    broken = resumed(play, loop, {'    optimizer.load_state_dict(state["optimizer"])\n': ""})
    assert broken.restored["optimizer"] == "lost", describe(broken)


@pytest.mark.slow
def test_a_repeated_epoch_is_found_in_a_loop_that_is_left(play):
    assert "work-lost" in codes(resumed(play, EPOCHS.format("batch in data.split(8)").replace(" + 1", "")))


@pytest.mark.slow
def test_a_best_model_is_not_resumed_if_the_time_ends_before_the_first_epoch_does(play):
    loop = "for batch in data:\n    train(batch)\n    time.sleep(2)\n    save(0)"
    source = LOOP.replace("last.pt", "best.pt").replace("# loop", loop)
    (found,) = play(source, "python train.py", "resume", resume="auto", timeout=8).findings
    assert (found.code, "only a best model" in found.message) == ("unverified", True), found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "found"),
    [
        ("index % 6 == 0", []),
        ("index % 7 == 0", ["resume-diverged"]),
        ("index % 7 == 0 or index == 6000", []),
    ],
)
def test_gradients_that_a_real_epoch_leaves_over_are_lost(play, test, found):
    step = (
        f"model(batch).sum().backward()\n        if {test}:\n            optimizer.step(), model.zero_grad()"
    )
    loop = EPOCHS.format("index, batch in enumerate(data.split(8), 1)").replace("train(batch)", step)
    assert codes(result := resumed(play, loop)) == found, describe(result)


CURSOR = """class Batches:
    place = 0
    def take(self):
        self.place = self.place % length + 1
        return data[self.place]
batches = Batches()
"""
ROUNDS = {
    "a cursor": CURSOR + EPOCHS.format("_ in range(length)").replace("(batch)", "(batches.take())"),
    "a cycle": STREAM.replace("iter(data[step:])", "itertools.cycle(data[:length])"),
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", ROUNDS.values(), ids=ROUNDS)
def test_a_place_that_a_real_epoch_may_bring_back_to_its_start_is_not_said_to_be_lost(play, loop):
    result = resumed(play, loop)
    assert (codes(result), "lost" in result.restored.values()) == (["unverified"], False), describe(result)
    assert result.restored["data"] == "not compared, as each epoch was left early"


@pytest.mark.slow
def test_a_deadline_may_be_a_date(play):
    loop = "from datetime import datetime, timedelta\nnext_save = datetime.now() + timedelta(hours=1)\n"
    passed(resumed(play, loop + STEPS.format("datetime.now() >= next_save")))


BY_QUOTIENT = STEPS.format("step % (max_steps // 10) == 0").replace("(0)", "(step // (max_steps // 10))")
TARGET = """target = copy.deepcopy(model)
while step < max_steps:
    train(target(data[step]).detach())
    if step % 2000 == 0:
        target.load_state_dict(model.state_dict())
    if step % (max_steps // 10) == 0:
        save(0)"""
COUNTING_ON_IT = {
    "a step from the number of a save": "step = start * (max_steps // 10)\n" + BY_QUOTIENT,
    "a step from the epoch": "step = start * length\n" + STREAM,
    "an epoch from the step": "start = step // length\n" + STREAM,
    "a loop from save to save": STREAM.replace("start, 300", "step, max_steps, length"),
    "a save at an epoch's end": STEPS.format("step % len(data) == 0").replace("[step]", "[step - since]"),
    "a save that falls on an update": TARGET,
    "a save that falls on a new order": STEPS.format("step % (max_steps // 10) == 0").replace(
        "    train(data[step])",
        "    if step % 5000 == 0:\n        order = data.roll(step)\n    train(order[step % 5000])",
    ),
    "a warm-up that ends in the first epoch": "warm = torch.optim.lr_scheduler.LinearLR(optimizer)\n"
    + EPOCHS.format("batch in data.split(8)").replace(
        "(batch)", "(batch)\n        if step < 500:\n            warm.step()"
    ),
    "a last save": STEPS.format("step == max_steps - 1"),
    "a save for each seed": "for seed in range(3):\n    model = torch.nn.Linear(2, 2)\n"
    "    optimizer = torch.optim.Adam(model.parameters())\n"
    "    for batch in data:\n        train(batch)\n    save(0)",
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", COUNTING_ON_IT.values(), ids=COUNTING_ON_IT)
def test_a_restart_that_counts_on_where_the_saves_fall_is_not_blamed(play, loop):
    result = resumed(play, loop)
    assert {*codes(result)} <= {"unverified"}, describe(result)
    assert not any("was left after 5 steps" in note or "made to wait" in note for note in result.notes)
