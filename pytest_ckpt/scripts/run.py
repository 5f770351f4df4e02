"""One rank of a script: make it small and harmless, watch it, and run it as `__main__`."""

import os
import pickle
import runpy
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from pytest_ckpt.compat.allocator import reuse_freed_memory
from pytest_ckpt.compat.cuda import deterministic_kernels
from pytest_ckpt.compat.torch_distributed import receive_paths_as_own
from pytest_ckpt.core.job import Placement, slurm_environment, torchrun_environment
from pytest_ckpt.core.script import Command, Starter, TargetKind
from pytest_ckpt.scripts.budget import Budget
from pytest_ckpt.scripts.children import attach_children, is_for_attaching, list_pretend_gpus
from pytest_ckpt.scripts.gpu import pretend_gpus
from pytest_ckpt.scripts.groups import adapt_groups
from pytest_ckpt.scripts.guard import confine, guarding_python
from pytest_ckpt.scripts.imports import keep_bytecode
from pytest_ckpt.scripts.lightning import LaterRanks, adapt_lightning
from pytest_ckpt.scripts.loaders import limit_workers
from pytest_ckpt.scripts.loops import compiled
from pytest_ckpt.scripts.nudging import nudge_gradients
from pytest_ckpt.scripts.pace import Meter, Pace
from pytest_ckpt.scripts.sampling import Sampling
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.shadowing import forget_what_is_shadowed, start_as_python_would
from pytest_ckpt.scripts.shells import keep_bash_to, run_program
from pytest_ckpt.scripts.spawning import Spawner
from pytest_ckpt.scripts.spec import Purpose, RunSpec
from pytest_ckpt.scripts.tiny import shrink_pretrained
from pytest_ckpt.scripts.tiny_diffusers import shrink_diffusers
from pytest_ckpt.scripts.watcher import Watcher, is_saving
from pytest_ckpt.topologies.environment import prepare_process
from pytest_ckpt.topologies.nodes import node_names
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.workers.rank import Rank


def run_script(spec: RunSpec, attaching: Path | None, rank: Rank) -> None:
    """`attaching` is the folder by which the processes that a lone one starts reach the conductor."""
    placement = rank.placement
    spec = _on_its_node(_with_its_own_words(spec, rank.index), rank)
    sandbox, command = spec.sandbox, spec.command
    if placement.backend:  # The script starts a group of its own.
        rank.barrier()
        torch.distributed.destroy_process_group()
    watcher = Watcher(spec, rank)
    seen = _as_seen(placement, command, watcher.note)
    gpus = _count_gpus(seen, command)
    _set_environment(command, seen, rank.index)
    own_folders = [] if command.kind is TargetKind.PROGRAM else _own_folders(command, sandbox)
    forget_what_is_shadowed(own_folders)
    prepare_process(placement, sandbox.temporary, pretends=gpus > 0, note=watcher.note)
    adapt_lightning(rank, command, seen)
    if placement.nodes > 1:
        receive_paths_as_own(sandbox.node, node_names(placement.nodes))
    if command.input:
        os.dup2(os.open(command.input, os.O_RDONLY | os.O_NONBLOCK), 0)  # A pipe may have no writer left.
        os.set_blocking(0, True)
    confine(sandbox)
    os.chdir(_in_view(command.folder or ".", sandbox))
    if gpus and placement.device == "cpu":
        programs = (attaching / "bin") if attaching else Path(tempfile.mkdtemp())
        list_pretend_gpus(programs, command, gpus, sandbox.folder)
    if attaching:
        if command.kind is TargetKind.PROGRAM:
            keep_bash_to(sandbox, attaching)
        attach_children(attaching, command)
        Spawner(attaching, command, rank).install()
    rank.until_exit.enter_context(guarding_python(sandbox, watcher.upload))
    if command.kind is TargetKind.PROGRAM:
        rank.stage("load" if spec.role is Purpose.RESTART else "script")
        assert attaching
        return run_program(command.target, command.arguments, attaching)
    keep_bytecode(bytecode := sandbox.records / "bytecode")
    later_ranks = LaterRanks(rank, command, sandbox.temporary / "later-ranks.json")
    adapt_groups(rank, sandbox.meetings, later_ranks.start, is_ordered_by_us=bool(command.each))
    if not spec.real_weights:
        reuse_freed_memory()
        shrink_pretrained(sandbox, spec.kept, watcher.note, rank.emit)
        shrink_diffusers(sandbox, watcher.note, rank.emit)
    if placement.device == "cpu":
        watcher.lighten()
        pretend_gpus(gpus, rank, watcher.note)
        Sampling(watcher.note).install()
    else:
        rank.until_exit.enter_context(deterministic_kernels())
    torch.compiler.set_stance("force_eager")  # The wrapper stays, with the prefix that it gives each name.
    limit_workers(watcher.note, rank.emit, forks=placement.device == "cpu")
    if spec.nudges:
        nudge_gradients(watcher.note)
    _keep_to_the_budget(spec, rank, bytecode, watcher)
    watcher.install()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has its background jobs ignore it.
    rank.stage("load" if spec.role is Purpose.RESTART else "script")
    cause = None
    try:
        _run_python(command, sandbox, rank.index, later_ranks.wait(), own_folders)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            cause = _behind_an_exit(error)
    if cause is not None:  # In the handler it would seem to follow from the exit that it has caused.
        if is_saving(traceback.walk_tb(cause.__traceback__)):
            watcher.blame_the_save()
        raise cause
    later_ranks.start()
    return None


