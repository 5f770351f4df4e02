"""Start a child that runs one function, by fork where that is safe and in a new interpreter where not."""

import ctypes
import json
import os
import pickle
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import psutil

from pytest_ckpt.compat.cuda import is_driver_initialized

COVERAGE = "PYTEST_CKPT_COVERAGE"
"""A variable with the arguments of `coverage.Coverage`, as JSON."""

Filter = tuple[Any, str, type[Warning], str, int]
"""The arguments of `warnings.filterwarnings`."""

START_VARIABLE = "PYTEST_CKPT_START"

_POLLING_THREADS = (b"gloo_tcp_loop", b"pt_nccl", b"cuda")  # They wake many times a second, with no work.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
_EXIT = os._exit  # A script's process replaces it.
_RESUME = (
    "import pickle, sys; file = open(int(sys.argv[1]), 'rb'); sys.path[:] = pickle.load(file); "
    f"from {__name__} import finish; finish(pickle.load(file))"
)


@contextmanager
def measuring_coverage() -> Iterator[None]:
    """Write a data file of this process's own, which pytest-cov combines with the others at the end."""
    if COVERAGE not in os.environ:
        yield
        return
    import coverage

    measurement = coverage.Coverage(**json.loads(os.environ[COVERAGE]), data_suffix=True)
    measurement.set_option("run:disable_warnings", _EXPECTED_OF_A_WORKER)
    measurement.start()
    try:
        yield
    finally:
        measurement.stop()
        with suppress(coverage.CoverageException, OSError):  # A test's verdict does not depend on it.
            measurement.save()


_EXPECTED_OF_A_WORKER = ["no-data-collected", "module-not-imported", "module-not-measured"]


class Filtered:
    """A user's function, under the filters that make a warning an error.

    Any other filter only exempts a warning from those. It must not hide one from the check of the load.
    """

    def __init__(self, function: Callable[..., Any], filters: Sequence[Filter]) -> None:
        self.__wrapped__, self._filters = function, filters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            for action, *rest in self._filters:
                warnings.filterwarnings("error" if action == "error" else "always", *rest)  # type: ignore[arg-type]
            return self.__wrapped__(*args, **kwargs)


def filtered(function: Any, filters: Sequence[Filter]) -> Any:
    is_ours = type(function).__module__.startswith("pytest_ckpt.")
    is_strict = any(action == "error" for action, *_ in filters)
    return Filtered(function, filters) if is_strict and not is_ours else function


def can_fork() -> bool:
    """A fork is unsafe on macOS, whose system libraries start threads, and once CUDA is in use."""
    return (
        sys.platform == "linux" and os.environ.get(START_VARIABLE) != "spawn" and not is_driver_initialized()
    )


def start(function: Callable[[], object], *, keep: Sequence[int], close: Sequence[int]) -> int:
    """Run `function` in a child that has the descriptors `keep` and lacks `close`. Returns its pid."""
    sys.stdout.flush()
    sys.stderr.flush()
    forks = can_fork()
    if pid := os.fork():
        return pid

    def child() -> None:
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for descriptor in close:
            os.close(descriptor)
        if forks:
            function()
            return
        with tempfile.TemporaryFile() as file:
            file.write(pickle.dumps(sys.path) + pickle.dumps(function))
            file.seek(0)
            for descriptor in (*keep, file.fileno()):
                os.set_inheritable(descriptor, True)
            os.execv(sys.executable, [sys.executable, "-P", "-c", _RESUME, str(file.fileno())])

    finish(child)


def finish(function: Callable[[], object]) -> NoReturn:
    """Run `function` and exit, never returning into the frames that a fork inherited."""
    try:
        function()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        _EXIT(1)
    _EXIT(0)


def die_with_parent(number: signal.Signals) -> None:
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, int(number))


@contextmanager
def leaving_no_process() -> Iterator[None]:
    """Kill whatever was started inside the block and still runs, even a daemon in a session of its own."""
    if _prctl is not None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    earlier = psutil.Process().children(recursive=True)
    try:
        yield
    finally:
        while left := [child for child in psutil.Process().children(recursive=True) if child not in earlier]:
            for child in left:
                with suppress(psutil.Error):
                    child.kill()
            psutil.wait_procs(left, timeout=1)


def is_running(pid: int, has_children: bool = True) -> bool:
    """Whether a thread of the process, or of a descendant, computes or waits for a core or the disk."""
    try:
        family = [
            psutil.Process(pid),
            *(psutil.Process(pid).children(recursive=True) if has_children else ()),
        ]
        return any(is_thread_running(thread.id) for each in family for thread in each.threads())
    except psutil.Error:
        return False


def is_thread_running(native_id: int) -> bool:
    """Only Linux says so."""
    with suppress(OSError), open(f"/proc/{native_id}/stat", "rb") as stat:
        name, _, rest = stat.read().partition(b"(")[2].rpartition(b") ")
        return rest[:1] in (b"R", b"D") and not name.startswith(_POLLING_THREADS)
    return False


def kill_group(pid: int) -> None:
    """With those of its descendants that have a group of their own."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
