"""State that a long run changes only now and then is found by what its `if` does, whatever it is called."""

import textwrap

import pytest

from pytest_ckpt.reports.text import describe
from suites.subjects import finding, passed

pytestmark = pytest.mark.slow

LOOP = """
import copy, os, numpy as np, torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.randn(4800, 2), 8)
other, weight, start = copy.deepcopy(model), 1.0, 0
marks, plan = [30, 60], {30: 0.5, 60: 0.25}
def blend(slow, fast):
    for old, new in zip(slow.parameters(), fast.parameters()):
        old.data = (old.data + new.data) / 2
def catch_up():
    other.load_state_dict(model.state_dict())
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    start = state["start"]
    weight, _ = state["weight"], other.load_state_dict(state["other"])
step = start * len(loader)
for epoch in range(start, 90):
# epoch
    for batch in loader:
        (weight * (model(batch) + other(batch).detach()).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
# step
    state = {"model": model.state_dict(), "other": other.state_dict(), "weight": weight}
    torch.save(state | {"start": epoch + 1}, "last.pt")
"""
UPDATES = {
    "a function that blends": "if step % 100 == 0:\n    blend(other, model)",
    "a function that blends late": "if epoch >= 70:\n    blend(other, model)",
    "a function that copies": "if step % 100 == 0:\n    catch_up()",
    "a new copy": "if step % 100 == 0:\n    other = copy.deepcopy(model)",
    "a temperature": "if step % 1000 == 0:\n    weight = float(np.maximum(weight * np.exp(-0.1), 0.1))",
    "a subtraction": "if epoch % 10 == 9:\n    weight -= 0.1",
    "one of the milestones": "if epoch == marks[0]:\n    weight = 0.5",
    "any of the milestones": "if epoch in marks:\n    weight *= 0.5",
    "each of the milestones": "for mark in marks:\n    if epoch == mark:\n        weight *= 0.5",
    "a dict of milestones": "if epoch in plan:\n    weight = plan[epoch]",
}
NOT_LOADED = {'    weight, _ = state["weight"], other.load_state_dict(state["other"])\n': ""}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_it_has_to_be_restored(play, update):
    place, depth = ("# step", 8) if "step" in update else ("# epoch", 4)
    edits = {place: textwrap.indent(update, " " * depth)}
    passed(play(LOOP, "python train.py", "resume", edits=edits, resume="auto"))
    result = play(LOOP, "python train.py", "resume", edits=edits | NOT_LOADED, resume="auto")
    lost = "average" if "weight" not in update else "variable"
    assert [part for part, status in result.restored.items() if status == "lost"] == [lost], describe(result)


def test_a_restart_may_work_it_out_from_the_milestones(play):
    edits = {"# epoch": textwrap.indent(UPDATES["any of the milestones"], " " * 4)}
    edits |= dict.fromkeys(NOT_LOADED, "    weight = 0.5 ** sum(mark < start for mark in marks)\n")
    passed(play(LOOP, "python train.py", "resume", edits=edits, resume="auto"))


def test_a_draw_that_comes_once_in_an_epoch_is_lost_with_the_random_state(play):
    edits = {"# epoch": "    noise = torch.rand(2)", "other(batch).detach()": "noise"}
    result = play(LOOP, "python train.py", "resume", edits=edits, resume="auto")
    assert result.restored["random state"] == "lost"


def test_a_number_that_the_next_step_overwrites_is_named_beside_the_random_state(play):
    edits = {"# step": "        if step % 1000 == 0:\n            weight = 1 / step"}
    result = play(LOOP, "python train.py", "resume", edits=edits | NOT_LOADED, resume="auto")
    assert "has also begun weight anew" in finding(result, "resume-diverged").cause


STAGES = {
    "switch": ("if epoch == {}:\n    weight = 0.5", "weight = state['weight']"),
    "decay": ("if epoch > {}:\n    weight -= 0.01", "weight = state['weight']"),
    "average": ("if epoch >= {}:\n    blend(other, model)", "other.load_state_dict(state['other'])"),
    "unfreezing": (
        "if epoch == 0:\n    model.bias.requires_grad = False\n"
        "if epoch == {}:\n    model.bias.requires_grad = True",
        "model.bias.requires_grad = start > {}",
    ),
}


@pytest.mark.parametrize(
    "kinds",
    [("unfreezing", "average"), ("average", "unfreezing"), ("switch", "average"), ("unfreezing", "decay")],
    ids=" and ".join,
)
def test_each_of_two_stages_has_to_be_restored(play, kinds):
    stages = [
        [code.format(epoch) for code in STAGES[kind]] for kind, epoch in zip(kinds, (20, 50), strict=True)
    ]
    edits = {"# epoch": textwrap.indent("\n".join(begin for begin, _ in stages), " " * 4)}

    def resumed(*loads):
        loading = dict.fromkeys(NOT_LOADED, "".join(f"    {load}\n" for load in loads))
        return play(LOOP, "python train.py", "resume", edits=edits | loading, resume="auto")

    passed(resumed(*(load for _, load in stages)))
    for _, load in stages:
        finding(resumed(load), "resume-diverged")


@pytest.mark.parametrize("epoch", [2, 20])
def test_a_restart_falls_after_an_unfreezing_that_a_setting_names(play, epoch):
    edits = {
        "marks, plan =": f"unfreeze_epoch, model.bias.requires_grad = {epoch}, False\nmarks, plan =",
        "# epoch": "    if epoch == unfreeze_epoch:\n        model.bias.requires_grad = True",
    }
    finding(play(LOOP, "python train.py", "resume", edits=edits, resume="auto"), "resume-diverged")


@pytest.mark.parametrize("end", ["20", "unfreeze_epoch"])
def test_a_restart_falls_between_the_freezing_and_its_end(play, end):
    begin, load = (code.format(end) for code in STAGES["unfreezing"])
    edits = {
        "marks, plan =": "unfreeze_epoch = 20\nmarks, plan =",
        "# epoch": textwrap.indent(begin, " " * 4),
    }
    finding(play(LOOP, "python train.py", "resume", edits=edits, resume="auto"), "resume-diverged")
    edits |= dict.fromkeys(NOT_LOADED, f"    {load}\n")
    passed(play(LOOP, "python train.py", "resume", edits=edits, resume="auto"))


CALLS = {
    "a norm that is frozen": "model[0].eval()",
    "a function of each layer": "model.apply(lambda layer: setattr(layer, 'momentum', 0.5))",
    "a method of any name": "loader.dataset.abs_()",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_switch_may_be_any_call(play, call):
    normed = {"torch.nn.Linear(2, 2)": "torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))"}
    edits = normed | {"# epoch": f"    if epoch == 20:\n        {call}"}
    finding(play(LOOP, "python train.py", "resume", edits=edits, resume="auto"), "resume-diverged")
    edits["step = start"] = f"if start > 20:\n    {call}\nstep = start"
    passed(play(LOOP, "python train.py", "resume", edits=edits, resume="auto"))


@pytest.mark.parametrize(
    "action", ["plot(model)", "model.eval()\n        validate(model)", "logger.info('late')"]
)
def test_what_only_looks_at_the_model_stays_late(play, action):
    edits = {"# epoch": f"    if epoch == 20:\n        {action}"}
    passed(play(LOOP, "python train.py", "resume", edits=edits, resume="auto"))


def test_what_closes_the_last_epoch_is_no_stage(play):
    edits = {"# epoch": "    if epoch == 89:\n        finalize(model)"}
    passed(play(LOOP, "python train.py", "resume", edits=edits, resume="auto"))
