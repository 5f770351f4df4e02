"""The inside of a rank that saves: log its files and their order, and play the step after a save."""

import itertools
import multiprocessing
import os
import resource
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from time import monotonic, sleep
from typing import Any
from weakref import WeakKeyDictionary

import psutil
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from pytest_ckpt.compat.patches import Around, Patch, patch
from pytest_ckpt.compat.torch_distributed import reporting_collectives
from pytest_ckpt.core.events import (
    Abandoned,
    Awaited,
    Began,
    FileOperation,
    Note,
    Settled,
    Signalled,
    WentOn,
    this_thread,
)
from pytest_ckpt.core.order import FINISH
from pytest_ckpt.recording.file_log import logging_writes, size_of, users_line
from pytest_ckpt.recording.holds import Stepped, Until, until
from pytest_ckpt.state.tensors import flattened, kind_of
from pytest_ckpt.workers import process
from pytest_ckpt.workers.rank import LISTENER, Rank

_STARTS = "It hands work to the background, which may be a part of a save."
_THREAD_START = patch("threading:Thread.start", _STARTS)
_SUBMIT = patch("concurrent.futures:ThreadPoolExecutor.submit", _STARTS)
_SUBMIT_TO_CHILDREN = patch("concurrent.futures:ProcessPoolExecutor.submit", _STARTS)
_PROCESS_START = patch("multiprocessing.process:BaseProcess.start", _STARTS)
_POPEN = patch("subprocess:Popen.__init__", _STARTS)
_MEMORY = patch("psutil:Process.memory_info", "A thread may ask without a pause, so as to see the peak.")
_JOINS = [
    patch(target, "It waits for work in the background, and so comes after it.")
    for target in (
        "threading:Thread.join",
        "concurrent.futures:Future.result",
        "multiprocessing.process:BaseProcess.join",
    )
]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1
_MOST_ASLEEP, _MOST_BUSY = 3.0, 60.0  # Seconds, which are spent only once on what never comes to rest.
_MOST_READINGS = 100  # Of one thread in a second.
# A thread that is blocked in one of these modules waits for work.
_WAITING = ("threading", "queue", "selectors", "concurrent.futures.", "multiprocessing.")

# What a save may return in place of waiting, and how to wait for each.
_WAITS: list[tuple[type | tuple[type, ...], str]] = [
    (Future, "result"),
    ((torch.Future, subprocess.Popen), "wait"),
    ((threading.Thread, BaseProcess), "join"),
]


@dataclass(frozen=True)
class _Command:
    popen: "subprocess.Popen[Any]"
    line: str


