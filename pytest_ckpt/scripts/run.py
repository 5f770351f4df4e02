"""One rank of a script: make it small and harmless, watch it, and run it as `__main__`."""

import os
import runpy
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import torch

from pytest_ckpt.compat import native_writers
from pytest_ckpt.compat.cuda import deterministic_kernels
from pytest_ckpt.compat.node_paths import receive_paths_as_own
from pytest_ckpt.core.placement import torchrun_environment
from pytest_ckpt.core.script import Command, fill_in
from pytest_ckpt.scripts.devices import adapt_cuda_to_cpu
from pytest_ckpt.scripts.groups import adapt_groups, refuse_spawning
from pytest_ckpt.scripts.guard import Guard
from pytest_ckpt.scripts.lightning import adapt_lightning
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.scripts.spec import Role, RunSpec
from pytest_ckpt.scripts.tiny import shrink_pretrained
from pytest_ckpt.scripts.uploads import hold_back_uploads
from pytest_ckpt.scripts.watcher import Watcher, is_saving
from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.topologies.environment import settle_in
from pytest_ckpt.topologies.nodes import node_names
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.workers.rank import Rank


def run_script(spec: RunSpec, rank: Rank) -> None:
    placement = rank.placement
    spec = spec.on_node(placement.node_of(rank.index), placement.nodes)
    sandbox = spec.sandbox
    if placement.backend:  # The script starts a group of its own.
        rank.barrier()
        torch.distributed.destroy_process_group()
    watcher = Watcher(spec, rank)
    values = {"out": sandbox.out}
    os.environ.update(
        {name: fill_in(value, values) for name, value in _environment(spec.command, rank).items()}
    )
    settle_in(placement, sandbox.temporary, note=watcher.note)
    adapt_lightning(rank, watcher.note)
    if placement.nodes > 1:
        receive_paths_as_own(sandbox.node, node_names(placement.nodes))
    guard = Guard(sandbox, watcher.refused)
    guard.enter()
    with own_work():
        hold_back_uploads(
            watcher.upload, watcher.refused, guard.before_command, sandbox.records / f"bin-{rank.index}"
        )
    adapt_groups(rank.index, placement, sandbox.temporary / "group", watcher.note, watcher.refuse_own_ranks)
    if not spec.real_weights:
        shrink_pretrained(sandbox, watcher.note)
    if placement.device == "cpu":
        adapt_cuda_to_cpu(placement.ranks_per_node, watcher.note)
    else:
        rank.until_exit.enter_context(deterministic_kernels())
    torch.compiler.set_stance("force_eager")  # The wrapper stays, with the prefix that it gives each name.
    watcher.install()
    refuse_spawning(rank.emit, watcher.refuse_own_ranks)
    rank.until_exit.enter_context(native_writers.announcing(guard.before_opening))
    seed_everything(1000 * spec.entropy + rank.index)
    rank.stage("load" if spec.role is Role.RESTART else "script")
    try:
        _run_as_main(spec, rank.index, values)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            if is_saving(traceback.walk_tb(error.__traceback__)):
                watcher.blame_the_save()
            raise


def _environment(command: Command, rank: Rank) -> dict[str, str]:
    environ = {
        name: value
        for name, value in command.environ.items()
        if name not in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
    }
    if command.ranks is None:
        return environ
    environ |= torchrun_environment(rank.placement, rank.index, port=29500)
    if "CROSS_RANK" in environ:  # DeepSpeed's launcher has names of its own.
        names = {
            "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
            "CROSS_RANK": "GROUP_RANK",
            "CROSS_SIZE": "GROUP_WORLD_SIZE",
        }
        environ |= {name: environ[same] for name, same in names.items()}
    return environ


def _run_as_main(spec: RunSpec, index: int, values: Mapping[str, object]) -> None:
    command, sandbox = spec.command, spec.sandbox
    words = [*(fill_in(word, values) for word in command.arguments), *spec.resume]
    words = [os.path.expanduser(word) for word in words]
    if command.rank_argument:
        words.insert(0, f"{command.rank_argument}={os.environ['LOCAL_RANK']}")

    def in_view(path: str) -> str:
        real = command.project / os.path.normpath(
            path.replace("~", str(sandbox.real_home), path.startswith("~"))
        )
        is_of_project = real.is_relative_to(command.project) and not is_library_file(f"{real}/")
        return os.path.normpath(sandbox.work / real.relative_to(command.project) if is_of_project else real)

    # pytest has put the project's own folders on the path, where modules would see the real `__file__`.
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    first = sandbox.work if command.is_module else Path(in_view(command.target)).parent
    sys.path[:] = dict.fromkeys([str(first), *map(in_view, [*given, *sys.path])])
    sys.argv = [command.target, *words]
    if command.is_module:
        runpy.run_module(command.target, run_name="__main__", alter_sys=True)
    else:
        # Unlike runpy's, this module is still `__main__` when a save in the background pickles its classes.
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = in_view(command.target)
        exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))
