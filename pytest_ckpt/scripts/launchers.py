"""Read a command with its launcher's own parser. A new launcher is one row of `LAUNCHERS`."""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import io
import math
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.script import FORMS, Command, Script, TargetKind, count_visible
from pytest_ckpt.scripts.outside import slurm

Launcher = Callable[[list[str], int], Command]
"""From the words after the launcher's name, and the most ranks that may be started."""

_FINDS_ITS_OWN = re.compile(rb"meta_path|__path__|sys\.modules")  # A package may add modules as it is run.
_MESH = ("dp_replicate", "dp_shard", "tp", "cp", "sp")


def read_command(script: Script, folders: Sequence[Path], most_ranks: int) -> Command:
    """What the script's launcher would start, from the first of `folders` that has its files."""
    return _in_the_first(folders, script, lambda: read_words(script.words, most_ranks))


def check_command(script: Script, folders: Sequence[Path]) -> None:
    """Refuse a command whose program or file is not there. This does not import torch."""

    def check() -> Command:
        words = script.words
        if not any(_launcher_of([word, *words[index + 1 :]], _PARSED) for index, word in enumerate(words)):
            return read_words(words, 1)
        command = Command(Path.cwd(), next((word for word in words if word.endswith(".py")), ""), [])
        if command.target and not {"-m", "--module"} & set(words):
            _require_target(command)
        return command

    _in_the_first(folders, script, check)


def read_words(words: Sequence[str], most: int) -> Command:
    """What these words would start from the working folder, in the environment of this process."""
    words = [os.path.expanduser(words[0]), *words[1:]]
    with _as_bad_input(" ".join(words[: 1 + (words[1:2] in (["launch"], ["run"]))])):
        launcher = _launcher_of(words, LAUNCHERS)
        command = launcher(most) if launcher else _program(words, most)
    _require_target(command)
    return command


def _in_the_first(folders: Sequence[Path], script: Script, read: Callable[[], Command]) -> Command:
    errors = []
    for folder in folders:
        try:
            with contextlib.chdir(folder), mock.patch.dict(os.environ, script.environ):
                command = read()
            return replace(command, environ=script.environ | dict(command.environ))
        except BadInput as error:
            errors.append(error)
    raise BadInput(f"script {script.name!r}: {errors[0]}")


def _launcher_of(words: list[str], launchers: Mapping[str, Launcher]) -> Callable[[int], Command] | None:
    program = re.sub(r"^python[\d.]*$", "python", Path(words[0]).name)
    for name, arguments in ((" ".join([program, *words[1:2]]), words[2:]), (program, words[1:])):
        if name in launchers:
            return partial(launchers[name], arguments)
    return None


def _program(words: list[str], most: int) -> Command:
    """A console command is a Python file like any other. The rest is left to a shell."""
    path = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    file = words[0] if "/" in words[0] else shutil.which(words[0], path=path)
    if file and os.path.isfile(file):
        with open(file, "rb") as text:
            if re.match(rb"#![^\n]*python|#!/bin/sh\n'''exec' [^\n]*python", text.read(1000)):
                return Command(Path.cwd(), file, words[1:])
    elif words[0] not in slurm.PROGRAMS:
        raise BadInput(f"there is no program {words[0]!r}, here or on the PATH. Write {FORMS}")
    files = [os.path.expanduser(word) for word in words[1:2] if not word.startswith("-")]
    if Path(words[0]).name in ("bash", "sh", "zsh", "sbatch") and not all(map(os.path.isfile, files)):
        raise BadInput(f"there is no file {files[0]} in {Path.cwd()}")
    return Command(Path.cwd(), words[0], words[1:], TargetKind.PROGRAM)


def _in_this_environment(words: list[str], most: int) -> Command:
    """For `uv run` and its like, which would otherwise install packages."""
    if not words or words[0].startswith("-"):
        raise BadInput("the command runs in pytest's own environment, so begin it with the program to run")
    return read_words(["python", *words] if words[0].endswith(".py") else words, most)


@contextlib.contextmanager
def _as_bad_input(launcher: str) -> Iterator[None]:
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said):
            yield
    except BadInput:
        raise
    except (SystemExit, Exception) as error:
        reason = said.getvalue().rpartition("error: ")[2] if isinstance(error, SystemExit) else str(error)
        raise BadInput(f"{launcher} refuses its arguments: {reason.strip()}\nWrite {FORMS}") from None


