"""The hooks that a conftest.py or a plugin can implement."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from collections.abc import Iterable

    from pytest_ckpt import Case, Route, Script


@pytest.hookspec
def pytest_ckpt_cases(config: pytest.Config) -> Iterable[Case] | None:
    """Your models. They replace the built-in cases unless `--ckpt-model` is given too."""


@pytest.hookspec
def pytest_ckpt_routes(config: pytest.Config) -> Iterable[Route] | None:
    """Your save and load code. It joins the default routes."""


@pytest.hookspec
def pytest_ckpt_scripts(config: pytest.Config) -> Iterable[Script] | None:
    """Your training scripts. They join `--ckpt-roundtrip`, and `--ckpt-route=script` selects them alone."""