class Background:
    """Emits the order that starts and joins give. What child processes do to files goes to `log`."""

    def __init__(self, rank: Rank, log: Callable[[FileOperation], None]) -> None:
        self._rank, self._log, self._pid = rank, log, os.getpid()
        self._numbers = itertools.count()
        self._ends: WeakKeyDictionary[Any, Hashable] = WeakKeyDictionary()
        self._in_pools: set[BaseProcess] = set()
        self._relays: dict[BaseProcess, threading.Thread] = {}
        self._commands: list[_Command] = []
        self._excused = 0
        self._jobs: list[Future[Any]] = []
        self._lines: dict[int, str] = {}
        self._daemons: set[int] = set()
        self._spent: dict[int, tuple[float, float]] = {}
        self._done: defaultdict[int, set[FileOperation]] = defaultdict(set)
        self._forking: set[int] = set()
        self._readings = Counter[tuple[int, int]]()
        self._childless: set[int | None] = set()
        """To look for a process's children takes a scan of all processes, which is too slow for each step."""

    @contextmanager
    def following(self) -> Iterator[None]:
        wrappers: dict[Patch, Callable[..., Any]] = {
            _THREAD_START: self._start_thread,
            _SUBMIT: self._submit,
            _SUBMIT_TO_CHILDREN: self._submit_to_children,
            _PROCESS_START: self._start_process,
            _POPEN: self._start_command,
            _MEMORY: self._read_memory,
            **dict.fromkeys(_JOINS, self._join),
        }
        with ExitStack() as stack:
            for row, wrapper in wrappers.items():
                stack.enter_context(row.during(partial(self._in_this_process, wrapper)))
            yield

    def is_followed(self, operation: FileOperation) -> bool:
        """Whether the operation only starts a child whose own operations will be logged."""
        return operation.verb == "spawn" and operation.thread in self._forking

    def noticed(self, operation: FileOperation) -> FileOperation:
        """A thread that runs only library code acts for the line that started it."""
        # A thread that does the same again and again, and never waits for work, only logs.
        if operation.changes and operation not in self._done[operation.thread]:
            self._done[operation.thread].add(operation)
            self._spent.pop(operation.thread, None)
        line = self._lines.get(operation.thread)
        return replace(operation, line=line) if line and operation.line == "library code" else operation

    def settle(self) -> None:
        """Wait until every other thread and child has ended, or waits for work."""
        calm, pause = 0, _FIRST_PAUSE
        while calm < 3 and (workers := self._workers()):
            sleep(pause)
            at_work = [self._is_at_work(*worker, pause) for worker in workers]
            is_calm = not (self._rank.paused or any(at_work))
            calm, pause = (calm + 1, _FIRST_PAUSE) if is_calm else (0, min(2 * pause, _LONGEST_PAUSE))
        self._rank.emit(Settled(frozenset(self._daemons)))

    def excuse_commands(self) -> None:
        """Those that were started so far are no part of a save."""
        self._excused = len(self._commands)

    def abandoned(self) -> list[Abandoned]:
        """Only a wait sets `returncode`."""
        ended = [
            command
            for command in self._commands[self._excused :]
            if command.popen.returncode is None and not _lives(command.popen.pid)
        ]
        return [Abandoned(_text(each.popen.args), each.line) for each in ended]

    def _workers(self) -> list[tuple[int, threading.Thread | None]]:
        """The native id of each thread that could be saving, or the pid of each such child."""
        others = [
            each
            for each in threading.enumerate()
            if each.native_id
            and each is not threading.current_thread()
            and each is not threading.main_thread()
            if each.name != LISTENER and not type(each).__module__.startswith("tqdm")
        ]
        self._daemons |= {
            other.native_id or 0 for other in others if other.daemon and other not in self._relays.values()
        }
        pids = [command.popen.pid for command in self._commands if command.popen.returncode is None]
        pools_rest = all(job.done() for job in self._jobs)
        pids += [
            child.pid or 0
            for child, relay in self._relays.items()
            if relay.is_alive() and not (pools_rest and child in self._in_pools)
        ]
        return [
            *((other.native_id or 0, other) for other in others),
            *((pid, None) for pid in pids if _lives(pid)),
        ]

    def _is_at_work(self, worker: int, thread: threading.Thread | None, seconds: float) -> bool:
        frame = sys._current_frames().get(thread.ident or 0) if thread else None
        module = frame.f_globals.get("__name__", "") if frame else ""
        runs = (
            process.is_thread_running(worker)
            if thread
            else process.is_running(worker, worker not in self._childless)
        )
        if (
            thread
            and not runs
            and not isinstance(thread, threading.Timer)
            and (not frame or module.startswith(_WAITING))
        ):
            self._done.pop(worker, None)
            return False
        is_busy = runs or module.startswith("torch.distributed")
        asleep, busy = self._spent.get(worker, (0, 0))
        self._spent[worker] = asleep + seconds * (not is_busy), busy + seconds * is_busy
        return busy < _MOST_BUSY if is_busy else asleep < _MOST_ASLEEP

    def _in_this_process(self, wrapper: Around, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (partial(wrapper, original) if os.getpid() == self._pid else original)(*args, **kwargs)

    def _hand_over(
        self, work: Callable[..., Any], is_daemon: bool = False
    ) -> tuple[Callable[..., Any], Hashable]:
        """`work` as another thread should call it, and the key by which its end is awaited."""
        name, line = (self._rank.index, next(self._numbers)), users_line()
        self._rank.emit(Signalled(("start", *name)))

        def call(*args: Any, **kwargs: Any) -> Any:
            self._daemons.update([this_thread()] * is_daemon)
            self._lines[this_thread()] = line
            self._rank.emit(Began(("start", *name), line))
            try:
                return work(*args, **kwargs)
            finally:
                self._rank.emit(Signalled(("end", *name)))

        return call, ("end", *name)

    def _start_thread(self, start: Callable[..., None], thread: threading.Thread) -> None:
        if thread not in self._ends:
            vars(thread)["run"], self._ends[thread] = self._hand_over(thread.run, thread.daemon)
        start(thread)

    def _submit(self, submit: Callable[..., Any], pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, end = self._hand_over(work)
        future = submit(pool, call, *args, **kwargs)
        self._ends[future] = end
        return future

    def _submit_to_children(self, submit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._jobs.append(future := submit(*args, **kwargs))
        return future

    def _join(self, join: Callable[..., Any], worker: Any, *args: Any, **kwargs: Any) -> Any:
        """If the join has timed out, the end has not been signalled yet, and nothing is ordered."""
        result = join(worker, *args, **kwargs)
        if worker in self._relays and worker.exitcode is not None:
            self._rank.emit(Signalled(self._ends[worker], thread=self._relays[worker].native_id or 0))
        if worker in self._ends:
            self._rank.emit(Awaited(self._ends[worker]))
        return result

    def _read_memory(self, read: Callable[..., Any], of: psutil.Process) -> Any:
        """A thread that spins would slow every step and never come to rest, so it is made to wait."""
        if thread := this_thread():
            self._readings[key := (thread, int(monotonic()))] += 1
            if self._readings[key] > _MOST_READINGS:
                threading.Event().wait(_LONGEST_PAUSE)
        return read(of)

    def _start_command(self, start: Callable[..., None], popen: Any, *args: Any, **kwargs: Any) -> None:
        start(popen, *args, **kwargs)
        self._commands.append(_Command(popen, users_line()))

    def _start_process(self, start: Callable[..., None], child: BaseProcess) -> None:
        """A thread of the rank stands for the child: it logs each of its operations, and lets it go on."""
        if _is_data_loader(child):
            return start(child)
        if _module_of(child) == "concurrent.futures.process":
            self._in_pools.add(child)
        ours, theirs = multiprocessing.Pipe()
        vars(child)["run"] = partial(_run_child, type(child).run, child, theirs)
        self._forking.add(this_thread())
        try:
            with theirs:
                start(child)
        finally:
            self._forking.remove(this_thread())
            del vars(child)["run"]
        relay, end = self._hand_over(partial(self._relay, ours, child.pid), child.daemon)
        self._relays[child] = thread = threading.Thread(target=relay, daemon=True)
        self._ends[child] = self._ends[thread] = end
        thread.start()

    def _relay(self, child: Connection, pid: int | None) -> None:
        self._childless.add(pid)
        with child, suppress(EOFError, OSError):
            while True:
                # `interrupt` cuts a write short by this limit.
                child.send(resource.getrlimit(resource.RLIMIT_FSIZE))
                if (operation := child.recv()).verb == "spawn":
                    self._childless.discard(pid)
                self._log(replace(operation, thread=this_thread()))


def _is_data_loader(child: BaseProcess) -> bool:
    return _module_of(child).startswith("torch.utils.data")


def _module_of(child: BaseProcess) -> str:
    """Of its target, which a process forgets once it has started."""
    return str(getattr(getattr(child, "_target", None), "__module__", ""))


def _run_child(run: Callable[[BaseProcess], None], child: BaseProcess, rank: Connection) -> None:
    one_at_a_time = threading.Lock()

    def log(operation: FileOperation | None) -> None:
        with one_at_a_time:
            try:
                if operation:
                    rank.send(operation)
                resource.setrlimit(resource.RLIMIT_FSIZE, rank.recv())
            except (EOFError, OSError):  # The rank is gone, and a launcher would kill its children.
                os._exit(1)

    log(None)
    with logging_writes(log):
        run(child)


def _lives(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _text(arguments: Any) -> str:
    return " ".join(map(os.fsdecode, arguments if isinstance(arguments, list | tuple) else [arguments]))


class Watch:
    """Lasts until the rank ends, as a save may go on in the background. `log` has to emit what it gets."""

    def __init__(self, rank: Rank, log: Callable[[FileOperation], None]) -> None:
        self.log, self._rank, self._until = log, rank, until(rank.hold)
        self._background = Background(rank, self._hear)
        self._opened: list[FileOperation] = []
        is_group = rank.placement.world_size > 1
        if multiprocessing.active_children():
            rank.emit(
                Note(
                    f"rank {rank.index} has a child process from before the save, whose writes cannot be seen"
                )
            )
        rank.until_exit.enter_context(logging_writes(self._hear, looks=is_group))
        rank.until_exit.enter_context(self._background.following())
        rank.until_exit.enter_context(
            reporting_collectives(rank.emit, self._log_open_files) if is_group else nullcontext()
        )
        rank.until_exit.callback(self._finish)
        rank.emit(Settled())

    def after_save(self, returned: object, model: nn.Module, optimizer: Any) -> None:
        """See the save to its end. In a proof, the model meanwhile has other values, as after a step."""
        _wait_for(getattr(returned, "staging_completion", None))
        self._rank.emit(WentOn())
        is_changed = self._until is Until.AFTER_THE_STEP
        with _zeroed(_trained(model, optimizer) if is_changed else ()):
            self._let_go()
            _wait_for(getattr(returned, "upload_completion", returned))
            self._settle()

    def follow_optimizers(self) -> None:
        """For a loop that is the user's own: there each real step plays that part."""
        self._rank.until_exit.enter_context(register_optimizer_step_pre_hook(self.before_step))
        self._rank.until_exit.enter_context(register_optimizer_step_post_hook(self.after_step))

    def before_training(self) -> None:
        self._background.excuse_commands()

    def before_step(self, *_: object) -> None:
        self._rank.emit(WentOn())
        if self._until is not Until.AFTER_THE_STEP:
            self._let_go()
            self._settle()

    def after_step(self, *_: object) -> None:
        if self._until is Until.AFTER_THE_STEP:
            self._let_go()
            self._settle()

    def before_stop(self) -> None:
        """Work that is held until a step has passed would otherwise never be done."""
        self.after_step()

    def _hear(self, operation: FileOperation) -> None:
        if not self._background.is_followed(operation):
            operation = self._background.noticed(operation)
            self._opened += [operation] * (operation.verb in ("write", "create") and not operation.thread)
            self.log(operation)

    def _log_open_files(self) -> None:
        """A barrier inside `with open(...)` does not order what is still in the file's buffer."""
        if self._opened and not this_thread():
            opened, self._opened = self._opened, []
            still_open = {file.path for file in psutil.Process().open_files()}
            for each in (each for each in opened if each.path in still_open):
                self.log(FileOperation(FINISH, each.path, each.line, size=size_of(each.path)))

    def _let_go(self) -> None:
        if self._until in (Until.BEFORE_THE_STEP, Until.AFTER_THE_STEP):
            self._rank.emit(Stepped())

    def _settle(self) -> None:
        if self._until is not Until.THE_EXIT:
            self._background.settle()

    def _finish(self) -> None:
        self._rank.emit(WentOn())
        self._let_go()
        self._settle()
        for each in self._background.abandoned():
            self._rank.emit(each)


def _wait_for(returned: object) -> None:
    """Raises what the work raised."""
    for each in returned if isinstance(returned, list | tuple) else [returned]:
        for kinds, method in _WAITS:
            if isinstance(each, kinds):
                getattr(each, method)()
        if status := getattr(each, "returncode", None) or getattr(each, "exitcode", None):
            raise ChildProcessError(f"the process that the save returned ended with status {status}")


def _trained(model: nn.Module, optimizer: Any) -> list[Tensor]:
    """What a step changes. A model that is frozen as a whole is taken to be trained later."""
    tensors = [parameter for parameter in model.parameters() if parameter.requires_grad] or [
        *model.parameters()
    ]
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    moments = [value for state in getattr(optimizer, "state", {}).values() for value in state.values()]
    others = [*(buffer for norm in norms for buffer in norm.buffers()), *moments]
    return [*tensors, *(other for other in others if isinstance(other, Tensor))]


@contextmanager
def _zeroed(tensors: Iterable[Tensor]) -> Iterator[None]:
    parts = flattened({str(index): each.data for index, each in enumerate(tensors)}).values()
    views = [view for part in parts if (view := kind_of(part).writable(part)) is not None]
    with ExitStack() as stack:
        for view in views:
            stack.callback(view.copy_, view.clone())
            view.zero_()
        yield
