"""A long run is shortened so that a restart still sees the same run."""

import itertools

import pytest
import torch
from torch.utils import data

from pytest_ckpt.reports.text import describe
from pytest_ckpt.scripts.budget import Budget
from pytest_ckpt.scripts.pace import Pace
from suites.subjects import codes

LONG_EPOCHS = """
import argparse, itertools, os, threading, time, torch

parser = argparse.ArgumentParser()
parser.add_argument("--save_every", type=int, default=4)
args = parser.parse_args()
torch.manual_seed(0)
model, step = torch.nn.Linear(1, 1), 0
optimizer = torch.optim.AdamW(model.parameters())
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step = state["step"]
samples = torch.utils.data.TensorDataset(torch.linspace(0, 1, 120_000)[:, None])
order = torch.Generator()
loader = torch.utils.data.DataLoader(samples, batch_size=2, shuffle=True, generator=order)
first, skipped = divmod(step, len(loader) // 3)
for epoch in range(first, 3):
    order.manual_seed(epoch)
    for index, (batch,) in itertools.islice(enumerate(loader, 1), 3 * skipped, None):
        model(batch).square().mean().backward()
        if index % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
            if (step := step + 1) % args.save_every == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save(state, "last.pt")
    skipped = 0
"""
SEVERAL_FILES = """    for name in ("a.pt", "b.pt", "last.pt"):
                    torch.save(state, name)"""
UNRECOGNIZED = {
    "(step := step + 1) % args.save_every == 0": "(step := step + 1) in range(0, 10**6, args.save_every)"
}


@pytest.mark.slow
def test_so_is_one_in_a_library_that_only_says_when_to_save(play, project):
    (folder := project.parent / "site-packages").mkdir()
    (folder / "helpers.py").write_text(
        "def is_due(calls, ckpt_period=5000):\n    return calls % ckpt_period == 0"
    )
    edits = {"5000, 4": "5000, 1", EVERY: "helpers.is_due(batch + 1)", "import os": "import helpers, os"}
    result = play(
        ENDLESS, "python train.py", "resume", edits=edits, resume="auto", env={"PYTHONPATH": str(folder)}
    )
    assert result.outcome == "passed", describe(result)


ENDLESS = """
import os, torch
config = {"eval_interval": 2000, "eval_iters": 10**9, "keep": 0}
save_every, accumulated = 5000, 4
torch.manual_seed(0)
model, data, done = torch.nn.Linear(1, 1), torch.randn(1000, 1), 0
optimizer = torch.optim.AdamW(model.parameters())

def write(batches):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": batches}
    torch.save(state, "last.pt")

def evaluate(batches):
    with torch.no_grad():
        print(sum(model(data[0]) for _ in range(config["eval_iters"])))
    write(batches)

if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["done"]
for batch in range(done, 10**6):
    model(data[batch % 1000]).square().mean().backward()
    if (batch + 1) % accumulated == 0:
        optimizer.step()
        optimizer.zero_grad()
    if (batch + 1) % save_every == 0:
        write(batch + 1)
"""
EVERY = "(batch + 1) % save_every == 0"


class Resumable(data.Sampler):
    start = 0

    def __iter__(self):
        return iter(range(self.start, 1000))

    def __len__(self):
        return 1000


class Batches:
    def __iter__(self):
        return ([index] for index in range(1000))

    def __len__(self):
        return 1000


class Stream(data.Sampler):
    def __iter__(self):
        return itertools.cycle(range(1000))

    def __len__(self):
        return 1000


def epochs_under_a_budget(folder):
    import lightning
    from accelerate import skip_first_batches
    from accelerate.data_loader import SkipBatchSampler
    from lightning.pytorch.callbacks import ModelCheckpoint
    from transformers import TrainingArguments

    Budget(12, 1, Pace(), lambda _: None).install(folder)

    def samples():
        return data.TensorDataset(torch.arange(1000))

    shared = samples()
    loaders = {
        "list": data.DataLoader(list(range(1000)), batch_size=4, shuffle=True),
        "rank": data.DataLoader(shared, 4, sampler=data.DistributedSampler(shared, 2, 0)),
        "subset": data.DataLoader(samples(), 4, sampler=data.SubsetRandomSampler(range(900))),
        "skipping": skip_first_batches(data.DataLoader(samples(), 4), 2),
        "skipping anew": data.DataLoader(samples(), batch_sampler=SkipBatchSampler(Batches(), 2)),
        "evaluation": data.DataLoader(samples(), 100),
        "resumable": data.DataLoader(samples(), 4, sampler=Resumable()),
    }
    lengths = {name: (len(loader), len(list(loader))) for name, loader in loaders.items()}
    stream = data.DataLoader(samples(), 4, sampler=Stream())
    lengths["stream"] = len(stream), len(list(itertools.islice(stream, 600)))
    arguments = TrainingArguments(str(folder), num_train_epochs=9, save_steps=500, use_cpu=True)
    saver = ModelCheckpoint(every_n_train_steps=500)
    trainer = lightning.Trainer(max_steps=9000, val_check_interval=900, callbacks=[saver], accelerator="cpu")
    return (
        lengths,
        (arguments.max_steps, arguments.save_steps),
        (trainer.max_steps, saver._every_n_train_steps),
    )


