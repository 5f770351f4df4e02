"""Let a script start its own process group among the ranks that it was given, and among no others."""

import inspect
import itertools
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.recording.variables import is_users_file
from pytest_ckpt.scripts.events import OwnProcess, OwnRanks
from pytest_ckpt.workers.rank import PACKAGE, Rank

_STARTS = [
    patch(
        f"torch.distributed{module}:init_process_group", "The ranks meet through a file, and at no address."
    )
    for module in ("", ".distributed_c10d", ".device_mesh")
]
_NEW_GROUP = patch(
    "torch.distributed.distributed_c10d:_new_process_group_helper",
    "A group that is freed closes its connections, and so turns another rank's hang into an error.",
)
_START_PROCESS = patch("multiprocessing.process:BaseProcess.start", "Such a process may be a rank.")


def adapt_groups(rank: Rank, store: Path, before: Callable[[], None], is_ordered_by_us: bool) -> None:
    """Whatever address the script names, its ranks meet through a file. `before` is called ahead of that.

    A rank that `is_ordered_by_us` got its index by a guess, which has to be the one that it asks for.
    """
    placement, numbers, pid, groups = rank.placement, itertools.count(), os.getpid(), []

    def refuse(size: int = 0) -> NoReturn:
        rank.emit(OwnRanks(users_line(), size))
        raise SystemExit("pytest-ckpt cannot watch ranks that the script starts in this way")

    def init_process_group(start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(start).bind(*args, **kwargs).arguments
        asked = max(given.get("world_size", -1), int(os.environ.get("WORLD_SIZE", 1)))
        index = given["rank"] if given.get("rank", -1) >= 0 else int(os.environ.get("RANK", 0))
        if os.getpid() != pid or (is_ordered_by_us and index != rank.index):
            refuse()
        if placement.backend is None and asked > 1:
            refuse(asked)
        before()
        kept = ("timeout", "pg_options", "device_id") if placement.device == "cuda" else ("timeout",)
        start(
            given.get("backend"),
            store=dist.FileStore(f"{store}-{next(numbers)}", placement.world_size),
            rank=rank.index,
            world_size=placement.world_size,
            **{name: given[name] for name in kept if name in given},
        )

    def new_group(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        groups.append(created := create(*args, **kwargs))
        return created

    def start_process(start: Callable[[Any], None], process: Any) -> None:
        if is_started_by_the_script():
            rank.emit(OwnProcess(users_line()))
        start(process)

    for row in _STARTS:
        row.around(init_process_group)
    _NEW_GROUP.around(new_group)
    _START_PROCESS.around(start_process)


def is_started_by_the_script() -> bool:
    """Inside `Process.start`: whether that was called by the user's code, and not by a pool or a loader."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    files = (
        code.co_filename for code in codes if not code.co_qualname.endswith(("Process.start", "._Popen"))
    )
    return is_users_file(next(file for file in files if not file.startswith(PACKAGE)))
