"""What a cluster does to a job. Each mistake is an edit of the script in the manual that survives it all."""

import re
from pathlib import Path

import pytest

from pytest_ckpt.reports.text import describe
from suites.subjects import codes, finding, passed

MANUAL = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
SURVIVOR = re.search(r"# survivor.py\n(.*?)```", MANUAL, re.S)[1]
ALONE = """
import os, shutil, signal, sys, tempfile
from pathlib import Path
import torch
out = Path(sys.argv[1])
torch.manual_seed(0)
data = torch.randn(12, 4, 8)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters())
def checkpoints():
    return sorted(out.glob("step-*.pt"), key=lambda path: int(path.stem[5:]))
step, warned = 0, []
for path in sys.argv[2:] or checkpoints()[-1:]:
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    if "optimizer" in saved:
        optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
    del saved
def save(state):
    torch.save(state, out / "unfinished")
    os.replace(out / "unfinished", out / f"step-{step}.pt")
def checkpoint():
    save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
    for old in checkpoints()[:-2]:
        old.unlink()
signal.signal(signal.SIGUSR1, lambda *_: warned.append(True))
for step in range(step + 1, 7):
    model(data[step - 1]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0 or warned:
        checkpoint()
    if warned:
        break
"""
ATOMIC = (
    '    torch.save(state, out / "unfinished")\n    os.replace(out / "unfinished", out / f"step-{step}.pt")\n'
)
IN_PLACE = {ATOMIC: '    torch.save(state, out / f"step-{step}.pt")\n'}
MOVED = {
    ATOMIC: "    torch.save(state, local := tempfile.mktemp())\n"
    '    shutil.move(local, out / f"step-{step}.pt")\n'
}
SAVE = '    torch.save(state, out / "unfinished")\n'
SWALLOWED = f"    try:\n    {SAVE}    except (OSError, RuntimeError):\n        {{}}\n"
HARM = {
    "a handler that leaves out the optimizer": (
        "preempt",
        {'"optimizer": optimizer': '"nothing" if warned else "optimizer": {} if warned else optimizer'},
        "resume-diverged",
        "The optimizer has no state",
    ),
    "a handler that saves at once": (
        "preempt",
        {"warned.append(True)": "(checkpoint(), sys.exit())"},
        "resume-diverged",
        "only set a flag",
    ),
    "a handler whose flag is read only now and then": (
        "preempt",
        {
            "step + 1, 7": "step + 1, 12",
            "or warned:": "or step == 9 and warned:",
            "    if warned:": "    if step == 9 and warned:",
        }
        | {'"step": step}': '"step": step - step % 2}'},
        "resume-diverged",
        "when SIGUSR1 comes",
    ),
    "a save on KeyboardInterrupt, in the middle of a step": (
        "preempt",
        {
            "for step in": "try:\n  for step in",
            "        break\n": "        break\nexcept KeyboardInterrupt:\n    checkpoint()",
        },
        "resume-diverged",
        "when SIGINT comes",
    ),
    "a signal's checkpoint that is preferred to later ones": (
        "preempt",
        {
            "sys.argv[2:] or": "[*out.glob('warned.pt')] or",
            "    if warned:\n": "    if warned:\n        shutil.copy(checkpoints()[-1], out / 'warned.pt')\n",
        },
        "work-lost",
        "the restart is killed after its own save of step 4",
    ),
    "a temporary folder that a kill leaves in the way": (
        "interrupt",
        {ATOMIC: f"    (out / 'lock').mkdir()\n{ATOMIC}    (out / 'lock').rmdir()\n"},
        "torn-checkpoint",
        "its next save trips over",
    ),
    "a pointer whose failed write goes unnoticed": (
        "disk-full",
        {
            "checkpoints()[-1:]": "[out / each.read_text().split()[0] for each in out.glob('latest')]",
            ATOMIC: f"{IN_PLACE[ATOMIC]}    open(out / 'latest', 'w').write(f'step-{{step}}.pt')\n",
        },
        "torn-checkpoint",
        "beside the checkpoint",
    ),
    "a pointer that comes before its checkpoint": (
        "interrupt",
        {
            "checkpoints()[-1:]": "[out / each.read_text() for each in out.glob('latest')]",
            SAVE: f"    (out / 'new').write_text(f'step-{{step}}.pt')\n"
            f"    os.replace(out / 'new', out / 'latest')\n{SAVE}",
        },
        "torn-checkpoint",
        "already names the new checkpoint",
    ),
    "a link that the second preemption cannot make": (
        "preempt",
        {"    if warned:\n": '    if warned:\n        os.symlink(f"step-{step}.pt", out / "preempted")\n'},
        "raised",
        "comes again in the restart",
    ),
    "a failed save that replaces the last good one": (
        "disk-full",
        {SAVE: SWALLOWED.format("[old.unlink() for old in checkpoints()]\n        return")},
        "work-lost",
        "only if the save has succeeded",
    ),
    "a move from another disk": ("interrupt", MOVED, "torn-checkpoint", "copying across disks"),
    "a move onto a full disk": ("disk-full", MOVED, "torn-checkpoint", "copying across disks"),
    "rotation that sorts as text": (
        "roundtrip",
        {"step + 1, 7": "step + 1, 13", "in checkpoints()[:-2]": "in sorted(checkpoints())[:-2]"},
        "work-lost",
        "step-10.pt has been removed",
    ),
    "rotation of the best": (
        "roundtrip",
        {"    for old in": '    step == 2 and os.symlink("step-2.pt", out / "best")\n    for old in'},
        "work-lost",
        "{out}/best leads to {out}/step-2.pt",
    ),
}


