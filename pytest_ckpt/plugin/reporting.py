"""Gather the results from the test reports, wherever the tests ran, and write them out."""

import signal
import threading
from collections.abc import Iterable

import pytest

from pytest_ckpt import goldens as golden
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.result import Result
from pytest_ckpt.plugin.options import ID_MARK
from pytest_ckpt.plugin.runtime import runtime_of
from pytest_ckpt.reports import terminal
from pytest_ckpt.reports.files import write_report
from pytest_ckpt.reports.text import printable


def register(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporting(config), "ckpt-reporting")
        if config.option.ckpt_script:
            _report_when_terminated(config)


def _report_when_terminated(config: pytest.Config) -> None:
    """A job's time limit then ends the run as Ctrl-C does, with the verdicts that there are."""

    def restore() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    if threading.current_thread() is threading.main_thread() and not signal.getsignal(signal.SIGTERM):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        config.add_cleanup(restore)


class Reporting:
    def __init__(self, config: pytest.Config, reports: Iterable[pytest.TestReport] = ()) -> None:
        self._config, self._runtime = config, runtime_of(config)
        self._results: list[Result] = []
        self._skipped: list[bool] = []
        self._events: list[str] = []
        self._closing: list[str] = []
        for report in reports:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.outcome) == "rerun":  # pytest-rerunfailures: only the last attempt counts.
            self._results = [result for result in self._results if result.nodeid != report.nodeid]
            return
        if ID_MARK in report.nodeid and (report.when == "call" or not report.passed):
            self._skipped.append(report.skipped and not hasattr(report, "wasxfail"))
        self._results += map(Result.from_dict, getattr(report, "ckpt_results", ()))
        self._events += getattr(report, "ckpt_events", ())

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        # A run that never began must not replace the report of one that did.
        if exitstatus == pytest.ExitCode.USAGE_ERROR or self._config.option.collectonly:
            return
        if self._skipped and all(self._skipped):
            self._closing.append("ckpt: every generated test was skipped, so no checkpoint was checked")
            session.exitstatus = session.exitstatus or pytest.ExitCode.NO_TESTS_COLLECTED
        if self._config.pluginmanager.has_plugin("dsession"):
            self._results.sort(key=lambda result: result.nodeid)
        for path in self._runtime.settings.reports:
            try:
                write_report(path, self._runtime.machine.environment, self._results)
                self._closing.append(f"ckpt report: {path}")
                if path == self._runtime.settings.baseline:
                    self._closing.append("ckpt: that was the baseline, which now accepts these findings")
            except (OSError, BadInput) as error:
                self._closing.append(f"ckpt report: {path} could not be written: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter", exitstatus: int) -> None:
        width, verbose = self._config.get_terminal_writer().fullwidth, self._config.get_verbosity() > 0
        was_ended = exitstatus == pytest.ExitCode.INTERRUPTED
        summary = terminal.summary(self._results, width, verbose=verbose, was_ended=was_ended)
        summary += map(printable, self._runtime.baseline.summary(self._results))
        for title, lines in (("checkpoint events", self._events), ("checkpoints", summary)):
            if lines:
                terminalreporter.section(title)
                terminalreporter.write_line("\n".join(lines))
        for line in (*self._unused_goldens(), *self._closing):
            terminalreporter.write_line(line)

    def _unused_goldens(self) -> list[str]:
        root, used = self._runtime.settings.golden, {result.golden for result in self._results} - {None}
        unused = [entry for entry in golden.entries(root) if str(entry) not in used] if root and used else []
        lines = [f"unused golden: {entry}" for entry in unused[:20]]
        return lines + [f"and {len(unused) - 20} more unused goldens"] * (len(unused) > 20)
