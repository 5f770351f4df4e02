"""Stand in for `sbatch` and `srun`: `python slurm.py PROGRAM ARGUMENTS...`. A job runs here and at once."""

import argparse
import os
import re
import shlex
import sys
from typing import NoReturn

PROGRAMS = ("sbatch", "srun")
TASKS = "PYTEST_CKPT_TASKS"
"""A variable by which `srun` says how many tasks it would have started, and on how many nodes."""

_JOB = 1234567  # A job may take its port from the last digits.
# The options that take no value. Any other does, unless it is written with `=`.
_FLAGS = re.compile(
    r"-[hHlOQsuvWXZkKE]+|--(exclusive|overlap|exact|label|unbuffered|verbose|quiet|pty|requeue|no-\w[\w-]*|hold"
    r"|parsable|overcommit|oversubscribe|kill-on-bad-exit|preserve-env|contiguous|spread-job|get-user-env"
    r"|disable-status|test-only|container-(writable|remap-root|mount-home))"
)


def main(program: str, words: list[str]) -> None:
    if program == "sbatch" and "SLURM_JOB_ID" not in os.environ:  # A job that submits its successor does not.
        _sbatch(words)
    elif program == "srun":
        options, command = _split(words)
        os.environ.update(_variables(options))
        if int(os.environ["SLURM_NTASKS"]) > 1:
            os.environ[TASKS] = f"{os.environ['SLURM_NTASKS']} {os.environ['SLURM_NNODES']}"
        _become(command)


def _sbatch(words: list[str]) -> NoReturn:
    options, command = _split(words)
    if wrapped := _parse(options).wrap:
        command, lines = ["sh", "-c", wrapped], []
    else:
        with open(command[0], encoding="utf-8") as file:
            lines = file.read().splitlines()
        command = [*(lines[0][2:].split() if lines[0].startswith("#!") else ["sh"]), *command]
    directives = [shlex.split(line[7:], comments=True) for line in lines if line.startswith("#SBATCH")]
    options = [*(word for directive in directives for word in directive), *options]
    os.environ.update(_variables(options))
    if gpus := os.environ.get("SLURM_JOB_GPUS"):
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", gpus)
    os.chdir(_parse(options).chdir or ".")
    _become(command)


def _become(command: list[str]) -> NoReturn:
    try:
        os.execvp(command[0], command)
    except (OSError, IndexError) as error:
        sys.exit(f"cannot run {shlex.join(command)!r}: {error}")


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """The options, and the command that follows them."""
    index = 0
    while index < len(words) and (word := words[index]).startswith("-"):
        has_its_value = "=" in word or (len(word) > 2 and word[1] != "-")
        index += 1 if has_its_value or word == "--" or _FLAGS.fullmatch(word) else 2
    return [word for word in words[:index] if word != "--"], words[index:]


def _parse(options: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in (
        "--nodes -N",
        "--ntasks -n",
        "--ntasks-per-node --tasks-per-node",
        "--cpus-per-task -c",
        "--gpus-per-node --gres",
        "--gpus-per-task",
        "--gpus -G",
        "--partition -p",
        "--job-name -J",
        "--array -a",
        "--chdir -D",
        "--wrap",
    ):
        parser.add_argument(*names.split())
    return parser.parse_known_args(options)[0]


def _variables(options: list[str]) -> dict[str, str]:
    """What Slurm sets for the first task. A step inherits what its options leave open from its job."""
    given, job = _parse(options), os.environ
    nodes = int((given.nodes or job.get("SLURM_NNODES", "1")).partition("-")[0])
    per_node = given.ntasks_per_node or job.get("SLURM_NTASKS_PER_NODE")
    tasks = int(given.ntasks or (nodes * int(per_node) if per_node else job.get("SLURM_NTASKS", nodes)))
    on_a_node = -(-tasks // nodes)
    gpus = (
        _count(given.gpus_per_node)
        or _count(given.gpus_per_task) * on_a_node
        or -(-_count(given.gpus) // nodes)
    )
    variables = {
        **dict.fromkeys(("JOB_ID", "JOBID"), _JOB),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), min(nodes, tasks)),
        **dict.fromkeys(("NTASKS", "NPROCS"), tasks),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID"), 0),
        **dict.fromkeys(("NODELIST", "JOB_NODELIST", "STEP_NODELIST", "SUBMIT_HOST"), "localhost"),
        "LAUNCH_NODE_IPADDR": "127.0.0.1",
        "SUBMIT_DIR": job.get("SLURM_SUBMIT_DIR", os.getcwd()),
        "JOB_NAME": given.job_name or job.get("SLURM_JOB_NAME", "job"),
        "NTASKS_PER_NODE": per_node,
        "CPUS_PER_TASK": given.cpus_per_task,
        **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), gpus or None),
        "GPUS_PER_TASK": _count(given.gpus_per_task) or None,
        "JOB_GPUS": ",".join(map(str, range(gpus))) or None,
        "TASKS_PER_NODE": on_a_node,
        "CPUS_ON_NODE": os.cpu_count(),
        "JOB_PARTITION": given.partition,
        "ARRAY_JOB_ID": given.array and _JOB,
        "ARRAY_TASK_COUNT": given.array and _count_tasks(given.array),
        "ARRAY_TASK_ID": given.array and re.split(r"\D", given.array)[0],
    }
    named = {f"SLURM_{name}": str(value) for name, value in variables.items() if value is not None}
    return named | {"SLURMD_NODENAME": "localhost"}


def _count_tasks(array: str) -> int:
    """Of `1-5,8%2`, that is 6."""
    ranges = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", array.partition("%")[0])
    return sum(len(range(int(first), int(last or first) + 1, int(step or 1))) for first, last, step in ranges)


def _count(gpus: str | None) -> int:
    """Of `gpu:a100:4,tmp:10G`, that is 4. Of `gpu:a100` it is 1."""
    items = [item for item in (gpus or "").split(",") if item]
    last = next((item for item in items if item.startswith("gpu")), "".join(items[:1])).rpartition(":")[2]
    return int(last) if last.isdigit() else int(bool(last))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