def _require_target(command: Command) -> None:
    if command.kind is TargetKind.FILE and not Path(command.target).expanduser().is_file():
        raise BadInput(f"there is no script {command.target} in {command.project}. Write {FORMS}")
    if not command.is_module:
        return
    # Folder by folder, since importing a package would run the user's code outside the sandbox.
    path: Sequence[str] | None = [".", *os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    for depth, name in enumerate(command.target.split(".")):
        spec = importlib.machinery.PathFinder.find_spec(name, [os.path.abspath(each) for each in path or ()])
        if (spec := spec or (None if depth or not name else importlib.util.find_spec(name))) is None:
            raise BadInput(f"there is no module {command.target} in {command.project}. Write {FORMS}")
        path = list(spec.submodule_search_locations or ())
        if path and spec.origin and _FINDS_ITS_OWN.search(Path(spec.origin).read_bytes()):
            return


def _python(words: list[str], most: int) -> Command:
    while words and words[0].startswith("-") and not words[0].startswith(("-m", "-c")):
        words = words[2 if words[0] in ("-W", "-X") else 1 :]
    if words and words[0].startswith(("-m", "-c")) and len(words[0]) > 2:
        words = [words[0][:2], words[0][2:], *words[1:]]
    if not words or words in (["-m"], ["-c"]):
        raise BadInput(f"python needs a file or a module to run. Write {FORMS}")
    if words[0] == "-c":
        return Command(Path.cwd(), words[1], words[2:], TargetKind.CODE, sees_every_gpu=True)
    if words[0] != "-m":
        is_installed = Path(words[0]).parent.name == "bin" and not words[0].endswith(".py")
        launcher = _launcher_of(words, _PARSED) if is_installed else None
        return launcher(most) if launcher else Command(Path.cwd(), words[0], words[1:])
    if launcher := _launcher_of(words[1:], _MODULES):
        return launcher(most)
    return Command(Path.cwd(), words[1], words[2:], TargetKind.MODULE)


def _ranks(
    options: argparse.Namespace, target: str, arguments: list[str], asked: int | None, nodes: int, most: int
) -> Command:
    """`asked` is None where the launcher would start a rank for each GPU."""
    if asked is None and (visible := count_visible(os.environ)) is not None:
        asked = max(visible, 1) * nodes
    if asked is not None and asked < 1:
        raise BadInput(f"the launcher is told to start {asked} processes")
    command = Command(Path.cwd(), target, arguments, TargetKind.MODULE if options.module else TargetKind.FILE)
    if options.no_python:
        command = read_words([target, *arguments], most)
        if command.kind is TargetKind.PROGRAM or command.ranks:
            raise BadInput(f"a rank that is not Python cannot be watched. Write {FORMS}")
    return replace(command, ranks=min(asked or most, most), asked=asked, nodes=nodes)


def _torchrun(words: list[str], most: int) -> Command:
    from torch.distributed.run import parse_args

    return of_torchrun(parse_args(words), most)


def _torch_launch(words: list[str], most: int) -> Command:
    from torch.distributed.launch import parse_args

    options = parse_args(words)
    return replace(of_torchrun(options, most), rank_argument="" if options.use_env else "--local-rank")


def of_torchrun(options: argparse.Namespace, most: int) -> Command:
    from torch.distributed.run import parse_min_max_nnodes

    per_node, nodes = options.nproc_per_node, parse_min_max_nnodes(str(options.nnodes))[1]
    asked = None if per_node in ("auto", "cpu", "gpu", "xpu") else int(per_node) * nodes
    return _ranks(options, str(options.training_script), options.training_script_args, asked, nodes, most)


def _deepspeed(words: list[str], most: int) -> Command:
    if importlib.util.find_spec("deepspeed") is None:
        raise BadInput("the deepspeed launcher is not installed: pip install deepspeed")
    from deepspeed.launcher.runner import parse_args

    options = parse_args(words)
    slots = [host.partition(":")[2] for host in options.include.split("@")]
    asked = sum(len(slot.split(",")) for slot in slots) if all(slots) else None
    nodes = max(options.num_nodes, len(slots))
    if options.num_gpus > 0:
        asked = options.num_gpus * nodes
    command = _ranks(options, options.user_script, options.user_args, asked, nodes, most)
    environ = {"LOCAL_SIZE": str(command.ranks), "CROSS_RANK": "0", "CROSS_SIZE": "1"}
    return replace(command, environ=environ, rank_argument="" if options.no_local_rank else "--local_rank")


def _fabric(words: list[str], most: int) -> Command:
    """Its count of devices is not handed on, since `adapt_lightning` gives Fabric the ranks at hand."""
    package = "lightning.fabric" if importlib.util.find_spec("lightning") else "lightning_fabric"
    cli = importlib.import_module(f"{package}.cli")
    options = argparse.Namespace(
        **cli._run.make_context("fabric run", words).params, module=False, no_python=False
    )
    devices = "1" if options.devices == "auto" or options.strategy == "dp" else options.devices
    asked = count_devices(devices) * options.num_nodes if devices != "-1" else None
    command = _ranks(options, options.script, list(options.script_args), asked, options.num_nodes, most)
    given = {name: getattr(options, name) for name in ("accelerator", "strategy", "precision")}
    environ = {f"LT_{name.upper()}": value for name, value in given.items() if value}
    return replace(command, environ=environ | {"LT_CLI_USED": "1"})


def count_devices(devices: int | str | Sequence[int]) -> int:
    """As Lightning reads them: a count, or a list of GPUs."""
    if isinstance(devices, str):
        return len(list(filter(None, devices.split(",")))) if "," in devices else int(devices)
    return devices if isinstance(devices, int) else len(devices)


def _accelerate(words: list[str], most: int) -> Command:
    from accelerate.commands import launch

    with mock.patch.object(sys, "argv", ["accelerate", *words]):  # It looks there for what was given.
        options = launch.launch_command_parser().parse_args(words)
    return of_accelerate(options, most)


def of_accelerate(options: argparse.Namespace, most: int) -> Command:
    from accelerate.commands import launch
    from accelerate.utils import launch as prepare

    for name, value in vars(options).items():  # A script's own paths are left for the sandbox's home folder.
        if name.endswith("_file") and isinstance(value, str):
            setattr(options, name, os.path.expanduser(value))
    if options.config_file and not Path(options.config_file).is_file():
        raise BadInput(f"there is no launcher file {options.config_file} in {Path.cwd()}. Write {FORMS}")
    is_counted = options.num_processes is not None or options.cpu
    options, file, is_precision_from_file = launch._validate_launch_command(options)
    if options.tpu or options.use_megatron_lm:
        raise BadInput("launches on TPUs and with Megatron-LM are not supported")
    asked = options.num_processes if is_counted or file else None
    script, nodes = str(options.training_script), int(options.num_machines or 1)
    command = _ranks(options, script, options.training_script_args, asked, nodes, most)
    options.num_processes, options.num_machines, options.machine_rank = command.ranks, 1, 0
    options.gpu_ids, options.mpirun_hostfile, options.enable_cpu_affinity = "all", None, False
    _fit_mesh(options)
    # The ranks meet through a file, so no port is looked at.
    with mock.patch.object(prepare, "is_port_in_use", return_value=False):
        if options.use_deepspeed:
            fields = [*(file.deepspeed_config if file else ()), *["mixed_precision"] * is_precision_from_file]
            options.deepspeed_fields_from_accelerate_config = ",".join(fields)
            environ = prepare.prepare_deepspeed_cmd_env(options)[1]
        elif options.use_fsdp or options.multi_gpu or command.ranks != 1:
            environ = prepare.prepare_multi_gpu_env(options)
        else:
            environ, command = (
                prepare.prepare_simple_launcher_cmd_env(options)[1],
                replace(command, ranks=None),
            )
    changed = {name: value for name, value in environ.items() if os.environ.get(name) != value}
    return replace(command, environ=changed)


def _fit_mesh(options: argparse.Namespace) -> None:
    """Shrink each dimension of Accelerate's mesh to two, and give the other ranks to the data."""
    if not getattr(options, "use_parallelism_config", False):
        return
    sizes = {name: getattr(options, f"parallelism_config_{name}_size", None) or 1 for name in _MESH}
    small = {name: min(size, 2) for name, size in sizes.items()}
    least = math.prod(small.values())
    if options.num_processes % least:
        raise BadInput(f"the launcher's mesh needs at least {least} ranks. Pass --ckpt-world-size={least}")
    small["dp_shard"] *= options.num_processes // least
    vars(options).update({f"parallelism_config_{name}_size": size for name, size in small.items()})


_MODULES: dict[str, Launcher] = {
    "torch.distributed.run": _torchrun,
    "torch.distributed.launch": _torch_launch,
    "accelerate.commands.launch": _accelerate,
    "accelerate.commands.accelerate_cli launch": _accelerate,
    "deepspeed.launcher.runner": _deepspeed,
}
_PARSED: dict[str, Launcher] = _MODULES | {
    "torchrun": _torchrun,
    "accelerate launch": _accelerate,
    "accelerate-launch": _accelerate,
    "deepspeed": _deepspeed,
    "fabric run": _fabric,
}
"""The launchers whose parser imports torch."""
LAUNCHERS: dict[str, Launcher] = _PARSED | {
    "python": _python,
    **dict.fromkeys(("uv run", "poetry run", "pipenv run", "pdm run"), _in_this_environment),
}
