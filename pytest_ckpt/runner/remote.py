"""The functions that pytest has the warm server run. Their modules import torch, and this one does not.

A type checker sees the real functions. At run time each is a stand-in that imports its module when called.
"""

import pkgutil
from functools import partial
from typing import TYPE_CHECKING, Any

WARM_UP = "pytest_ckpt.runner.warm_up:warm_up"


def _call(name: str, *args: Any) -> Any:
    return pkgutil.resolve_name(f"pytest_ckpt.{name}")(*args)


if TYPE_CHECKING:
    from pytest_ckpt.plan.matrix import plan_script
    from pytest_ckpt.runner.cases import plan_tests, resolve_models
    from pytest_ckpt.runner.execute import execute, plan_one, run_function
    from pytest_ckpt.runner.scripts import execute_script
    from pytest_ckpt.runner.warm_up import survey
    from pytest_ckpt.scenarios.steps.subject import cache_models
    from pytest_ckpt.scripts.imports import import_ahead
else:
    plan_tests = partial(_call, "runner.cases:plan_tests")
    resolve_models = partial(_call, "runner.cases:resolve_models")
    execute = partial(_call, "runner.execute:execute")
    plan_one = partial(_call, "runner.execute:plan_one")
    plan_script = partial(_call, "plan.matrix:plan_script")
    execute_script = partial(_call, "runner.scripts:execute_script")
    import_ahead = partial(_call, "scripts.imports:import_ahead")
    run_function = partial(_call, "runner.execute:run_function")
    survey = partial(_call, "runner.warm_up:survey")
    cache_models = partial(_call, "scenarios.steps.subject:cache_models")

__all__ = [
    "cache_models",
    "execute",
    "execute_script",
    "import_ahead",
    "plan_one",
    "plan_script",
    "plan_tests",
    "resolve_models",
    "run_function",
    "survey",
]
