"""The subprocess of an isolated test: a whole pytest run, cut down to that one test.

It is forked from the warm server and not from pytest, so pytest's threads and CUDA state cannot harm it.
"""

import contextlib
import io
import os
import tempfile
import time
import warnings
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ckpt.core.job import Placement
from pytest_ckpt.core.result import Finding
from pytest_ckpt.plugin.options import ISOLATED_CHILD
from pytest_ckpt.plugin.runtime import runtime_of

if TYPE_CHECKING:
    from pytest_ckpt.workers.rank import Rank

# Options of the outer run that select, distribute or report, and their value when off.
_OFF: dict[str, Any] = {
    **dict.fromkeys(("keyword", "markexpr"), ""),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("cacheclear", "usepdb", "trace", "pyargs", "distload", "looponfail", "forked"), False),
    **dict.fromkeys(("deselect", "xmlpath", "htmlpath", "report_log", "pastebin"), None),
    "log_file": os.devnull,
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
}


@dataclass(frozen=True)
class Order:
    arguments: list[str]
    folder: Path
    rootdir: Path
    file: Path
    chain: list[str]
    learnt: dict[str, Any]
    options: dict[str, Any]


@dataclass(frozen=True)
class Reported:
    data: dict[str, Any]


@dataclass(frozen=True)
class ChildWarning:
    text: str
    filename: str
    line: int


@dataclass(frozen=True)
class Outcome:
    reports: list[dict[str, Any]]
    findings: list[Finding]
    output: dict[str, str]
    warnings: list[ChildWarning]
    log: str
    seconds: float


def chain_of(item: pytest.Item) -> list[str]:
    """The names of the test and its classes, which with its file identify it in any run."""
    return [node.name for node in item.listchain() if node.path == item.path][1:]


def conduct(order: Order, scratch: Path, timeout: float, native_stack: bool) -> Outcome:
    from pytest_ckpt.checks.processes import explain
    from pytest_ckpt.workers.launch import launch

    started = time.monotonic()
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        done = launch(partial(_run_pytest, order, Path(folder)), Placement(), scratch, timeout, native_stack)
    (rank,) = done.ranks
    output = {name: rank.text[name] for name in ("stdout", "stderr")}
    return Outcome(
        [event.data for event in done.events(Reported)],
        explain(done),
        output,
        done.events(ChildWarning),
        rank.value or "",
        time.monotonic() - started,
    )


def _run_pytest(order: Order, folder: Path, rank: "Rank") -> str:
    os.chdir(order.folder)
    rank.stage("run")
    child = Child(order, folder, rank)
    # No capture: what a test prints has to be in the pipe before it dies. The server has imported plugins.
    ours = ["--capture=no", f"--rootdir={order.rootdir}", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
    pytest.main([*order.arguments, *ours], plugins=[child])
    return child.terminal.getvalue()[-4000:]


class Child:
    def __init__(self, order: Order, folder: Path, rank: "Rank") -> None:
        self.__name__ = ISOLATED_CHILD
        self._order, self._folder, self._rank = order, folder, rank
        self.terminal = io.StringIO()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(
            {name: value for name, value in _OFF.items() if hasattr(config.option, name)}
        )
        vars(config.option).update(self._order.options)
        config.option.basetemp = self._folder / "tmp"
        config.args = [str(self._order.file)]
        self._config = config
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        plugins = self._config.pluginmanager
        for name in ("lfplugin", "nfplugin"):  # They would write the outer run's cache.
            if plugins.has_plugin(name):
                plugins.unregister(name=name)
        self._rank.watch_for_crashes()  # pytest has taken faulthandler over.
        runtime_of(self._config).learn(self._order.learnt)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self) -> None:
        self._quiet = contextlib.ExitStack()
        self._quiet.enter_context(
            contextlib.redirect_stdout(self.terminal)
        )  # The reporter keeps this stream.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        self._quiet.close()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if chain_of(item) == self._order.chain][:1]
        if not items:
            self.terminal.write(
                "It was not collected in the subprocess. Does its id change from run to run?\n"
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._rank.emit(
            Reported(self._config.hook.pytest_report_to_serializable(config=self._config, report=report))
        )

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            text = f"{warning_message.category.__name__}: {warning_message.message}"
            self._rank.emit(ChildWarning(text, warning_message.filename, warning_message.lineno))
