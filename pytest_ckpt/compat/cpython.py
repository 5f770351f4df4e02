"""What the interpreter does on exit, for a forked process that ends by `os._exit`."""

import atexit
import gc
import multiprocessing
import threading


def forget_exit_handlers() -> None:
    """Drop the handlers that a fork inherited: they belong to its parent."""
    atexit._clear()


def shut_down() -> None:
    """Wait for threads and child processes, run exit handlers, and finalize what is garbage."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for child in multiprocessing.active_children():
        if not child.daemon:
            child.join()
    gc.collect()
