"""Let a script start its own process group among the ranks that it was given, and among no others."""

import functools
import inspect
import itertools
import multiprocessing.process
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing
from torch.distributed import device_mesh, distributed_c10d

from pytest_ckpt.core.job import Placement
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.scripts.events import OwnProcess
from pytest_ckpt.workers.pickling import is_library_file


def adapt_groups(
    index: int, placement: Placement, store: Path, note: Callable[[str], None], refuse: Callable[[], NoReturn]
) -> None:
    """Whatever address the script names, its ranks meet through a file. `refuse` ends a run with more."""
    start, create = dist.init_process_group, distributed_c10d._new_process_group_helper
    numbers, pid, groups = itertools.count(), os.getpid(), []

    def backend_for(asked: Any) -> Any:
        if placement.device == "cuda":
            return asked
        if "nccl" in str(asked).lower():
            note('"nccl" meant gloo')
        return dist.Backend("gloo")

    @functools.wraps(start)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(start).bind(*args, **kwargs).arguments
        asked = max(given.get("world_size", -1), int(os.environ.get("WORLD_SIZE", 1)))
        if os.getpid() != pid or (placement.backend is None and asked > 1):
            refuse()
        kept = ("timeout", "pg_options", "device_id") if placement.device == "cuda" else ("timeout",)
        start(
            backend_for(given.get("backend")),
            store=dist.FileStore(f"{store}-{next(numbers)}", placement.world_size),
            rank=index,
            world_size=placement.world_size,
            **{name: given[name] for name in kept if name in given},
        )

    @functools.wraps(create)
    def new_group(size: int, rank: int, ranks: list[int], backend: Any, *args: Any, **kwargs: Any) -> Any:
        # A group that is freed closes its connections, and so turns another rank's hang into an error.
        groups.append(created := create(size, rank, ranks, backend_for(backend), *args, **kwargs))
        return created

    for owner in (dist, distributed_c10d, device_mesh):
        owner.init_process_group = init_process_group  # type: ignore[attr-defined]
    distributed_c10d._new_process_group_helper = new_group  # type: ignore[assignment]


def refuse_spawning(emit: Callable[[OwnProcess], None], refuse: Callable[[], NoReturn]) -> None:
    start = multiprocessing.process.BaseProcess.start

    @functools.wraps(start)
    def start_unless_a_rank(self: Any) -> None:
        if sys._getframe(1).f_globals["__name__"] == torch.multiprocessing.spawn.__module__:
            refuse()
        if not is_library_file(sys._getframe(1).f_code.co_filename):
            emit(OwnProcess(users_line()))
        start(self)

    multiprocessing.process.BaseProcess.start = start_unless_a_rank  # type: ignore[method-assign]