def test_loaders_are_cut_and_trainers_end_and_save_early(ckpt_run, tmp_path):
    pytest.importorskip("lightning")
    lengths, trainer, lightning = ckpt_run(epochs_under_a_budget, tmp_path).values[0]
    expected = {"list": 5, "rank": 3, "subset": 5, "skipping": 3, "evaluation": 2, "resumable": 250}
    expected["skipping anew"] = 3
    assert lengths.pop("stream") == (5, 600)
    assert lengths == {name: (batches, batches) for name, batches in expected.items()}
    assert trainer == lightning == (12, 2)


@pytest.mark.parametrize(("edits", "found"), [({}, []), ({"3 * skipped": "0"}, ["resume-diverged"])])
def test_a_restart_in_the_middle_of_a_cut_epoch_is_judged(play, edits, found):
    result = play(LONG_EPOCHS, "python train.py", "resume", resume="auto", edits=edits)
    assert "a dataset of 120,000 samples was cut to 30 (see --ckpt-steps)" in result.notes
    assert (result.outcome, codes(result)) == ("failed" if found else "passed", found), describe(result)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_module_that_transforms_the_data_is_not_taken_for_the_model(play, workers):
    transform = "lambda rows: [torch.nn.Identity()(torch.stack([row for (row,) in rows]))]"
    edits = {"generator=order)": f"generator=order, num_workers={workers}, collate_fn={transform})"}
    edits |= {"range(first, 3)": "range(first, 9)", "default=4": "default=5"}
    result = play(LONG_EPOCHS, "python train.py", "resume", resume="auto", edits=edits, timeout=60)
    assert result.outcome == "passed", describe(result)


@pytest.mark.parametrize("scenario", ["interrupt", "disk-full"])
@pytest.mark.slow
def test_only_some_runs_go_on_to_a_distant_save_and_a_torn_file_is_still_found(play, scenario):
    edits = {"range(first, 3)": "range(first, 99)", '    torch.save(state, "last.pt")': SEVERAL_FILES}
    command = "python train.py --save_every 30"
    result = play(LONG_EPOCHS, command, scenario, resume="auto", edits=edits | UNRECOGNIZED)
    assert "torn-checkpoint" in codes(result), describe(result)
    assert [note for note in result.notes if "only 2 restarts" in note or "was tried at 2 of" in note]


@pytest.mark.slow
def test_an_attribute_that_a_wrapper_lacks_is_not_put_down_to_the_budget(play):
    edits = {'torch.save(state, "last.pt")': "torch.nn.DataParallel(model).save_pretrained('.')"}
    edits |= {"default=4": "default=5000"}
    (finding,) = play(LONG_EPOCHS, "python train.py", edits=edits).findings
    assert (finding.code, "model.module" in finding.fix) == ("raised", True)


@pytest.mark.slow
def test_a_download_that_fails_after_some_steps_is_not_put_down_to_the_budget(play):
    edits = {'torch.save(state, "last.pt")': "raise __import__('urllib.error').error.URLError('no network')"}
    (finding,) = play(LONG_EPOCHS, "python train.py --save_every 5000", edits=edits).findings
    assert (finding.code, "a download" in finding.cause) == ("unverified", True)


def test_an_optimizers_tensors_in_a_file_of_their_own_are_not_taken_for_weights(play):
    moments = (
        "{f'state/{n}/{k}': v for n, each in state['optimizer']['state'].items() for k, v in each.items()}"
    )
    saves = f"torch.save(state['model'], 'last.pt'), torch.save({moments}, 'moments.pt')"
    result = play(LONG_EPOCHS, "python train.py", edits={'torch.save(state, "last.pt")': saves})
    assert result.outcome == "passed", describe(result)


def test_a_slow_start_says_nothing_of_the_checkpoints(play):
    (finding,) = play("import time\ntime.sleep(99)", timeout=2).findings
    assert (finding.code, "did not reach its first step" in finding.message) == ("unverified", True)


def test_a_run_that_reaches_no_save_names_the_option_to_lower(play):
    (finding,) = play(LONG_EPOCHS, "python train.py --save_every 5000", edits=UNRECOGNIZED).findings
    assert finding.code == "unverified"
    assert "--save_every (now 5000)" in finding.fix


