"""Have a lone process hand the Python processes and the ranks that it would start to the conductor."""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, replace
from multiprocessing import context, reduction, resource_sharer
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.script import Command, Starter, TargetKind
from pytest_ckpt.scripts.launchers import of_accelerate, of_torchrun
from pytest_ckpt.scripts.outside import sitecustomize, slurm
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.workers.rank import Rank

_PLAYED = "Its ranks are forked from the warm server and watched."
_SPAWN = patch("torch.multiprocessing.spawn:start_processes", _PLAYED)
_START_PROCESSES = patch("torch.multiprocessing:start_processes", _PLAYED)
_TORCHRUN = patch("torch.distributed.run:run", _PLAYED)
_ACCELERATE = patch("accelerate.commands.launch:launch_command", _PLAYED)

_PYTHONS = ("python", "python3", f"python3.{sys.version_info.minor}")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
# The command runs in pytest's environment, whichever other it asks for.
_ENVIRONMENT_MANAGERS = ("conda", "mamba", "micromamba", "module", "ml")


class NoProgram(OSError):
    """A shell has ended because it did not find a program."""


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
        **dict.fromkeys(_ENVIRONMENT_MANAGERS, '[ "$1" != run ] || { echo "leave out $0 run" >&2; exit 2; }'),
    }
    _write_programs(folder / "bin", programs)


def attach_children(folder: Path, command: Command, rank: Rank, gpus: int) -> None:
    """For the rest of this process, which has to be in its sandbox by now."""
    if command.kind is TargetKind.PROGRAM:
        run = shlex.join([sys.executable, "-I", "-S", slurm.__file__])
        _write_programs(folder / "bin", {name: f'exec {run} {name} "$@"' for name in slurm.PROGRAMS})
    if not shutil.which("nvidia-smi") and gpus:
        names = "".join(f"GPU {index}: pretend GPU\\n" for index in range(gpus))
        _write_programs(folder / "bin", {"nvidia-smi": f"printf '{names}'"})
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    _put_first("PATH", folder / "bin")
    _put_first("PYTHONPATH", folder)
    os.environ[sitecustomize.FOLDER] = str(folder)
    usual = {name: value for name, value in os.environ.items() if name not in command.environ}
    (folder / "environ.json").write_text(json.dumps(usual), encoding="utf-8")

    def spawn(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _spawn(folder, command, rank, *args, **kwargs)

    _SPAWN.around(spawn)
    _START_PROCESSES.around(spawn)
    _TORCHRUN.around(lambda _, args: _play(of_torchrun(args, command.most_ranks)))
    _ACCELERATE.around(lambda _, args: _play(of_accelerate(args, command.most_ranks)))


def _write_programs(folder: Path, programs: dict[str, str]) -> None:
    for name, line in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n", encoding="utf-8")
        (folder / name).chmod(0o755)


def _put_first(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _play(command: Command) -> None:
    with own_work():
        status = sitecustomize.ask(command=json.loads(json.dumps(asdict(command), default=str)))
    if status is None:
        raise SystemExit("pytest-ckpt cannot watch ranks that a process starts after it has trained itself")
    if status:
        raise subprocess.CalledProcessError(status, command.target)


def _spawn(
    folder: Path,
    parent: Command,
    rank: Rank,
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    nprocs: int = 1,
    join: bool = True,
    *_: Any,
    **__: Any,
) -> Any:
    """Takes the place of `torch.multiprocessing.start_processes`, whose names its parameters have."""
    if nprocs == 1 < parent.most_ranks and not parent.sees_every_gpu:  # It may have counted the GPUs.
        rank.emit(StartOver(replace(parent, sees_every_gpu=True)))
        rank.stop_early()
    calls = [folder / f"call-{index}" for index in range(nprocs)]
    for call in calls:
        pickled = _pickled_for_a_child((fn, args))
        with own_work():
            call.write_bytes(pickled)
    ranks = replace(
        parent,
        target=parent.target if parent.is_module else sys.modules["__main__"].__file__ or parent.target,
        arguments=sys.argv[1:],
        ranks=nprocs,
        asked=nprocs,
        starter=Starter.SPAWN,
        calls=list(map(str, calls)),
        environ={"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if join:
        return _play(ranks)
    playing = ThreadPoolExecutor(1).submit(_play, ranks)
    return SimpleNamespace(
        join=lambda timeout=None, **_: bool(wait([playing], timeout).done) and not playing.result(), pids=list
    )


def _pickled_for_a_child(value: object) -> bytes:
    """Queues and locks let themselves be pickled only while a process is being started."""
    starting = SimpleNamespace(DupFd=resource_sharer.DupFd, duplicate_for_child=lambda descriptor: descriptor)
    context.set_spawning_popen(cast(Any, starting))
    try:
        reduction.dump(value, file := io.BytesIO())
    finally:
        context.set_spawning_popen(None)
    return file.getvalue()
