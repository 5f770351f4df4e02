"""Read a command with its launcher's own parser. A new launcher is one row of `LAUNCHERS`."""

import argparse
import contextlib
import importlib.machinery
import importlib.util
import io
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.script import FORMS, Command, Script

Launcher = Callable[[list[str], int], Command]
"""From the words after the launcher's name, and the most ranks that may be started."""

_MESH = ("dp_replicate", "dp_shard", "tp", "cp", "sp")


def read_command(script: Script, folders: Sequence[Path], most_ranks: int) -> Command:
    """What the script's launcher would start, from the first of `folders` that has its files."""
    errors = []
    for folder in folders:
        try:
            with contextlib.chdir(folder), mock.patch.dict(os.environ, script.environ):
                command = _launch(script.words, most_ranks)
                _require_target(command)
            return replace(command, environ=script.environ | dict(command.environ))
        except BadInput as error:
            errors.append(error)
    raise BadInput(f"script {script.name!r}: {errors[0]}")


def _launch(words: list[str], most: int) -> Command:
    program = re.sub(r"^python[\d.]*$", "python", Path(words[0]).name)
    for name, arguments in ((" ".join([program, *words[1:2]]), words[2:]), (program, words[1:])):
        if name in LAUNCHERS:
            with _as_bad_input(name):
                return LAUNCHERS[name](arguments, most)
    raise BadInput(f"unknown launcher {words[0]!r}. Write {FORMS}")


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
    if not command.is_module:
        if not Path(command.target).expanduser().is_file():
            raise BadInput(f"there is no script {command.target} in {command.project}. Write {FORMS}")
        return
    # Folder by folder, since importing a package would run the user's code outside the sandbox.
    path: Sequence[str] | None = [".", *os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    for depth, name in enumerate(command.target.split(".")):
        spec = importlib.machinery.PathFinder.find_spec(name, [os.path.abspath(each) for each in path or ()])
        if (spec := spec or (None if depth or not name else importlib.util.find_spec(name))) is None:
            raise BadInput(f"there is no module {command.target} in {command.project}. Write {FORMS}")
        path = list(spec.submodule_search_locations or ())


def _python(words: list[str], most: int) -> Command:
    while words and words[0].startswith("-") and not words[0].startswith(("-m", "-c")):
        words = words[2 if words[0] in ("-W", "-X") else 1 :]
    if words and words[0].startswith("-m") and words[0] != "-m":
        words = ["-m", words[0][2:], *words[1:]]
    if not words or words == ["-m"] or words[0].startswith("-c"):
        raise BadInput(f"python needs a file or a module to run. Write {FORMS}")
    if words[0] != "-m":
        return Command(Path.cwd(), words[0], words[1:])
    if words[1] in _MODULES:
        return _MODULES[words[1]](words[2:], most)
    return Command(Path.cwd(), words[1], words[2:], is_module=True)


def _ranks(
    options: argparse.Namespace, target: str, arguments: list[str], asked: int | None, most: int
) -> Command:
    """`asked` is None where the launcher would start a rank for each GPU."""
    if options.no_python:
        raise BadInput(f"a program that is not Python cannot be watched. Write {FORMS}")
    if asked is not None and asked < 1:
        raise BadInput(f"the launcher is told to start {asked} processes")
    return Command(Path.cwd(), target, arguments, bool(options.module), min(asked or most, most), asked)


def _torchrun(words: list[str], most: int) -> Command:
    from torch.distributed.run import parse_args

    return _elastic(parse_args(words), most)


def _torch_launch(words: list[str], most: int) -> Command:
    from torch.distributed.launch import parse_args

    options = parse_args(words)
    return replace(_elastic(options, most), rank_argument="" if options.use_env else "--local-rank")


def _elastic(options: argparse.Namespace, most: int) -> Command:
    from torch.distributed.run import parse_min_max_nnodes

    each = options.nproc_per_node
    is_counted = each not in ("auto", "cpu", "gpu", "xpu")
    asked = int(each) * parse_min_max_nnodes(options.nnodes)[1] if is_counted else None
    return _ranks(options, options.training_script, options.training_script_args, asked, most)


def _deepspeed(words: list[str], most: int) -> Command:
    if importlib.util.find_spec("deepspeed") is None:
        raise BadInput("the deepspeed launcher is not installed: pip install deepspeed")
    from deepspeed.launcher.runner import parse_args

    options = parse_args(words)
    slots = [host.partition(":")[2] for host in options.include.split("@")]
    asked = sum(len(each.split(",")) for each in slots) if all(slots) else None
    if options.num_gpus > 0:
        asked = options.num_gpus * max(options.num_nodes, 1)
    command = _ranks(options, options.user_script, options.user_args, asked, most)
    environ = {"LOCAL_SIZE": str(command.ranks), "CROSS_RANK": "0", "CROSS_SIZE": "1"}
    return replace(command, environ=environ, rank_argument="" if options.no_local_rank else "--local_rank")


def _accelerate(words: list[str], most: int) -> Command:
    from accelerate.commands import launch
    from accelerate.utils import launch as prepare

    with mock.patch.object(sys, "argv", ["accelerate", *words]):  # It looks there for what was given.
        options = launch.launch_command_parser().parse_args(words)
    if options.config_file and not Path(options.config_file).is_file():
        raise BadInput(f"there is no launcher file {options.config_file} in {Path.cwd()}. Write {FORMS}")
    is_counted = options.num_processes is not None or options.cpu
    options, file, is_precision_from_file = launch._validate_launch_command(options)
    if options.tpu or options.use_megatron_lm:
        raise BadInput("launches on TPUs and with Megatron-LM are not supported")
    asked = options.num_processes if is_counted or file else None
    command = _ranks(options, options.training_script, options.training_script_args, asked, most)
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


LAUNCHERS: dict[str, Launcher] = {
    "python": _python,
    "torchrun": _torchrun,
    "accelerate launch": _accelerate,
    "accelerate-launch": _accelerate,
    "deepspeed": _deepspeed,
}
_MODULES: dict[str, Launcher] = {
    "torch.distributed.run": _torchrun,
    "torch.distributed.launch": _torch_launch,
    "accelerate.commands.launch": _accelerate,
    "deepspeed.launcher.runner": _deepspeed,
}