@pytest.mark.parametrize(
    ("edits", "note"),
    [
        ({}, "save_every was lowered from 5,000 to 8"),
        ({EVERY: "batch % 2000 == 1999"}, "the interval on line 28 was lowered from 2,000 to 8"),
        (
            {EVERY: 'not (batch + 1) % config["eval_interval"]', "write(batch + 1)": "evaluate(batch + 1)"},
            "eval_iters was lowered from 1,000,000,000 to 2",
        ),
        (
            {"write(batch + 1)": "write((batch + 1) // save_every)", '"done"]': '"done"] * save_every'},
            "save_every was lowered from 5,000 to 8",
        ),
        (
            {"save_every, accumulated": "i_weights, accumulated", "% save_every": "% i_weights"},
            "i_weights was lowered from 5,000 to 8",
        ),
        ({"5000, 4": "5e3, 4"}, "save_every was lowered from 5,000 to 8"),
        (
            {"import os": "import os, time", "5000, 4": "5, 1\nbegan = time.time()"}
            | {EVERY: "time.time() - began > 60 * save_every"},
            "the time between saves, save_every, was lowered to 0",
        ),
    ],
    ids=["setting", "number", "in an evaluation", "in the save's name", "of any name", "float", "time"],
)
@pytest.mark.sampled
def test_a_distant_save_is_brought_forward_and_a_sound_loop_still_passes(play, edits, note):
    result = play(ENDLESS, "python train.py", "resume", resume="auto", edits=edits)
    assert result.outcome == "passed", describe(result)
    assert f"{note} (see --ckpt-steps)" in result.notes


def test_a_save_between_two_accumulated_batches_stays_there(play):
    result = play(ENDLESS, "python train.py", "resume", resume="auto", edits={"5000, 4": "5002, 4"})
    assert "Gradients that were accumulated" in result.findings[0].cause, describe(result)


def test_a_loop_in_a_module_of_its_own_is_brought_forward_too(play, project):
    (project / "loop.py").write_text(ENDLESS)
    result = play("import loop", "python train.py", "resume", resume="auto")
    assert result.outcome == "passed", describe(result)


EPOCHS = """
import os, sys, torch
torch.manual_seed(0)
model, first = torch.nn.Linear(1, 1), 0
optimizer = torch.optim.AdamW(model.parameters())
if os.path.exists("last.pt"):
    state = torch.load("last.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first = state["epoch"] + 1
for epoch in range(first, 1000):
    for batch in torch.arange(3.0).view(3, 1):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if epoch % 500 == 499:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, "last.pt")
"""


@pytest.mark.parametrize(("offset", "found"), [(0, ["work-lost"]), (1, []), (2, ["resume-diverged"])])
def test_an_epoch_that_is_repeated_or_left_out_shows_in_a_run_that_was_stopped(play, offset, found):
    result = play(EPOCHS, "python train.py", "resume", resume="auto", edits={'"] + 1': f'"] + {offset}'})
    assert codes(result) == found, describe(result)
    assert (f"epoch is {offset}, and was 1 in the whole run" in describe(result)) == bool(found), describe(
        result
    )


@pytest.mark.slow
def test_a_fixed_name_that_is_torn_fails_though_the_loop_was_stopped_before_a_second_save(play):
    edits = {"epoch % 500 == 499": "epoch in (0, 900)"}
    result = play(EPOCHS, "python train.py", "interrupt", resume="{checkpoint}", edits=edits)
    assert codes(result) == ["torn-checkpoint"], describe(result)


@pytest.mark.slow
def test_a_counter_without_a_name_goes_by_its_start(play):
    edits = {
        '"] + 1': '"] + 2',
        "for epoch in range(first, 1000):": "for _ in range(first, 1000):\n    epoch = _",
    }
    edits["epoch % 500 == 499"] = "True"
    (skipped,) = play(EPOCHS, "python train.py", "resume", resume="auto", edits=edits).findings
    assert "first is 2, and was 1" in skipped.message
    assert "never trained" in skipped.cause


@pytest.mark.parametrize(
    ("loop", "found"),
    [
        ("for epoch in range(1000):", ["work-lost"]),
        ("bar = list(range(1000))\nfor epoch in bar:", ["work-lost"]),
        ("for epoch in range(1000):\n    if epoch < first:\n        continue", []),
        ("for more in range(1000 - first):\n    epoch = first + more", []),
        ("zero = 0\nfor i in range(zero, 9999):\n    if (epoch := first + i) == 1000:\n        break", []),
        ("for i in range(9999):\n    (epoch := first + i) == 1000 and sys.exit()", []),
    ],
    ids=["begins again", "over a variable", "passes over", "counts what is left", "breaks off", "exits"],
)
@pytest.mark.sampled
def test_a_loop_that_always_counts_from_zero_is_judged_by_what_is_left(play, loop, found):
    edits = {"for epoch in range(first, 1000):": loop}
    result = play(EPOCHS, "python train.py", "resume", resume="auto", edits=edits)
    assert codes(result) == found, describe(result)


