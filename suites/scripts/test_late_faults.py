"""Faults that a long run shows only late, each beside its sound twin, and evaluations that bear no cut."""

import functools
import re

import pytest

from pytest_ckpt.reports.text import describe
from suites.subjects import finding, passed

EPOCHS = """
import copy, glob, itertools, os, random, sys
import numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
epochs, model = 90, torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
loader = DataLoader(TensorDataset(torch.randn(4800, 2)), 8, shuffle=True)
held_out = torch.randn(400, 2)
validation = DataLoader(TensorDataset(held_out), 8)
start, kept = 0, {}
# make
path = sys.argv[1] if sys.argv[1:] else None
if path:
    state = torch.load(path, weights_only=False)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start, kept = state["epoch"] + 1, state["kept"]
    torch.set_rng_state(state["random"])
    # load
for epoch in range(start, epochs):
    # begin
    for (batch,) in loader:
        # feed
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        outputs = torch.cat([model(batch) for (batch,) in validation])
    score = outputs.square().mean().item()
    # end
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch, "kept": kept}
    torch.save(state | {"random": torch.get_rng_state()}, f"epoch-{epoch}.pt")
"""
NAMED = "path = sys.argv[1] if sys.argv[1:] else None"
NO_RANDOM_STATE = {'    torch.set_rng_state(state["random"])\n': ""}
SCHEDULE = {
    "# make": "schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30, 60])",
    "# end": "schedule.step()\n    kept = schedule.state_dict()",
}
MILESTONES = {
    "# make": "decays, count = [30, 60], 0",
    "# begin": "if epoch in decays:\n        count += 1\n"
    "        optimizer.param_groups[0]['lr'] = 0.01 * 0.1**count",
}
COUNT = {"# make": "seen = 0", "# feed": "seen += 1\n        batch = batch * (1 + (seen > 5000))"}
PATIENCE = {"# make": "best, bad = 1e9, 0"}
WORSE = "bad = 0 if score < best else bad + 1\n    kept = best, bad = min(best, score), bad\n    "
LOOKAHEAD = """class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = inner, inner.param_groups, {}, {}
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict
        self.zero_grad, self.param_groups[0]["count"] = inner.zero_grad, 0

    def step(self):
        self.inner.step()
        group = self.param_groups = self.inner.param_groups
        group[0]["count"] += 1
        for weight in group[0]["params"] if group[0]["count"] % 4 == 1 else ():
            slow = self.state.setdefault(weight, {"slow": weight.data.clone()})["slow"]
            weight.data.copy_(slow.lerp_(weight.data, 0.5))

optimizer = Lookahead(optimizer)"""
LAST_EPOCHS = {
    "# make": "scale = 1",
    "# begin": "if epoch == epochs - 10:\n        scale = 2",
    "# feed": "batch *= scale",
}
NOISE = {
    "shuffle=True": "generator=torch.Generator()",
    "model(batch).square": "(model(batch) + torch.rand(1)).square",
}
OPTIONS = "class Args:\n    best = score = None\n    state_dict = lambda self: vars(self)\nargs = Args()"
BEST = "torch.save(model.state_dict(), 'best.pt')"
STEPPED = "        optimizer.zero_grad()\n"
# For each: the edits of both twins, those of the sound one, those of the other, and its report's words.
TWINS = {
    "checkpoints that are sorted as text": (
        {},
        {NAMED: "path = max(glob.glob('epoch-*'), key=lambda name: int(name[6:-3]), default=None)"},
        {NAMED: "path = max(glob.glob('epoch-*'), default=None)"},
        "went on from step 50, though the checkpoint of step 55",
    ),
    "a schedule that is stepped to its place after the load": (
        SCHEDULE,
        {"# load": "schedule.load_state_dict(kept)"},
        {"# load": "for _ in range(start):\n        schedule.step()"},
        "A decay is applied twice",
    ),
    "a schedule that steps after the save": (
        {"# make": SCHEDULE["# make"], "# load": "schedule.load_state_dict(kept)"},
        {"# end": SCHEDULE["# end"]},
        {"# end": "kept = schedule.state_dict()", '.pt")\n': '.pt")\n    schedule.step()\n'},
        "holds the value from before the last update",
    ),
    "samples that are drawn after the save": (
        NOISE,
        {"# end": "torch.rand(2)"},
        {'.pt")\n': '.pt")\n    torch.rand(2)\n'},
        "draws numbers between its save and its next step",
    ),
    "a layer that is made after the load": (
        NOISE,
        {},
        {"# load": "torch.nn.Linear(2, 2)"},
        "The restart then draws numbers",
    ),
    "a best score among the options": (
        {
            "# make": OPTIONS,
            "# end": f"if args.best is None or score < args.best:\n"
            f"        kept = args.best = score\n        {BEST}",
        },
        {"# load": "args.best = kept"},
        {},
        "args.best was not restored",
    ),
    "a count of decays": (
        MILESTONES,
        {"# load": "count = sum(each < start for each in decays)"},
        {},
        "in the learning rate",
    ),
    "a probability that decays": (
        {
            "# make": "chance = 1.0",
            "# feed": "batch = batch * (1 + (chance < 0.5))",
            "# end": "kept = chance = chance * 0.99",
        },
        {"# load": "chance = kept"},
        {},
        "chance was not restored, and it decides how the model is trained",
    ),
    "a history of scores": (
        {
            "# make": "kept = scores = []",
            "# end": "scores.append(score)\n    kept = scores\n    if score <= min(scores):\n"
            "        torch.save(model.state_dict(), 'best.pt')",
        },
        {"# load": "scores = kept"},
        {},
        "scores was not restored, and it decides what is saved",
    ),
    "the count that warms up an average": (
        {
            "# make": "average, updates = copy.deepcopy(model), 0",
            "        optimizer.zero_grad()\n": "        optimizer.zero_grad()\n        updates += 1\n"
            "        average.weight.data.lerp_(model.weight.data, 0.1 + 0.5 * (updates < 100))\n",
            "# end": "kept = average.state_dict(), updates",
        },
        {"# load": "average.load_state_dict(kept[0])\n    updates = kept[1]"},
        {"# load": "average.load_state_dict(kept[0])"},
        "updates was not restored, and it decides how the weights are averaged",
    ),
    "an average that begins after an epoch": (
        {
            "# make": "average, swa_start = torch.optim.swa_utils.AveragedModel(model), 75",
            "# end": "if epoch > swa_start:\n        average.update_parameters(model)\n"
            "    kept = average.state_dict()",
        },
        {"# load": "average.load_state_dict(kept)"},
        {},
        "in the average",
    ),
    "best weights": (
        {"# make": "best, best_weights = 1e9, None", "# load": "best, best_weights = kept"},
        {
            "# end": "if score < best:\n"
            "        best, best_weights = score, copy.deepcopy(model.state_dict())\n"
            "    kept = best, best_weights"
        },
        {
            "# end": "if score < best:\n        best, best_weights = score, model.state_dict()\n"
            "    kept = best, best_weights"
        },
        "best_weights changes with every step",
    ),
    "a patience that has to be met exactly": (
        PATIENCE | {"# end": WORSE + "if bad == 20:\n        break"},
        {"# load": "best, bad = kept"},
        {"# load": "best = kept[0]"},
        "bad was not restored, and it decides when training ends",
    ),
    "a patience that leads to the next trial": (
        PATIENCE
        | {
            "# end": WORSE + "if bad > 20:\n        break",
            '.pt")\n': '.pt")\nmodel = torch.nn.Linear(2, 1)\n'
            "optimizer = torch.optim.Adam(model.parameters())\nfor (batch,) in loader:\n"
            "    model(batch).sum().backward()\n    optimizer.step()\n",
        },
        {"# load": "best, bad = kept"},
        {"# load": "best = kept[0]"},
        "bad was not restored, and it decides when training ends",
    ),
    "a patience that is counted down": (
        {
            "# make": "best, left = 1e9, 20",
            "# end": "left = 20 if score < best else left - 1\n"
            "    kept = best, left = min(best, score), left\n    if not left:\n        break",
        },
        {"# load": "best, left = kept"},
        {"# load": "best = kept[0]"},
        "left was not restored, and it decides when training ends",
    ),
    "a decay at every eighth bad epoch": (
        PATIENCE
        | {"# end": WORSE + "if bad > 0 and bad % 8 == 0:\n        optimizer.param_groups[0]['lr'] /= 2"},
        {"# load": "best, bad = kept"},
        {"# load": "best = kept[0]"},
        "bad was not restored, and it decides how the model is trained",
    ),
    "a schedule that begins after a warm-up": (
        {
            "# make": "warmup_epochs = 9\n"
            "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 81)",
            "# end": "if epoch >= warmup_epochs:\n        schedule.step()\n    kept = schedule.state_dict()",
        },
        {"# load": "schedule.load_state_dict(kept)"},
        {},
        "in the learning rate",
    ),
    "a switch in one late epoch": (
        {"# make": "scale = 1", "# begin": "if epoch == 40:\n        scale = 2", "# feed": "batch *= scale"},
        {"# load": "scale = 2 if start > 40 else 1"},
        {},
        "scale was not restored",
    ),
    "a switch that a setting names": (
        {
            "# make": "scale, stage2_epoch = 1, 40",
            "# begin": "if epoch == stage2_epoch:\n        scale = 2",
            "# feed": "batch *= scale",
        },
        {"# load": "scale = 2 if start > stage2_epoch else 1"},
        {},
        "scale was not restored",
    ),
    "a budget of tokens": (
        {
            "# make": "tokens, max_tokens = 0, 1e10",
            "# feed": "tokens += 16",
            "# end": "kept = tokens\n    if tokens > max_tokens:\n        break",
        },
        {"# load": "tokens = kept"},
        {},
        "tokens was not restored, and it decides when training ends",
    ),
    "an average of every hundredth step": (
        {
            "# make": "step, average = 0, copy.deepcopy(model)",
            STEPPED: f"{STEPPED}        step += 1\n        if step % 100 == 0:\n"
            "            average.weight.data.lerp_(model.weight.data, 0.1)\n",
            "# end": "kept = step, average.state_dict()",
        },
        {"# load": "step = kept[0]\n    average.load_state_dict(kept[1])"},
        {"# load": "step = kept[0]"},
        "in the average",
    ),
    "a target network of every tenth epoch": (
        {
            "# make": "target, period = copy.deepcopy(model).requires_grad_(False), 10",
            "model(batch).square().mean().back": "(model(batch) - target(batch) - 1).square().mean().back",
            "# end": "if epoch % period == period - 1:\n        target.load_state_dict(model.state_dict())\n"
            "    kept = target.state_dict()",
        },
        {"# load": "target.load_state_dict(kept)"},
        {},
        "in the average: target",
    ),
    "a target network whose period is a quotient": (
        {
            "# make": "target, step, last, target_update_freq = copy.deepcopy(model), 0, 0, 200",
            "model(batch).square().mean().back": "(model(batch) - target(batch).data).exp().mean().back",
            STEPPED: f"{STEPPED}        step += 1\n        if (step - last) / target_update_freq >= 1.0:\n"
            "            last = step\n            target.load_state_dict(model.state_dict())\n",
            "# end": "kept = step, last, target.state_dict()",
        },
        {"# load": "step, last = kept[:2]\n    target.load_state_dict(kept[2])"},
        {"# load": "step, last = kept[:2]"},
        "target",
    ),
    "a rate that is divided every twenty epochs": (
        {
            "# make": "lr = 0.01",
            "# end": "if (epoch + 1) % 20 == 0:\n        lr /= 3\n"
            "        optimizer.param_groups[0]['lr'] = lr",
        },
        {"# load": "lr = optimizer.param_groups[0]['lr']"},
        {},
        "in the learning rate",
    ),
    "a best score that a tiny model never beats": (
        {
            "# make": "best = 0",
            "# end": f"if float(score < 1e-9) > best:\n        best = float(score < 1e-9)\n"
            f"        {BEST}\n    kept = best",
        },
        {"# load": "best = kept"},
        {},
        "best never moved in this run, and no line restores it",
    ),
    "a best score of the last epochs": (
        {
            "# make": "best = 1e9",
            "# end": f"if epoch > 60 and score < best:\n        best = score\n"
            f"        {BEST}\n    kept = best",
        },
        {"# load": "best = kept"},
        {},
        "best was not restored",
    ),
    "the last score in place of the best": (
        {"# make": "best = 1e9", "# load": "best = kept"},
        {"# end": f"if score < best:\n        best = score\n        {BEST}\n    kept = best"},
        {"# end": f"if score < best:\n        best = score\n        {BEST}\n    kept = score"},
        "best came back with the value of",
    ),
    "an end that moves with the start": (
        {},
        {"range(start, epochs)": "range(start, epochs + 1)"},
        {"range(start, epochs)": "range(start, start + epochs)"},
        "epoch runs up to 91, and did so up to 90",
    ),
    "a decay that a flag keeps to one": (
        {
            "# make": "has_decayed = False",
            "# end": "if epoch >= 30 and not has_decayed:\n        has_decayed = True\n"
            "        optimizer.param_groups[0]['lr'] /= 10",
        },
        {"# load": "has_decayed = start > 30"},
        {},
        "in the learning rate",
    ),
    "a plateau of which only the position is restored": (
        {
            "# make": "schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)",
            "# end": "schedule.step(score)\n    kept = schedule.state_dict()",
        },
        {"# load": "schedule.load_state_dict(kept)"},
        {"# load": "schedule.last_epoch = start"},
        "ReduceLROnPlateau.best",
    ),
    "a count that begins as its class's": (
        {
            "# make": "class Clock:\n    count = 0\nclock = Clock()",
            "# feed": "batch = batch * (1 + (clock.count > 50))",
            "# end": "clock.count += 1",
        },
        {"# load": "clock.count = start"},
        {},
        "clock.count was not restored",
    ),
    "a while loop that begins anew": (
        {
            "for epoch in range(start, epochs):": "epoch = start - 1\nwhile epoch < epochs:\n    epoch += 1",
            "# feed": "if batch.isnan().any():\n            break",
        },
        {},
        {'state["epoch"] + 1': "0"},
        "trains again what was finished",
    ),
    "the slow weights of an optimizer's wrapper": (
        {"# make": LOOKAHEAD, "# end": "kept = list(optimizer.state.values())"},
        {"# load": "optimizer.state.update(zip(model.parameters(), kept))"},
        {},
        "in the optimizer",
    ),
    "a second loader that outlasts the epoch": (
        {"# feed": "batch = batch + next(others)[0]"},
        {"# make": "others = itertools.cycle(DataLoader(TensorDataset(torch.randn(2400, 2)), 8))"},
        {"# make": "others = itertools.cycle(DataLoader(TensorDataset(torch.randn(9600, 2)), 8))"},
        "in the data",
    ),
    "a switch for the last epochs": (
        LAST_EPOCHS,
        {"# load": "scale = 2 if start >= epochs - 9 else 1"},
        {},
        "scale was not restored",
    ),
    "an average of the last quarter": (
        {
            "# make": "average = torch.optim.swa_utils.AveragedModel(model)\nlate = int(0.75 * epochs)",
            "# end": "if epoch >= late:\n        average.update_parameters(model)\n"
            "    kept = average.state_dict()",
        },
        {"# load": "average.load_state_dict(kept)"},
        {},
        "in the average",
    ),
    "a best score of the second half": (
        {
            "# make": "best = 1e9",
            "# end": "if epoch > epochs // 2:\n        if score < best:\n"
            f"            best = score\n            {BEST}\n    kept = best",
        },
        {"# load": "best = kept"},
        {},
        "best was not restored",
    ),
    "a switch that a method makes": (
        {
            "# make": "class Mosaic:\n    scale = 2\n    def close_mosaic(self):\n        self.scale = 1\n"
            "mosaic = Mosaic()",
            "# begin": "if epoch == 75:\n        mosaic.close_mosaic()",
            "# feed": "batch *= mosaic.scale",
        },
        {"# load": "start > 75 and mosaic.close_mosaic()"},
        {},
        "a stage begins at train.py:",
    ),
    "a decay at two epochs": (
        {
            "# make": "lr = 0.01",
            "# begin": "if epoch == 30 or epoch == 60:\n        lr /= 10\n"
            "        optimizer.param_groups[0]['lr'] = lr",
        },
        {"# load": "lr = 0.01 / 10 if 30 < start <= 60 else optimizer.param_groups[0]['lr']"},
        {},
        "in the learning rate",
    ),
    "a switch at listed epochs": (
        {
            "# make": "scale = 1",
            "# begin": "if epoch in (30, 60):\n        scale *= 2",
            "# feed": "batch *= scale",
        },
        {"# load": "scale = 2 ** ((start > 30) + (start > 60))"},
        {},
        "a stage begins at train.py:",
    ),
    "a switch at the epoch of any setting": (
        {
            "# make": "scale = 1\ndrop = 40",
            "# begin": "if epoch == drop:\n        scale = 2",
            "# feed": "batch *= scale",
        },
        {"# load": "scale = 1 + (start > drop)"},
        {},
        "scale was not restored",
    ),
    "a decay in every late epoch": (
        {
            "# make": "lr = 0.01",
            "# end": "if epoch > 40:\n        lr -= 1e-4\n        optimizer.param_groups[0]['lr'] = lr",
        },
        {"# load": "lr = optimizer.param_groups[0]['lr']"},
        {},
        "lr was not restored",
    ),
    "an optimizer that joins late": (
        {
            "# make": "critic = torch.nn.Linear(2, 1)\nits_optimizer = torch.optim.Adam(critic.parameters())",
            STEPPED: f"{STEPPED}        if epoch >= 40:\n            critic(batch).mean().backward()\n"
            "            its_optimizer.step()\n            critic.zero_grad()\n",
            "# end": "kept = critic.state_dict(), its_optimizer.state_dict()",
        },
        {"# load": "critic.load_state_dict(kept[0])\n    its_optimizer.load_state_dict(kept[1])"},
        {"# load": "critic.load_state_dict(kept[0])"},
        "in the optimizer",
    ),
    "a schedule in the else of a warm-up": (
        {
            "# make": "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80)",
            "# end": "if epoch < 10:\n        print('warm')\n    else:\n        schedule.step()\n"
            "    kept = schedule.state_dict()",
        },
        {"# load": "schedule.load_state_dict(kept)"},
        {},
        "in the learning rate",
    ),
    "an average that begins after many steps": (
        {
            "# make": "step, average = 0, copy.deepcopy(model)",
            STEPPED: f"{STEPPED}        step += 1\n        if step > 10000:\n"
            "            average.weight.data.lerp_(model.weight.data, 0.1)\n",
            "# end": "kept = step, average.state_dict()",
        },
        {"# load": "step = kept[0]\n    average.load_state_dict(kept[1])"},
        {"# load": "step = kept[0]"},
        "in the average",
    ),
    "a queue that is made late": (
        {
            "# make": "queue = None",
            "# begin": "if epoch >= 15 and queue is None:\n        queue = torch.zeros(2)",
            "# feed": "if queue is not None:\n            batch = batch - queue.lerp_(batch.mean(0), 0.1)",
            "# end": "kept = queue",
        },
        {"# load": "queue = kept"},
        {},
        "a stage begins at train.py:",
    ),
    "a best model that each start saves": (
        {
            "# make": "best = 1e9",
            "# load": "best = kept",
            "# end": f"if score < best:\n        best = score\n        {BEST}\n    kept = best",
        },
        {"for epoch in range(": f"start or {BEST}\nfor epoch in range("},
        {"for epoch in range(": f"{BEST}\nfor epoch in range("},
        "overwrites best.pt",
    ),
}


