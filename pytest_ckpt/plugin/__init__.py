"""The pytest entry point. It loads in every run, so all else is imported only once it is needed."""

from collections.abc import Generator, Sequence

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


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "ckpt_case" in metafunc.fixturenames:
        from pytest_ckpt.plugin.collection import parametrize_cases

        parametrize_cases(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    item.config.stash[options.CURRENT_ITEM] = item
    mark = item.get_closest_marker("ckpt_isolated")
    if (
        mark is None
        or item.get_closest_marker("ckpt")
        or item.config.pluginmanager.has_plugin(options.ISOLATED_CHILD)
    ):
        return None
    from pytest_ckpt.plugin.isolation import run_isolated

    run_isolated(item, nextitem, mark.kwargs.get("timeout"))
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if carried := item.stash.get(options.FOR_REPORT, None):
        del item.stash[options.FOR_REPORT]
        vars(report).update(carried)  # Plain data on a report survives xdist.
        if item.get_closest_marker("ckpt"):
            report.duration = carried["ckpt_results"][0]["seconds"]  # It may have run beside earlier tests.
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    """A run with no option of ours may still have used the fixture."""
    reports = [each for group in terminalreporter.stats.values() for each in group]
    carrying = [each for each in reports if hasattr(each, "ckpt_results")]
    if carrying and not config.pluginmanager.has_plugin("ckpt-reporting"):
        from pytest_ckpt.plugin.reporting import Reporting

        Reporting(config, carrying).pytest_terminal_summary(terminalreporter)
