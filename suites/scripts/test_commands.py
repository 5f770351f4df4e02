"""Commands as users paste them, and scripts as tests like any other."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_ckpt import Script
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.reports.text import describe
from suites.subjects import codes

SOUND = (Path(__file__).parent / "loops" / "single.py").read_text()
FORGETFUL = SOUND.replace('    optimizer.load_state_dict(state["optimizer"])\n', "")
TELLING = """
import json, os, sys
names = ("RANK", "WORLD_SIZE", "ACCELERATE_USE_FSDP", "ACCELERATE_DEEPSPEED_ZERO_STAGE", "NAME")
if os.environ.get("RANK", "0") == "0":
    print(json.dumps([sys.argv[1:], {name: os.environ[name] for name in names if name in os.environ}]))
"""
TWO = {"RANK": "0", "WORLD_SIZE": "2"}
MACHINE = "compute_environment: LOCAL_MACHINE\nnum_machines: 2\nnum_processes: 16\nmixed_precision: bf16\n"


@pytest.mark.parametrize(
    ("command", "arguments", "environ"),
    [
        ("python3 -u train.py a 'b c' {{d}}", ["a", "b c", "{d}"], {}),
        (
            'NAME=$GIVEN python -m train \\\n --json \'{"a": "$b"}\'',
            ["--json", '{"a": "$b"}'],
            {"NAME": "it's"},
        ),
        ("torchrun --nnodes 4 --nproc_per_node 8 -m train --nnodes", ["--nnodes"], TWO),
        ("python -m torch.distributed.run train.py", [], TWO | {"WORLD_SIZE": "1"}),
        ("python -m torch.distributed.launch --nproc_per_node=2 train.py a", ["--local-rank=0", "a"], TWO),
        ("accelerate launch --num_processes 1 train.py a", ["a"], {}),
        ("accelerate launch --multi_gpu train.py", [], TWO),
        ("CUDA_VISIBLE_DEVICES=3 accelerate launch train.py", [], {}),
        ("uv run ./train.py a", ["a"], {}),
        ("accelerate launch --config_file fsdp.yaml train.py", [], TWO | {"ACCELERATE_USE_FSDP": "true"}),
        (
            "accelerate launch --config_file zero.yaml train.py",
            [],
            TWO | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"},
        ),
        ("deepspeed --include localhost:0,1,2 train.py a", ["--local_rank=0", "a"], TWO),
    ],
)
def test_a_rank_gets_what_its_launcher_would_give_it(play, project, monkeypatch, command, arguments, environ):
    if command.startswith("deepspeed") and not shutil.which("deepspeed", path=Path(sys.executable).parent):
        pytest.skip("deepspeed is not installed")
    monkeypatch.setenv("GIVEN", "it's")
    (project / "fsdp.yaml").write_text(f"{MACHINE}distributed_type: FSDP\n")
    (project / "zero.yaml").write_text(
        f"{MACHINE}distributed_type: DEEPSPEED\ndeepspeed_config: {{zero_stage: 3}}"
    )
    (finding,) = play(TELLING, command).findings
    assert finding.message.startswith("the script ended without an optimizer step")
    assert json.loads(finding.message.splitlines()[-1]) == [arguments, environ]


@pytest.mark.parametrize(
    ("command", "resume", "text"),
    [
        ("python train.py", "--resume $(ls)", "cannot contain '$('"),
        ("python train.py $NOT_SET_ANYWHERE", None, "NOT_SET_ANYWHERE, which is not set"),
        ("python train.py 'open", None, "no closing quotation"),
        ("", None, "the command is empty"),
        ("python train.py {output}", None, "unknown placeholder {output}"),
        ("python train.py {checkpoint}", None, "unknown placeholder {checkpoint} in the command"),
        ("python train.py", "--resume {ckpt}", "unknown placeholder {ckpt}"),
        ("trian --now", None, "there is no program 'trian'"),
        ("bash gone.sh", None, "there is no file gone.sh"),
        ("python trian.py", None, "there is no script trian.py"),
        ("python -m json.nothing", None, "there is no module json.nothing"),
        ("python -u", None, "needs a file or a module"),
        ("torchrun --nproc_per_node 2", None, "required: training_script"),
        ("torchrun --no-python ls", None, "not Python"),
        ("accelerate launch --config_file gone.yaml train.py", None, "there is no launcher file gone.yaml"),
        ("accelerate launch --config_file train.py train.py", None, "accelerate launch refuses"),
    ],
)
def test_a_bad_command_is_refused_with_the_right_form(play, command, resume, text):
    with pytest.raises(BadInput) as refusal:
        play("print()", command, resume=resume)
    assert text in str(refusal.value)


def test_a_log_that_is_not_whole_json_is_no_fault_of_the_checkpoint(play):
    result = play(SOUND + "(out / 'metrics.json').write_text('{}\\n{}\\n')")
    assert result.outcome == "passed", describe(result)


@pytest.mark.parametrize(
    "starting",
    [
        "torch.multiprocessing.Process(target=print).start()",
        "torch.multiprocessing.Process(target=print).start(); __import__('time').sleep(99)",
        "torch.distributed.init_process_group('gloo', rank=0, world_size=2)",
    ],
)
def test_ranks_that_cannot_be_watched_are_unverified(play, starting):
    (finding,) = play(
        f"import subprocess, sys, torch\n{starting}", timeout=5 if "sleep" in starting else None
    ).findings
    assert "starts its own ranks, at train.py:2" in finding.message
    assert finding.code == "unverified"


def test_a_script_that_saves_only_at_its_end_cannot_be_resumed(play):
    result = play(SOUND, scenario="resume", resume="auto", edits={"step % 3 == 0": "step == 12"})
    assert (result.outcome, codes(result)) == ("failed", ["unverified"]), describe(result)
    assert "saves only after its last step" in result.findings[0].message


def test_the_flag_alone_makes_two_tests_and_resume_shows_its_flag(run, pytester):
    pytester.makepyfile(train=SOUND)
    done = run("--ckpt-script=python train.py {out}")
    assert done.ret == 0
    assert [(each["nodeid"], each["route"], each["outcome"]) for each in done.results] == [
        ("pytest-ckpt::ckpt[train.py/script/roundtrip]", "script", "passed"),
        ("pytest-ckpt::ckpt[train.py/script/resume]", "script", "skipped"),
    ]
    assert "--ckpt-resume=" in done.results[1]["reason"]
    assert "Landlock" in done.text


def test_the_command_run_needs_no_quoting_and_ignores_the_projects_settings(pytester):
    pytester.makepyfile(train=f"{SOUND}\nassert sys.argv[2] == 'a b'", conftest="1 / 0", test_own="1 / 0")
    pytester.makeini("[pytest]\naddopts = --no-such-option")
    options = "--resume", "--from {checkpoint}", "--ckpt-scenario=roundtrip"
    command = "python", "train.py", "{out}", "a b"
    done = pytester.run(sys.executable, "-m", "pytest_ckpt", "run", *options, "--", *command)
    done.assert_outcomes(passed=1)
    done.stdout.no_fnmatch_line("configfile: *")


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("--ckpt-script=python gone.py", "there is no script gone.py"),
        ("--ckpt-script=torchrun --nproc_per_node 2 gone.py", "there is no script gone.py"),
        ("--ckpt-resume=auto", "--ckpt-resume needs the command"),
    ],
)
def test_bad_options_are_usage_errors(run, option, text):
    done = run(option)
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert text in done.text


@pytest.mark.parametrize("in_ci", ["true", ""])
def test_a_fault_of_the_whole_run_is_told_once_and_without_colour_codes(run, pytester, monkeypatch, in_ci):
    monkeypatch.setenv("CI", in_ci)
    pytester.makepyfile(train=SOUND + '\nraise ValueError("\\x1b[1mat the end\\x1b[0m")')
    done = run(
        "--ckpt-script=python train.py {out}", "--ckpt-resume=auto", "--ckpt-scenario=roundtrip,resume"
    )
    done.assert_outcomes(failed=2)
    assert done.text.count("Traceback") == 1
    assert "raised, as in ckpt[train.py/script/roundtrip]" in done.text
    assert (
        "FAILED pytest-ckpt::ckpt[train.py/script/roundtrip] - raised: ValueError: at the end"
        in done.outlines
    )
    done.stdout.fnmatch_lines(["saved weights *right*", "the whole run *FAILED *raised: ValueError*"])


@pytest.mark.slow
def test_scripts_of_a_hook_can_be_selected_kept_and_run_again(run, pytester):
    scripts = [
        Script("sound", "python sound.py {out}", resume="auto"),
        Script("forgetful", "python forgetful.py {out}", resume="auto"),
        Script("known", "python forgetful.py {out}", resume="auto", xfail={"resume-diverged": "we know"}),
    ]
    pytester.makepyfile(sound=SOUND, forgetful=FORGETFUL)
    pytester.makeconftest(f"from pytest_ckpt import Script\ndef pytest_ckpt_scripts():\n    return {scripts}")
    done = run("--ckpt-roundtrip", "--ckpt-route=script", "-k", "resume", "--ckpt-keep=kept")
    assert [each["outcome"] for each in done.results] == ["passed", "failed", "xfailed"]

    again = run(*shlex.split(done.results[1]["rerun"])[1:])
    assert [(each["case"], each["outcome"]) for each in again.results] == [("forgetful", "failed")]

    kept = pytester.path / "kept" / "forgetful-script-resume"
    assert [file.name for file in (kept / "checkpoint").iterdir()] == ["step-3.pt"]
    repro = subprocess.run([sys.executable, "repro.py"], cwd=kept, capture_output=True, text=True)
    assert repro.returncode == 1
    assert "resume-diverged" in repro.stdout
