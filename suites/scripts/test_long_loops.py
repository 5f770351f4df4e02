"""A long loop that is sound stays so when it is shortened, and one that is not is still found out."""

import ast

import pytest

from pytest_ckpt.reports.text import describe
from pytest_ckpt.scripts.intervals import LOOPS, Lowering
from pytest_ckpt.scripts.pace import Pace
from suites.subjects import codes, finding, passed

LOOP = """
import itertools, sys, torch
from torch.utils.data import DataLoader, Subset, TensorDataset

torch.manual_seed(0)
model, step, save_every = torch.nn.Linear(1, 1), 0, 500
optimizer = torch.optim.AdamW(model.parameters())
dataset = TensorDataset(torch.randn(4800, 1))
steps_per_epoch = len(dataset) // 8
if sys.argv[2:]:
    state = torch.load(sys.argv[2])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
epoch, done = divmod(step, steps_per_epoch)
while epoch < 90:
    loader = DataLoader(dataset, 8)
    for (batch,) in itertools.islice(loader, done, None):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % save_every == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, f"{sys.argv[1]}/last.pt")
    epoch, done = epoch + 1, 0
"""
SAVES = "        if step % save_every == 0:\n"
SKIPPING = """
class Rest:
    def __iter__(self):
        return (range(8 * index, 8 * index + 8) for index in range(done, 600))

    def __len__(self):
        return 600 - done
"""
SOUND = {
    "an epoch that is counted before its loader is made": {},
    "a loader of what is left of the epoch": {
        "DataLoader(dataset, 8)": "DataLoader(Subset(dataset, range(8 * done, 4800)), 8)",
        "itertools.islice(loader, done, None)": "loader",
    },
    "an interval of whole epochs": {
        "epoch, done = divmod": "save_every = 5 * steps_per_epoch\nepoch, done = divmod",
        "itertools.islice(loader, done, None)": "loader",
    },
    "a score that a shorter period adds to a log": {
        SAVES: f"        log = {{}}\n        if step % 250 == 0:\n            log.update(score=1)\n{SAVES}",
        '"step": step}': '"step": step, "score": log["score"]}',
    },
    "a score that a shorter period computes": {
        SAVES: f"        if step % 250 == 0:\n            score = model.bias.item()\n{SAVES}",
        '"step": step}': '"step": step, "score": score}',
    },
    "an interval behind a function": {
        "while epoch": "interval = 50_000\ndef is_due(step):\n    return step % interval == 0\nwhile epoch",
        "if step % save_every == 0": "if is_due(step)",
    },
    "a sampler that skips, made only by a restart": {
        "while epoch": SKIPPING + "while epoch",
        "loader = ": "loader = DataLoader(dataset, batch_sampler=Rest()) if done else ",
        "itertools.islice(loader, done, None)": "loader",
    },
    "data that a shorter period renews": {
        "model(batch)": "if step % 100 == 0:\n            shift = step\n        model(batch + shift)"
    },
    "an interval with a default": {"step % save_every": "step % int(vars().get('save_every', 9))"},
    "an interval behind a flag": {SAVES: "        is_due = step % save_every == 0\n        if is_due:\n"},
    "steps since the last save": {
        "while epoch": "last = step\nwhile epoch",
        SAVES: "        if step - last >= save_every:\n            last = step\n",
    },
    "the step of the next save": {
        "while epoch": "due = step + save_every\nwhile epoch",
        SAVES: "        if step >= due:\n            due += save_every\n",
    },
    "a test that leaves before the save": {
        SAVES: "        if step % save_every != 0:\n            continue\n        if step:\n"
    },
    "a pass over the samples before training": {"while epoch": "list(DataLoader(dataset))\nwhile epoch"},
    "a check of the real interval": {"while epoch": "assert save_every % 100 == 0\nwhile epoch"},
    "a check that the interval and the data have not changed": {
        '"step": step}': '"step": step, "every": save_every, "samples": len(dataset)}',
        '    step = state["step"]': '    step = state["step"]\n'
        '    assert (state["every"], state["samples"]) == (save_every, len(dataset))',
    },
    "a short last batch": {"4800": "4803", "len(dataset) // 8": "-(-len(dataset) // 8)"},
    "a short last batch of a sampler that only a restart makes": {
        "4800": "4803",
        "len(dataset) // 8": "-(-len(dataset) // 8)",
        "while epoch": SKIPPING.replace("600", "601") + "while epoch",
        "loader = ": "loader = DataLoader(dataset, batch_sampler=Rest()) if done else ",
        "itertools.islice(loader, done, None)": "loader",
    },
    "a copy that a thread saves": {
        "import itertools": "import copy, threading, itertools",
        'torch.save(state, f"{sys.argv[1]}/last.pt")': "made = copy.deepcopy(state), f'{step}.pt'\n"
        "            threading.Thread(target=torch.save, args=made).start()",
    },
    "a numbered copy of the last checkpoint": {
        '/last.pt")': '/last.pt"), torch.save(state, f"{sys.argv[1]}/last{step}.pt")'
    },
    "a size from a config": {
        "steps_per_epoch = len(dataset) // 8": "size, bs = 4800, 8\nlength = size // bs",
        "step, steps_per_epoch": "step, length",
    },
    "an epoch's length from a config": {"len(dataset) // 8": "600"},
    "a copy of the loader": {
        "import itertools": "import copy, itertools",
        "DataLoader(dataset, 8)": "copy.deepcopy(DataLoader(dataset, 8))",
    },
    "an interval times the accumulation": {
        "while epoch": "accumulation = 1\nwhile epoch",
        "step % save_every": "step % (save_every * accumulation)",
    },
    "saves that begin late": {
        "while epoch": "save_after = 9000\nwhile epoch",
        "if step % save_every": "if step >= save_after and step % save_every",
    },
    "saves that begin after an epoch": {
        "while epoch": "save_epoch = 30\nwhile epoch",
        "if step % save_every": "if epoch + 1 > save_epoch and step % save_every",
    },
    "an interval under two names": {
        "if sys.argv[2:]": "ckpt_interval = 500\nif sys.argv[2:]",
        '"step": step}': '"number": step // ckpt_interval}',
        'state["step"]': 'state["number"] * ckpt_interval',
    },
    "ticks of thousands of samples": {
        "while epoch": "last, thousands_per_tick = 8 * step, 50\nwhile epoch",
        SAVES: "        if (seen := 8 * step) and seen < last + thousands_per_tick * 1000:\n"
        "            continue\n        if last := seen:\n",
    },
    "a list of steps": {
        "while epoch": "save_at = [7000, 30000]\nwhile epoch",
        "step % save_every == 0": "step in save_at",
    },
    "a remainder of samples below a batch": {
        "while epoch": "save_freq = 5000\nwhile epoch",
        "step % save_every == 0": "(seen := 8 * step) and seen % save_freq < 8",
    },
    "a remainder just below a named interval": {"step % save_every == 0": "step % save_every == 499"},
    "an evaluation that only sets the model's mode": {
        "while epoch": "def train():\n    torch.save({}, 'never.pt')\neval_every = 1000\nwhile epoch",
        SAVES: f"        if step % eval_every == 0:\n            model.train(), 1 / 0\n{SAVES}",
    },
    "an evaluation that breaks": {
        "while epoch": "eval_iters = 100\nwhile epoch",
        SAVES: f"{SAVES}            for k in itertools.count():\n                assert k < 3\n"
        "                if k >= eval_iters:\n                    break\n",
    },
    "a period that another test reads too": {
        "while epoch": "sync = 100\nwhile epoch",
        "model(batch)": "if (sys.argv[2:] or step >= sync or not step) and step % sync == 0:\n"
        "            shift = step\n        model(batch + shift)",
    },
}