@pytest.mark.parametrize(("scenario", "edits", "code", "words"), HARM.values(), ids=HARM)
@pytest.mark.sampled
def test_harm_is_a_finding(play, scenario, edits, code, words):
    result = play(ALONE, scenario=scenario, edits=edits, resume="auto")
    assert codes(result) == [code], describe(result)
    assert words in describe(result)


@pytest.mark.parametrize("scenario", ["preempt", "disk-full"])
def test_the_sound_loop_survives(play, scenario):
    result = passed(play(ALONE, scenario=scenario, resume="auto"))
    assert (result.cautions, "survives" in [row.status for row in result.card]) == ([], True)


@pytest.mark.slow
def test_a_signal_that_leads_to_nothing_is_not_said_to_be_survived(play):
    result = passed(play(ALONE, scenario="preempt", resume="auto", edits={"warned.append(True)": "None"}))
    assert [row.status for row in result.card if row.topic == "preempted"] == ["as a kill"]


@pytest.mark.slow
def test_a_torn_file_that_becomes_the_backup_is_a_caution(play):
    edits = {
        "sys.argv[2:] or checkpoints()[-1:]": "[*filter(zipfile.is_zipfile, sorted(out.glob('last*')))][:1]",
        "import os": "import zipfile, os",
        ATOMIC: "    (last := out / 'last.pt').exists() and last.rename(out / 'last.pt.bak')\n"
        "    torch.save(state, last)\n",
    }
    result = passed(play(ALONE, scenario="interrupt", resume="auto", edits=edits))
    assert ["as the backup" in each.cause for each in result.cautions] == [True]


@pytest.mark.slow
def test_a_library_that_draws_as_it_is_imported_changes_no_chance(play, project):
    (folder := project.parent / "site-packages").mkdir()
    (folder / "draws.py").write_text("import random\nrandom.random()")
    (folder / "seeds.py").write_text("import random\nrandom.seed(1)")
    checks = """import random
state = random.getstate()
import draws
assert random.getstate() == state
import seeds
assert random.random() == random.Random(1).random()"""
    passed(play(checks + SHORT, env={"PYTHONPATH": str(folder)}))


@pytest.mark.slow
def test_a_shell_file_that_counts_its_arguments_gets_those_of_a_restart(play, project):
    (project / "run.sh").write_text(
        'if [ $# = 0 ]; then python train.py .; else python train.py . "${@:2}"; fi'
    )
    passed(play(SHORT, "bash run.sh", "resume", resume="resume {checkpoint}"))


@pytest.mark.slow
def test_a_model_that_is_exported_on_ctrl_c_is_not_taken_for_the_checkpoint(play):
    export = "except KeyboardInterrupt:\n    torch.save(model.state_dict(), out / 'interrupted.pt')"
    edits = {"for step in": "try:\n  for step in", "        break\n": f"        break\n{export}"}
    result = passed(play(ALONE, scenario="preempt", resume="{checkpoint}", edits=edits))
    assert ["SIGINT" in row.detail for row in result.card if row.topic == "preempted"] == [True]


