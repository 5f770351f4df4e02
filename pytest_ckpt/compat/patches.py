"""The table of every change that the plugin makes to a library.

A module declares its rows with `patch`, beside the code that applies them. Applying a row raises if its
target is gone, so a new release of a library cannot switch a stand-in or a probe off unnoticed.
"""

import atexit
import functools
import gc
import importlib.metadata
import inspect
import logging
import multiprocessing.util
import os
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from packaging.specifiers import SpecifierSet

Around = Callable[..., Any]
"""Is called in place of a function, with that function in front of the arguments."""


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
    """Drop the handlers that a fork inherited, but for those by which Python serves any program."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for inherited in list(finalize._registry):
        inherited.atexit = False
    finalize._registered_with_atexit = False
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def shut_down() -> None:
    """Wait for threads and child processes, run exit handlers, and finalize what is garbage."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    gc.collect()


class TargetGone(RuntimeError):
    """A library no longer has what the plugin has to change in it."""


@dataclass(frozen=True)
class Patch:
    """`target` is `module:attribute.path`. Where only some `versions` of the library have it, they are given
    as in a requirement, such as `">=2.9"`, and the patch does nothing in the others."""

    target: str
    reason: str
    versions: str = ""

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    @property
    def applies(self) -> bool:
        return not self.versions or SpecifierSet(self.versions).contains(_version(self.library), True)

    def locate(self) -> tuple[Any, str]:
        """The object that holds the target, and the target's name in it. Imports the module."""
        path, _, name = self.target.partition(":")[2].rpartition(".")
        try:
            getattr(owner := pkgutil.resolve_name(f"{self.module}:{path}"), name)
        except (AttributeError, ImportError) as error:
            raise TargetGone(
                f"pytest-ckpt has to change {self.target}, which this version of {self.library} lacks. "
                f"{self.reason}"
            ) from error
        return owner, name

    def replace(self, make: Callable[[Any], Any]) -> None:
        """Put `make(original)` in the target's place for good, as soon as its module is imported."""

        def apply(_: object) -> None:
            if self.applies:
                owner, name = self.locate()
                setattr(owner, name, make(getattr(owner, name)))

        when_imported(self.module, apply)

    def around(self, around: Around) -> None:
        """Have every call go to `around(original, *args, **kwargs)`, as soon as the module is imported."""
        self.replace(lambda found: _wrapped(inspect.getattr_static(*self.locate(), found), around))

    def with_arguments(self, change: Callable[[dict[str, Any]], None]) -> None:
        """Around a constructor: `change` gets the arguments that were given, by name."""

        def construct(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            change(given)
            return original(given.pop("self"), **given)

        self.around(construct)

    def in_place(self, around: Around) -> None:
        """As `around`, for a plain function that libraries have already bound to names of their own."""

        def call(*args: Any, _around: Around, **kwargs: Any) -> Any:
            return _around(*args, **kwargs)

        function = getattr(*self.locate())
        function.__kwdefaults__ = {"_around": functools.partial(around, copy_of(function))}
        function.__code__ = call.__code__

    @contextmanager
    def during(self, around: Around) -> Iterator[None]:
        """As `around`, but at once and only inside the block."""
        if not self.applies:
            yield
            return
        owner, name = self.locate()
        own = vars(owner).get(name)
        original = inspect.getattr_static(owner, name, None) or getattr(owner, name)
        setattr(owner, name, _wrapped(original, around))
        try:
            yield
        finally:
            delattr(owner, name) if own is None else setattr(owner, name, own)


PATCHES: list[Patch] = []


def patch(target: str, reason: str, versions: str = "") -> Patch:
    """Add a row to the table. Call this at the top level of a module, so that the table is complete."""
    PATCHES.append(row := Patch(target, reason, versions))
    return row


def _wrapped(original: Any, around: Around) -> Any:
    if isinstance(original, classmethod | staticmethod):
        return type(original)(_wrapped(original.__func__, around))

    @functools.wraps(original, updated=() if isinstance(original, type) else functools.WRAPPER_UPDATES)
    def call(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return call


@functools.cache
def _version(library: str) -> str:
    return importlib.metadata.version(library)
