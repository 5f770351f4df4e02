"""The workspace in which a script's tests share their runs.

Each scenario begins with the same reference, and most with the same restarts. A checkpoint may hold the
paths of its sandbox, so a run can be used again only in the folder where it was made. The tests therefore
take turns in as many workspaces as there are cores for, and make each run once in each.
"""

import fcntl
import itertools
import os
import pickle
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_ckpt.core.events import Launch
from pytest_ckpt.core.script import (
    ScriptJob,
)
from pytest_ckpt.scripts.launching import may_start_ranks
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshot, Snapshots
from pytest_ckpt.topologies.nodes import node_names
from pytest_ckpt.workers.client import usable_cores
from pytest_ckpt.workers.launch import report_progress

_STATE = "workspace.pickle"


@dataclass(frozen=True)
class Attempt:
    """What one start of the script came to. Only a run that was disrupted says here what it has `left`."""

    launch: Launch
    started_at: float
    seconds: float = 0.0
    left: Snapshot | None = None
    output: bytes = b""


@dataclass
class Workspace:
    """`sandbox` is that of the first node. The experiments of all tests so far have taken `seconds`."""

    sandbox: Sandbox
    snapshots: Snapshots
    seconds: float = 0.0
    _earlier: dict[str, Attempt] = field(default_factory=dict)
    _new: dict[str, Attempt] = field(default_factory=dict)

    @classmethod
    def create(cls, folder: Path, project: Path, nodes: int) -> "Workspace":
        names = node_names(nodes) if nodes > 1 else [""]
        sandboxes = [Sandbox(folder, project, Path.home(), name) for name in names]
        for sandbox in sandboxes:
            sandbox.create()
        return cls(sandboxes[0], Snapshots(sandboxes[0]))

    def once(self, key: str, run: Callable[[], Attempt], log: str | None) -> Attempt:
        """What an earlier test got for `key`, or else what `run` gives. Its output goes to `log`.

        A test that asks twice gets two runs, since it may want to see whether they differ.
        """
        with open(log or os.devnull, "ab+") as file:
            if attempt := self._earlier.pop(key, None):
                file.write(attempt.output)
            else:
                attempt = run()
                attempt = replace(attempt, output=file.read())
        self._new.setdefault(key, attempt)
        return attempt

    def for_next_test(self) -> "Workspace":
        return replace(self, _earlier=self._earlier | self._new, _new={})


@contextmanager
def workspace_for(planned: ScriptJob, scratch: Path) -> Iterator[Workspace]:
    """Wait for a workspace of the job's script, and hold it. The script's last test removes them all.

    A test that has no others beside it, or is run a second time, gets one of its own.
    """
    job, project, name = planned.job, planned.command.project, planned.batch
    ended = {scenario: scratch / f"{name}-{scenario}.ended" for scenario in (job.scenario, *job.beside)}
    if not job.beside or ended[job.scenario].exists():
        folder = scratch / uuid.uuid4().hex[:12]
        try:
            yield Workspace.create(folder, project, job.placement.nodes)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return
    ranks = planned.command.most_ranks if may_start_ranks(planned.command) else job.placement.world_size
    count = max(usable_cores() // ranks, 1)
    folders = [scratch / f"{name}-{number}" for number in range(count)]
    with _first_free(folders) as folder:
        workspace = _take_over(folder) or Workspace.create(folder, project, job.placement.nodes)
        yield workspace
        (folder / _STATE).write_bytes(pickle.dumps(workspace.for_next_test()))
    ended[job.scenario].touch()
    if all(mark.exists() for mark in ended.values()):
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def _take_over(folder: Path) -> Workspace | None:
    """The workspace as the last test left it. What is left of a test that did not end well is removed."""
    try:
        workspace: Workspace = pickle.loads((folder / _STATE).read_bytes())
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        shutil.rmtree(folder, ignore_errors=True)
        return None
    (folder / _STATE).unlink()
    return workspace


@contextmanager
def _first_free(folders: list[Path]) -> Iterator[Path]:
    """A lock of this kind is not inherited by a fork, so no rank can keep it."""
    report_progress("waiting for the script's other tests")
    with ExitStack() as files:
        locks = {folder: files.enter_context(open(f"{folder}.lock", "w")) for folder in folders}
        for folder in itertools.cycle(folders):
            with suppress(BlockingIOError):
                fcntl.lockf(locks[folder], fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        report_progress("reading the runs so far")
        yield folder