@pytest.fixture
def resumed(play):
    return lambda edits: play(LOOP, scenario="resume", resume="{checkpoint}", edits=edits)


@pytest.mark.parametrize("style", SOUND)
@pytest.mark.sampled
def test_a_sound_loop_passes(resumed, style):
    result = passed(resumed(SOUND[style]))
    assert result.restored["data"] == "restored"
    assert [note for note in result.notes if "was lowered" in note or "every multiple" in note]


NOT_TO_BE_LOWERED = {
    "a multiple of an epoch": "if step % (5 * batches) == 0:\n    save()",
    "the end of the run": "if step >= start + num_steps:\n    save()",
    "a stage under another name": "if epoch == 10:\n    unfreeze()\nif state['n'] > 10:\n    unfreeze()",
    "a stage that is computed with": "if epoch >= 10:\n    unfreeze(epoch - 10)",
    "a patience beside a stage": "if epoch == 5:\n    unfreeze()\nif bad_epochs >= 5:\n    stop()",
    "the size of the data": "n = len(x)\nwhile True:\n    for i in range(n):\n"
    "        backward(), step()\n    save()",
    "episodes that are shared out": "play(args.eval_episodes // args.environments)",
    "episodes that are counted": "while self.eval_episodes < 10:\n    self.eval_episodes += 1",
    "a patience in steps": "while True:\n    backward()\n    if since >= val_patience_steps:\n        break",
    "a list that the save reads": "if step in save_steps:\n    save(save_steps.index(step))",
}


