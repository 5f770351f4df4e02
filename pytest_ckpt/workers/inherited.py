"""What a worker takes over from the pytest run: its coverage measurement and its warning filters."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

COVERAGE = "PYTEST_CKPT_COVERAGE"
"""A variable with the arguments of `coverage.Coverage`, as JSON."""

Filter = tuple[Any, str, type[Warning], str, int]
"""The arguments of `warnings.filterwarnings`."""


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
