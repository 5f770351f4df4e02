"""The pytest entry point. It loads in every run, so all else is imported only once it is needed."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from pathlib import Path
from types import ModuleType

import pytest

from pytest_ckpt.plugin import hookspecs, options
from pytest_ckpt.plugin.fixtures import ckpt_case, ckpt_minimize, ckpt_roundtrip, ckpt_run, tiny_model

__all__ = ["ckpt_case", "ckpt_minimize", "ckpt_roundtrip", "ckpt_run", "tiny_model"]


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.add_options(parser)
    if config := pluginmanager.get_plugin("pytestconfig"):
        _start_early(config, config.invocation_params.args)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    _start_early(early_config, args)  # These include `addopts`.


def _start_early(config: pytest.Config, args: Sequence[str]) -> None:
    """The server then warms up while other plugins load and a conftest imports torch."""
    is_needed = any(str(arg).startswith(("--ckpt-roundtrip", "--ckpt-script")) for arg in args)
    if is_needed and not config.pluginmanager.has_plugin(options.ISOLATED_CHILD):
        from pytest_ckpt.plugin.runtime import server_of

        server_of(config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ckpt: a test that --ckpt-roundtrip generated")
    config.addinivalue_line(
        "markers",
        "ckpt_isolated(timeout=None): run the test in a subprocess, where a crash or hang fails it alone",
    )
    if options.is_in_use(config) and not config.pluginmanager.has_plugin(options.ISOLATED_CHILD):
        from pytest_ckpt.plugin import collection, reporting

        collection.register(config)
        reporting.register(config)


def pytest_plugin_registered(plugin: object, manager: pytest.PytestPluginManager) -> None:
    """A conftest may change the working folder. A worker has to import it from where pytest did."""
    if config := manager.get_plugin("pytestconfig"):
        folders = config.stash.setdefault(options.IMPORTED_FROM, {"": str(config.invocation_params.dir)})
        if isinstance(plugin, ModuleType):
            folders[vars(plugin).get("__file__") or plugin.__name__], folders[""] = folders[""], os.getcwd()


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """A failure that `--ckpt-keep` has kept has a copy of the project's conftest and tests."""
    return all(os.path.isfile(collection_path / name) for name in ("findings.txt", "repro.py")) or None


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module):
        collector.config.stash[options.IMPORTED_FROM].setdefault(str(collector.path), os.getcwd())


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item) -> bool | None:
    """pytest-timeout times an isolated test in its subprocess, where it can end that test alone."""
    return _is_to_be_isolated(item) or None


def _is_to_be_isolated(item: pytest.Item) -> bool:
    is_marked = bool(item.get_closest_marker("ckpt_isolated")) and not item.get_closest_marker("ckpt")
    return is_marked and not item.config.pluginmanager.has_plugin(options.ISOLATED_CHILD)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "ckpt_case" in metafunc.fixturenames:
        from pytest_ckpt.plugin.collection import parametrize_cases

        parametrize_cases(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    item.config.stash[options.CURRENT_ITEM] = item
    mark = item.get_closest_marker("ckpt_isolated")
    if mark is None or not _is_to_be_isolated(item):
        return None
    from pytest_ckpt.plugin.isolation import run_isolated

    run_isolated(item, nextitem, mark.kwargs.get("timeout"))
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "teardown" and options.CALLS in item.stash:  # A plugin may run it again.
        del item.stash[options.CALLS]
    if carried := item.stash.get(options.FOR_REPORT, None):
        del item.stash[options.FOR_REPORT]
        vars(report).update(carried)  # Plain data on a report survives xdist.
        headline = call.excinfo and getattr(call.excinfo.value, "ckpt_headline", None)
        if headline and (crash := getattr(report.longrepr, "reprcrash", None)):
            crash.message = headline  # Where `CI` is set, the short summary prints all of this.
        if item.get_closest_marker("ckpt"):
            report.duration = carried["ckpt_results"][0]["seconds"]  # It may have run beside earlier tests.
    return report


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, exitstatus: int, config: pytest.Config
) -> None:
    """A run with no option of ours may still have used the fixture."""
    reports = [each for group in terminalreporter.stats.values() for each in group]
    carrying = [report for report in reports if hasattr(report, "ckpt_results") and report.outcome != "rerun"]
    if carrying and not config.pluginmanager.has_plugin("ckpt-reporting"):
        from pytest_ckpt.plugin.reporting import Reporting

        Reporting(config, carrying).pytest_terminal_summary(terminalreporter, exitstatus)