def resumed(play, edits, resume="{checkpoint}"):
    resume = "auto" if NAMED in edits else resume
    return play(EPOCHS, "python train.py", "resume", edits=edits, resume=resume)


@pytest.mark.sampled
@pytest.mark.parametrize(("both", "sound", "wrong", "words"), TWINS.values(), ids=TWINS)
def test_a_late_fault_is_found_and_its_twin_passes(play, both, sound, wrong, words):
    passed(resumed(play, both | sound))
    result = resumed(play, both | wrong)
    assert result.outcome == "failed"
    assert words in " ".join(describe(result).split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["a count of decays", "a switch in one late epoch", "an average that begins after many steps"]
)
def test_the_counts_may_have_any_name_and_their_end_none(play, name):
    both, sound, wrong, words = TWINS[name]

    def renamed(edits):
        source = functools.reduce(lambda text, edit: text.replace(*edit), (both | edits).items(), EPOCHS)
        source = re.sub(r"(?<![.\"'\w])(e)poch\b(?!-)|(?<![.\"'\w])(s)tep\b", r"\1\2", source)
        source = source.replace("epochs, model = 90, ", "model = ").replace("start, epochs", "start, 90")
        return play(source, "python train.py", "resume", resume="{checkpoint}")

    passed(renamed(sound))
    assert words in " ".join(describe(renamed(wrong)).split())


