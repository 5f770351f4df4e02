"""Scripts in many styles, each sound and with one part of its state lost.

A short run shows none of these losses.
"""

import pytest

from pytest_ckpt.reports.text import describe
from suites.subjects import codes, passed

START = """
import copy, json, os, pickle, random, sys, time
from pathlib import Path
import numpy as np
import torch
from torch import nn
out, sound = Path(sys.argv[1]), "sound" in sys.argv
path = out / "last.pt"
"""
LOOP = """
torch.manual_seed(0)
data = torch.randn(8, 4, 8)
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
def score():
    with torch.no_grad():
        return model(data).square().mean().item()
def main():
    start, more = 0, {{}}
    {make}
    if path.exists():
        saved = torch.load(path, weights_only=False)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["step"]
        if sound:
            {load}
        else:
            {wrongly}
    for step in range(start + 1, 7):
        loss = model({batch}).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        {each_step}
        if step % 2 == 0:
            {each_save}
            state = {{"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}}
            torch.save(state | more, path)
    {end}
main()
"""


def loop(before="", batch="data[step]", **blocks):
    depths = {"make": 4, "load": 12, "wrongly": 12, "each_step": 8, "each_save": 12, "end": 4}
    indented = {
        name: blocks.get(name, "pass").replace("\n", "\n" + " " * depth) for name, depth in depths.items()
    }
    return START + before + LOOP.format(batch=batch, **indented)