def _behind_an_exit(error: BaseException) -> BaseException:
    """Hydra, among others, catches every exception and exits with a bare status."""
    if isinstance(error, SystemExit) and error.code == 1 and isinstance(error.__context__, Exception):
        return error.__context__
    return error


def _with_its_own_words(spec: RunSpec, index: int) -> RunSpec:
    own = spec.command.each[index] if spec.command.each else spec.command
    command = replace(spec.command, arguments=own.arguments, environ=own.environ, folder=own.folder)
    return replace(spec, command=command)


def _on_its_node(spec: RunSpec, rank: Rank) -> RunSpec:
    """Where nodes share no disk, the command's paths are those of the first."""
    placement, command, first = rank.placement, spec.command, spec.sandbox.node
    if placement.nodes == 1:
        return spec
    own = node_names(placement.nodes)[placement.node_of(rank.index)]
    command = replace(
        command,
        target=command.target.replace(first, own),
        arguments=[word.replace(first, own) for word in command.arguments],
        environ={name: value.replace(first, own) for name, value in command.environ.items()},
        folder=command.folder.replace(first, own),
    )
    return replace(spec, command=command, sandbox=replace(spec.sandbox, node=own))


def _as_seen(placement: Placement, command: Command, note: Callable[[str], None]) -> Placement:
    """The placement that the script is told of, whose nodes may share a disk."""
    ranks = placement.world_size
    if command.asked and command.asked != ranks:
        note(f"{ranks} ranks stood for the launcher's {command.asked} (see --ckpt-world-size)")
    if command.nodes > 1 == placement.nodes and placement.device == "cpu" and ranks % 2 == 0:
        note("the ranks ran on two nodes that share a disk (see --ckpt-nodes)")
        return replace(placement, nodes=2)
    return placement


def _count_gpus(seen: Placement, command: Command) -> int:
    """How many GPUs this process sees, if they are pretended. A shell may count them for its launcher."""
    sees_all = command.sees_every_gpu or command.kind is TargetKind.PROGRAM
    count = command.most_ranks if sees_all and not seen.backend else seen.ranks_per_node
    return count if command.visible_gpus is None else min(count, command.visible_gpus)