def in_a_holder(make, best):
    return make, f"if score < {best}:\n        {best} = score\n        {BEST}"


def in_a_history(empty, add, test, then=BEST):
    return f"seen = {empty}", f"{add}\n    if {test}:\n        {then}"


KEEPER = f"""def keeper(best=1e9):
    def keep(score):
        nonlocal best
        if score < best:
            best = score
            {BEST}
    return keep
keep = keeper()"""
UNSET = "no variable before the first score"
HIDDEN = {
    "a closure": (KEEPER, "keep(score)"),
    "a class": in_a_holder("class State:\n    best = 1e9", "State.best"),
    "a function": in_a_holder("def keep(): ...\nkeep.best = 1e9", "keep.best"),
    "rows": in_a_history("[]", "seen.append((score, 'a.pt'))", "min(seen)[0] == score"),
    "a slot": in_a_holder("class State:\n    __slots__ = ['best']\nit = State()\nit.best = 1e9", "it.best"),
    "a tuple": in_a_history("1e9, 0", "seen = min(seen, (score, epoch))", "seen[1] == epoch"),
    "the epoch of the best": (
        "best, best_epoch = 1e9, 0",
        "if score < best:\n        best, best_epoch = score, epoch\n"
        "    if epoch - best_epoch > 9:\n        break",
    ),
    "a window": in_a_history("[]", "seen.append(score)", "seen[5:] and min(seen[-5:]) > min(seen)", "break"),
    "a deque": in_a_history(
        "__import__('collections').deque(maxlen=5)",
        "seen.append(score)",
        "len(seen) == 5 and seen[0] == min(seen)",
        "break",
    ),
    "a dict": in_a_history("{}", "seen[epoch] = score", "min(seen, key=seen.get) == epoch"),
    "dicts": in_a_history(
        "[]", "seen.append({'loss': score})", "score <= min(each['loss'] for each in seen)"
    ),
    "an array": in_a_history("np.zeros(0)", "seen = np.append(seen, score)", "score == seen.min()"),
    "whole numbers": in_a_history("[]", "seen.append(int(10 / (score + 0.01)))", "seen[-1] == max(seen)"),
    "a dict that begins empty": in_a_history(
        "{}", "last = seen.get('loss', 1e9)\n    seen['loss'] = min(last, score)", "score < last"
    ),
    "lists by name": in_a_history(
        "{}", "seen.setdefault('loss', []).append(score)", "score == min(seen['loss'])"
    ),
    "one of two callbacks": in_a_holder(
        "class State:\n    def __init__(self):\n        self.best = 1e9\nboth = State(), State()",
        "both[1].best",
    ),
    UNSET: ("", f"if epoch == start or score < best:\n        best = score\n        {BEST}"),
    "an array of every epoch": in_a_history(
        "np.full(90, np.inf)", "seen[epoch] = score", "score == seen.min()"
    ),
    "a tensor": in_a_history("torch.tensor([1e9])", "seen = seen.clamp(max=score)", "score < seen + 1e-6"),
}


