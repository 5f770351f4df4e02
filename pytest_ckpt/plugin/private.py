"""Every use of pytest's private API."""

from pathlib import Path
from typing import Any

import pytest
from _pytest.skipping import evaluate_xfail_marks


def toml_value(config: pytest.Config, name: str) -> Any:
    return config._inicfg[name].value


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