def _set_environment(command: Command, seen: Placement, index: int) -> None:
    told = torchrun_environment(seen, index, port=29500)
    if command.starter.is_the_script:
        for name in told:
            os.environ.pop(name, None)
    # Some libraries write elsewhere, or skip work, if they find themselves under pytest.
    for name in ("PYTEST_CURRENT_TEST", "PYTEST_VERSION", "PYTEST_DISABLE_PLUGIN_AUTOLOAD", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    sys.modules.pop("pytest", None)
    ignored = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
    os.environ.update({name: value for name, value in command.environ.items() if name not in ignored})
    if command.ranks is None or command.starter.is_the_script:
        return
    os.environ.update(told)
    if command.starter is Starter.SRUN:
        # `RANK` stays, since a shell may have copied it from Slurm's variables for one task only.
        os.environ.update(slurm_environment(seen, index))
        del os.environ["TORCHELASTIC_RUN_ID"]
    if "CROSS_RANK" in command.environ:  # DeepSpeed's launcher has names of its own.
        names = {
            "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
            "CROSS_RANK": "GROUP_RANK",
            "CROSS_SIZE": "GROUP_WORLD_SIZE",
        }
        os.environ.update({name: told[same] for name, same in names.items()})


def _keep_to_the_budget(spec: RunSpec, rank: Rank, bytecode: Path, watcher: Watcher) -> None:
    file = spec.sandbox.records / "pace.json"
    is_measuring = spec.budget is None and spec.role is Purpose.REFERENCE and rank.index == 0
    Meter(file if is_measuring else None, rank.emit).install()
    if spec.budget:
        # The datasets have to be cut alike when a restart has another number of ranks.
        ranks = spec.command.most_ranks if rank.placement.backend else 1
        budget = Budget(spec.budget, ranks, Pace.read(file), rank.emit, spec.ends_loops)
        budget.install(bytecode, spec.cuts, watcher.await_the_end, bool(spec.insists), watcher.could_insist)


def _in_view(path: str, sandbox: Sandbox) -> str:
    """A path that counts from the project, as it is in the sandbox."""
    real = sandbox.project / os.path.normpath(path.replace("~", str(sandbox.real_home), path.startswith("~")))
    is_of_project = real.is_relative_to(sandbox.project) and not is_library_file(f"{real}/")
    return os.path.normpath(sandbox.work / real.relative_to(sandbox.project) if is_of_project else real)


def _from_its_folder(path: str, command: Command, sandbox: Sandbox) -> str:
    return _in_view(path if path.startswith("~") else os.path.join(command.folder, path), sandbox)


def _own_folders(command: Command, sandbox: Sandbox) -> list[str]:
    """Where the script's imports look first: in its own folder, and then on the command's `PYTHONPATH`."""
    first = os.path.dirname(command.target) if command.kind is TargetKind.FILE else ""
    given = filter(None, command.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = (_from_its_folder(path, command, sandbox) for path in (first or ".", *given))
    return [folder for folder in folders if not is_for_attaching(folder)]


def _run_python(
    command: Command, sandbox: Sandbox, index: int, more_arguments: Sequence[str], own_folders: list[str]
) -> None:
    words = [os.path.expanduser(word) for word in (*command.arguments, *more_arguments)]
    if command.rank_argument:
        words.insert(0, f"{command.rank_argument}={os.environ['LOCAL_RANK']}")

    in_view = partial(_from_its_folder, command=command, sandbox=sandbox)
    # pytest has put the project's own folders on the path, where modules would see the real `__file__`.
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = dict.fromkeys([*own_folders, *map(in_view, [*given, *sys.path])])
    start_as_python_would(own_folders)
    sys.argv = ["-c" if command.kind is TargetKind.CODE else command.target, *words]
    # A rank of `mp.spawn` imports the script under another name, so that it does not spawn again.
    name = "__mp_main__" if command.calls else "__main__"
    # Unlike runpy's, this module is still `__main__` when a save in the background pickles its classes.
    main = sys.modules["__main__"] = sys.modules[name] = ModuleType(name)
    if command.kind is TargetKind.MODULE:
        vars(main).update(runpy.run_module(command.target, run_name=name, alter_sys=True))
    elif command.kind is TargetKind.CODE:
        exec(command.target, vars(main))
    else:
        main.__file__ = in_view(command.target)
        exec(compiled(Path(main.__file__).read_bytes(), main.__file__), vars(main))
    if command.calls:
        pickle.loads(Path(command.calls[index]).read_bytes())()
