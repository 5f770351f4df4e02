"""Run one ordinary test in a subprocess, and report it here as if it had run here."""

import itertools
import sys
import warnings
from typing import Literal

import pytest

from pytest_ckpt.plugin import private
from pytest_ckpt.plugin.isolation_child import Order, Outcome, chain_of, conduct
from pytest_ckpt.plugin.runtime import runtime_of
from pytest_ckpt.plugin.settings import positive
from pytest_ckpt.reports.text import describe_findings
from pytest_ckpt.workers.client import WorkerLost


def run_isolated(item: pytest.Item, nextitem: pytest.Item | None, timeout: float | None) -> None:
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    try:
        reports = _reports(item, _run_child(item, timeout))
    except (WorkerLost, ValueError) as error:
        reports = [_report(item, "setup"), _report(item, "call", str(error)), _report(item, "teardown")]
    leftovers = pytest.CallInfo.from_call(lambda: private.tear_down_for(item, nextitem), "teardown")
    if leftovers.excinfo:
        reports[-1] = pytest.TestReport.from_item_and_call(item, leftovers)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _run_child(item: pytest.Item, timeout: float | None) -> Outcome:
    config, runtime = item.config, runtime_of(item.config)
    started = config.invocation_params
    typed = itertools.takewhile(lambda each: each != "--", map(str, started.args))
    order = Order(
        arguments=[*typed, *private.child_arguments(config)],
        folder=started.dir,
        rootdir=config.rootpath,
        file=item.path,
        chain=chain_of(item),
        learnt=runtime.learnt(),
        options=private.child_options(config),
    )
    seconds = runtime.settings.timeout if timeout is None else positive("the mark's timeout", timeout, float)
    return runtime.server.call(conduct, order, runtime.server.scratch, seconds, runtime.settings.native_stack)


def _reports(item: pytest.Item, outcome: Outcome) -> list[pytest.TestReport]:
    config = item.config
    reports = [
        config.hook.pytest_report_from_serializable(config=config, data=data) for data in outcome.reports
    ]
    if outcome.findings or not reports:
        earlier = [report.longreprtext for report in reports if report.failed]
        died = (
            describe_findings(outcome.findings)
            if outcome.findings
            else f"the test did not run:\n{outcome.log}"
        )
        call = _report(item, "call", "\n\n".join([died, *earlier]), outcome.seconds)
        if outcome.findings and (reason := private.expected_failure(item)) is not None:
            call.outcome, call.wasxfail = "skipped", reason
        reports = [_report(item, "setup"), call, _report(item, "teardown")]
    for report in reports:
        if report.nodeid != item.nodeid:  # xdist adds a test's group to its id.
            report.nodeid = item.nodeid
    for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
        if text := outcome.output[name]:
            if config.getoption("capture") == "no":
                stream.write(text)
            for report in reports[1:] if reports[0].passed else reports:
                report.sections.append((f"Captured {name} call", text))
    for warning in outcome.warnings:
        message = warnings.WarningMessage(
            UserWarning(warning.text), UserWarning, warning.filename, warning.line
        )
        arguments = {"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)
    return reports


def _report(
    item: pytest.Item,
    when: Literal["setup", "call", "teardown"],
    failure: str | None = None,
    seconds: float = 0,
) -> pytest.TestReport:
    keywords = dict.fromkeys(item.keywords, 1)
    outcome: Literal["passed", "failed"] = "passed" if failure is None else "failed"
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, when, duration=seconds)  # type: ignore[arg-type]