def test_a_schedule_that_never_moved_is_not_said_to_be_restored(play):
    edits = {"if os.path": "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)\nif os.path"}
    result = play(EPOCHS, "python train.py", "resume", resume="auto", edits=edits)
    assert result.restored["learning rate"] == "not compared, as ReduceLROnPlateau never moved in this run"


def test_a_progress_bar_can_ask_for_the_size_of_the_terminal(play):
    edits = {"if os.path": "rows, columns = os.popen('stty size').read().split()\nif os.path"}
    assert play(EPOCHS, "python train.py", edits=edits).outcome == "passed"


def test_a_save_between_the_last_backward_pass_and_its_step_is_of_the_step_before(play):
    edits = {
        "        optimizer.step()\n": "        batch and save()\n        optimizer.step()\n",
        "% 500 == 499": "< 0",
    }
    edits["if os.path"] = """def save():
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "last.pt")
if os.path"""
    result = play(EPOCHS, "python train.py", "interrupt", resume="auto", edits=edits)
    assert "torn-checkpoint" in codes(result), describe(result)
    assert not [note for note in result.notes if "holds the weights of step" in note]


def test_a_save_that_cannot_be_cut_does_not_pass_for_one_that_survives(play):
    copied = 'torch.save(state, held := tempfile.mktemp())\n        subprocess.run(["cp", held, "last.pt"])'
    edits = {'torch.save(state, "last.pt")': copied, "import os": "import os, subprocess, tempfile"}
    result = play(EPOCHS, "python train.py", "disk-full", resume="auto", edits=edits)
    assert (result.outcome, "cannot be seen" in result.reason) == ("skipped", True), describe(result)


SAVES_AT_ITS_END = """
import copy, torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2))
optimizer, untrained = torch.optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict())
step = 0
for epoch in range(1000):
    while step < (epoch + 1) * 1000:
        model(torch.randn(4, 2))[0].sum().backward()
        optimizer.step()
        step += 1
torch.save(model.state_dict(), "model.pt")
"""


@pytest.mark.parametrize(("saved", "found"), [("model.state_dict()", []), ("untrained", ["bits-changed"])])
@pytest.mark.sampled
def test_a_long_loop_that_saves_only_after_its_end_is_left_for_that_save(play, saved, found):
    result = play(SAVES_AT_ITS_END, "python train.py", edits={"save(model.state_dict()": f"save({saved}"})
    assert codes(result) == found, describe(result)
    assert [note for note in result.notes if "was left after 12 steps" in note]


@pytest.mark.slow
def test_a_final_export_does_not_stand_for_a_checkpoint_that_was_never_reached(play):
    distant = (
        'step += 1\n        if step % len(range(5000)) == 0:\n            torch.save(untrained, "last.pt")'
    )
    result = play(SAVES_AT_ITS_END, "python train.py", edits={"step += 1": distant})
    assert codes(result) == ["unverified"], describe(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "test",
    ["save_every > 0 and step % save_every == 0", "save_every:\n         if step % save_every == 0"],
)
def test_it_does_if_a_setting_has_switched_those_checkpoints_off(play, test):
    save = f'step += 1\n        if {test}:\n            torch.save(untrained, "last.pt")'
    result = play(
        SAVES_AT_ITS_END, "python train.py", edits={"step += 1": save, "step = 0": "step = save_every = 0"}
    )
    assert result.outcome == "passed", describe(result)


@pytest.mark.slow
def test_it_does_not_stand_for_one_in_another_files_code(play, project):
    (project / "hooks.py").write_text(
        "import torch\ndef after(step):\n    if step in (5000, 9000):\n        torch.save({}, 'last.pt')"
    )
    edits = {"step += 1": "step += 1\n        hooks.after(step)", "import copy": "import copy, hooks"}
    assert codes(play(SAVES_AT_ITS_END, "python train.py", edits=edits)) == ["unverified"]


