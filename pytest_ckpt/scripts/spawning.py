"""Hand the ranks that a script starts by multiprocessing to the conductor.

Those of `mp.spawn` are known for ranks at once. A `Process` may as well load data, so it is first started as
it is. If it turns out to be a rank, the run starts over, and the script's processes are played together.
"""

import copy
import io
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from multiprocessing import connection, context, reduction, resource_sharer
from pathlib import Path
from subprocess import CalledProcessError
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import torch.distributed

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.script import Command, Starter
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.scripts.children import StartOver, have_played
from pytest_ckpt.scripts.groups import is_started_by_the_script
from pytest_ckpt.scripts.outside import sitecustomize
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.workers.rank import Rank

_PLAYED = "Its ranks are forked from the warm server and watched."
_SPAWNS = [patch(f"torch.multiprocessing{module}:start_processes", _PLAYED) for module in ("", ".spawn")]
_PROCESSES = [
    patch(f"multiprocessing.context:{name}Process._Popen", _PLAYED) for name in ("Spawn", "ForkServer")
]
_BETWEEN_STARTS = 3.0  # Seconds after which a script that waits for no process has started all of them.


class Spawner:
    """For the lone process of `parent`. `folder` is that of `attach_children`."""

    def __init__(self, folder: Path, parent: Command, rank: Rank) -> None:
        self._folder, self._parent, self._rank = folder, parent, rank
        self._started: _Processes | None = None

    def install(self) -> None:
        for row in _SPAWNS:
            row.around(self._spawn)
        for row in _PROCESSES:
            row.around(self._start)

    def _spawn(
        self,
        start_processes: object,
        /,
        fn: Callable[..., Any],
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        *_: Any,
        **__: Any,
    ) -> Any:
        """Takes the place of `torch.multiprocessing.start_processes`, whose names its parameters have."""
        if nprocs == 1 < self._parent.most_ranks and not self._parent.sees_every_gpu:
            self._rank.emit(
                StartOver(replace(self._parent, sees_every_gpu=True))
            )  # It may have counted them.
            self._rank.stop_early()
        calls = [_pickled_for_a_child(partial(fn, index, *args)) for index in range(nprocs)]
        if join:
            return self._play(calls)
        playing = ThreadPoolExecutor(1).submit(self._play, calls)
        return SimpleNamespace(
            join=lambda timeout=None, **_: bool(wait([playing], timeout).done) and not playing.result(),
            pids=list,
        )

    def _start(self, start: Callable[[Any], Any], process: Any) -> Any:
        if not is_started_by_the_script():
            return start(process)
        if (line := users_line()) != self._parent.own_ranks_at:
            process.run = partial(_run_unless_a_rank, process.run, line)
            return start(process)
        if self._started is None or self._started.is_complete:
            self._started = _Processes(self._play)
        rank = copy.copy(process)
        vars(rank).pop("run", None)  # A rank has a watch of its own, and does not report to its parent's.
        self._started.add(_pickled_for_a_child(rank.run))
        return self._started

    def _play(self, calls: Sequence[bytes]) -> None:
        parent, files = self._parent, [self._folder / f"call-{index}" for index in range(len(calls))]
        with own_work():
            for file, call in zip(files, calls, strict=True):
                file.write_bytes(call)
        ranks = replace(
            parent,
            target=parent.target if parent.is_module else sys.modules["__main__"].__file__ or parent.target,
            arguments=sys.argv[1:],
            ranks=len(calls),
            asked=len(calls),
            starter=Starter.SPAWN,
            calls=list(map(str, files)),
            environ={"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        have_played(ranks)


class _Processes:
    """What multiprocessing asks of a started process, for several that are played as one group of ranks.

    They begin once the script waits for one of them, as it does at its exit, or starts no more.
    """

    def __init__(self, play: Callable[[Sequence[bytes]], None]) -> None:
        self._play, self._calls, self._starting = play, list[bytes](), threading.Condition()
        self.sentinel, self._running = os.pipe()
        self.pid, self.is_complete = os.getpid(), False
        self.returncode: int | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, call: bytes) -> None:
        with self._starting:
            self._calls.append(call)
            self._starting.notify()

    def _run(self) -> None:
        with self._starting:
            while not self.is_complete:
                self.is_complete = not self._starting.wait(_BETWEEN_STARTS) or self.is_complete
        try:
            self._play(self._calls)
            self.returncode = 0
        except CalledProcessError as error:
            self.returncode = error.returncode
        finally:
            os.close(self._running)

    def wait(self, timeout: float | None = None) -> int | None:
        with self._starting:
            self.is_complete = True
            self._starting.notify()
        connection.wait([self.sentinel], timeout)
        return self.returncode

    def poll(self) -> int | None:
        return self.returncode

    def close(self) -> None:
        """The conductor ends the ranks."""

    terminate = kill = close


def _run_unless_a_rank(run: Callable[[], None], line: str) -> None:
    """In a new interpreter, which is not watched and has no pretend GPU, so that a rank may raise at once."""

    def join_no_group(*_: Any, **__: Any) -> NoReturn:
        raise SystemExit("pytest-ckpt cannot watch ranks that a process starts after it has trained itself")

    torch.distributed.init_process_group = join_no_group
    try:
        run()
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (None, 0)):
            sitecustomize.ask(own_ranks_at=line)
        raise


def _pickled_for_a_child(value: object) -> bytes:
    """Queues and locks let themselves be pickled only while a process is being started."""
    starting = SimpleNamespace(DupFd=resource_sharer.DupFd, duplicate_for_child=lambda descriptor: descriptor)
    context.set_spawning_popen(cast(Any, starting))
    try:
        reduction.dump(value, file := io.BytesIO())
    finally:
        context.set_spawning_popen(None)
    return file.getvalue()
