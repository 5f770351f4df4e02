"""The table of every change that the plugin makes to a library.

A module declares its rows with `patch`, beside the code that applies them. Applying a row raises if its
target is gone, so a new release of a library cannot switch a stand-in or a probe off unnoticed.
"""

import functools
import importlib.metadata
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import SpecifierSet

from pytest_ckpt.compat.cpython import copy_of, when_imported

Around = Callable[..., Any]
"""Is called in place of a function, with that function in front of the arguments."""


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
