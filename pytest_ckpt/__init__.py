"""Is the model that comes back the model that was saved?

pytest imports this package in every run, so each public name is imported when it is first used.
Workers import it before pytest starts there: PYTEST_DONT_REWRITE.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_ckpt.checks.assertion import assert_bitwise_equal
    from pytest_ckpt.core.declared import Case, Context, Route
    from pytest_ckpt.core.result import ABSENT, Finding, Result
    from pytest_ckpt.core.script import Script
    from pytest_ckpt.inspection.inspect import inspect_checkpoint
    from pytest_ckpt.zoo.build import tiny_model

__all__ = [
    "ABSENT",
    "Case",
    "Context",
    "Finding",
    "Result",
    "Route",
    "Script",
    "assert_bitwise_equal",
    "inspect_checkpoint",
    "tiny_model",
]

_HOMES = {
    "ABSENT": "core.result",
    "Case": "core.declared",
    "Context": "core.declared",
    "Finding": "core.result",
    "Result": "core.result",
    "Route": "core.declared",
    "Script": "core.script",
    "assert_bitwise_equal": "checks.assertion",
    "inspect_checkpoint": "inspection.inspect",
    "tiny_model": "zoo.build",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