def test_a_torn_checkpoint_is_a_caution_only_for_a_person_who_can_name_the_one_before(play):
    by_hand = {"sys.argv[2:] or checkpoints()[-1:]": "sys.argv[2:]"}
    result = passed(play(ALONE, scenario="interrupt", edits=IN_PLACE | by_hand, resume="{checkpoint}"))
    assert "torn-checkpoint" in [caution.code for caution in result.cautions]
    only_one = {ATOMIC: '    torch.save(state, out / "last.pt")\n'}
    result = play(ALONE, scenario="interrupt", edits=only_one | by_hand, resume="{checkpoint}")
    assert "After 2 of 6 kills the save has changed" in finding(result, "torn-checkpoint").cause
    assert result.findings[0].message.startswith("3 of 6 kills")  # The first save has no checkpoint to lose.
    assert "torn-checkpoint" not in [caution.code for caution in result.cautions]


@pytest.mark.parametrize("scenario", ["disk-full", "preempt"])
def test_a_script_that_makes_a_folder_for_each_start_is_given_its_own_checkpoint(play, scenario):
    edits = IN_PLACE | {
        "sys.argv[2:] or checkpoints()[-1:]": "sys.argv[2:]",
        "out = Path(sys.argv[1])": "(out := Path(sys.argv[1], f'run-{os.getpid()}')).mkdir()",
        '"step": step}': '"step": step, "folder": str(out)}',
    }
    result = passed(play(ALONE, scenario=scenario, edits=edits, resume="{checkpoint}"))
    assert {caution.code for caution in result.cautions} <= {"torn-checkpoint"}


@pytest.mark.slow
def test_so_is_one_that_is_told_the_folder_after_a_preemption_and_a_kill(play):
    edits = {
        "sys.argv[2:] or checkpoints()[-1:]": "[max(Path(each).glob('step-*')) for each in sys.argv[2:]]",
        "out = Path(sys.argv[1])": "(out := Path(sys.argv[1], f'run-{os.getpid()}')).mkdir()",
    }
    passed(play(ALONE, scenario="preempt", edits=edits, resume="{folder}"))


def test_no_kill_is_blamed_for_what_only_a_later_restart_loses(play):
    edits = {
        'if "optimizer" in saved': "if False",
        "step, warned =": "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)\nstep, warned =",
        "    if step % 2 == 0 or": "    step == 3 and schedule.step()\n    if step % 2 == 0 or",
    }
    assert set(codes(play(ALONE, scenario="interrupt", edits=edits, resume="auto"))) == {"resume-diverged"}


@pytest.mark.parametrize("scenario", ["resume", "interrupt"])
def test_a_later_checkpoint_that_cannot_be_loaded_is_found_behind_a_loss(play, scenario):
    edits = {
        'if "optimizer" in saved': "if False",
        '"step": step}': '"step": step, "best": step > 2 and out}',
    }
    result = play(ALONE, scenario=scenario, edits=edits, resume="auto")
    assert set(codes(result)) == {"load-raised", "resume-diverged"}, describe(result)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["disk-full", "preempt"])
def test_no_blow_is_blamed_where_no_two_runs_train_alike(play, scenario):
    noisy = {"model = torch": "data += int.from_bytes(os.urandom(2)) / 9999\nmodel = torch"}
    result = play(ALONE, scenario=scenario, edits=noisy, resume="auto")
    assert set(codes(result)) == {"unverified"}, describe(result)


@pytest.mark.slow
def test_nor_is_a_best_score_then_said_to_be_restored(play):
    edits = {
        "step, warned =": "data, best = data + int.from_bytes(os.urandom(2)) / 9999, 1e9\nstep, warned =",
        "    if warned:\n": "    if (score := model.bias.item() - step) < best:\n        best = score\n"
        "        torch.save(model.state_dict(), out / 'best.pt')\n    if warned:\n",
    }
    result = play(ALONE, scenario="resume", edits=edits, resume="auto")
    assert result.restored["variable"].startswith("not compared"), describe(result)


def test_a_kill_is_judged_though_every_restart_loses_something(play):
    forgets = {'if "optimizer" in saved': "if False"}
    assert codes(play(ALONE, scenario="interrupt", edits=forgets, resume="auto")) == ["resume-diverged"]
    result = play(ALONE, scenario="interrupt", edits=forgets | IN_PLACE, resume="auto")
    assert codes(result) == ["torn-checkpoint", "resume-diverged"]