STOPPER = """
class Stopper:
    def __init__(self):
        self.best, self.bad = float("inf"), 0
    def is_done(self, score):
        if score < self.best:
            self.best, self.bad = score, 0
        else:
            self.bad += 1
        return self.bad >= 5
"""
COUNTER = """
class Tokens:
    seen = 0
    def state_dict(self):
        return {"seen": self.seen}
"""
# For each: the script, the start of the finding's first name, and words of its report.
LOST = {
    "a schedule that decays later": (
        loop(
            make="scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30)",
            each_step="scheduler.step()",
            each_save="more['scheduler'] = scheduler.state_dict()",
            load="scheduler.load_state_dict(saved['scheduler'])",
        ),
        "learning rate",
        "StepLR.last_epoch: 2 became 0, at train.py:19",
    ),
    "a best score, beside a running loss and a timer": (
        loop(
            make="best, running, seen, began = 1e9, 0.0, 0, time.time()",
            each_step="running, seen = running + loss.item(), seen + 1\n"
            "print(running / seen, time.time() - began)\nbegan = time.time()",
            each_save="is_best, best = score() < best, min(best, score())\nmore['best'] = best\n"
            "if is_best:\n    torch.save(model.state_dict(), out / 'best.pt')",
            load="best = saved['best']",
        ),
        "variable: best",
        "a worse model can overwrite the best one",
    ),
    "a patience counter that rests while scores improve": (
        loop(
            STOPPER,
            make="stopper = Stopper()",
            each_save="if stopper.is_done(score()):\n    break\nmore['stopper'] = dict(vars(stopper))",
            load="vars(stopper).update(saved['stopper'])",
            wrongly="stopper.best = saved['stopper']['best']",
        ),
        "variable: stopper.bad",
        "stopper.bad: 1 became 0",
    ),
    "an average in a dict, exported by pickle": (
        loop(
            make="shadow = {k: v.clone() for k, v in model.state_dict().items()}",
            each_step="shadow = {k: shadow[k].lerp(v, 0.1) for k, v in model.state_dict().items()}",
            each_save="more['shadow'] = shadow",
            load="shadow = saved['shadow']",
            end="(out / 'average.pkl').write_bytes(pickle.dumps({k: v.numpy() for k, v in shadow.items()}))",
        ),
        "average: shadow",
        "an element of",
    ),
    "an average for each rate, in a list of lists": (
        loop(
            make="averages = [[each.detach().clone() for each in model.parameters()] for _ in range(2)]",
            each_step="[a.lerp_(p.data, 1e-4) for one in averages for a, p in zip(one, model.parameters())]",
            each_save="more['averages'] = averages\n"
            "torch.save(dict(zip(model.state_dict(), averages[0])), out / 'average.pt')",
            load="averages = saved['averages']",
        ),
        "average: averages[0]",
        "such as an EMA",
    ),
    "an average so slow that it is the model in half precision": (
        loop(
            make="model[2].bias.data.fill_(64)\nslow = [each.data.clone() for each in model.parameters()]",
            each_step="[a.lerp_(p.data, 1e-4) for a, p in zip(slow, model.parameters())]",
            each_save="more['slow'] = slow\ntorch.save(dict(zip(model.state_dict(), slow)), out / 'slow.pt')",
            load="slow = saved['slow']",
        ),
        "average: slow",
        "such as an EMA",
    ),
    "an average inside an object with a state dict": (
        loop(
            "class Average:\n    def state_dict(self):\n        return {'shadow': self.shadow}\n",
            make="ema = Average()\nema.shadow = [each.data.clone() for each in model.parameters()]",
            each_step="[a.lerp_(p.data, 0.1) for a, p in zip(ema.shadow, model.parameters())]",
            each_save="more |= ema.state_dict()",
            load="ema.shadow = saved['shadow']",
        ),
        "average: Average.shadow",
        "It was saved",
    ),
    "a queue of earlier outputs": (
        loop(
            make="queue = torch.zeros(8, 1)",
            batch="data[step]).add(queue.mean()",
            each_step="queue = torch.cat([queue[4:], model(data[step]).detach()])",
            each_save="more['queue'] = queue",
            load="queue = saved['queue']",
        ),
        "weights",
        "has other values in queue",
    ),
    "the best weights, kept in memory for the end": (
        loop(
            make="best, kept = 1e9, copy.deepcopy(model.state_dict())",
            each_save="if score() < best:\n    best, kept = score(), copy.deepcopy(model.state_dict())\n"
            "more |= {'best': best, 'kept': kept}",
            load="best, kept = saved['best'], saved['kept']",
            wrongly="best = saved['best']",
        ),
        "average: kept",
        "It was saved",
    ),
    "a weight of the loss that is annealed, beside a best model": (
        loop(
            batch="data[step]).mul(1 + beta",
            make="beta, best = 0.0, 1e9",
            each_step="beta += 0.1",
            each_save="if score() < best:\n    torch.save(model.state_dict(), out / 'best.pt')\n"
            "more['best'] = best = min(best, score())\nmore['beta'] = beta",
            load="best, beta = saved['best'], saved['beta']",
            wrongly="best = saved['best']",
        ),
        "variable: beta",
        "it decides how the model is trained",
    ),
    "a schedule that is put at its position by hand": (
        loop(
            make="plan = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 99)",
            each_step="plan.step()",
            each_save="more['plan'] = plan.state_dict()",
            load="plan.last_epoch = start",
        ),
        "learning rate",
        "LambdaLR.last_epoch: 2 became 0",
    ),
    "the optimizer of a second stage": (
        loop(
            make="global optimizer",
            each_step="if step == 1:\n    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)",
            wrongly="optimizer.state.clear()",
        ),
        "optimizer: 0.weight",
        "no state after the load",
    ),
    "an average that is only evaluated, beside a model that each evaluation fills": (
        loop(
            make="average, spare = torch.optim.swa_utils.AveragedModel(model), copy.deepcopy(model)",
            each_step="average.update_parameters(model)",
            each_save="spare.load_state_dict(average.module.state_dict())\n"
            "more['average'] = average.state_dict()",
            load="average.load_state_dict(saved['average'])",
        ),
        "average: average",
        "such as an EMA",
    ),
    "an object with a state dict": (
        loop(
            COUNTER, make="tokens = Tokens()", each_step="tokens.seen += 32", load="tokens.seen = 32 * start"
        ),
        "variable: Tokens.seen",
        "became 0",
    ),
    "a count that is saved and not loaded": (
        loop(
            make="more['tokens'] = 0",
            each_step="more['tokens'] += 32",
            load="more['tokens'] = saved['tokens']",
        ),
        "{out}/last.pt: tokens",
        "128 became 64",
    ),
    "a weight of the loss": (
        loop(
            make="weight = 1.0",
            batch="data[step] + 0 * model[0].bias",
            each_step="weight *= 0.9\nmodel[2].bias.data *= weight",
            load="weight = 1.0\nfor _ in range(start):\n    weight *= 0.9",
        ),
        "variable: weight",
        "how the model is trained",
    ),
    "a split without a seed": (
        loop("if sound:\n    random.seed(1)\nrows = random.sample(range(8), 8)\n", batch="data[rows[step]]"),
        "data",
        "The generator python has no seed",
    ),
    "the order of a set": (
        loop(
            "names = set('abcdefgh')\nrows = [ord(name) - 97 for name in (sorted(names) if sound "
            "else names)]\n",
            batch="data[rows[step]]",
        ),
        "data",
        "at train.py:9",
    ),
    "a generator of the script's own": (
        loop(
            make="rng = np.random.default_rng(0)",
            batch="data[rng.permutation(8)]",
            each_save="more['rng'] = rng.bit_generator.state",
            load="rng.bit_generator.state = saved['rng']",
        ),
        "data",
        "random state: rng",
    ),
    "a batch that grows": (
        loop(
            make="rows = 1", batch="data[step].repeat(rows, 1)", each_step="rows *= 2", load="rows = 2**start"
        ),
        "data",
        "The batch changed shape",
    ),
    "weights that are overwritten": (
        loop(make="first = copy.deepcopy(model.state_dict())", wrongly="model.load_state_dict(first)"),
        "weights",
        "overwritten by the initial ones",
    ),
}


