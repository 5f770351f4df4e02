"""What has to be passed on, or switched off, for pytest-cov and pytest-randomly to work in our processes."""

import json
import os
from typing import Any

import pytest

from pytest_ckpt.workers.inherited import COVERAGE


def worker_variables(config: pytest.Config) -> dict[str, str]:
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if controller is None:
        return {}
    start, settings = config.invocation_params.dir, controller.cov.config
    arguments = {
        "data_file": str(start / settings.data_file),
        "config_file": settings.config_file or False,
        "branch": settings.branch,
        # Each is a folder or the name of a package.
        "source": settings.source and [_absolute(start / each) or each for each in settings.source],
    }
    return {COVERAGE: json.dumps(arguments)}


def _absolute(path: os.PathLike[str]) -> str | None:
    return os.fspath(path) if os.path.isdir(path) else None


def child_arguments(config: pytest.Config) -> list[str]:
    """A second pytest-cov would erase the data so far. The child is measured as any worker is."""
    return ["--no-cov"] if hasattr(config.option, "no_cov") else []


def child_options(config: pytest.Config) -> dict[str, Any]:
    return {name: value for name, value in vars(config.option).items() if name == "randomly_seed"}