def test_a_torn_file_beside_a_whole_checkpoint_is_named_as_such(play):
    edits = {
        "    del saved\n": '    del saved\n    (out / "n").exists() and int((out / "n").read_text())\n',
        "        old.unlink()\n": '        old.unlink()\n    (out / "n").write_text(str(step))\n',
    }
    result = play(ALONE, scenario="interrupt", resume="auto", edits=edits)
    assert "fails on another file that it reads beside" in finding(result, "torn-checkpoint").cause


def test_a_second_run_may_not_clear_the_folder(play):
    edits = {"or checkpoints()[-1:]:": "or [old for old in checkpoints() if old.unlink()]:"}
    result = play(ALONE, scenario="interrupt", edits=edits, resume="{checkpoint}")
    assert "before it has saved anything" in finding(result, "work-lost").message


def test_batches_that_every_start_fetches_ahead_are_not_discarded(play):
    """The first start has a pass without a step, as under a loss scaler, and fetches one batch after it."""
    ahead = """batches = iter(torch.utils.data.DataLoader(range(9)))
next(batches), next(batches)
step or (model(data[0]), next(batches))
for step in"""
    assert passed(play(ALONE, scenario="resume", resume="auto", edits={"for step in": ahead})).cautions == []


def test_cautions_are_printed_and_fail_only_under_strict(run, pytester):
    loop = """done = step
for step, _ in enumerate(torch.utils.data.DataLoader(range(6)), 1):
    if step <= done:
        continue"""
    source = ALONE.replace(SAVE, SWALLOWED.format("return")).replace("for step in range(step + 1, 7):", loop)
    pytester.makepyfile(train=source)
    options = "--ckpt-script=python train.py {out}", "--ckpt-resume=auto", "--ckpt-scenario=disk-full"
    done = run(*options)
    assert (done.ret, [caution["code"] for caution in done.results[0]["cautions"]]) == (
        0,
        ["save-raised", "slow-restart"],
    )
    assert "the job ends well though its saves fail" in done.text
    assert run(*options, "--ckpt-strict").ret == 1


RANKS = "torchrun --nproc_per_node 8 train.py {out} "


@pytest.mark.slow
def test_a_handler_that_calls_a_collective_is_the_cause_of_its_deadlock(play):
    edits = {"signals.append(number)": "(dist.broadcast(torch.ones(1).cuda(), 0), signals.append(number))"}
    result = play(SURVIVOR, RANKS + "ddp", "preempt", resume="auto", edits=edits)
    causes = {finding.code: finding.cause for finding in result.findings}
    assert "handler calls a collective" in causes["hung"], describe(result)


MARKED = {
    'out.glob("step-*"), key': '(each.parent for each in out.glob("step-*/DONE")), key',
    "    done = int(": '    (newest / f"own-{rank}").read_text()\n    done = int(',
    'checkpoint_id=out / "unfinished")': """checkpoint_id=(new := out / f"step-{step}"))
        (new / f"own-{rank}").write_text("state")
        WAIT""",
    '(out / "unfinished").rename(out / f"step-{step}")': '(new / "DONE").touch()',
    "done + 1, 6": "done + 1, 4",
}
BY_THE_STORE = """store = dist.distributed_c10d._get_default_store()
        store.set(str(step), "") if rank else store.wait([str(step)])"""


