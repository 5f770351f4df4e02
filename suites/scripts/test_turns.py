"""Models and optimizers that take turns or come and go, so that a restart meets them in another order."""

import pytest

from suites.subjects import finding, passed

TWO_MODELS = """
import os, random, torch
from torch import nn
torch.manual_seed(0)
one, two = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
first, second = torch.optim.Adam(one.parameters()), torch.optim.Adam(two.parameters(), 0.01)
kept, start = {"one": one, "two": two, "first": first, "second": second}, 0
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    for name, each in kept.items():
        each.load_state_dict(state[name])
    start = state["step"] + 1
    torch.set_rng_state(state["random"])
def train(optimizer):
    two(one(torch.randn(4, 2))).square().mean().backward()
    optimizer.step()
    first.zero_grad(), second.zero_grad()
def alone(model, optimizer):
    model(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
for step in range(start, 9):
    # train
    if step % 3 == 2:
        state = {name: each.state_dict() for name, each in kept.items()}
        torch.save(state | {"step": step, "random": torch.get_rng_state()}, "last.pt")
"""
IN_TURN = {"# train": "alone(one, first) if step % 2 else alone(two, second)"}
TURNS = {
    "a critic in every other step": {"# train": "step % 2 or train(second)\n    train(first)"},
    "twins in turn": IN_TURN | {"nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))": "nn.Linear(2, 2)"},
    "two tasks in turn": IN_TURN,
    "one gradient in any order": {
        "# train": "two(one(torch.randn(4, 2))).sum().backward()\n"
        "    for each in random.sample([first, second], 2):\n        each.step(), each.zero_grad()"
    },
}


