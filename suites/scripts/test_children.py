"""Commands whose training is done by processes that they start: shell files, jobs, spawn and launchers."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from pytest_ckpt.reports.text import describe
from suites.subjects import codes, passed

FIT = """
import os, sys, torch
import torch.distributed as dist

def fit(out, resume=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer, done = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), 0
    if resume:
        state = torch.load(resume)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["done"]
    for step in range(done + 1, 4):
        model(torch.full((2, 3), float(step))).square().mean().backward()
        if dist.is_initialized():
            dist.all_reduce(model.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        if step == 2 and (not dist.is_initialized() or dist.get_rank() == 0):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": step}
            torch.save(state, f"{out}/{step}.pt")
"""
LAUNCHED = f"{FIT}\ndist.init_process_group('gloo')\nfit(*sys.argv[1:])\n"
FORGETS = {'        optimizer.load_state_dict(state["optimizer"])\n': ""}
SPAWNS = f"""{FIT}
def work(rank, size, queue, words):
    assert "RANK" not in os.environ and size == 2
    queue.put(rank)
    dist.init_process_group("gloo", init_method="tcp://127.0.0.1:1", rank=rank, world_size=size)
    fit(*words)

if __name__ == "__main__":
    os.mkdir("made-once") if len(sys.argv) == 2 else None
    size, queue = torch.cuda.device_count(), torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(work, (size, queue, sys.argv[1:]), nprocs=size)
"""
STARTS = f"""{FIT}
def work(rank, size, words):
    torch.cuda.set_device(rank)
    dist.init_process_group("gloo", init_method="tcp://127.0.0.1:1", rank=rank, world_size=size)
    fit(*words)

if __name__ == "__main__":
    torch.multiprocessing.set_start_method("spawn")
    size = torch.cuda.device_count()
    ranks = [torch.multiprocessing.Process(target=work, args=(n, size, sys.argv[1:])) for n in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
"""
TELLS = """
import json, os, sys
names = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_NODEID", "LOCAL_RANK", "WORLD_SIZE", "NAME")
if os.environ.get("RANK", "1") == "1":
    sys.exit(json.dumps([sys.argv[1:], {name: os.environ[name] for name in names if name in os.environ}]))
"""


def test_a_shell_file_prepares_and_launches_and_leaves_nothing_running(play, project):
    (project / "prepare.py").write_text("print('--nproc_' + input())")
    (project / "run.sh").write_text(
        "set -e\nsetsid sleep 86399 &\nexport PYTHONPATH=.\n"
        'torchrun "$(echo per_node | python prepare.py)" 8 train.py "$@"\n'
    )
    result = play(LAUNCHED, "bash run.sh {out}", "resume", resume="{checkpoint}", edits=FORGETS)
    assert (codes(result), result.topology) == (["resume-diverged"], "ddp"), describe(result)
    assert "2 ranks stood for the launcher's 8 (see --ckpt-world-size)" in result.notes
    assert not [
        found for found in psutil.process_iter(["cmdline"]) if "86399" in (found.info["cmdline"] or ())
    ]


SHELL_FILES = {
    "a job in the background": 'nohup python train.py "$@" > log 2>&1 &',
    "an environment that is activated": "main() {\n. env/activate\nexport PYTHONPATH=.\n"
    'python train.py "$@"\n}\nmain "$@"',
    "an interpreter by its path": f'export PYTHONPATH=.\n{sys.executable} train.py "$@"',
    "the project by its path": 'cd {project}/env\nmkdir -p logs && cd $_\npython ../../train.py "$@" > log',
    "files that set up a shell": "source ~/.bashrc\nsource $(conda info --base)/etc/profile.d/conda.sh\n"
    'source activate own\necho $CONDA_PREFIX\nconda run -n own uv run --no-sync train.py "$@"',
    "a function with its own arguments": 'say() { echo "$*"; }\nlog() {\n  echo "$@"\n}\npython train.py $1',
    "what bash says of the last command": "set -x\nfalse | true\n[ $PIPESTATUS = 1 ]\n: word\n[ $_ = word ]\n"
    'false || [ $? = 1 ]\n[[ ab =~ (b) ]]\n[ ${BASH_REMATCH[1]} = b ]\npython train.py "$@"',
    "conda's own function": 'conda() { exit 3; }\nconda activate $CONDA_DEFAULT_ENV\npython train.py "$@"',
    "a way back from the project": 'cd {project}/env\ntrue\ncd -\npython train.py "$@"',
    "options of uv": "uv venv\nsource .venv/bin/activate\nuv run --help\ncd env\n"
    'uv -q --directory .. run --with x --module train "$@"',
    "a function before a comment": 'say() { echo "$*"; } # A log.\npython train.py "$@"\nend() {\n  true\n}',
    "a look at git": 'git status\ngit rev-parse HEAD\npython train.py "$@"',
    "a server beside it": 'python -m http.server -b 127.0.0.1 0 &\nsleep 1\npython train.py "$@"',
    "a wait for an empty GPU": "[ $(nvidia-smi -q -i 0 | awk '/Free/ {print $3}') -gt 9999 ]\n"
    'python train.py "$@"',
}


@pytest.mark.parametrize("text", SHELL_FILES.values(), ids=SHELL_FILES)
@pytest.mark.sampled
def test_a_shell_file_as_people_write_it_passes(play, project, text):
    (project / "env").mkdir()
    (project / "env" / "activate").write_text(f"export PATH={Path(sys.executable).parent}:$PATH")
    (project / "run.sh").write_text("set -eu\n" + text.replace("{project}", str(project)))
    commit = "git -c user.name=a -c user.email=a@example.com commit -qm first"
    subprocess.run(f"git init -q && git add . && {commit} && touch run.sh", shell=True, check=True)
    passed(play(FIT + "fit(*sys.argv[1:])", "bash run.sh {out}", "resume", resume="{checkpoint}", timeout=60))
    assert not (project / "env" / "logs").exists()


@pytest.mark.slow
def test_a_helper_in_the_background_does_not_hide_the_scripts_error(play, project):
    (project / "run.sh").write_text("sleep 999 &\npython train.py | tee log")
    (finding,) = play("1 / 0", "bash run.sh", timeout=60).findings
    assert (finding.code, "ZeroDivisionError" in finding.message) == ("raised", True)


@pytest.mark.slow
def test_training_that_cannot_be_watched_is_not_said_to_take_no_step(play, project):
    (project / "run.sh").write_text(f"PYTHONPATH=. {sys.executable} train.py $1")
    (finding,) = play(f"{FIT}fit(sys.argv[1])", "bash run.sh {out}").findings
    assert (finding.code, "runs unwatched" in finding.cause) == ("unverified", True)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", ["--gpus-per-task=4", "--gpus=4", "--gres=gpu:a100:4,tmp:10"])
def test_a_job_may_count_its_gpus_and_take_a_port_from_its_number(play, project, gpus):
    (project / "job.sbatch").write_text(
        f"#!/bin/bash -l\n#SBATCH {gpus}\nset -eu\necho $SLURMD_NODENAME $((15000 + ${{SLURM_JOB_ID: -4}}))\n"
        "[ $CUDA_VISIBLE_DEVICES = 0,1,2,3 ]\nsrun torchrun --nproc_per_node=$SLURM_GPUS_ON_NODE train.py $1"
    )
    assert passed(play(LAUNCHED, "sbatch job.sbatch {out}")).world_size == 2


def test_a_restarts_arguments_reach_a_script_in_the_middle_of_a_command_line(play, project):
    (project / "src").mkdir()
    command = f"cd src && {sys.executable} ../train.py {{out}} 2>&1 | tee log"
    result = play(FIT + "fit(*sys.argv[1:])", command, "resume", resume="{checkpoint}")
    assert result.outcome == "passed", describe(result)


@pytest.mark.parametrize(
    ("file", "failures", "cautions"),
    [(".hydra/config.yaml", [], 1), ("config.yaml", ["many-writers"], 0), ("args.json", [], 1)],
)
def test_settings_that_every_rank_writes_fail_only_as_the_config_of_the_weights(
    play, file, failures, cautions
):
    writes = f"""
os.makedirs(os.path.dirname(file := os.path.join(sys.argv[1], {file!r})), exist_ok=True)
print('{{"lr": 0.1}}', file=open(file, "w"), flush=True)
fit(*"""
    result = play(LAUNCHED, "torchrun --nproc_per_node 2 train.py {out}", edits={"\nfit(*": writes})
    assert codes(result) == failures, describe(result)
    assert [caution.code for caution in result.cautions].count("many-writers") == cautions


@pytest.mark.slow
def test_a_race_to_make_the_folder_of_a_log_is_only_a_caution(play):
    logs = "\ndist.get_rank() or __import__('time').sleep(0.5)\nos.path.exists('logs') or os.mkdir('logs')\n"
    logs += "open(f'logs/{dist.get_rank()}.log', 'a').close()\nfit(*"
    result = play(LAUNCHED, "torchrun --nproc_per_node 2 train.py {out}", edits={"\nfit(*": logs})
    assert (codes(result), [each.code for each in result.cautions]) == ([], ["race"]), describe(result)


def test_a_command_that_looks_at_the_project_before_training_is_no_race(play):
    looks = "\nos.system('ls *') if dist.get_rank() else open('notes.txt', 'a').close()\nfit(*"
    result = play(LAUNCHED, "torchrun --nproc_per_node 2 train.py {out}", edits={"\nfit(*": looks})
    assert result.outcome == "passed", describe(result)


def test_hydra_is_given_a_checkpoint_whose_name_has_an_equals_sign(play):
    pytest.importorskip("hydra")
    main = "import hydra\nhydra.main(version_base=None)(lambda config: fit('.', config.get('ckpt_path')))()"
    edits = {"{step}.pt": "epoch=0-step={step}.ckpt"}
    result = play(FIT + main, "python train.py", "resume", resume="+ckpt_path={checkpoint}", edits=edits)
    assert result.outcome == "passed", describe(result)


def test_spawn_starts_a_rank_for_each_gpu_and_its_parent_runs_once(play):
    result = play(SPAWNS, scenario="resume", resume="{checkpoint}")
    assert (result.outcome, result.topology) == ("passed", "ddp"), describe(result)


@pytest.mark.parametrize(
    "edits",
    [
        {},
        {"process.join()": "pass", "    torch.cuda.set_device(rank)\n": ""},
        pytest.param(
            {"process.join()": "while process.is_alive(): os.sched_yield()"}, marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.sampled
def test_ranks_that_are_started_one_by_one_are_watched(play, edits):
    result = play(STARTS, scenario="resume", resume="{checkpoint}", edits=edits | FORGETS)
    assert (codes(result), result.topology) == (["resume-diverged"], "ddp"), describe(result)


POPENS = """
import subprocess, sys
words = [sys.executable, "train.py", *sys.argv[1:]]
ranks = [subprocess.Popen(["env", f"RANK={rank}", "WORLD_SIZE=2", *words]) for rank in range(2)]
sys.exit(max(rank.wait() for rank in ranks))
"""
RANK = "CUDA_VISIBLE_DEVICES={0} WORLD_SIZE=2 RANK={0} python train.py $1"


@pytest.mark.parametrize(
    ("file", "text", "edits"),
    [
        ("run.sh", f"for n in 0 1; do {RANK.format('$n')} & sleep 0.3; done; wait", FORGETS),
        ("run.sh", f"{RANK.format(1)} &\n{RANK.format(0)}", {}),
        ("run.py", POPENS, {}),
    ],
    ids=["late", "first-last", "python"],
)
def test_ranks_that_a_loop_starts_are_watched(play, project, file, text, edits):
    (project / file).write_text(text)
    command = f"{'python' if text is POPENS else 'bash'} {file} {{out}}"
    result = play(LAUNCHED, command, "resume", resume="{checkpoint}", edits=edits)
    assert (codes(result), result.topology) == (["resume-diverged"] * len(edits), "ddp"), describe(result)


def test_ranks_whose_order_was_guessed_wrongly_are_unverified(play, project):
    (project / "run.sh").write_text(f"A=1 {RANK.format(0)} &\nA=0 {RANK.format(1)} &\nwait")
    (finding,) = play(LAUNCHED, "bash run.sh {out}").findings
    assert (finding.code, "starts its own ranks" in finding.message) == ("unverified", True)


def test_of_trainings_that_start_at_once_the_same_is_tested_in_every_run(play, project):
    (project / "run.sh").write_text("for n in $(shuf -i 1-5); do SEED=$n python train.py $1 & done; wait")
    edits = {"manual_seed(0)": "manual_seed(0)\n    assert os.environ['SEED'] == '1'"}
    result = play(
        FIT + "fit(*sys.argv[1:])", "bash run.sh {out}", "resume", resume="{checkpoint}", edits=edits
    )
    assert (result.outcome, result.topology) == ("passed", "single"), describe(result)


def test_such_a_rank_does_not_wait_for_its_parent_at_a_write(play):
    alone = "assert not any(frame.name == '_run_child' for frame in __import__('traceback').extract_stack())"
    result = play(STARTS, edits={"    fit(*words)": f"    {alone}\n    fit(*words)"})
    assert result.outcome == "passed", describe(result)


@pytest.mark.slow
def test_the_writes_of_a_spawned_process_that_saves_are_seen(play):
    saves = """
def save(*args):
    process = torch.multiprocessing.get_context("spawn").Process(target=torch.save, args=args)
    process.start()
    process.join()

if __name__ == "__main__":
    fit(*sys.argv[1:])
"""
    edits = {"  torch.save(state": "  save(state"}
    result = play(FIT + saves, scenario="interrupt", resume="{checkpoint}", edits=edits)
    assert "torn-checkpoint" in [caution.code for caution in result.cautions], describe(result)


def test_processes_that_train_and_join_no_group_are_unverified(play):
    (finding,) = play(STARTS, edits={"    dist.init_process_group(": "    dict(backend="}).findings
    assert (finding.code, "starts its own ranks" in finding.message) == ("unverified", True)


def test_a_process_that_only_feeds_the_script_is_left_alone(play):
    feeds = """
def feed(queue):
    queue.put(os.getppid())

if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    context.Process(target=feed, args=(queue := context.SimpleQueue(),)).start()
    assert queue.get() == os.getpid()
    fit(sys.argv[1])
"""
    result = play(FIT + feeds)
    assert (result.outcome, result.topology) == ("passed", "single"), describe(result)


def test_an_error_in_a_hook_is_not_the_scripts(play):
    fails = "from pytest_ckpt.scripts import steps\nsteps.random_state = lambda _: torch.ones(-1)\n"
    (finding,) = play(f"{FIT}{fails}fit(sys.argv[1])").findings
    assert (finding.code, "Your code is not at fault" in finding.cause) == ("unverified", True)


APART = """
import os, sys, time, torch
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model, rank, step = torch.nn.Linear(3, 1), torch.distributed.get_rank(), int([0, *sys.argv[1:]][-1])
optimizer = torch.optim.AdamW(model.parameters())
os.makedirs("depth7", exist_ok=True)
if step:
    model.load_state_dict(torch.load(f"depth7/model_{step}_{rank}.pt"))
    optimizer.load_state_dict(torch.load(f"depth7/optimizer_{step}_{rank}.pt"))
for step in range(step + 1, 4):
    model(torch.ones(3)).backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.save(model.state_dict(), f"depth7/model_{step}_{rank}.pt")
    torch.save(optimizer.state_dict(), f"depth7/optimizer_{step}_{rank}.pt")
"""
ONE_MODEL = {
    '_{rank}.pt"))\n    optimizer': '.pt"))\n    optimizer',
    '_{rank}.pt")\n    torch': '.pt")\n    torch',
    "torch.save(model": "rank or torch.save(model",
}


@pytest.mark.parametrize("edits", [ONE_MODEL, {}])
def test_the_number_of_a_checkpoint_is_never_that_of_the_runs_folder(play, edits):
    result = play(APART, "torchrun --nproc_per_node 2 train.py", "resume", resume="{number}", edits=edits)
    assert result.outcome == "passed", describe(result)


@pytest.mark.parametrize("slow", [0, 1])
def test_a_save_holds_nothing_of_a_rank_that_could_run_ahead(play, slow):
    edits = {"    model(": f"    time.sleep(0.2 * (rank == {slow}))\n    model("}
    result = play(APART, "torchrun --nproc_per_node 2 train.py", "resume", resume="{number}", edits=edits)
    assert result.outcome == "passed", describe(result)


def test_a_rank_may_need_another_to_go_on_before_it_takes_its_step(play):
    hands_on = "    rank == {} and torch.distributed.broadcast(torch.ones(1), 0)\n"
    edits = {"    optimizer.step()\n": f"{hands_on.format(1)}    optimizer.step()\n{hands_on.format(0)}"}
    result = play(APART, "torchrun --nproc_per_node 2 train.py", edits=edits)
    assert result.outcome == "passed", describe(result)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_script_sees_as_many_gpus_as_it_insists_on(play, ranks):
    edits = {
        "size == 2": f"size == {ranks}",
        "size, queue = torch.cuda.device_count(),": (
            f"assert torch.cuda.device_count() >= {ranks}\n    size, queue = {ranks},"
        ),
        "multiprocessing.spawn(": "multiprocessing.start_processes(",
    }
    result = play(SPAWNS, edits=edits)
    assert (result.outcome, result.world_size) == ("passed", ranks), describe(result)


@pytest.mark.parametrize(
    ("command", "visible"),
    [
        ("python train.py {out}", None),
        ("CUDA_VISIBLE_DEVICES=3 bash run.sh {out}", "3"),
        ("torchrun --nproc_per_node 2 train.py {out}", None),
    ],
)
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the machine has real GPUs")
def test_a_script_may_ask_nvidia_smi_about_its_gpu(play, project, command, visible):
    (project / "run.sh").write_text("python train.py $1")
    asks = f"""
assert torch.cuda.is_available() and os.environ.get("CUDA_VISIBLE_DEVICES") == {visible!r}
rows = os.popen("nvidia-smi --query-gpu=memory.total,memory.used --format=csv,nounits,noheader").readlines()
total, used = map(int, rows[{visible or 0}].split(","))
assert os.popen("nvidia-smi -q -d Memory | grep -A4 GPU | grep Free").read().split()[2] == str(total)
from xml.etree import ElementTree
assert ElementTree.parse(os.popen("nvidia-smi -q -x")).findtext("gpu/fb_memory_usage/used") == "0 MiB"
assert total > used and os.popen("cat train.py").read()
fit(sys.argv[1])
os.popen("nvidia-smi --query-gpu=memory.used --format=csv").read()
"""
    result = play(
        FIT + asks, command, edits={"step == 2 and": "step == 2 and not int(os.getenv('RANK', 0)) and"}
    )
    assert result.outcome == "passed", describe(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "count", ["nvidia-smi -L | wc -l", "python -c 'import torch; print(torch.cuda.device_count())'"]
)
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the machine has real GPUs")
def test_a_shell_file_that_counts_the_gpus_starts_several_ranks(play, project, count):
    (project / "run.sh").write_text(f"torchrun --nproc_per_node $({count}) train.py $1")
    result = play(LAUNCHED, "bash run.sh {out}", edits={" or dist.get_rank() == 0": " or True"})
    assert codes(result) == ["many-writers"], describe(result)


@pytest.mark.slow
@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the machine has real GPUs")
def test_its_lone_script_is_told_of_the_one_that_it_sees(play, project):
    (project / "run.sh").write_text("PATH=.:$PATH python train.py $1")
    asks = "assert len(os.popen('nvidia-smi -L').readlines()) == torch.cuda.device_count() == 1\n"
    passed(play(f"{FIT}{asks}fit(sys.argv[1])", "bash run.sh {out}"))


def test_an_error_that_the_script_only_prints_is_not_taken_for_a_lack_of_data(play):
    (finding,) = play("import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()").findings
    assert (finding.code, "ZeroDivisionError" in finding.message) == ("unverified", True)


@pytest.mark.parametrize(
    "command", ["torchrun --nproc_per_node 2 train.py", "true && torchrun --nproc_per_node 2 train.py"]
)
def test_ranks_that_share_a_file_and_fail_before_their_first_step_get_a_verdict(play, command):
    source = "import torch\ntorch.distributed.init_process_group('gloo')\ntorch.save(1, 'a.pt')\n"
    result = play(f"{source}torch.distributed.barrier()\n1 / 0", command)
    assert sorted(codes(result)) == ["many-writers", "raised"], describe(result)


def test_a_package_may_find_its_own_modules(play, project):
    (project / "tools").mkdir()
    (project / "tools" / "__init__.py").write_text("__path__.append(__path__[0] + '/..')")
    result = play(f"{FIT}fit(sys.argv[1])", "python -m tools.train {out}")
    assert result.outcome == "passed", describe(result)


def test_every_rank_of_spawn_is_watched(play):
    result = play(
        SPAWNS, edits={"dist.get_rank() == 0": "True", "nprocs=size": "nprocs=size > 1 and 2 or exit()"}
    )
    assert codes(result) == ["many-writers"], describe(result)


@pytest.mark.parametrize(
    "starts",
    [
        "subprocess.run(['torchrun', '--nproc_per_node=2', 'train.py', sys.argv[1]], check=True)",
        "from torch.distributed import run; run.main(['--nproc_per_node=2', 'train.py', sys.argv[1]])",
    ],
)
def test_a_console_command_may_start_torchrun(play, project, monkeypatch, starts):
    (project / "tune").write_text(f"#!/usr/bin/env python\nimport subprocess, sys\n{starts}")
    (project / "tune").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}{os.pathsep}{os.environ['PATH']}")
    result = play(LAUNCHED, "tune {out}")
    assert (result.outcome, result.topology) == ("passed", "ddp"), describe(result)


@pytest.mark.parametrize(
    ("line", "told"),
    [
        (
            "NAME=$SLURM_JOB_NAME srun --cpu-bind none -l python train.py a",
            {"SLURM_PROCID": "1", "SLURM_NTASKS": "2", "SLURM_NODEID": "1", "NAME": "big"},
        ),
        (
            "srun --ntasks-per-node=1 torchrun --nnodes $SLURM_NNODES --nproc_per_node 8 train.py a",
            {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_NODEID": "0"},
        ),
    ],
)
def test_a_job_of_four_nodes_runs_on_two_that_share_a_disk(play, project, line, told):
    directives = "#SBATCH -N 4 -J big  # The name.\n#SBATCH --ntasks-per-node=8"
    (project / "job.sh").write_text(
        f"#!/bin/bash -e\n{directives}\nmodule load cuda\nsbatch job.sh\n{line}\n"
    )
    (finding,) = play(TELLS, "sbatch job.sh").findings
    said = finding.message.splitlines()[0].partition("SystemExit: ")[2]
    assert json.loads(said) == [["a"], told | {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}]


def test_a_script_may_insist_on_making_its_folder(play):
    result = play(FIT + "os.makedirs(sys.argv[1])\nfit(sys.argv[1])")
    assert result.outcome == "passed", describe(result)


@pytest.mark.parametrize(
    ("source", "command", "code", "advice"),
    [
        ("import flash_attention_9", "python train.py", "unverified", "Install it"),
        ("try: import flash_attention_9\nfinally: exit(1)", "python train.py", "unverified", "Install it"),
        ("open('data/train.bin')", "python train.py", "unverified", "small local copy"),
        (
            "def download(): raise RuntimeError\ndownload()",
            "python train.py",
            "unverified",
            "small local copy",
        ),
        ("", "true && no-such-program", "unverified", "Install it"),
        ("1 / 0", "true && python train.py", "raised", "Mend the line"),
    ],
)
def test_only_the_users_own_fault_is_theirs_to_mend(play, source, command, code, advice):
    (finding,) = play(source, command).findings
    assert (finding.code, advice in finding.fix) == (code, True), finding


def test_a_script_that_cannot_start_fails_once_and_its_output_is_kept(run, pytester):
    pytester.makepyfile(train="print('so far so good')\nimport flash_attention_9", test_own="import absent")
    done = run("--ckpt-script=python train.py", "--ckpt-resume=auto", "--ckpt-scenario=roundtrip,resume")
    assert [result["outcome"] for result in done.results] == ["failed", "skipped"]
    assert "so far so good" in Path(done.results[0]["notes"][-1].split()[-1]).read_text()


@pytest.mark.slow
def test_a_slow_test_tells_its_failure_before_the_next_begins(run, pytester):
    pytester.makepyfile(train="import time\ntime.sleep(9)\n1 / 0")
    done = run("--ckpt-script=python train.py")
    done.stdout.fnmatch_lines(["ckpt: train.py, roundtrip failed: raised: ZeroDivisionError*", "*FAILURES*"])


def test_a_thread_that_only_logs_is_not_waited_for(play):
    logs = "def log():\n    while True:\n        open('load.csv', 'a').write('1')\n        time.sleep(0.2)\n"
    starts = "threading.Thread(target=log, daemon=True).start()\nfit(sys.argv[1])"
    result = play(f"{FIT}import threading, time\n{logs}{starts}", timeout=60)
    assert result.outcome == "passed", describe(result)


@pytest.mark.slow
def test_nor_is_one_that_spins_to_see_the_peak_of_memory(play):
    spins = "def watch():\n    while True:\n        psutil.Process().as_dict(['memory_info'])\n"
    starts = "threading.Thread(target=watch, daemon=True).start()\nfit(sys.argv[1])"
    result = play(f"{FIT}import psutil, threading\n{spins}{starts}", timeout=50)
    assert result.outcome == "passed", describe(result)


def test_a_thread_that_draws_pictures_is_no_save(play):
    draws = "threading.Thread(target=Path(f'{step}.png').write_bytes, args=[bytes(999)], daemon=True).start()"
    edits = {"        optimizer.step()": f"        optimizer.step(), {draws}"}
    result = play(f"{FIT}import threading\nfrom pathlib import Path\nfit(sys.argv[1])", edits=edits)
    assert result.outcome == "passed", describe(result)


@pytest.mark.slow
def test_passes_that_never_come_to_a_step_are_not_taken_for_a_slow_start(play):
    edits = {"        optimizer.step()": "        step > 2 and __import__('time').sleep(99)"}
    (finding,) = play(f"{FIT}fit(sys.argv[1])", edits=edits, timeout=15).findings
    assert (finding.code, "It had made 3 backward passes" in finding.cause) == ("unverified", True)


@pytest.mark.slow
def test_a_first_pass_that_outlasts_the_timeout_is_not_taken_for_slow_data(play):
    source = "import time, torch\ntorch.nn.Linear(2, 2)(torch.ones(2))\ntime.sleep(99)"
    (finding,) = play(source, timeout=15).findings
    assert (finding.code, "It had begun its first step" in finding.cause) == ("unverified", True)


def test_a_script_ends_as_python_ends_it(play):
    source = """
import multiprocessing, sys, torch, weakref
manager = multiprocessing.Manager()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
batches = iter(torch.utils.data.DataLoader(torch.ones(9, 1), num_workers=2, persistent_workers=True))
model(next(batches)).backward()
optimizer.step()
weakref.finalize(model, torch.save, model.state_dict(), sys.argv[1] + "/model.pt")
"""
    passed(play(source, timeout=30))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "found"),
    [("save()", []), ("threading.Thread(target=save).start(), time.sleep(1)", ["crashed"])],
)
def test_an_exit_at_once_is_clean_unless_it_may_cut_off_a_save(play, save, found):
    source = f"""
import os, sys, threading, time, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(1)).backward()
optimizer.step()
save = lambda: torch.save(model.state_dict(), sys.argv[1] + "/model.pt")
{save}
os._exit(0)
"""
    assert codes(play(source)) == found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("python -m torch.distributed.launch --nproc_per_node=1 train.py", "knows only --local_rank"),
        ("python train.py --fast", "refused its arguments"),
    ],
)
def test_arguments_that_are_refused_are_no_fault_of_a_line(play, command, cause):
    source = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--local_rank')\np.parse_args()"
    (found,) = play(source, command).findings
    assert cause in found.cause


@pytest.mark.slow
def test_every_rank_may_fill_the_hubs_cache_in_the_project(play):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": 2}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        fetches = f"""
import huggingface_hub
huggingface_hub.constants.HF_HUB_OFFLINE = False
huggingface_hub.hf_hub_download("a/b", "x", cache_dir="cache", endpoint="http://127.0.0.1:{hub.server_port}")
fit(*"""
        result = play(LAUNCHED, "torchrun --nproc_per_node 2 train.py {out}", edits={"\nfit(*": fetches})
        hub.shutdown()
    assert result.outcome == "passed", describe(result)


@pytest.mark.parametrize(
    ("lists", "found"),
    [
        ("glob.glob(sys.argv[1] + '/ckpt*.pt')", []),
        ("[*pathlib.Path(sys.argv[1]).glob('*.pt')]", []),
        ("glob.glob(sys.argv[1] + '/*.yaml')", ["race"]),
    ],
)
@pytest.mark.slow
def test_a_glob_races_only_with_what_it_can_match(play, lists, found):
    begins = f"""
import glob, pathlib
if os.environ["RANK"] == "0":
    pathlib.Path(sys.argv[1], "config.yaml").write_text("lr: 0.1")
{lists}
fit(*"""
    result = play(LAUNCHED, "torchrun --nproc_per_node 2 train.py {out}", edits={"\nfit(*": begins})
    assert codes(result) == found, describe(result)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "command", ["bash -c 'PYTHONPATH=own python train.py {out}'", "PYTHONPATH=own python train.py {out}"]
)
def test_the_commands_own_modules_come_before_those_that_are_imported_already(play, project, command):
    (project / "own").mkdir()
    (project / "own" / "yaml.py").write_text("IS_OWN = True")
    (project / "own" / "sitecustomize.py").write_text("import builtins\nbuiltins.has_started = True")
    (project / "statistics.py").write_text("IS_OWN = True")
    checks = "import statistics, yaml\nassert statistics.IS_OWN and yaml.IS_OWN and has_started\n"
    result = play(FIT + checks + "fit(sys.argv[1])", command)
    assert result.outcome == "passed", describe(result)


@pytest.mark.slow
def test_a_copy_of_transformers_is_not_passed_over_in_silence(play, project):
    (project / "transformers.py").touch()
    result = play(FIT + "fit(sys.argv[1])", "python train.py {out}")
    assert codes(result) == ["unverified"]
    assert "has its own transformers" in describe(result)