@pytest.mark.parametrize(
    ("wait", "is_found"),
    [
        ("pass", True),
        pytest.param("dist.barrier()", False, marks=pytest.mark.slow),
        pytest.param("while not (new / 'own-1').exists(): pass", False, marks=pytest.mark.slow),
        pytest.param("(new / 'own-1').exists()", True, marks=pytest.mark.slow),
        pytest.param(BY_THE_STORE, False, marks=pytest.mark.slow),
    ],
)
def test_a_marker_has_to_wait_for_the_files_of_every_rank(play, wait, is_found):
    edits = MARKED | {"WAIT": wait}
    result = play(SURVIVOR, RANKS + "ddp", "interrupt", resume="auto", edits=edits)
    assert any("without waiting for the others" in each.cause for each in result.findings) == is_found, (
        describe(result)
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_late", [True, False])
def test_a_best_model_that_is_written_after_the_checkpoint_is_a_caution(play, is_late):
    best = "    torch.save(state['model'], out / 'new'), os.replace(out / 'new', out / 'best.pt')\n"
    edits = {ATOMIC: ATOMIC + best if is_late else best + ATOMIC, "step + 1, 7": "step + 1, 10**6"}
    result = passed(
        play(ALONE, scenario="interrupt", resume="auto", edits=edits | {"data[step - 1]": "data[step % 9]"})
    )
    assert [each.names for each in result.cautions] == [["{out}/best.pt"]] * is_late


def test_ranks_that_stop_a_step_apart_are_found(play):
    result = play(
        SURVIVOR, RANKS + "ddp", "preempt", edits={"    dist.all_reduce(stop)\n": ""}, resume="auto"
    )
    assert any("all_reduce the flag" in each.fix for each in result.findings), describe(result)


@pytest.mark.parametrize(
    ("wrapper", "lacks"),
    [
        ("fsdp", "optimizer.state.clear()"),
        ("fsdp", "raise"),
        ("ddp", "if dist.get_rank() == 2: optimizer.state.clear()"),
    ],
)
def test_an_optimizer_for_each_size_is_a_finding_if_it_is_lost_silently(play, wrapper, lacks):
    mark = 'out / f"step-{step}" / str(dist.get_world_size())'
    sized = {
        "signal.signal(": f"if (step := done) and not ({mark}).exists():\n    {lacks}\nsignal.signal(",
        "for old in": f"({mark}).touch()\n            for old in",
    }
    result = play(SURVIVOR, RANKS + wrapper, "reshard", edits=sized, resume="auto")
    if lacks == "raise":
        assert [caution.code for caution in passed(result).cautions] == ["not-portable"] * 2
    else:
        assert finding(result, "resume-diverged").names[0].startswith("optimizer"), describe(result)


SHORT = """
import os, sys, torch
torch.manual_seed(0)
model, start, out = torch.nn.Linear(1, 1), 0, sys.argv[1]
optimizer = torch.optim.AdamW(model.parameters())

def save(state, name):
    torch.save(state, f"{out}/unfinished")
    os.replace(f"{out}/unfinished", f"{out}/{name}")

if sys.argv[2:]:
    start, weights, moments = torch.load(sys.argv[2])
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
for step in range(start + 1, 4):
    (loss := model(torch.ones(1)).square().sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    save((step, model.state_dict(), optimizer.state_dict()), "last.pt")
save(model.state_dict(), "final.pt")
"""


def test_a_restart_that_fails_for_having_no_step_left_is_not_blamed_on_the_kill(play):
    result = play(SHORT + "print(loss)", scenario="interrupt", resume="{checkpoint}")
    assert ["no step left" in each.cause for each in result.findings] == [True], describe(result)


@pytest.mark.parametrize("name", ["best", pytest.param("{step}-{loss:.3f}", marks=pytest.mark.slow)])
def test_the_last_checkpoint_is_preferred_to_a_best_one_that_is_saved_as_often(play, name):
    best = f'"last.pt")\n    save((step, model.state_dict(), optimizer.state_dict()), f"{name}.pt")'
    edits = {'"last.pt")': best, "    start, weights": '    assert "last" in sys.argv[2]\n    start, weights'}
    passed(play(SHORT, scenario="resume", resume="{checkpoint}", edits=edits))


@pytest.mark.parametrize(
    "launcher", ["python", pytest.param("torchrun --standalone", marks=pytest.mark.slow)]
)
def test_a_restart_may_be_a_whole_command(play, launcher):
    edits = {"if sys.argv[2:]:": 'if sys.argv[2] == "continue":', "load(sys.argv[2])": "load(sys.argv[3])"}
    begin, go_on = (
        f"A=1 {launcher} train.py {{out}} {words}" for words in ("begin", "continue {checkpoint}")
    )
    assert passed(play(SHORT, begin, "resume", resume=go_on, edits=edits)).restored["weights"] == "restored"


@pytest.mark.slow
def test_the_output_has_the_command_of_each_restart(run, pytester):
    pytester.makepyfile(train=SHORT.replace("optimizer.load_state_dict(moments)", "pass"))
    done = run("--ckpt-script=python train.py .", "--ckpt-resume={checkpoint}", "--ckpt-scenario=resume")
    log = Path(re.search(r"output is in (\S+)", done.text)[1]).read_text()
    assert re.search(r"restart: train.py \. \S+/last.pt", log)


def test_a_whole_command_cannot_be_another_program(play):
    with pytest.raises(ValueError, match=r"has to begin with python train\.py"):
        play(SHORT, scenario="resume", resume="python other.py {checkpoint}")


def test_a_script_cannot_tell_that_it_runs_under_pytest(play):
    passed(play(SHORT + 'assert "pytest" not in sys.modules and "PYTEST_CURRENT_TEST" not in os.environ'))