@pytest.mark.sampled
@pytest.mark.parametrize("source", NOT_TO_BE_LOWERED.values(), ids=NOT_TO_BE_LOWERED)
def test_what_only_looks_like_an_interval_is_left_alone(source):
    tree = ast.parse(source)
    assert LOOPS not in ast.unparse(Lowering(tree, Pace(strides={"step": 1, "epoch": 0})).visit(tree))


@pytest.mark.parametrize("test", ["step - start >= save_every", "epoch - last >= save_every_epochs"])
def test_an_interval_is_no_end_of_the_run_by_a_word_beside_it(test):
    tree = ast.parse(f"if {test}:\n    save()")
    assert LOOPS in ast.unparse(Lowering(tree, Pace()).visit(tree))


@pytest.mark.slow
def test_pictures_of_a_validation_do_not_use_up_an_epochs_save(play):
    pictures = "    for _ in range(40):\n        (lap + 1) % save_freq == 0 and print(lap)\n    if (lap + 1)"
    passed(play(ROUNDS, scenario="resume", resume="{checkpoint}", edits={"    if (lap + 1)": pictures}))


@pytest.mark.slow
def test_a_save_that_is_switched_off_stays_so(resumed):
    never = "        if step % vars().get('save_interval', sys.maxsize) == 0:\n            save_nothing()\n"
    passed(resumed({SAVES: never + SAVES}))


@pytest.mark.slow
def test_a_lost_place_is_found_though_the_epoch_was_counted_early(resumed):
    result = resumed({"itertools.islice(loader, done, None)": "loader"})
    assert result.restored["data"] == "lost", describe(result)


def test_a_save_on_an_epochs_last_batch_is_resumed(resumed):
    result = resumed(
        {"    epoch, done = epoch + 1, 0": "    epoch, done = epoch + 1, 0\n    model.bias.data += 1"}
    )
    assert "step 11 (right after the load), in the weights" in finding(result, "resume-diverged").message


def test_a_while_loop_that_repeats_an_epoch_loses_work(resumed):
    result = resumed({"while epoch": "epoch -= epoch > 1\nwhile epoch"})
    assert "work-lost" in codes(result), describe(result)
    assert "epoch is 1, and was 2" in describe(result)


@pytest.mark.slow
def test_a_save_of_exchanged_weights_is_named_as_the_cause(resumed):
    edits = {
        SAVES: f"{SAVES}            model.bias.data.neg_()\n",
        '/last.pt")': '/last.pt"), model.bias.data.neg_()',
    }
    assert "puts other weights into the model" in finding(resumed(edits), "resume-diverged").cause