@pytest.mark.parametrize(("period", "found"), [(100, []), (5, []), (300, ["resume-diverged"])])
def test_a_target_that_is_synchronized_at_every_real_save_is_so_at_the_lowered_ones(play, period, found):
    edits = {
        "5000, 4": "5000, 1",
        "def write": "target = copy.deepcopy(model)\ndef write",
        "import os": "import copy, os",
        '    done = state["done"]': '    done = state["done"]\n    target.load_state_dict(state["model"])',
        "model(data[batch % 1000])": "(model(data[batch % 1000]) - target(data[0]).detach())",
        f"    if {EVERY}": f"    if (batch + 1) % {period} == 0:\n"
        f"        target.load_state_dict(model.state_dict())\n    if {EVERY}",
    }
    result = play(ENDLESS, "python train.py", "resume", resume="auto", edits=edits)
    assert sorted(set(codes(result))) == found, describe(result)


def test_a_model_can_be_traced_as_for_a_graph_in_tensorboard(play):
    edits = {"step = 0": "step = 998\ntorch.jit.trace(model, torch.randn(4, 2))", "range(1000)": "[0]"}
    assert play(SAVES_AT_ITS_END, "python train.py", edits=edits).outcome == "passed"


def test_a_gradient_can_be_traced_symbolically(play):
    tracing = """step = 998
from torch.fx.experimental.proxy_tensor import make_fx
forces = lambda x: torch.autograd.grad(x.requires_grad_().square().sum(), x)[0]
make_fx(forces, tracing_mode="symbolic")(torch.ones(2, 3))"""
    result = play(SAVES_AT_ITS_END, "python train.py", edits={"step = 0": tracing, "range(1000)": "[0]"})
    assert result.outcome == "passed", describe(result)


@pytest.mark.slow
def test_points_that_a_later_save_repeats_are_left_out_and_its_own_are_not(play):
    saves = """for name in range(7):
            torch.save(state, f"part{name}")
        epoch > 2 and os.remove("last.pt")
        torch.save(state, "unfinished"), os.replace("unfinished", "last.pt")"""
    result = play(
        EPOCHS, "python train.py", "interrupt", resume="auto", edits={'torch.save(state, "last.pt")': saves}
    )
    assert codes(result) == ["work-lost"], describe(result)
    assert [note for note in result.notes if "12 points of the save after step 12 were not tried" in note]


def test_an_interval_is_lowered_in_an_installed_library_that_has_the_loop(play, project):
    (folder := project.parent / "site-packages").mkdir()
    (package := folder / "trainer_library").mkdir()
    loop = ENDLESS.replace("5000, 4", "5000, 1").replace(EVERY, "is_due(batch + 1, save_every)")
    (package / "__init__.py").write_text("from .callbacks import is_due" + loop.replace("save_every", "n"))
    (package / "callbacks.py").write_text("def is_due(calls, save_freq):\n    return calls % save_freq == 0")
    result = play(
        "import trainer_library", "python train.py", "resume", resume="auto", env={"PYTHONPATH": str(folder)}
    )
    assert result.outcome == "passed", describe(result)


def test_a_loop_that_saves_unless_the_step_divides_keeps_its_interval(play):
    result = play(ENDLESS, "python train.py", edits={EVERY: "(batch + 1) % save_every"})
    assert (result.outcome, [note for note in result.notes if "save_every" in note]) == ("passed", [])


def test_a_restart_can_be_told_the_number_of_its_checkpoint(play):
    edits = {'os.path.exists("last.pt")': "sys.argv[1:]", "import os": "import sys"}
    edits |= {
        'load("last.pt")': 'load(f"epoch-{sys.argv[1]}.pt")',
        'state, "last.pt"': 'state, f"epoch-{epoch}.pt"',
    }
    result = play(EPOCHS, "python train.py", "resume", resume="{number}", edits=edits)
    assert result.outcome == "passed", describe(result)


def test_a_first_checkpoint_that_is_taken_for_a_new_run_hides_no_later_loss(play):
    edits = {'os.path.exists("last.pt")': "sys.argv[1:] and int(sys.argv[1])"}
    edits |= {'    optimizer.load_state_dict(state["optimizer"])\n': ""}
    edits |= {'load("last.pt")': 'load(f"{sys.argv[1]}.pt")', 'state, "last.pt"': 'state, f"{epoch}.pt"'}
    result = play(EPOCHS, "python train.py", "resume", resume="{number}", edits=edits)
    causes = {finding.code: finding.cause for finding in result.findings}
    assert "whose number 0" in causes["work-lost"], describe(result)
    assert (result.restored["weights"], result.restored["optimizer"]) == ("restored", "lost")