@pytest.mark.sampled
@pytest.mark.parametrize(("make", "end"), HIDDEN.values(), ids=HIDDEN)
def test_a_lost_score_is_found_wherever_it_is_kept(play, make, end):
    edits = {"# make": make, "# end": end}
    if "best_epoch" in make:
        edits |= {"# end": f"{end}\n    kept = best", "# load": "best = kept"}
    assert "was not restored, and it decides" in finding(resumed(play, edits), "resume-diverged").cause


@pytest.mark.slow
def test_what_cannot_be_tried_is_not_called_restored(play):
    edits = {"# make": "scaler = torch.amp.GradScaler('cpu')", "# end": HIDDEN[UNSET][1]}
    restored = resumed(play, edits | NO_RANDOM_STATE).restored
    assert restored["variable"] == "not compared, as the effect of another best could not be tried"
    assert restored["loss scale"] == "not compared, as the scaler never moved in this run"
    make, end = in_a_holder("class State:\n    best = 0", "State.best")
    edits = {"# make": make, "# end": f"{end}\n    copied = copy.deepcopy(model)"}
    restored = resumed(play, edits).restored
    assert restored["average"] == "not compared, as the restart has yet to make copied"
    assert restored["variable"] == "not compared, as State.best never moved in this run"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "low"),
    [
        ("seen = dict.fromkeys(range(99), 'a setting') | {'low': 1e9}", "seen['low']"),
        ("seen = [[[[[1e9]]]]]", "seen[0][0][0][0][0]"),
    ],
    ids=["in a large config", "out of reach"],
)
def test_a_best_score_needs_no_such_name(play, make, low):
    end = f"if score < {low}:\n        {low} = score\n        torch.save(model.state_dict(), 'top.pt')"
    edits = {"# make": make, "# end": f"{end}\n    kept = {low}"}
    passed(resumed(play, edits | {"# load": f"{low} = kept"}))
    assert "decides what is saved" in finding(resumed(play, edits), "resume-diverged").cause


@pytest.mark.slow
def test_a_best_score_in_another_module_is_found(play, project):
    keep = f"def keep(score, model):\n    global best\n    {in_a_holder('', 'best')[1]}"
    (project / "utils.py").write_text(f"import torch\nbest = 1e9\n{keep}")
    result = resumed(play, {"# make": "import utils", "# end": "utils.keep(score, model)"})
    assert finding(result, "resume-diverged").names == ["variable: best"]