@pytest.mark.parametrize(
    ("samples", "found"), [pytest.param(4800, [], marks=pytest.mark.slow), (4808, ["resume-diverged"])]
)
def test_an_epoch_that_ends_between_accumulated_batches_still_does(resumed, samples, found):
    edits = {
        "4800": str(samples),
        "len(dataset) // 8": "len(dataset) // 16",
        "step, save_every = torch.nn.Linear(1, 1), 0, 500": "step, passes = torch.nn.Linear(1, 1), 0, 0",
        "(loader, done, None)": "(loader, 2 * done, None)",
        ".backward()": ".backward()\n        if (passes := passes + 1) % 2:\n            continue",
        "step % save_every": "step % 500",
    }
    assert codes(result := resumed(edits))[-1:] == found, describe(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("update", "why"),
    [
        ("epoch > 9 and average.update_parameters(model)", "never moved"),
        ("average.update_parameters(model), epoch > 9 or average.n_averaged.zero_()", "overwritten"),
    ],
)
def test_an_average_that_begins_late_is_not_said_to_be_restored(resumed, update, why):
    edits = {"dataset = ": "average = torch.optim.swa_utils.AveragedModel(model)\ndataset = "}
    assert why in passed(resumed(edits | {SAVES: f"        {update}\n{SAVES}"})).restored["average"]


def test_an_epoch_that_is_counted_without_its_short_last_batch_is_found(resumed):
    assert resumed({"4800": "4803"}).outcome == "failed"


def test_a_rolling_checkpoint_is_not_hidden_by_a_rarer_one(resumed):
    rolling = """last.pt")
        elif step % latest_every == 0:
            blank = torch.optim.AdamW(model.parameters()).state_dict()
            state = {"model": model.state_dict(), "optimizer": blank, "step": step}
            torch.save(state, f"{sys.argv[1]}/last.pt")"""
    result = resumed({'last.pt")': rolling, "while epoch": "latest_every = 100\nwhile epoch"})
    assert result.restored["optimizer"] == "lost", describe(result)
    assert "save_every was lowered from 500 to 4 (see --ckpt-steps)" in result.notes


@pytest.mark.slow
def test_another_file_computes_with_the_lowered_interval(resumed, project):
    (project / "rotation.py").write_text(
        "def check(options, step):\n    assert step - options['save_every'] == step - 2"
    )
    edits = {
        SAVES: f"{SAVES}            rotation.check(vars(), step)\n",
        "import itertools": "import rotation, itertools",
    }
    passed(resumed(edits))


STAGED = {
    "optimizer = ": "epochs, unfreeze_epoch = 90, 10\nmodel.bias.requires_grad_(False)\noptimizer = ",
    "    loader = ": "    if epoch == unfreeze_epoch:\n        model.requires_grad_()\n    loader = ",
}


@pytest.mark.slow
def test_layers_that_a_late_epoch_unfreezes_have_to_stay_so(resumed):
    assert "resumed run has frozen bias" in finding(resumed(STAGED), "resume-diverged").cause
    passed(resumed(STAGED | {"epoch == unfreeze_epoch": "epoch >= unfreeze_epoch"}))


@pytest.mark.slow
def test_so_do_those_whose_epoch_is_a_number_in_the_source(resumed):
    edits = STAGED | {"epoch == unfreeze_epoch": "epoch == 10", ", unfreeze_epoch = 90, 10": " = 90"}
    assert "resumed run has frozen bias" in finding(resumed(edits), "resume-diverged").cause
    passed(resumed(edits | {"while epoch": "model.requires_grad_() if epoch > 9 else None\nwhile epoch"}))


@pytest.mark.slow
def test_an_export_does_not_stand_for_a_checkpoint_whose_interval_could_not_be_lowered(resumed):
    edits = {
        SAVES: "        if step % save_every == 0:\n"
        "            torch.save(model.state_dict(), f'{step}.pt')\n"
        "        if step % save_every == 0 and step > 9000:\n"
    }
    assert codes(result := resumed(edits)) == ["unverified"], describe(result)


@pytest.mark.slow
def test_a_stage_beyond_the_runs_end_is_not_brought_forward(resumed):
    assert "unfreeze_epoch" not in str(passed(resumed(STAGED | {"90, 10": "90, 999"})).notes)


@pytest.mark.slow
def test_an_average_that_begins_at_a_late_step_has_to_be_restored(resumed):
    edits = {
        "dataset = ": "max_steps, ema_start = 54000, 1000\n"
        "ema = torch.optim.swa_utils.AveragedModel(model)\ndataset = ",
        SAVES: f"        if step >= ema_start:\n            ema.update_parameters(model)\n{SAVES}",
    }
    assert resumed(edits).restored["average"] == "lost"


