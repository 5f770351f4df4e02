"""Every use of the private API of pytest, pytest-cov and pytest-randomly."""

import json
import os
from pathlib import Path
from typing import Any

import pytest
from _pytest.config import parse_warning_filter
from _pytest.skipping import evaluate_xfail_marks

from pytest_ckpt.workers.process import COVERAGE


def toml_value(config: pytest.Config, name: str) -> Any:
    return config._inicfg[name].value


def warning_filters(config: pytest.Config, item: pytest.Item | None = None) -> list[Any]:
    """Those of the ini file, of `-W` and of the item's marks, in the order in which pytest applies them."""
    marked = [text for mark in (item.iter_markers("filterwarnings") if item else ()) for text in mark.args]
    groups = config.getini("filterwarnings"), config.getoption("pythonwarnings") or (), marked
    return [parse_warning_filter(text, escape=index == 1) for index in range(3) for text in groups[index]]


def custom_options(config: pytest.Config) -> list[list[str]]:
    """The spellings of each option that a conftest has added."""
    return [list(option.names()) for option in config._parser._anonymous.options]


def load_conftests(config: pytest.Config, folder: Path) -> None:
    """Load the conftests from the root down to `folder`, without collecting its tests."""
    config.pluginmanager._loadconftestmodules(
        folder,
        config.getoption("importmode"),
        config.rootpath,
        consider_namespace_packages=config.getini("consider_namespace_packages"),
    )


def tear_down_for(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Finish the fixtures that earlier tests left standing for `item`, and that `nextitem` does not share."""
    item.session._setupstate.teardown_exact(nextitem)


def expected_failure(item: pytest.Item) -> str | None:
    """The reason of an `xfail` mark that applies and accepts any failure."""
    mark = evaluate_xfail_marks(item)
    return mark.reason if mark and mark.raises is None and not item.config.option.runxfail else None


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