@pytest.mark.parametrize(
    ("scenario", "words"), [("resume", "only with the first checkpoint"), ("interrupt", "silently goes on")]
)
@pytest.mark.slow
def test_an_optimizer_that_is_lost_only_from_checkpoint_zero_hides_no_kill_that_loses_it(
    play, scenario, words
):
    edits = {'os.path.exists("last.pt")': "sys.argv[1:]", 'load("last.pt")': 'load(f"{sys.argv[1]}.pt")'}
    edits['optimizer.load_state_dict(state["optimizer"])'] = (
        'if state["epoch"] and os.path.exists(file := f"{sys.argv[1]}.more"):\n'
        "        optimizer.load_state_dict(torch.load(file))"
    )
    edits['torch.save(state, "last.pt")'] = (
        'more = state.pop("optimizer")\n        torch.save(state, f"{epoch}.pt")\n'
        '        torch.save(more, "new")\n        os.replace("new", f"{epoch}.more")'
    )
    result = play(EPOCHS, "python train.py", scenario, resume="{number}", edits=edits)
    assert (result.outcome, words in describe(result)) == ("failed", True), describe(result)


@pytest.mark.parametrize(("until", "lost"), [("epoch < 1", False), ("True", True)])
def test_a_warm_up_that_is_over_need_not_be_restored(play, until, lost):
    edits = {
        "if os.path": "warm = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=2)\nif os.path",
        "        optimizer.zero_grad()": f"        optimizer.zero_grad()\n        {until} and warm.step()",
    }
    result = play(EPOCHS, "python train.py", "resume", resume="auto", edits=edits)
    assert (result.restored["learning rate"] == "lost") == lost, describe(result)
    assert result.restored["learning rate"] != "restored"


def test_a_rate_that_a_stopped_loop_never_changed_is_not_said_to_be_restored(play):
    result = play(EPOCHS, "python train.py", "resume", resume="auto")
    assert result.restored["learning rate"] == "not compared, as it never changed in this run"


def test_a_loop_that_changes_its_weights_after_the_step_survives_a_kill_in_its_last_save(play):
    save = """torch.save(state, "new.pt")
        os.replace("new.pt", "last.pt")
        torch.save(torch.ones(1), "extra.pt")"""
    edits = {
        'torch.save(state, "last.pt")': save,
        "optimizer.zero_grad()": "optimizer.zero_grad(); model.bias.data /= 2",
    }
    result = play(EPOCHS, "python train.py", "interrupt", resume="auto", edits=edits)
    assert result.outcome == "passed", describe(result)


def test_of_several_archives_between_two_steps_the_newest_is_the_checkpoint(play):
    save = """for turn in range(3):
            with zipfile.ZipFile(f"agent-{epoch}-{turn}.zip", "w") as to, to.open("state", "w") as file:
                torch.save(state, file)"""
    edits = {'torch.save(state, "last.pt")': save, "import os": "import sys, zipfile"}
    edits |= {'os.path.exists("last.pt")': "sys.argv[1:]"}
    edits |= {'load("last.pt")': 'load(zipfile.ZipFile(sys.argv[1]).open("state"))'}
    result = play(EPOCHS, "python train.py", "resume", resume="{checkpoint}", edits=edits)
    assert (result.findings, result.restored["weights"]) == ([], "restored"), describe(result)


@pytest.mark.parametrize(("saved", "found"), [("model.state_dict()", []), ("untrained", ["bits-changed"])])
def test_torch_files_in_a_zip_archive_are_held_against_the_model(play, saved, found):
    archive = f"""with zipfile.ZipFile("agent.zip", "w") as archive:
    archive.writestr("data", "{{}}")
    with archive.open("policy.pth", "w") as file:
        torch.save({saved}, file)"""
    edits = {'torch.save(model.state_dict(), "model.pt")': archive, "import copy": "import copy, zipfile"}
    result = play(
        SAVES_AT_ITS_END, "python train.py", edits=edits | {"step = 0": "step = 995", "range(1000)": "[0]"}
    )
    assert codes(result) == found, describe(result)


BY_THE_TIME = {
    "import os": "import glob, time, os",
    'os.path.exists("last.pt")': 'found := sorted(glob.glob("at-*"))',
    'load("last.pt")': 'load(f"{found[-1]}/state.pt")',
    'torch.save(state, "last.pt")': """os.mkdir(folder := f"at-{time.time_ns()}")
        for name in ["state", *range(MORE)]:
            torch.save(state, f"{folder}/{name}.pt")""",
}


def test_a_checkpoint_that_is_named_by_the_time_is_not_taken_for_deleted(play):
    result = play(EPOCHS, "python train.py", "disk-full", resume="auto", edits=BY_THE_TIME | {"MORE": "0"})
    (finding,) = result.findings
    assert "the newest checkpoint is not finished" in finding.cause, describe(result)