@pytest.mark.slow
def test_a_loaders_generator_that_decides_nothing_is_not_blamed(resumed):
    edits = {
        "loader = DataLoader(dataset, 8)": "order.set_epoch(order.epoch + 1)",
        "while epoch": "order = torch.utils.data.DistributedSampler(dataset, 1, 0)\n"
        "loader = DataLoader(dataset, 8, generator=torch.Generator(), sampler=order)\nwhile epoch",
    }
    assert finding(resumed(edits), "resume-diverged").names == ["data"]


@pytest.mark.slow
def test_the_only_save_is_named_and_not_the_numbered_folder_of_its_run(resumed):
    edits = {
        "while epoch": "import os\nos.makedirs(run := f'{sys.argv[1]}/run-7', exist_ok=True)\nwhile epoch",
        "step % save_every == 0": "step == 4",
        "{sys.argv[1]}/last.pt": "{run}/last.pt",
    }
    passed(resumed(edits))


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeding",
    [
        "seed = int(time.time() * 1000)\ntorch.manual_seed(seed)",
        "torch.manual_seed(os.getpid() + datetime.now().microsecond + int.from_bytes(os.urandom(2)))",
    ],
)
def test_a_seed_from_the_clock_is_named_and_does_not_keep_the_script_from_a_verdict(resumed, seeding):
    edits = {"torch.manual_seed(0)": f"import os, time\nfrom datetime import datetime\n{seeding}"}
    assert "seed comes from the clock" in finding(resumed(edits), "resume-diverged").cause
    passed(resumed(edits | {"torch.randn(4800, 1)": "torch.arange(4800.0)[:, None]"}))


@pytest.mark.slow
def test_a_restart_that_finds_its_epoch_and_seeds_anew_is_blamed_for_the_seed(resumed):
    edits = {
        "DataLoader(dataset, 8)": "DataLoader(dataset, 8, shuffle=True)",
        "epoch, done = divmod": "save_every = 5 * steps_per_epoch\nepoch, done = divmod",
    }
    found = finding(resumed(edits), "resume-diverged")
    assert found.cause.startswith("The random state was not restored"), found
    assert "draws the numbers of step 1 again" in found.cause


@pytest.mark.slow
def test_other_graphs_are_not_taken_for_another_padding(resumed):
    edits = {
        "DataLoader(dataset, 8)": "DataLoader(dataset, 8, shuffle=True)",
        "model(batch)": "model(batch[batch[:, 0] > 0], batch)",
        "torch.nn.Linear(1, 1)": "Net(1, 1)",
        "torch.manual_seed": "class Net(torch.nn.Linear):\n"
        "    forward = lambda self, *both: torch.nn.Linear.forward(self, torch.cat(both))\ntorch.manual_seed",
    }
    assert "changed shape" not in finding(resumed(edits), "resume-diverged").cause


@pytest.mark.slow
def test_a_pickle_that_a_plain_load_cannot_read_is_noted(play):
    result = passed(play(LOOP, edits={'/last.pt")': '/last.pt", pickle_protocol=4)'}))
    assert [note for note in result.notes if "needs weights_only=False" in note]


@pytest.mark.slow
def test_an_evaluation_plays_two_episodes(resumed):
    edits = {
        "while epoch": "options = {'n_eval_episodes': 10}\nwhile epoch",
        SAVES: f"{SAVES}            assert options['n_eval_episodes'] == 2\n",
    }
    passed(resumed(edits))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "weights"), [("model.noise.normal_()", "restored"), ("torch.rand(1)", "lost")]
)
def test_a_buffer_that_the_loop_fills_with_noise_follows_the_random_state(resumed, noise, weights):
    edits = {
        "dataset = ": "model.register_buffer('noise', torch.zeros(1))\n"
        "model.register_forward_hook(lambda *args: args[2] + model.noise.add_(1))\ndataset = ",
        'state["model"])': 'state["model"] | {"noise": torch.zeros(1)})',
        "model(batch)": f"{noise}\n        model(batch)",
    }
    assert (result := resumed(edits)).restored["weights"] == weights, describe(result)


