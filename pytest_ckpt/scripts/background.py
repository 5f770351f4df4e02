"""Give a save in the background the time that it has on a cluster, where a step is slow."""

import concurrent.futures
import functools
import multiprocessing.process
import threading
import time
from collections.abc import Callable
from typing import Any

from pytest_ckpt.workers.pickling import is_library_file

_PATIENCE = 3.0  # Seconds, spent once on each thread that never ends.
_QUIET = 0.1


class Background:
    """The threads, processes and futures that a script starts once `is_training` says so."""

    def __init__(self, is_training: Callable[[], bool]) -> None:
        self._waits: list[Callable[[], object]] = []
        self._has_workers = False
        self._last_operation = 0.0
        submit: Any = concurrent.futures.ThreadPoolExecutor.submit

        @functools.wraps(submit)
        def noticed_submit(*args: Any, **kwargs: Any) -> Any:
            future = submit(*args, **kwargs)
            if is_training():
                self._waits.append(functools.partial(concurrent.futures.wait, [future], _PATIENCE))
            return future

        def notice_start(owner: Any) -> None:
            start = owner.start

            @functools.wraps(start)
            def noticed_start(worker: Any) -> None:
                is_the_scripts = _runs_the_scripts_code(worker)
                start(worker)
                if is_the_scripts and is_training():
                    self._waits.append(functools.partial(worker.join, _PATIENCE))
                elif is_the_scripts:
                    self._has_workers = True

            owner.start = noticed_start

        concurrent.futures.ThreadPoolExecutor.submit = noticed_submit  # type: ignore[method-assign]
        notice_start(threading.Thread)
        notice_start(multiprocessing.process.BaseProcess)

    def notice_operation(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._last_operation = time.monotonic()

    def wait(self) -> None:
        while self._waits:
            self._waits.pop()()
        if self._has_workers:  # One that takes its work from a queue shows only by what it does.
            time.sleep(_QUIET / 5)
            end = time.monotonic() + _PATIENCE
            while time.monotonic() < min(self._last_operation + _QUIET, end):
                time.sleep(_QUIET / 5)


def _runs_the_scripts_code(worker: Any) -> bool:
    target = getattr(worker, "_target", None) or worker.run
    code = getattr(getattr(target, "func", target), "__code__", None)
    return code is not None and (not is_library_file(code.co_filename) or "save" in code.co_name)
