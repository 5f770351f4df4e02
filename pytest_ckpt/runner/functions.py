"""Run a user's function on isolated ranks. This is what a conductor does for `ckpt_run`."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pytest_ckpt.checks.processes import explain
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import Launch
from pytest_ckpt.core.job import Machine, Settings
from pytest_ckpt.core.placement import place
from pytest_ckpt.core.result import Finding, root_cause_first
from pytest_ckpt.topologies.environment import settle_in
from pytest_ckpt.workers.launch import launch
from pytest_ckpt.workers.pickling import Pickled, pack
from pytest_ckpt.workers.rank import Rank


def run_function(
    function: Pickled[Callable[[], Any]], settings: Settings, machine: Machine, scratch: Path
) -> tuple[Launch, list[Finding]] | CannotRun:
    """The ranks, whose values are pickled, and the findings on how they ended."""
    try:
        placement = place(
            settings.device, machine.gpus, settings.world_size, distributed=settings.world_size > 1
        )
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            task = partial(_call, function, Path(folder))
            done = launch(task, placement, scratch, settings.timeout, settings.native_stack)
    except CannotRun as reason:
        return reason
    return CannotRun(done.skipped) if done.skipped else (done, root_cause_first(explain(done)))


def _call(function: Pickled[Callable[[], Any]], folder: Path, rank: Rank) -> Pickled[Any]:
    settle_in(rank.placement, folder, every_gpu=True)
    rank.stage("run")
    return pack(function.open()())