@pytest.mark.parametrize(("source", "name", "words"), LOST.values(), ids=LOST)
@pytest.mark.sampled
def test_a_lost_part_is_named_and_its_twin_passes(play, source, name, words):
    result = play(source, "python train.py {out}", "resume", resume="auto")
    assert codes(result) == ["resume-diverged"], describe(result)
    assert result.findings[0].names[0].startswith(name), describe(result)
    assert words in describe(result), describe(result)
    passed(play(source, "python train.py {out} sound", "resume", resume="auto"))


SOUND = {
    "a schedule that is told its epoch": loop(
        make="scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 9)",
        each_save="scheduler.step(step)",
    ),
    "a time and the options in the checkpoint": loop(each_save="more.update(at=time.time(), first=start)"),
    "saves by the clock": loop(
        make="last = time.time() - 1",
        each_step="time.sleep(0.02)\nif time.time() - last > 0.05:\n    last = time.time()\n"
        "    torch.save(model.state_dict(), out / 'recent.pt')",
    ),
    "the last losses, beside a model with a temperature": loop(
        make="model.temperature, losses = nn.Parameter(torch.ones(()), False), {}",
        batch="losses.update(a=data[step, 0, 0] * start, b=data[0, 0, 0]) or data[step]",
    ),
    "a pass that warms up": loop(make="model(data[0]).sum().backward()\noptimizer.zero_grad()"),
    "a count of operations on the meta device": loop(
        make="with torch.device('meta'):\n    nn.Linear(8, 3)(torch.ones(2, 8)).sum().backward()"
    ),
    "gradients that are put in place by hand": loop(
        each_step="found = torch.autograd.grad(model(data[0]).sum(), [*model.parameters()])\n"
        "model.zero_grad()\nfor each, gradient in zip(model.parameters(), found):\n"
        "    each.grad = gradient\noptimizer.step()\noptimizer.zero_grad()"
    ),
    "a log of the metrics": loop(
        make="history = []",
        each_step="history.append(loss.item())",
        each_save="(out / 'metrics.json').write_text(json.dumps({'losses': history}))",
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("source", SOUND.values(), ids=SOUND)
def test_what_differs_rightly_passes(play, source):
    passed(play(source, "python train.py {out}", "resume", resume="auto"))


def test_every_lost_part_is_reported_in_one_run_and_stands_on_the_card(run, pytester):
    source = loop(
        make="scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30)",
        batch="data[step - start]",
        each_step="scheduler.step()",
        wrongly="optimizer.state.clear()",
    )
    pytester.makepyfile(train=source)
    options = "--ckpt-script=python train.py {out}", "--ckpt-resume=auto", "--ckpt-scenario=resume"
    done = run(*options, "--ckpt-xfail=resume-diverged:^data")
    (result,) = done.results
    assert [part for part, status in result["restored"].items() if status == "lost"] == [
        "optimizer",
        "learning rate",
        "data",
    ]
    assert len({finding["cause"] for finding in result["findings"]}) == 3
    assert (done.ret, result["restored"]["weights"]) == (1, "restored")
    done.stdout.fnmatch_lines(
        [
            "train.py   single, pretend GPU   6 steps, 3 saves",
            "learning rate * LOST * StepLR.last_epoch: 2 became 0   train.py:*",
            "not tried * killed in a save, *",
        ]
    )
    assert run(*options, "--ckpt-xfail=resume-diverged").ret == 0


def test_the_card_takes_no_weights_for_lost_that_only_go_otherwise(play):
    result = play(LOST["a queue of earlier outputs"][0], "python train.py {out}", "resume", resume="auto")
    assert result.restored["weights"] == "restored"
    assert [row.topic for row in result.card if row.status == "LOST"] == ["other state"]


def test_the_card_says_that_no_restart_was_tried_after_a_save_that_raises(run, pytester):
    pytester.makepyfile(train=loop(each_save="1 / 0"))
    options = "--ckpt-script=python train.py {out}", "--ckpt-resume=auto", "--ckpt-scenario=roundtrip,resume"
    run(*options).stdout.fnmatch_lines(["not tried * a restart: see the failure above"])


def test_the_card_takes_no_kill_for_untried_that_it_warns_of(run, pytester):
    source = (
        loop()
        .replace("lr=0.01", "lr=0.0")
        .replace("torch.save(state | more, path)", "torch.save(state, out / f'{step}.pt')")
    )
    pytester.makepyfile(train=source.replace('path = out / "last.pt"', "path = Path(sys.argv[-1])"))
    done = run(
        "--ckpt-script=python train.py {out} none",
        "--ckpt-resume={checkpoint}",
        "--ckpt-scenario=resume,interrupt",
    )
    assert [result["outcome"] for result in done.results] == ["failed", "skipped"]
    done.stdout.fnmatch_lines(["killed in a save * caution *"])
    done.stdout.no_fnmatch_line("not tried * killed in a save*")


def test_a_restart_with_more_steps_has_only_to_load_and_run_on(play):
    source = loop(
        make="scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / int(sys.argv[-1]))",
        each_step="scheduler.step()",
        each_save="more['scheduler'] = scheduler.state_dict()",
        load="scheduler.load_state_dict(saved['scheduler'])",
        wrongly="optimizer.state.clear()",
    ).replace("range(start + 1, 7)", "range(start + 1, int(sys.argv[-1]))")
    result = passed(play(source, "python train.py {out} sound --steps 5", "resume", resume="--steps 8"))
    assert any("with --steps 8, the restart differs in learning rate" in note for note in result.notes)
    result = play(source, "python train.py {out} --steps 5", "resume", resume="--steps 8")
    assert result.restored["optimizer"] == "lost"


def test_another_option_does_not_excuse_a_lost_place_in_the_data(play):
    source = loop(batch="data[step - start]")
    result = play(source, "python train.py {out}", "resume", resume="{checkpoint} --log_every 2")
    assert codes(result) == ["unverified"], describe(result)
    assert "with --log_every 2, the restart differs in data" in result.findings[0].message


def test_a_stopper_that_is_lost_whole_is_found_among_many_attributes(play):
    source = loop(
        before=STOPPER,
        make="stopper = Stopper()\nvars(stopper).update({f'option{n}': 'x' for n in range(99)})",
        each_save="if stopper.is_done(score()):\n    break",
    )
    result = play(source, "python train.py {out}", "resume", resume="auto")
    assert "stopper.bad" in describe(result)
    assert set(codes(result)) == {"resume-diverged"}


def test_a_batch_in_a_dict_with_ways_of_its_own_is_read_as_a_dict(play):
    columns = """
class Columns(dict):
    __getattr__ = dict.__getitem__
    def __len__(self):
        return len(next(iter(dict.values(self))))
    def __getitem__(self, rows):
        return Columns({key: value[rows] for key, value in dict.items(self)})
class Taking(nn.Module):
    def forward(self, batch):
        return batch.image
empty = Columns()
"""
    source = loop(columns, batch="Columns(image=data)[step]")
    result = play(source, scenario="resume", resume="auto", edits={"Sequential(": "Sequential(Taking(), "})
    assert (result.outcome, result.restored["data"]) == ("passed", "restored"), describe(result)


def test_a_pass_before_the_load_is_no_part_of_the_first_step(play):
    source = loop(
        make="fixed = nn.Linear(8, 8)\nmodel(fixed(data[0])).sum().backward()", batch="fixed(data[step])"
    )
    edits = {"        loss.backward()": "        optimizer.zero_grad()\n        loss.backward()"}
    passed(play(source, scenario="resume", resume="auto", edits=edits))


PRIMED = """
import sys, torch
model = torch.nn.Linear(4, 4).half()
masters = [each.detach().float().requires_grad_() for each in model.parameters()]
optimizer = torch.optim.AdamW(masters, lr=0.01)
optimizer.step()
for step in range(2):
    model(torch.ones(4).half()).sum().backward()
    for each, master in zip(model.parameters(), masters):
        master.grad = each.grad.float()
    optimizer.step()
    for each, master in zip(model.parameters(), masters):
        each.data.copy_(master)
torch.save(model.state_dict(), f"{sys.argv[1]}/last.pt")
"""


def test_master_weights_of_an_optimizer_that_is_primed_are_no_loose_tensors(play):
    assert [note for note in passed(play(PRIMED)).notes if "outside any module" in note] == []


def test_training_that_changes_nothing_proves_nothing(play):
    result = play(loop(), edits={"lr=0.01": "lr=0.0"})
    assert codes(result) == ["unverified"], describe(result)
    assert "training changed no weight" in result.findings[0].message


NO_REWARD = {
    "lr=0.01": "lr=0.01, weight_decay=0",
    ".square().mean()\n        loss": ".mean() * 0\n        loss",
}


@pytest.mark.parametrize(
    ("edits", "found"),
    [
        pytest.param({}, [], id="sound"),
        pytest.param(
            {'optimizer.load_state_dict(saved["optimizer"])': "pass"}, ["resume-diverged"], id="lost"
        ),
        pytest.param({'{"model": model.state_dict()': '{"model": first'}, ["bits-changed"], id="untrained"),
    ],
)
def test_a_loss_without_a_gradient_is_given_one(play, edits, found):
    source = loop(make="first = copy.deepcopy(model.state_dict())")
    scenario = "roundtrip" if found == ["bits-changed"] else "resume"
    result = play(source, scenario=scenario, resume="auto", edits=NO_REWARD | edits)
    assert codes(result) == found, describe(result)
    assert any("added to its gradients" in note for note in result.notes)


BY_HAND = """
import os, sys, torch
torch.manual_seed(0)
data, path = torch.randn(7, 4, 2, device="cuda"), sys.argv[1] + "/last.pt"
model, start = torch.nn.Linear(2, 1).cuda(), 0
if os.path.exists(path):
    start, weights = torch.load(path)
    model.load_state_dict(weights)
for step in range(start + 1, 7):
    model.zero_grad()
    for half in data[step].chunk(2):
        model(half).square().mean().backward()
    for weight in model.parameters():
        weight.data.add_(weight.grad, alpha=-0.1)
    if step % 2 == 0:
        torch.save((step, model.state_dict()), path)
"""


@pytest.mark.parametrize(
    ("edits", "found"),
    [
        ({}, []),
        ({"model.load_state_dict(weights)": "pass"}, ["resume-diverged"]),
        (
            {"(step, model.state_dict())": "(step, {'weight': model.weight})"},
            ["tensor-missing", "load-raised"],
        ),
    ],
)
def test_a_loop_that_updates_its_weights_by_hand_is_followed(play, edits, found):
    result = play(BY_HAND, scenario="resume", resume="auto", edits=edits)
    assert sorted(codes(result)) == sorted(found), describe(result)
    assert "6 steps, 3 saves" in [row.status for row in result.card]


def test_gradients_that_change_no_module_are_not_said_to_have_written_nothing(play):
    (found,) = play(BY_HAND, edits={"alpha=-0.1": "alpha=0"}).findings
    assert (found.code, "has no torch optimizer" in found.message) == ("unverified", True)


@pytest.mark.slow
def test_training_in_a_thread_is_not_said_to_have_written_nothing(play):
    source = f"import threading\nthreading.Thread(target=exec, args=({BY_HAND!r}, {{}})).start()"
    (found,) = play(source).findings
    assert (found.code, "trains in a thread" in found.message) == ("unverified", True)


@pytest.mark.parametrize("resume", ["{checkpoint}", "auto"])
def test_a_restart_is_not_blamed_for_an_export_that_came_before_the_first_checkpoint(play, resume):
    source = """
import itertools, sys, torch
from safetensors.torch import save_file
model = torch.nn.Linear(2, 1)
optimizer, checkpointing_steps = torch.optim.SGD(model.parameters(), lr=0.01), 5000
for path in sys.argv[2:]:
    optimizer.load_state_dict(torch.load(path + "/optimizer.pt"))
for step in itertools.count(1):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    if step % 5 == 0:
        save_file(model.state_dict(), sys.argv[1] + "/model.safetensors")
"""
    (found,) = play(source, scenario="resume", resume=resume).findings
    assert (found.code, "checkpointing_steps" in found.fix) == ("unverified", True)


def test_a_long_loop_is_stopped_and_one_that_never_saves_is_unverified(play):
    endless = loop(batch="data[step % 8]").replace("range(start + 1, 7)", "range(start + 1, 10**6)")
    result = passed(play(endless, "python train.py {out}", "resume", resume="auto"))
    assert any("the loop was stopped" in row.detail for row in result.card)
    assert any(row.status.startswith("14 steps") for row in result.card)
    result = play(endless, edits={"step % 2 == 0": "loss < 0"}, timeout=8)
    assert codes(result) == ["unverified"], describe(result)


FORGETS_ITS_PLACE = """
import os, sys, torch
torch.manual_seed(0)
data, path = torch.randn(7, 4, 2), sys.argv[1] + "/last.pt"
model, norm, start = torch.nn.Linear(2, 1), torch.nn.BatchNorm1d(2, affine=False), 0
parts = {"model": model, "norm": norm, "optimizer": torch.optim.AdamW(model.parameters())}
if os.path.exists(path):
    start, states = torch.load(path)
    for name, part in parts.items():
        part.load_state_dict(states[name])
for batch, step in zip(data, range(start + 1, 7)):
    model(norm(batch)).square().mean().backward()
    parts["optimizer"].step()
    if step % 2 == 0:
        torch.save((step, {name: part.state_dict() for name, part in parts.items()}), path)
    model.zero_grad()
"""


def test_a_lost_place_in_the_data_does_not_hide_a_best_score_that_moves_later(play):
    best = """    if step % 2 == 0 and (score := {2: 0, 4: 9, 6: 5}[step]) > best:
        best = score
        torch.save(model.state_dict(), sys.argv[1] + "/best.pt")
    model.zero_grad()"""
    edits = {"    model.zero_grad()": best, "if os.path": "best = 0\nif os.path"}
    result = play(FORGETS_ITS_PLACE, scenario="resume", resume="auto", edits=edits)
    assert sorted(each.names[0] for each in result.findings) == ["data", "variable: best"], describe(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("xfail", "status"),
    [
        ({}, "not compared, as the other faults have to be fixed first"),
        ({"resume-diverged": "we know"}, "unused"),
    ],
)
def test_a_slow_test_that_has_failed_leaves_its_variables_untried_unless_it_is_excused(play, xfail, status):
    edits = {"if os.path": "__import__('time').sleep(4)\nturn = 0\nif os.path"}
    edits["    model.zero_grad()"] = "    turn += 1\n    model.zero_grad()"
    result = play(FORGETS_ITS_PLACE, scenario="resume", resume="auto", edits=edits, timeout=10, xfail=xfail)
    assert [each.names[0] for each in result.findings] == ["data"], describe(result)
    assert result.restored["variable"] == status


def test_a_module_that_follows_the_batch_is_not_said_to_be_lost_along_with_the_data(play):
    result = play(FORGETS_ITS_PLACE, scenario="resume", resume="auto")
    assert [part for part, status in result.restored.items() if status == "lost"] == ["data"], describe(
        result
    )
    assert result.restored["average"].startswith("not compared")


AVERAGED = {
    "make": "average = torch.optim.swa_utils.AveragedModel(model)",
    "each_step": "average.update_parameters(model)",
}
SCHEDULED = {"make": "plan = torch.optim.lr_scheduler.StepLR(optimizer, 30)", "each_step": "plan.step()"}
UNLOADED = {'optimizer.load_state_dict(saved["optimizer"])': "pass"}


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("source", "edits", "is_saved"),
    [
        (loop(**AVERAGED, each_save="more['a'] = average.state_dict()"), {}, True),
        (loop(**AVERAGED), {}, False),
        (loop(**SCHEDULED, each_save="more['a'] = plan.state_dict()"), {}, True),
        (loop(**SCHEDULED), {}, False),
        (loop(), UNLOADED, True),
        (loop(), UNLOADED | {'"optimizer": optimizer.state_dict(), ': ""}, False),
    ],
    ids=[f"{part}, {where}" for part in ("average", "schedule", "optimizer") for where in ("load", "save")],
)
def test_the_cause_says_whether_the_save_or_the_load_left_a_part_out(play, source, edits, is_saved):
    (finding,) = play(source, scenario="resume", resume="auto", edits=edits).findings
    assert ("It was saved, in {out}/last.pt" in finding.cause) == is_saved, finding.cause
    assert finding.fix.startswith("Load it" if is_saved else "Save ")


@pytest.mark.parametrize("seed", ["", "torch.manual_seed(1)"])
def test_a_split_without_a_seed_is_named_beside_a_lost_place_in_the_data(play, seed):
    split = f"{seed}\nkept, _ = torch.utils.data.random_split(range(8), [7, 1])\n"
    source = loop(split, batch="data[kept[step - start]]")
    (finding,) = play(source, scenario="resume", resume="auto").findings
    assert ("The split at train.py:10 has no seed" in finding.cause) == (not seed), finding.cause


@pytest.mark.parametrize(("extra", "count"), [("Path()", 1), ("'text'", 0)])
def test_without_a_restart_a_note_says_that_torch_load_would_refuse_the_file(play, extra, count):
    result = play(loop(make=f"more['extra'] = {extra}"))
    assert (
        sum("weights_only=False for {out}/last.pt, which holds pathlib" in n for n in result.notes) == count
    )


def test_a_schedule_is_not_said_to_be_saved_because_its_twin_is(play):
    source = loop(
        make="one, other = (torch.optim.lr_scheduler.StepLR(optimizer, size) for size in (30, 40))",
        each_step="one.step(), other.step()",
        each_save="more['one'] = one.state_dict()",
        wrongly="one.load_state_dict(saved['one'])",
    )
    (finding,) = play(source, scenario="resume", resume="auto").findings
    assert finding.cause == "The schedule was not restored."


def test_a_variable_that_differs_and_bears_no_experiment_is_not_said_to_be_restored(play):
    source = loop(make="turn = 0", each_step="turn += 1\nprint(range(9)[turn])")
    result = play(source, scenario="resume", resume="auto")
    assert result.restored["variable"] == "not compared, as the effect of another turn could not be tried"


def test_a_restored_schedule_that_goes_on_from_a_lost_optimizers_rate_is_lost_too(play):
    source = loop(
        make="plan = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)",
        each_step="plan.step()",
        each_save="more['plan'] = plan.state_dict()",
        wrongly="plan.load_state_dict(saved['plan'])",
    )
    result = play(source, scenario="resume", resume="auto", edits=UNLOADED)
    assert (result.restored["optimizer"], result.restored["learning rate"]) == ("lost", "lost")


def test_batches_that_follow_the_weights_are_not_said_to_be_restored_beside_another_loss(play):
    source = loop(batch="data[step] * model[0].bias.detach()")
    result = play(source, scenario="resume", resume="auto", edits=UNLOADED)
    assert result.restored["data"] == "not compared, as it differs only once training has gone otherwise"


@pytest.mark.parametrize(("text", "found"), [("rate: 0.1", []), ('{"rate": 0.', ["file-invalid"])])
def test_a_config_json_that_no_library_reads_may_be_yaml_but_not_cut_off(play, text, found):
    assert codes(play(loop(make=f"(out / 'config.json').write_text({text!r})"))) == found


def test_an_error_in_a_loaders_worker_has_its_own_words_in_the_headline(play):
    loader = "next(iter(torch.utils.data.DataLoader('ab', num_workers=1, collate_fn=lambda _: int('x'))))"
    headline = play(loop(make=loader)).findings[0].message.splitlines()[0]
    assert headline.endswith("process 0. ValueError: invalid literal for int() with base 10: 'x'")


def test_a_count_that_is_saved_before_its_update_is_not_said_to_be_unsaved(play):
    source = loop(
        COUNTER,
        make="tokens = Tokens()",
        each_step="more['tokens'] = tokens.state_dict()\ntokens.seen += 32",
        wrongly="tokens.seen = saved['tokens']['seen']",
    )
    (finding,) = play(source, scenario="resume", resume="auto").findings
    assert finding.cause == "{out}/last.pt holds the value from before the last update."


FOLDS = """
import os, sys, torch

def make(fold):
    torch.manual_seed(fold)
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 1))

state = torch.load("last.pt") if os.path.exists("last.pt") else {"fold": 0, "done": 0}
for fold in range(state["fold"], 3):
    model = make(fold)
    optimizer, done = torch.optim.AdamW(model.parameters()), 0
    if fold == state["fold"] and state["done"]:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["done"]
    for step in range(done + 1, 4):
        model(torch.full((3,), fold + step / 4)).square().backward()
        optimizer.step()
        optimizer.zero_grad()
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved | {"fold": fold, "done": step}, "last.pt")
"""


@pytest.mark.parametrize(
    ("edits", "found"),
    [({}, []), ({"optimizer.load_": "fold or optimizer.load_"}, ["resume-diverged"])],
)
def test_each_fold_is_resumed_with_a_model_of_its_own(play, edits, found):
    result = play(FOLDS, "python train.py", "resume", resume="auto", edits=edits)
    assert codes(result) == found, describe(result)


@pytest.mark.parametrize(
    ("edits", "found"),
    [
        ({}, []),
        ({"torch.nn.Linear(2, 1))": "*[torch.nn.Tanh()] * fold, torch.nn.Linear(2, 1))"}, []),
        ({"model.state_dict()": "make(0).state_dict() if fold else model.state_dict()"}, ["bits-changed"]),
    ],
)
def test_the_files_of_each_fold_are_held_against_its_own_model(play, edits, found):
    result = play(FOLDS, "python train.py", edits=edits)
    assert codes(result) == found, describe(result)


def test_a_network_that_only_scores_the_output_need_not_be_saved(play):
    edits = {
        "state = torch.load": "critic = torch.nn.Linear(1, 4)\nstate = torch.load",
        "model(torch.full((3,), fold + step / 4))": "critic(model(torch.full((3,), step / 4))).sum()",
    }
    assert codes(result := play(FOLDS, "python train.py", edits=edits)) == [], describe(result)
    edits["AdamW(model.parameters())"] = "AdamW([*model.parameters(), *critic.parameters()])"
    assert codes(result := play(FOLDS, "python train.py", edits=edits)) == ["tensor-missing"], describe(
        result
    )


@pytest.mark.parametrize(
    ("kept", "found"), [(":", []), (":1", ["tensor-missing"]), ("1:", ["tensor-missing"])]
)
def test_twins_that_take_turns_have_both_to_be_saved(play, kept, found):
    source = f"""
import torch
twins, optimizers = [torch.nn.Linear(3, 1) for _ in range(2)], {{}}
for step in range(3):
    for twin in twins:
        if twin not in optimizers:
            optimizers[twin] = torch.optim.AdamW(twin.parameters())
        twin(torch.ones(3)).backward()
        optimizers[twin].step()
        twin.zero_grad()
    torch.save([(twin.state_dict(), optimizers[twin].state_dict()) for twin in twins[{kept}]], "last.pt")
"""
    assert codes(result := play(source, "python train.py")) == found, describe(result)


def test_a_question_is_no_fault_and_can_be_answered(play):
    source = loop("if path.exists():\n    assert input('Go on? ') == 'y'\n")
    (unknown,) = play(source, scenario="resume", resume="auto").findings
    assert (unknown.code, unknown.cause.startswith("The script asks")) == ("unverified", True)
    passed(play(source, "yes | python train.py {out}", "resume", resume="auto"))


def test_a_thread_that_fetches_ahead_discards_nothing(play):
    before = """
from concurrent.futures import ThreadPoolExecutor
def fetch(count):
    batches = iter(torch.utils.data.DataLoader(range(9)))
    return [next(batches) for _ in range(count)]
"""
    source = loop(before, wrongly="ThreadPoolExecutor().submit(fetch, 5).result()")
    cautions = passed(play(source, scenario="resume", resume="auto")).cautions
    assert "slow-restart" not in [each.code for each in cautions]


def test_batches_that_come_by_chance_hide_no_lost_optimizer(play):
    source = loop(batch="data[step] + random.SystemRandom().random()")
    (unknown,) = play(source, scenario="resume", resume="auto").findings
    assert (unknown.code, "fill one queue" in unknown.fix) == ("unverified", True)
    result = play(source, scenario="resume", resume="auto", edits={"optimizer.load_state_dict": "len"})
    assert result.restored["optimizer"] == "lost"
    assert result.restored["data"] == "not compared, as two uninterrupted runs differ at step 1, in the data"