def test_a_test_that_has_many_kills_and_fails_anyway_interrupts_one_save(play):
    result = play(EPOCHS, "python train.py", "interrupt", resume="auto", edits=BY_THE_TIME | {"MORE": "6"})
    assert codes(result) == ["torn-checkpoint"], describe(result)
    assert "of 4 saves, the one after step 6 was interrupted" in result.notes


@pytest.mark.parametrize(
    "loop",
    [
        "for turn in range(steps_per_epoch):\n        batch = torch.ones(1)",
        "turn = 0\n    while turn < steps_per_epoch:\n        turn, batch = turn + 1, torch.ones(1)",
    ],
    ids=["for", "while"],
)
def test_an_epoch_that_is_a_large_count_of_steps_is_shortened(play, loop):
    edits = {"for batch in torch.arange(3.0).view(3, 1):": loop, "epoch % 500 == 499": "True"}
    edits["if os.path"] = "steps_per_epoch = 30_000\nif os.path"
    result = play(EPOCHS, "python train.py", "resume", resume="auto", edits=edits)
    assert result.outcome == "passed", describe(result)
    assert "steps_per_epoch was lowered from 30,000 to 2 (see --ckpt-steps)" in result.notes


def test_so_is_one_of_few_steps_that_are_slow(play):
    slow = "began = time.process_time()\n        while time.process_time() < began + 0.1: pass"
    loop = f"for turn in range(steps_per_epoch):\n        {slow}\n        batch = torch.ones(1)"
    edits = {"for batch in torch.arange(3.0).view(3, 1):": loop, "epoch % 500 == 499": "True"}
    edits["if os.path"] = "import time\nsteps_per_epoch = 250\nif os.path"
    result = play(EPOCHS, "python train.py", edits=edits)
    assert "steps_per_epoch was lowered from 250 to 2 (see --ckpt-steps)" in result.notes, describe(result)


def test_a_restart_that_swallows_a_torn_file_and_ends_does_not_survive(play):
    swallowing = 'try:\n        state = torch.load("last.pt")\n    except Exception:\n        sys.exit()'
    edits = {
        'state = torch.load("last.pt")': swallowing,
        'optimizer.load_state_dict(state["optimizer"])': "pass",
    }
    result = play(EPOCHS, "python train.py", "interrupt", resume="auto", edits=edits)
    assert [each for each in result.findings if "ends well without a step" in each.message], describe(result)


def test_a_kill_between_the_old_link_and_the_new_one_has_that_for_its_cause(play):
    relinking = """torch.save(state, f"{epoch}.pt")
        os.path.lexists("last.pt") and os.unlink("last.pt")
        os.symlink(f"{epoch}.pt", "last.pt")"""
    edits = {'torch.save(state, "last.pt")': relinking}
    (finding,) = play(EPOCHS, "python train.py", "interrupt", resume="auto", edits=edits).findings
    assert "removes the link" in finding.cause


def test_a_loop_that_acts_long_before_its_first_step_does_not_save_all_that_time(play):
    edits = {
        "    model(data[batch % 1000])": "    batch < 4000 or model(data[batch % 1000])",
        "% accumulated == 0": "% accumulated == 0 and batch > 4000",
        "write(batch + 1)": "write(batch + 1)\n        assert not 99 < batch < 4000",
    }
    result = play(ENDLESS, "python train.py", edits=edits)
    assert result.outcome == "passed", describe(result)


def test_weights_with_their_epoch_are_the_checkpoint_though_an_export_is_saved_more_often(play):
    edits = {
        "AdamW(model.parameters())": "SGD(model.parameters())",
        'os.path.exists("last.pt")': "sys.argv[1:]",
    }
    edits |= {'load("last.pt")': "load(sys.argv[1])", '"optimizer": optimizer.state_dict(), ': ""}
    edits['optimizer.load_state_dict(state["optimizer"])'] = "pass"
    edits['torch.save(state, "last.pt")'] = 'epoch and torch.save(state, "last.pt")\n        export()'
    edits["for epoch"] = 'export = lambda: torch.save(model.state_dict(), "model.pt")\nfor epoch'
    result = play(EPOCHS, "python train.py", "resume", resume="{checkpoint}", edits=edits)
    assert (result.outcome, result.restored["weights"]) == ("passed", "restored"), describe(result)


OWN_ORDER = """
class Own(torch.utils.data.SequentialSampler):
    def __iter__(self):
        return reversed(range(10_000))
    def __len__(self):
        return {}
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000
    def __getitem__(self, index):
        return torch.ones(len(self))[index, None]
samples = Samples()
batches = iter(torch.utils.data.DataLoader(samples, 20, sampler=Own(samples)))
"""