CAUGHT = {
    "an object": ("torch.load(path)", "The file holds a number or an array of NumPy's"),
    "other names": (
        "torch.nn.Sequential(model).load_state_dict(torch.load(path, weights_only=False)['model'])",
        "Missing key(s)",
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize(("load", "words"), CAUGHT.values(), ids=CAUGHT)
def test_a_caught_error_of_the_load_is_the_cause(play, load, words):
    edits = {
        "torch.manual_seed(0)": "",
        "# end": "kept = np.float64(score)",
        "if path:": f"try:\n    {load}\nexcept Exception:\n    path = None\nif path:",
    }
    found = finding(resumed(play, edits), "work-lost")
    assert "began again from the start" in found.message
    assert "the script caught that" in found.cause
    assert words in found.cause


def test_a_counter_is_found_beside_a_lost_random_state(play):
    result = resumed(play, COUNT | NO_RANDOM_STATE)
    assert (result.restored["variable"], result.restored["random state"]) == ("lost", "lost")
    assert "number 0" not in describe(result)


@pytest.mark.slow
def test_a_restored_mean_is_not_blamed_for_another_batch(play):
    edits = {
        "# make": "mean = 0.0",
        "# feed": "mean = 0.9 * mean + 0.1 * batch.mean().item()\n        batch = batch - mean",
        "# end": "kept = mean",
        "# load": "mean = kept",
    }
    assert resumed(play, edits | NO_RANDOM_STATE).restored["variable"].startswith("not compared")


@pytest.mark.slow
def test_another_shuffle_of_whole_batches_is_no_lost_place(play):
    edits = {"torch.randn(4800, 2)), 8,": "torch.randn(4800, 2)), 1,"}
    found = finding(resumed(play, edits | NO_RANDOM_STATE), "resume-diverged")
    assert "random state: torch" in found.names


@pytest.mark.slow
def test_weights_that_a_forward_pass_changes_are_not_lost_with_the_batch(play):
    edits = {
        "torch.nn.Linear(2, 1)": "torch.nn.Embedding(4800, 2, max_norm=0.1)",
        "torch.randn(4800, 2)": "torch.arange(4800)",
        "torch.randn(400, 2)": "torch.zeros(400).long()",
        "model(batch).square().mean().back": "(model(batch) - 9).square().mean().back",
    }
    restored = resumed(play, edits | NO_RANDOM_STATE).restored
    assert (restored["weights"], restored["data"]) == ("restored", "lost")


@pytest.mark.slow
def test_the_momentum_of_a_layer_is_found_beside_a_lost_random_state(play):
    edits = {
        "torch.nn.Linear(2, 1)": "torch.nn.Sequential(torch.nn.BatchNorm1d(2))",
        "# end": "model[0].momentum = 0.1 * 0.9 ** (epoch + 1)",
    }
    assert "0.momentum: 0.09 became 0.1" in describe(resumed(play, edits | NO_RANDOM_STATE))
    passed(resumed(play, edits | {"# load": "model[0].momentum = 0.1 * 0.9**start"}))


@pytest.mark.slow
def test_a_short_last_batch_is_no_other_cut_of_the_data(play):
    edits = {
        "# make": "epochs, rows = 5, DataLoader(TensorDataset(torch.randn(12, 2)), 8, shuffle=True)\n"
        "batches = (batch for _ in range(epochs) for batch in rows)",
        "for (batch,) in loader": "for (batch,) in [next(batches)]",
    }
    assert "changed shape" not in finding(resumed(play, edits), "resume-diverged").cause


@pytest.mark.slow
def test_an_average_may_round_to_a_weight_that_barely_moves(play):
    edits = {
        "# make": "optimizer = torch.optim.SGD([{'params': model.weight}, {'params': model.bias}], 0.1)\n"
        "average = {name: each.clone() for name, each in model.state_dict().items()}",
        STEPPED: f"{STEPPED}        optimizer.param_groups[1]['lr'] = 1e-12\n"
        "        model.bias.data = model.bias.data.nextafter(model.bias.data + 1)\n"
        "        average['weight'].lerp_(model.weight.data, 0.5)\n"
        "        average['bias'].copy_(model.bias.data)\n",
        "# end": "kept = average",
    }
    passed(play(EPOCHS, "python train.py", edits=edits))


@pytest.mark.slow
def test_weights_that_a_schedule_free_wrapper_has_moved_for_the_save_are_lost(play):
    edits = {
        "# make": "from schedulefree import ScheduleFreeWrapper\noptimizer = ScheduleFreeWrapper(optimizer)",
        "# end": "optimizer.eval()",
    }
    passed(resumed(play, edits | {"# begin": "optimizer.train()"}))
    edits |= {'.pt")\n': '.pt")\n    optimizer.train()\n'}
    edits["# make"] += "\noptimizer.train()"
    assert resumed(play, edits).restored["weights"] == "lost"


@pytest.mark.slow
def test_an_average_is_not_blamed_for_a_save_that_was_made_before_it_begins(play):
    edits = {
        "# make": "average, swa_start = copy.deepcopy(model), 61.0",
        "# end": "if epoch + 1 > swa_start:\n        average.load_state_dict(model.state_dict())",
        SAVE: f"    if (epoch + 1) % 90 == 0:\n    {SAVE}\n"
        "        torch.save(average.state_dict(), f'swa-{epoch}.pt')",
    }
    assert (
        "swa-0.pt holds a copy of the untrained weights"
        in passed(play(EPOCHS, "python train.py", edits=edits)).notes
    )


@pytest.mark.slow
def test_a_batch_that_iterates_its_rows_is_read_and_a_lost_key_is_named(play):
    make = """class Rows(__import__("collections").UserDict):
    def keys(self):
        return self.data.keys()
    def __iter__(self):
        return iter(self.data["x"])
class Net(torch.nn.Module):
    def forward(self, rows):
        return self.inner(rows["x"])
net, extra = Net(), {}
net.inner = model"""
    edits = {"# make": make, "# end": "extra = {'y': torch.ones(1)}"}
    edits["model(batch).square().mean().back"] = "net(Rows(x=batch, **extra)).square().mean().back"
    assert "input tensors is 1, and was 2" in finding(resumed(play, edits), "resume-diverged").message


@pytest.mark.slow
def test_an_export_that_is_one_save_late_is_no_late_average(play):
    keep = "old = copy.deepcopy(model.state_dict())"
    edits = {"# make": keep, SAVE: f"{SAVE}\n    torch.save(old, f'export-{{epoch}}.pt')\n    {keep}"}
    assert (
        "untrained weights" in finding(play(EPOCHS, "python train.py", edits=edits), "bits-changed").message
    )


@pytest.mark.slow
def test_an_attribute_is_not_taken_for_a_dropout_rate_by_its_name(play):
    passed(resumed(play, {"# make": "model.p = 1.0", "# end": "model.p = 1 / (epoch + 2)"}))


@pytest.mark.slow
def test_persistent_workers_are_named(play):
    edits = {"shuffle=True": "shuffle=True, num_workers=1, persistent_workers=True"}
    assert "has persistent workers" in finding(resumed(play, edits), "resume-diverged").cause


@pytest.mark.slow
def test_a_seeded_generator_is_not_blamed_for_what_is_unseen(play):
    edits = {
        "# make": "bank = torch.tensor(np.random.RandomState(1).rand(2)).float()",
        "        model(batch).square()": "        bank += 0.1\n        (model(batch) * bank).square()",
    }
    assert "other values in bank" in finding(resumed(play, edits), "resume-diverged").cause


@pytest.mark.slow
@pytest.mark.parametrize("test", ["epoch == 10", "epoch % period == 9"])
def test_a_number_that_another_file_computes_with_is_not_moved(play, project, test):
    formula = "start_epoch > 10" if "10" in test else "start_epoch // period"
    (project / "utils.py").write_text(f"def scale_at(start_epoch, period):\n    return 2 ** ({formula})")
    edits = {
        "# make": "import utils\nscale, period = 1, 10",
        "# end": f"if {test}:\n        scale *= 2",
        "# feed": "batch *= scale",
        "# load": "scale = utils.scale_at(start, period)",
    }
    passed(resumed(play, edits))


@pytest.mark.sampled
@pytest.mark.parametrize("test", ["epochs - start < 10", "start + 10 > epochs", "int(start / epochs + 0.1)"])
def test_a_computed_stage_that_the_restart_works_out_otherwise_is_not_moved(play, test):
    passed(resumed(play, LAST_EPOCHS | {"# load": f"scale = 2 if {test} else 1"}))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "loop",
    [
        "for epoch in np.arange(again, epochs):",
        "for epoch in range(again, epochs, 1):",
        "for index, epoch in enumerate(range(again, epochs)):",
        "for model.epoch in range(again, epochs):\n    epoch = model.epoch",
        "for epoch in itertools.count(again):",
    ],
)
def test_a_repeated_epoch_is_found_in_any_loop(play, loop):
    edits = {"for epoch in range(start, epochs):": f"again = max(start - 1, 0)\n{loop}"}
    assert "trains again what was finished" in finding(resumed(play, edits), "work-lost").message


@pytest.mark.slow
def test_a_load_that_is_made_up_for_is_no_cause(play):
    load = """try:
        torch.nn.Sequential(model).load_state_dict(state["model"])
    except RuntimeError:
        model.load_state_dict({name: each.half() for name, each in state["model"].items()})"""
    result = resumed(play, {'model.load_state_dict(state["model"])': load})
    assert "float16 cast" in finding(result, "resume-diverged").cause


SAVE = '    torch.save(state | {"random": torch.get_rng_state()}, f"epoch-{epoch}.pt")'
SOUND = {
    "outputs that are held against all labels": ({"# end": "print(outputs - held_out)"}, "{checkpoint}"),
    "a value of a late batch": (
        {
            "for (batch,) in loader": "for index, (batch,) in enumerate(loader)",
            "# feed": "if index == 99:\n            late = batch",
            "# end": "print(late)",
        },
        "{checkpoint}",
    ),
    "a save that waits for the last class": (
        {SAVE: f"    if len(outputs) == 400:\n    {SAVE}"},
        "{checkpoint}",
    ),
    "best weights that are saved at once": (
        {"# end": "if epoch < 1:\n        best = model.state_dict()\n        torch.save(best, 'best.pt')"},
        "{checkpoint}",
    ),
    "the removal of the save before": (
        {
            SAVE: f"    if epoch % 5 == 0:\n    {SAVE}\n"
            "        if epoch:\n            os.remove(f'epoch-{epoch - 5}.pt')"
        },
        "{checkpoint}",
    ),
    "a count to which the restart's start is added": (
        {
            "# make": "step = before = 0",
            "# feed": "step += 1\n        batch = batch * min(1, (step + before) / 100)",
            "# end": "kept = step + before",
            "# load": "before = kept",
        },
        "{checkpoint}",
    ),
    "a milestone that is looked up": (
        {
            "# make": "decays = [30, 60]",
            "# begin": "if epoch in decays:\n"
            "        optimizer.param_groups[0]['lr'] /= decays.index(epoch) + 2",
        },
        "{checkpoint}",
    ),
    "milestones under two names": (
        {
            "# make": "late = [30, 60]\ndef adjust(epoch, decays):\n    if epoch in decays:\n"
            "        optimizer.param_groups[0]['lr'] /= 2",
            "# begin": "adjust(epoch, late)",
            "# load": "optimizer.param_groups[0]['lr'] = 0.01 / 2 ** sum(each < start for each in late)",
        },
        "{checkpoint}",
    ),
    "a rate that the restart works out": (
        SCHEDULE
        | {
            "# load": "schedule.load_state_dict(kept)\n"
            "    optimizer.param_groups[0]['lr'] = 0.01 * 0.1 ** min(start // 30, 2)"
        },
        "{checkpoint}",
    ),
    "a late decay that the restart works out": (
        {
            "# begin": "if epoch == 30:\n        optimizer.param_groups[0]['lr'] /= 2",
            "# load": "optimizer.param_groups[0]['lr'] = 0.01 / 2 ** min((start - 1) // 30, 1)",
        },
        "{checkpoint}",
    ),
    "histories that are only logged": (
        {
            "# make": "log, rows, best, best_epoch = {'epoch': [], 'loss': []}, [], 1e9, 0",
            "# end": "log['epoch'].append(epoch)\n    log['loss'].append(score)\n"
            "    np.stack([*log.values()])\n    rows.append({'epoch': epoch, 'loss': score})\n"
            "    if score < best:\n        best, best_epoch = score, epoch",
        },
        "{checkpoint}",
    ),
    "a best score that is read from its own file": (
        {
            "# end": "if not os.path.exists('best.pt') or score < torch.load('best.pt')['score']:\n"
            "        torch.save({'score': score, 'model': model.state_dict()}, 'best.pt')"
        },
        "{checkpoint}",
    ),
    "a decay that the restart works out": (
        {
            "# make": "noise = 1.0",
            "# feed": "batch = batch * noise",
            "# end": "if (epoch + 1) % 7 == 0:\n        noise *= 0.5",
            "# load": "noise = 0.5 ** (start // 7)",
        },
        "{checkpoint}",
    ),
    "a count of the epochs of one start": (
        {"# make": "done = 0", SAVE: f"{SAVE}\n    done += 1\n    if done == 20:\n        break"},
        "{checkpoint}",
    ),
    "a count that is named as that of one start": (
        {
            "# make": "done_this_run = 0",
            SAVE: f"{SAVE}\n    done_this_run += 1\n    done_this_run < 20 or sys.exit()",
        },
        "{checkpoint}",
    ),
    "a schedule that is replayed from its beginning": (
        {
            "# make": "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 85)",
            "# end": "if epoch >= 5:\n        schedule.step()",
            "# load": "for _ in range(5, start):\n        schedule.step()",
        },
        "{checkpoint}",
    ),
    "a warm-up that divides by one less": (
        {
            "# make": "warmup_epochs = 5\nschedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)",
            "# feed": "batch = batch * min(1, 0.5 + epoch / (warmup_epochs - 1))",
            "# end": "if epoch >= warmup_epochs:\n        schedule.step()\n    kept = schedule.state_dict()",
            "# load": "schedule.load_state_dict(kept)",
        },
        "{checkpoint}",
    ),
    "losses that only lead to a dump": (
        {
            "# make": "recent = []",
            "# end": "recent.append(score)\n    if score > 2 * min(recent):\n"
            "        torch.save({'batch': batch}, 'spike.pt')",
        },
        "{checkpoint}",
    ),
    "a best in each start's own folder": (
        {
            "# make": "os.mkdir(folder := f'version{len(glob.glob(\"version*\"))}')",
            "# end": "if epoch == start or score < best:\n        best = score\n"
            "        torch.save(model.state_dict(), f'{folder}/best.pt')",
        },
        "{checkpoint}",
    ),
    "a guard on the losses of a plot": (
        {"# make": "losses = []", "# end": "losses.append(score)\n    if max(losses) > 1e4:\n        break"},
        "{checkpoint}",
    ),
    "best weights that are loaded again": (
        {
            "# end": "if epoch < 1:\n        best = model.state_dict()\n        torch.save(best, 'best.pt')",
            SAVE: f"{SAVE}\nbest = torch.load('best.pt')\nmodel.load_state_dict(best)",
        },
        "{checkpoint}",
    ),
    "masks that nothing depends on": (
        {
            "# make": "masks = {name: each > 9 for name, each in model.state_dict().items()}",
            "# feed": "masks['weight'] = masks['weight'] ^ True",
        },
        "{checkpoint}",
    ),
    "a stage whose setting the restart passes on": (
        {
            "# make": "scale = 1\ndrop = 40\ndef scale_at(done, limit):\n    return 1 + (done > limit)",
            "# begin": "if epoch == drop:\n        scale = 2",
            "# feed": "batch *= scale",
            "# load": "scale = scale_at(start, drop)",
        },
        "{checkpoint}",
    ),
    "a late decay in every epoch that the restart works out": (
        {
            "# make": "lr = 0.01",
            "# end": "if epoch >= 40:\n        lr /= 2\n        optimizer.param_groups[0]['lr'] = lr",
            "# load": "lr = 0.01 / 2 ** max(start - 40, 0)",
        },
        "{checkpoint}",
    ),
    "samples that are saved too rarely to be reached": (
        {
            "# make": "every = 10**8\ndef save_samples():\n    viewer.save_xyz_file()",
            STEPPED: f"{STEPPED}        if (epoch + 1) % every == 0:\n            save_samples()\n",
        },
        "{checkpoint}",
    ),
    "a moment that each of its stages puts off": (
        {
            "# make": "plan = __import__('types').SimpleNamespace(due=40)",
            "# begin": "if epoch >= plan.due:\n        plan.due += 40\n        assert epoch >= 40",
        },
        "{checkpoint}",
    ),
    "an average that is switched off": ({"# end": "torch.save({}, 'ema.pt')"}, "{checkpoint}"),
    "a number after that of the model": (
        {"sys.argv[1] if": "f'net50.{sys.argv[1]}.pt' if", 'f"epoch-{epoch}.pt"': 'f"net50.{epoch}.pt"'},
        "{number}",
    ),
    "a number that counts thousands": (
        {"sys.argv[1] if": "f'net{sys.argv[1]}.pt' if", 'f"epoch-{epoch}.pt"': 'f"net{epoch // 1000}.pt"'},
        "{number}",
    ),
    "the epoch with which to go on": (
        {"sys.argv[1] if": "f'epoch-{int(sys.argv[1]) - 1}.pt' if"},
        "{number+1}",
    ),
    "an epoch in a name that ends with the step": (
        {
            "sys.argv[1] if": "__import__('glob').glob(f'run-{sys.argv[2]}-*')[0] if",
            'f"epoch-{epoch}.pt"': 'f"run-{epoch}-{(epoch + 1) * len(loader)}.pt"',
        },
        "--start-epoch {number}",
    ),
    "the number of a file beside the checkpoint": (
        {
            "sys.argv[1] if": "'last.pt' if",
            'state["epoch"] + 1': "int(sys.argv[1])",
            'f"epoch-{epoch}.pt")': '"last.pt")\n    torch.save(model.state_dict(), f"net-{epoch}.pt")',
        },
        "{number+1}",
    ),
    "a checkpoint in a variable": (
        {"sys.argv[1] if sys.argv[1:] else None": "os.environ.get('RESUME')"},
        "RESUME={checkpoint} python train.py",
    ),
    "a number beside that of the model": (
        {"sys.argv[1] if": "f'{sys.argv[1]}-net50.pt' if", 'f"epoch-{epoch}.pt"': 'f"{epoch}-net50.pt"'},
        "{number}",
    ),
    "a folder of files with fixed names": (
        {
            "sys.argv[1] if": "f'{sys.argv[1]}/state.pt' if",
            SAVE: "    os.makedirs('run', exist_ok=True)\n"
            "    torch.save(state.pop('model'), 'run/model.pt')\n"
            + SAVE.replace('f"epoch-{epoch}.pt"', "'run/state.pt'"),
            'state["model"])': "torch.load(f'{sys.argv[1]}/model.pt'))",
        },
        "{folder}",
    ),
    "options in which a score is noted for the log": (
        {
            "# make": OPTIONS,
            "# end": "args.score = score",
        },
        "{checkpoint}",
    ),
    "a sampler that refuses to be counted": (
        {
            "# make": "class Draws:\n    __len__ = lambda _: 1 / 0\n"
            "    __iter__ = lambda _: iter([[0, 1]] * 5)\n"
            "loader = DataLoader(loader.dataset, batch_sampler=Draws())"
        },
        "{checkpoint}",
    ),
    "containers that cannot be counted or walked": (
        {
            "# make": "ways = dict.fromkeys(['__len__', '__iter__', '__contains__', 'items'])\n"
            "odd = {kind.__name__: type('Odd', (kind,), ways)() for kind in (tuple, list, dict)}\n"
            "vars(model).update(odd)",
        },
        "{checkpoint}",
    ),
    "tensors that cannot be sliced": (
        {
            "# make": "class Tagged(torch.Tensor):\n"
            "    def __getitem__(self, index):\n        raise ValueError",
            "# feed": "parts = [torch.ones(1, 2).as_subclass(Tagged), torch.ones(1).as_subclass(Tagged)]",
        },
        "{checkpoint}",
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize(("edits", "resume"), SOUND.values(), ids=SOUND)
def test_a_sound_script_passes(play, edits, resume):
    passed(resumed(play, edits, resume))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["period", "iters"])
def test_any_setting_that_divides_the_epoch_before_a_save_is_lowered(play, name):
    edits = {"# make": f"{name} = 10", SAVE: f"    if (epoch + 1) % {name} == 0:\n    {SAVE}"}
    notes = passed(resumed(play, edits)).notes
    assert f"{name} was lowered from 10 to 1 (see --ckpt-steps)" in notes


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("in_place", "saves", "outcome"),
    [
        ("last.pt", "LAST\n    RARELY\n        NUMBERED", "failed"),
        ("epoch", "LAST\n    RARELY\n        NUMBERED", "passed"),
        (".pt", "RARELY\n        LAST\n        NUMBERED", "passed"),
    ],
    ids=["the last one is torn", "the numbered one is", "both are as rare"],
)
def test_a_rare_numbered_save_does_not_stand_in_for_a_torn_last_one(play, in_place, saves, outcome):
    make = f"""def save(state, name):
    torch.save(state | {{"random": torch.get_rng_state()}}, name if "{in_place}" in name else "unfinished")
    "{in_place}" in name or os.replace("unfinished", name)"""
    edits = {"# make": make, SAVE: f"    {saves}", "RARELY": "if (epoch + 1) % 30 == 0:"}
    edits |= {"LAST": 'save(state, "last.pt")', "NUMBERED": 'save(state, f"epoch-{epoch}.pt")'}
    result = play(EPOCHS, "python train.py", "interrupt", edits=edits, resume="{checkpoint}")
    torn = [each for each in (*result.findings, *result.cautions) if each.code == "torn-checkpoint"]
    assert result.outcome == outcome, describe(result)
    assert ("into writing last.pt" in torn[0].message) == (outcome == "failed")


@pytest.mark.slow
def test_weights_in_a_folder_of_their_own_are_part_of_the_checkpoint(play):
    edits = {
        NAMED: "path = 'states/last.pt' if os.path.exists('states/last.pt') else None",
        "# make": "os.makedirs('states', exist_ok=True)\nos.makedirs('weights', exist_ok=True)",
        'state["model"])': "torch.load('weights/last.pt'))",
        SAVE: "    torch.save(state.pop('model'), 'weights/last.pt')\n"
        + SAVE.replace('f"epoch-{epoch}.pt"', "'states/last.pt'"),
    }
    result = play(EPOCHS, "python train.py", "disk-full", edits=edits, resume="auto")
    torn = finding(result, "torn-checkpoint")
    share = torn.message.partition(" leave")[0]
    assert f"After {share} the save has changed or removed the old checkpoint" in torn.cause


@pytest.mark.slow
def test_a_restart_is_not_blamed_for_a_best_model_that_a_cut_evaluation_has_delayed(play):
    edits = {"# load": "torch.load('best.pt')", "# end": f"if epoch:\n        {BEST}"}
    assert "saved only later" in finding(resumed(play, edits), "unverified").cause


@pytest.mark.slow
def test_a_full_disk_meets_the_checkpoint_itself_though_its_save_is_far_away(play):
    edits = {
        NAMED: "path = max(glob.glob('*.pt'), key=os.path.getmtime, default=None)",
        "for (batch,) in loader": "for batch in held_out[:30]",
        SAVE: f"    open('notes', 'a').write('saving')\n{SAVE}\n"
        "    open('scores', 'w').write('1'), open('more', 'w').write('2')",
    }
    assert finding(
        play(EPOCHS, "python train.py", "disk-full", edits=edits, resume="auto"), "torn-checkpoint"
    )


@pytest.mark.slow
def test_a_time_in_a_whole_best_file_does_not_make_it_torn(play):
    timed = 'state |= {"time": __import__("time").time(), "random": torch.get_rng_state()}'
    edits = {SAVE: f"    {timed}\n    torch.save(state, 'best.pt')\n{SAVE}"}
    result = passed(play(EPOCHS, "python train.py", "disk-full", edits=edits, resume="{checkpoint}"))
    assert "torn-checkpoint" in [caution.code for caution in result.cautions]


@pytest.mark.slow
def test_a_restart_that_passes_over_the_latest_file_is_also_tried_from_a_numbered_one(play):
    edits = {
        NAMED: "path = max(glob.glob('epoch-*'), default=None)",
        '    optimizer.load_state_dict(state["optimizer"])\n': "",
        SAVE: f"    torch.save(state, 'latest.pt')\n    if epoch == 1:\n    {SAVE}",
    }
    result = resumed(play, edits)
    assert "that is latest.pt" in finding(result, "work-lost").message
    assert result.restored["optimizer"] == "lost"


@pytest.mark.slow
def test_the_length_of_a_round_is_lowered_in_the_function_that_trains_it(play):
    make = (
        "def draws(batches_per_iter=5000):\n    for _ in range(batches_per_iter):\n        yield held_out[:2]"
    )
    notes = passed(resumed(play, {"# make": make, "(batch,) in loader": "batch in draws()"})).notes
    assert [note for note in notes if note.startswith("batches_per_iter was lowered from 5,000")]


@pytest.mark.slow
def test_a_save_at_a_signal_is_named_by_its_file_though_it_has_a_folder_to_itself(play):
    edits = {
        "# make": "import signal\nstop = []\nsignal.signal(signal.SIGTERM, lambda *_: stop.append(1))\n"
        "os.makedirs('paused', exist_ok=True)",
        'f"epoch-{epoch}.pt")': '"paused/job.pt" if stop else f"epoch-{epoch}.pt")\n    stop and sys.exit()',
    }
    result = play(EPOCHS, "python train.py", "preempt", edits=edits, resume="{checkpoint}")
    assert result.outcome == "passed", describe(result)
