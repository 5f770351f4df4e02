"""Have a lone process hand the Python processes and the ranks that it would start to the conductor."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import asdict, dataclass
from pathlib import Path

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.script import Command, TargetKind
from pytest_ckpt.scripts.launchers import of_accelerate, of_torchrun
from pytest_ckpt.scripts.outside import nvidia_smi, sitecustomize, slurm
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.scripts.shells import environment_managers

_PLAYED = "Its ranks are forked from the warm server and watched."
_TORCHRUN = patch("torch.distributed.run:run", _PLAYED)
_ACCELERATE = patch("accelerate.commands.launch:launch_command", _PLAYED)

_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and that of WSL.
# MiB. A shell may wait for an empty GPU. A script may take all that it is told of, from the host.
_SHELLS_MEMORY, _SCRIPTS_MEMORY = 80 << 10, 1 << 10
_PYTHONS = ("python", "python3", f"python3.{sys.version_info.minor}")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "fabric")


@dataclass(frozen=True)
class StartOver:
    """The process has turned out to start ranks in a way that has to be arranged before it begins."""

    command: Command


def prepare_attaching(folder: Path) -> None:
    """Make the folder that `attach_children` needs."""
    (folder / "bin").mkdir(parents=True)
    shutil.copy(sitecustomize.__file__, folder)
    # A shell file may set `PYTHONPATH` anew, which would drop that file.
    path, executable = shlex.quote(str(folder)), shlex.quote(sys.executable)
    python = f'PYTHONPATH={path}"${{PYTHONPATH:+:$PYTHONPATH}}" exec {executable}'
    installed = [Path(sysconfig.get_path("scripts"), name) for name in _LAUNCHERS]
    programs = {
        **dict.fromkeys(_PYTHONS, f'{python} "$@"'),
        **{file.name: f'{python} {shlex.quote(str(file))} "$@"' for file in installed if file.exists()},
        "stty": "echo 24 80",  # A progress bar asks it for the size of the terminal that we have taken away.
        **environment_managers(folder),
    }
    _write_programs(folder / "bin", programs)


def is_for_attaching(folder: str) -> bool:
    return os.path.isfile(f"{folder}/environ.json") and os.path.isfile(f"{folder}/sitecustomize.py")


def attach_children(folder: Path, command: Command) -> None:
    """For the rest of this process, which has to be in its sandbox by now."""
    if command.kind is TargetKind.PROGRAM:
        run = shlex.join([sys.executable, "-I", "-S", slurm.__file__])
        _write_programs(folder / "bin", {name: f'exec {run} {name} "$@"' for name in slurm.PROGRAMS})
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    _put_first("PATH", folder / "bin")
    _put_first("PYTHONPATH", folder)
    os.environ[sitecustomize.FOLDER] = str(folder)
    given = command.environ.keys() - visibility_in(command)  # Ours may differ, so as to hide real GPUs.
    usual = {name: value for name, value in os.environ.items() if name not in given}
    (folder / "environ.json").write_text(json.dumps(usual), encoding="utf-8")

    _TORCHRUN.around(lambda _, args: have_played(of_torchrun(args, command.most_ranks)))
    _ACCELERATE.around(lambda _, args: have_played(of_accelerate(args, command.most_ranks)))


def list_pretend_gpus(folder: Path, command: Command, count: int, ours: Path) -> None:
    """For the rest of this process, which has `folder` to itself. Real GPUs stay hidden."""
    if not any(map(os.path.exists, _DRIVERS)):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(visibility_in(command))
    # One in `ours` is that of a process above this one, which may see more GPUs.
    if not (found := shutil.which("nvidia-smi")) or Path(found).is_relative_to(ours):
        memory = _SHELLS_MEMORY if command.kind is TargetKind.PROGRAM else _SCRIPTS_MEMORY
        run = shlex.join([sys.executable, "-I", "-S", nvidia_smi.__file__, str(count), str(memory)])
        _write_programs(folder, {"nvidia-smi": f'exec {run} "$@"'})
        _put_first("PATH", folder)


def visibility_in(command: Command) -> dict[str, str]:
    return {name: value for name, value in command.environ.items() if name == "CUDA_VISIBLE_DEVICES"}


def _write_programs(folder: Path, programs: dict[str, str]) -> None:
    for name, line in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n", encoding="utf-8")
        (folder / name).chmod(0o755)


def _put_first(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def have_played(command: Command) -> None:
    """Wait until the conductor has played these ranks, and raise if they have failed."""
    with own_work():
        status = sitecustomize.ask(command=json.loads(json.dumps(asdict(command), default=str)))
    if status is None:
        raise SystemExit("pytest-ckpt cannot watch ranks that a process starts after it has trained itself")
    if status:
        raise subprocess.CalledProcessError(status, command.target)
