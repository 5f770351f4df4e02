"""The fixtures. What they return is in `calls`, which is imported only by a run that uses one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from collections.abc import Callable

    from pytest_ckpt.core.declared import Case
    from pytest_ckpt.core.result import Result, RunResult


# These have session scope, as Hypothesis refuses function-scoped fixtures under @given.
@pytest.fixture(scope="session")
def tiny_model() -> Callable[..., Any]:
    """`tiny_model(architecture, *, tied, dtype, config)`: a filled tiny model, in this process."""
    from pytest_ckpt.zoo import build

    return build.tiny_model


@pytest.fixture
def ckpt_case(request: pytest.FixtureRequest) -> Case:
    """Each selected `Case` in turn."""
    case: Case = request.param
    return case


@pytest.fixture(scope="session")
def ckpt_roundtrip(pytestconfig: pytest.Config) -> Callable[..., Result]:
    """Save and load a `Case`, a builder or a model in isolated processes, and return the `Result`."""
    from pytest_ckpt.plugin.calls import Calls

    return Calls(pytestconfig).roundtrip


@pytest.fixture(scope="session")
def ckpt_run(pytestconfig: pytest.Config) -> Callable[..., RunResult]:
    """Run a function on isolated ranks, and return their `.values` and `.findings`."""
    from pytest_ckpt.plugin.calls import Calls

    return Calls(pytestconfig).run


@pytest.fixture(scope="session")
def ckpt_minimize(pytestconfig: pytest.Config) -> Callable[..., dict[str, Any]]:
    """Find the fewest changes to settings that work which make them fail as some others do."""
    from pytest_ckpt.plugin.calls import Calls

    return Calls(pytestconfig).minimize