@pytest.mark.slow
def test_every_key_that_a_plain_load_refuses_is_named(resumed):
    objects = '"step": step, "args": argparse.Namespace(), "scores": [numpy.float64(1)], "plain": [1.0]}'
    result = resumed({"import itertools": "import argparse, numpy, itertools", '"step": step}': objects})
    assert codes(result) == ["load-raised"]
    assert [note for note in result.notes if note.endswith(" under 'args', 'scores'")], result.notes


@pytest.mark.slow
def test_a_trace_of_the_model_is_no_second_model(resumed):
    edits = {
        "while epoch": "traced = torch.nn.Sequential(torch.jit.trace(model, torch.ones(1, 1)))\n"
        "model.unused = torch.nn.Sequential(torch.nn.Identity())\nwhile epoch",
        "model(batch)": "traced(batch)",
    }
    lost = finding(resumed(edits | {"model.load_state_dict": "len"}), "resume-diverged")
    assert lost.names == ["weights: weight", "weights: bias"]


@pytest.mark.slow
def test_a_model_may_hold_proxies_of_objects_that_are_gone(resumed):
    proxies = "import weakref\ngone = weakref.proxy(set())\nvars(model).update(trainer=gone, all=[gone])\n"
    passed(resumed({"dataset = ": f"{proxies}dataset = "}))


ROUNDS = """
import sys, torch

torch.manual_seed(0)
model, first, rounds, save_freq = torch.nn.Linear(1, 1), 0, 4096, 10
optimizer = torch.optim.AdamW(model.parameters())
if sys.argv[2:]:
    state = torch.load(sys.argv[2])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first = state["lap"] + 1
for lap in range(first, 900):
    for i in range(rounds):
        model(torch.tensor([1.0 * lap * rounds + i])).square().backward()
        optimizer.step()
        optimizer.zero_grad()
    if (lap + 1) % save_freq == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "lap": lap}
        torch.save(state, f"{sys.argv[1]}/last.pt")
"""


@pytest.mark.slow
def test_an_epoch_and_its_counter_are_known_by_their_place_in_the_loop(play):
    notes = " ".join(passed(play(ROUNDS, scenario="resume", resume="{checkpoint}")).notes)
    assert "rounds was lowered from 4,096 to 2" in notes
    assert "save_freq was lowered from 10 to 1" in notes


@pytest.mark.slow
def test_the_length_of_an_epoch_is_known_in_a_function_that_calls_it_otherwise(play):
    edits = {
        "for lap in": "def run(count):\n    for _ in range(count):\n"
        "        model(torch.ones(1)).square().backward(), optimizer.step(), optimizer.zero_grad()\n"
        "steps_per_epoch = rounds\nfor lap in",
        "    for i in range(rounds):": "    run(steps_per_epoch)\n    for i in ():",
    }
    notes = " ".join(passed(play(ROUNDS, scenario="resume", resume="{checkpoint}", edits=edits)).notes)
    assert "steps_per_epoch was lowered from 4,096 to 2" in notes


@pytest.mark.slow
def test_a_loop_that_is_left_goes_through_all_its_phases(play):
    edits = {
        "    for i in range(rounds):\n": "    for phase in 'train', 'test':\n"
        "      for i in range(4096 * (phase == 'train')):\n",
        "    if (lap + 1) % save_freq == 0:": "if phase == 'test':",
    }
    assert any("was left" in note for note in passed(play(ROUNDS, edits=edits)).notes)


@pytest.mark.slow
def test_a_file_that_no_save_writes_is_named(resumed):
    edits = {
        "load(sys.argv[2])": "load(sys.argv[2] + '/old.bin')",
        'torch.save(state, f"{sys.argv[1]}/last.pt")': "__import__('os').makedirs(new := f'run/{step}')\n"
        "            torch.save(state, new + '/new.pt')",
    }
    cause = finding(resumed(edits), "load-raised").cause
    assert cause == "The restart opens old.bin, which no save has written. The checkpoint has new.pt."