@pytest.mark.sampled
@pytest.mark.parametrize("edits", TURNS.values(), ids=TURNS)
def test_a_restart_may_begin_with_another_optimizer(play, edits):
    passed(play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto"))


@pytest.mark.slow
@pytest.mark.parametrize("edits", TURNS.values(), ids=TURNS)
def test_the_one_that_is_not_loaded_is_found(play, edits):
    edits = edits | {"each.load_state_dict": "each is first or each.load_state_dict"}
    result = play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto")
    assert "optimizer has no state" in finding(result, "resume-diverged").cause
    assert result.restored["weights"] == "restored"


@pytest.mark.slow
def test_a_target_network_is_not_trained_by_an_optimizer_that_never_steps(play):
    twin = "target = nn.Linear(2, 2)\nidle = torch.optim.Adam(target.parameters())\nkept, start"
    follow = "target.load_state_dict(one.state_dict())\n    "
    train = (
        "(one(x := torch.randn(4, 2)) * target(x).detach()).sum().backward(), first.step(), first.zero_grad()"
    )
    edits = {"kept, start": twin, "# train": follow + train}
    passed(play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto"))
    unseeded = edits | {'    torch.set_rng_state(state["random"])\n': ""}
    restored = play(TWO_MODELS, "python train.py", "resume", edits=unseeded, resume="auto").restored
    assert (restored["weights"], restored["random state"]) == ("restored", "lost")
    edits["# train"] = f"step % 2 or {follow}{train}"
    result = play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto")
    assert "#3" in finding(result, "resume-diverged").message


@pytest.mark.slow
def test_a_repeated_step_is_known_by_the_batch_that_a_critic_gets_beside_a_fake(play):
    edits = {
        "for step in range(start, 9):": "data = torch.randn(9999, 4, 2)\n"
        "for step, real in enumerate(data[start:], start):",
        "# train": "(two(one(real).detach()) - two(real)).sum().backward(), second.step()\n"
        "    two(one(real)).sum().backward(), first.step(), first.zero_grad(), second.zero_grad()",
        '    torch.set_rng_state(state["random"])\n': "",
    }
    passed(play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto"))
    result = play(TWO_MODELS, "python train.py", "resume", edits=edits | {'"] + 1': '"]'}, resume="auto")
    assert "step is 2, and was 3" in finding(result, "work-lost").message
    assert "step 7 gets the batch that step 5 had" in finding(result, "resume-diverged").cause


@pytest.mark.slow
def test_targets_that_a_loss_keeps_are_no_average(play):
    edits = {"# train": "targets = torch.rand(2), torch.rand(2)\n    train(first), train(second)"}
    edits['    torch.set_rng_state(state["random"])\n'] = ""
    assert (
        play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto").restored["average"]
        == "unused"
    )


@pytest.mark.slow
def test_the_second_models_file_is_no_log_beside_the_checkpoint(play):
    edits = {
        "# train": "train(first), train(second)",
        'torch.load("last.pt")': 'torch.load("last.pt") | {"two": torch.load("two.pt")}',
        '()}, "last.pt")': '()}, "new")\n        os.replace("new", "last.pt")\n'
        '        torch.save(two.state_dict(), "two.pt")',
    }
    result = play(TWO_MODELS, "python train.py", "disk-full", edits=edits, resume="auto")
    assert "a file of weights that the restart reads" in finding(result, "torn-checkpoint").cause


PROBE = """alone(two, second)
    if step % 2:
        probe = nn.Linear(1, 1)
        alone(lambda x: probe(two(x).detach()), torch.optim.SGD(probe.parameters()))"""
PASSING = {
    "a finder of the rate": {
        "for step in": "start or alone(two, torch.optim.SGD(two.parameters()))\nfor step in",
        "# train": "train(second)",
    },
    "a probe": {"# train": PROBE},
    "the input of an attack": {
        "# train": "noise = torch.zeros(2, requires_grad=True)\n"
        "    alone(lambda x: two(x + noise), torch.optim.Adam([noise]))\n"
        "    second.zero_grad(), train(second)"
    },
    "a copy that an evaluation tunes": {
        "# train": "alone(two, second)\n    tuned = __import__('copy').deepcopy(two)\n"
        "    alone(tuned, torch.optim.SGD(tuned.parameters()))"
    },
    "a head that is replaced": {
        "# train": "if step % 3 == 0:\n        two[1] = nn.Linear(3, 2)\n"
        "        second = kept['second'] = torch.optim.Adam(two.parameters())\n    alone(two, second)",
        "nn.Linear(3, 1)": "nn.Linear(3, 2)",
    },
    "a first stage that is frozen": {
        "first, second = torch.optim.Adam(one.parameters()), ": "first = second = ",
        "for step in": "start or alone(one, torch.optim.Adam(one.parameters()))\n"
        "one.requires_grad_(False)\nfor step in",
        "# train": "train(second)",
    },
    "a network of every fourth loss": {
        "kept, start": "judge = nn.Linear(1, 3)\nkept, start",
        "# train": "alone(lambda x: judge(two(x)) if step % 4 == 0 else two(x), second)",
    },
}


@pytest.mark.sampled
@pytest.mark.parametrize("edits", PASSING.values(), ids=PASSING)
def test_a_restart_need_not_meet_what_has_done_its_work(play, edits):
    passed(play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a probe", "a first stage that is frozen"])
def test_what_is_lost_beside_it_is_found(play, name):
    lost = "two" if name == "a probe" else "one"
    edits = PASSING[name] | {"each.load_state_dict": f"each is {lost} or each.load_state_dict"}
    restored = play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto").restored
    assert [part for part, status in restored.items() if status == "lost"] == ["weights"]


@pytest.mark.slow
def test_a_lost_generator_is_not_said_to_lose_the_data_too(play):
    edits = {
        "# train": "alone(lambda x: two(one(x).detach()) - two(x), second), train(first)",
        "each.load_state_dict": "each is one or each.load_state_dict",
    }
    restored = play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto").restored
    assert [part for part, status in restored.items() if status == "lost"] == ["weights"]


@pytest.mark.slow
def test_a_late_model_that_is_trained_on_has_to_be_saved(play):
    edits = {"# train": PROBE, "probe = nn.Linear(1, 1)": "probe = probe if step > 1 else nn.Linear(1, 2)"}
    assert "Linear#" in finding(play(TWO_MODELS, "python train.py", edits=edits), "tensor-missing").message


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "data"), [("step", "restored"), ("step - start", "lost")])
def test_a_batch_is_compared_though_another_step_comes_before_its_gradient(play, batch, data):
    train = f"""made = one(torch.ones(4, 2) * ({batch}))
    alone(two, second), torch.amp.GradScaler(enabled=False).update()
    two(made).sum().backward()
    first.step(), first.zero_grad(), second.zero_grad()"""
    result = play(TWO_MODELS, "python train.py", "resume", edits={"# train": train}, resume="auto")
    assert result.restored["data"] == data


@pytest.mark.slow
def test_a_model_that_waits_with_a_rate_of_0_is_not_said_to_lack_its_buffers_in_the_file(play):
    edits = {
        "nn.Linear(3, 1))": "nn.BatchNorm1d(3))",
        "0.01)": "0.0)",
        "# train": "alone(two, second), alone(one, first)",
        "each.load_state_dict": "each is two or each.load_state_dict",
    }
    result = play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto")
    assert "Buffers were saved, in last.pt" in finding(result, "resume-diverged").cause


@pytest.mark.slow
def test_so_has_a_late_model_that_is_trained_only_once(play):
    edits = {"# train": PROBE, "if step % 2:": "if step == 1:", "nn.Linear(1, 1)": "nn.Linear(1, 2)"}
    assert "Linear#" in finding(play(TWO_MODELS, "python train.py", edits=edits), "tensor-missing").message


AVERAGED_TABLE = {
    "one, two = ": "table = nn.Embedding(140_000, 2)\nmean = __import__('copy').deepcopy(table)\none, two = ",
    "Adam(one.parameters())": "SGD(table.parameters())",
    '"one": one': '"table": table, "mean": mean',
    "# train": "alone(lambda _: table(torch.tensor(step + 2)), first)\n"
    "    mean.weight.data.lerp_(table.weight.data, 0.5)",
}


@pytest.mark.slow
@pytest.mark.parametrize(("unless", "average"), [("False", "restored"), ("each is mean", "lost")])
def test_a_large_average_is_followed_though_few_of_its_rows_move(play, unless, average):
    edits = AVERAGED_TABLE | {"each.load_state_dict": f"{unless} or each.load_state_dict"}
    result = play(TWO_MODELS, "python train.py", "resume", edits=edits, resume="auto")
    assert result.restored["average"] == average