@pytest.mark.parametrize("more", ["", "\n    start = 0"], ids=["the sampler is cut", "nothing is cut"])
def test_a_sampler_with_indexes_of_its_own_is_not_broken_by_the_budget(play, more):
    loader = OWN_ORDER.format(f"10_000{more}")
    edits = {"def write": f"{loader}def write", "data[batch % 1000]": "next(batches, data[0])"}
    result = play(ENDLESS, "python train.py", edits=edits)
    assert result.outcome == "passed", describe(result)
    assert any("was cut" in note for note in result.notes) == (not more)


@pytest.mark.parametrize("resume", ["{folder}", "{checkpoint}"])
def test_a_restart_can_be_told_the_folder_of_its_checkpoints_and_is_not_blamed_for_a_file(play, resume):
    edits = {'os.path.exists("last.pt")': "sys.argv[1:]", 'state, "last.pt"': 'state, f"run/{epoch:03}.pt"'}
    edits['load("last.pt")'] = 'load(sys.argv[1] + "/" + max(os.listdir(sys.argv[1])))'
    edits["for epoch"] = 'os.makedirs("run", exist_ok=True)\nfor epoch'
    result = play(EPOCHS, "python train.py", "resume", resume=resume, edits=edits)
    assert ["pass {folder}" in each.fix for each in result.findings] == [True] * (resume == "{checkpoint}")


def test_a_folder_for_the_best_checkpoint_is_not_the_one_to_resume_from(play):
    edits = {
        'os.path.exists("last.pt")': "sys.argv[1:]",
        'load("last.pt")': 'load(sys.argv[1] + "/state.pt")',
    }
    edits['torch.save(state, "last.pt")'] = """for folder in (f"epoch_{epoch}", "best"):
            os.makedirs(folder, exist_ok=True)
            torch.save(state, folder + "/state.pt")"""
    result = play(EPOCHS, "python train.py", "resume", resume="{checkpoint}", edits=edits)
    assert result.outcome == "passed", describe(result)


def test_an_experiment_that_keeps_the_loop_from_stepping_is_given_up(play):
    edits = {
        "for batch in range(done, 10**6):": "last = -1\nfor batch in range(done, 999):",
        "5000, 4": "5000, 1",
    }
    edits["    if (batch + 1) % accumulated == 0:"] = "    if batch > last:\n        last -= 1"
    result = play(ENDLESS, "python train.py", "resume", resume="auto", edits=edits)
    assert result.restored["variable"] == "not compared, as the effect of another last could not be tried"


def test_a_save_at_the_end_of_each_epoch_is_not_moved_into_its_middle(play):
    edits = {
        "torch.arange(3.0).view(3, 1):": "torch.arange(30.0).view(30, 1):\n        step += 1",
        "for epoch": "batches = 30\nstep = first * 30\nfor epoch",
        "    if epoch % 500 == 499:": "        if step % batches == 0:",
        "        state = {": "            state = {",
        "        torch.save": "            torch.save",
    }
    result = play(EPOCHS, "python train.py", "resume", resume="auto", edits=edits)
    assert result.outcome == "passed", describe(result)


OVERFLOWING = """
import sys, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return 8000 * self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

trainer = lightning.Trainer(devices=1, precision="16-mixed", max_epochs=EPOCHS, logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(900, 4)), ckpt_path=(sys.argv[1:] or [None])[0])
assert trainer.max_epochs > 0, "an endless fit has ended"
"""


@pytest.mark.parametrize("epochs", [pytest.param("9", marks=pytest.mark.slow), "-1"])
def test_neither_skipped_steps_nor_an_endless_fit_spoil_lightnings_budget(play, epochs):
    pytest.importorskip("lightning")
    result = play(OVERFLOWING, "python train.py", edits={"EPOCHS": epochs})
    assert result.outcome == "passed", describe(result)
    assert "the loss scale began at 1, as a high one skips steps" in result.notes


def test_a_lost_loss_scale_shows_though_it_began_at_one(play):
    edits = {
        "model, step =": "scaler = torch.amp.GradScaler('cpu')\nmodel, step =",
        "model(batch).square().mean().backward()": "scaler.scale(model(batch).square().mean()).backward()",
        "optimizer.step()": "scaler.step(optimizer), scaler.update()",
    }
    result = play(LONG_EPOCHS, "python train.py", "resume", resume="auto", edits=edits)
    assert [part for part, status in result.restored.items() if status == "lost"] == ["loss scale"]


def test_workers_are_forked_whatever_the_programs_start_method(play):
    edits = {
        "model, step =": "torch.multiprocessing.set_start_method('spawn', force=True)\nmodel, step =",
        "generator=order": "generator=order, num_workers=1, collate_fn=lambda rows: rows[0]",
    }
    result = play(LONG_EPOCHS, "python train.py", edits=edits)
    assert result.outcome == "passed", describe(result)
