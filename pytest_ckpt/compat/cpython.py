"""Steps of the interpreter: an import, and the exit that a fork which ends by `os._exit` would miss."""

import atexit
import gc
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any


def copy_of(function: Any) -> Any:
    """A Python function that stays as it is when the code of `function` is replaced."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


realpath: Callable[[str | os.PathLike[str]], str] = copy_of(os.path.realpath)
"""Where a path really leads. In a script's process, `os.path.realpath` stays inside the sandbox's views."""


def when_imported(name: str, adapt: Callable[[ModuleType], object]) -> None:
    """Call `adapt` with the module, now if it is imported and else as soon as it is."""

    def find_spec(wanted: str, path: Any = None, target: Any = None) -> Any:
        # The finders behind this one may have more to adapt in the same module.
        others = sys.meta_path[sys.meta_path.index(finder) + 1 :] if wanted == name else []
        spec: Any = next(filter(None, (other.find_spec(wanted, path, target) for other in others)), None)
        if spec and spec.loader:  # A folder without __init__.py has none.
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), adapt(module))
        return spec

    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=find_spec))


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