@pytest.mark.slow
def test_an_agent_does_not_save_in_each_turn_between_its_updates(play):
    edits = {
        "4096, 10": "8, 100_000",
        "range(first, 900)": "range(1, 10**6)",
        "range(rounds)": "range(rounds * (lap % 500 == 0))",
        "        torch.save(": "        assert lap % 500 < 20\n        torch.save(",
    }
    passed(play(ROUNDS, edits=edits))


def test_layers_in_a_plain_list_are_in_no_export(play):
    source = """
import torch
net = torch.nn.Module()
net.layers = [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]
for layer in net.layers:
    optimizer = torch.optim.Adam(layer.parameters())
    for _ in range(5000):
        layer(torch.ones(2)).sum().backward()
        optimizer.step()
torch.save(net.state_dict(), "stack.pt")
"""
    found = finding(play(source, "python train.py"), "nothing-written")
    assert "stack.pt holds no weights" in found.message
    assert "nn.ModuleList" in found.fix


ONE_LOADER = """
import os, torch
epochs, iters_per_epoch, step = 100, 50, 0
class Tasks(torch.utils.data.Dataset):
    __len__ = lambda _: 2 * (epochs * iters_per_epoch - step)
    __getitem__ = lambda _, index: torch.full((4,), (first + index) / 100)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
model.mean = torch.nn.Parameter(torch.zeros(4), requires_grad=False)
model.register_forward_pre_hook(lambda _, args: [model.mean.lerp_(args[0][0], 0.1)] and None)
optimizer = torch.optim.Adam(model.parameters())
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
first = 2 * step
while step < epochs * iters_per_epoch:
    for batch in torch.utils.data.DataLoader(Tasks(), 2):
        model(batch).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
        step += 1
        if step % iters_per_epoch == 0:
            with torch.no_grad():
                model(torch.eye(4))
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"step": step}, "last.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edits", "lost"),
    [({}, []), ({"first = 2 * step": "first = 0"}, ["data"]), ({"2 * (epochs *": "2 * (2 * epochs *"}, [])],
)
def test_one_loader_may_span_all_epochs_and_a_validation_may_move_weights(play, edits, lost):
    restored = play(ONE_LOADER, "python train.py", "resume", edits=edits, resume="auto").restored
    assert [part for part, status in restored.items() if status == "lost"] == lost
    assert restored["weights"] == "restored"


IN_A_THREAD = """
import copy, threading, torch
from torch.utils._pytree import tree_map_only
model = torch.nn.Linear(2, 2).cuda()
optimizer, average = torch.optim.Adam(model.parameters()), copy.deepcopy(model)
for step in range(9999):
    model(torch.ones(2).cuda()).sum().backward()
    optimizer.step()
    average.weight.data.lerp_(model.weight.data, 0.5), average.bias.data.lerp_(model.bias.data, 0.5)
    if step % 2:
        state = {"model": model.state_dict(), "mean": average.state_dict(), "adam": optimizer.state_dict()}
        state = tree_map_only(torch.Tensor, lambda each: each.cpu().clone(), state)
        threading.Thread(target=torch.save, args=(state, f"{step}.pt")).start()
"""


@pytest.mark.slow
def test_a_thread_may_save_an_average_as_the_loop_is_stopped_but_no_live_count(play):
    passed(play(IN_A_THREAD, "python train.py"))
    result = play(IN_A_THREAD, "python train.py", edits={".clone()": ""})
    assert "those of adam.state.0.step, adam.state.1.step" in finding(result, "save-unfinished").message


@pytest.mark.slow
def test_a_question_about_a_folder_without_a_checkpoint_loses_no_work(play):
    edits = {
        "if sys.argv[2:]:": "import os\nif os.listdir(sys.argv[1]) and not sys.argv[2:]:\n"
        "    try:\n        input('Overwrite?')\n"
        "    except EOFError as error:\n        sys.exit(print(error))\n"
        "if sys.argv[2:]:",
        'torch.save(state, f"{sys.argv[1]}/last.pt")': 'torch.save(state, new := f"{sys.argv[1]}/new")\n'
        '            os.replace(new, f"{sys.argv[1]}/last.pt")',
    }
    passed(play(LOOP, scenario="interrupt", resume="{checkpoint}", edits=edits))
