"""Run one job to its result. This is what a conductor does for a test."""

import importlib
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_ckpt.core.case import Case
from pytest_ckpt.core.errors import CannotRun, choose
from pytest_ckpt.core.job import Job, Machine, Settings
from pytest_ckpt.core.result import Finding, Result, root_cause_first
from pytest_ckpt.core.route import Route
from pytest_ckpt.plan.faults import FAULTS
from pytest_ckpt.plan.faults.fault import Fault
from pytest_ckpt.plan.matrix import make_job
from pytest_ckpt.plan.verdict import Verdict, applicable, judge, possible
from pytest_ckpt.routes import ROUTES
from pytest_ckpt.scenarios import SCENARIOS
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.topologies import TOPOLOGIES
from pytest_ckpt.workers import causes
from pytest_ckpt.workers.shipped import Shipped
from pytest_ckpt.zoo.builders import Tiny


def plan_one(
    settings: Settings,
    machine: Machine,
    case: Case,
    route: Route | str,
    topology: str,
    scenario: str,
    dtype: str | None,
) -> Job:
    chosen = ROUTES[choose("route", route, ROUTES)] if isinstance(route, str) else route
    topology, scenario = choose("topology", topology, TOPOLOGIES), choose("scenario", scenario, SCENARIOS)
    return make_job(settings, machine, case, chosen, topology, scenario, dtype)


def execute(
    job: Job,
    case: Shipped[Case],
    route: Shipped[Route] | None,
    settings: Settings,
    machine: Machine,
    scratch: Path,
    on_failure: Callable[[Trial, list[Finding]], None] | None = None,
) -> Result:
    """`route` is None for a built-in one. `on_failure` sees the trial's folder before it is removed."""
    started = time.monotonic()
    faults = possible(FAULTS, job) if route is None else []
    probes = {fault.key: fault.probe for fault in faults if fault.probe}
    folder = scratch / uuid.uuid4().hex[:12]
    trial = Trial(job, case, route or Shipped(ROUTES[job.route]), settings, machine, folder, probes)
    try:
        findings = root_cause_first(_run(trial))
        verdict = _judge(trial, findings, faults)
        if findings and on_failure:
            on_failure(trial, findings)
    except CannotRun as reason:
        findings, verdict = [], Verdict("skipped", str(reason))
    finally:
        shutil.rmtree(trial.folder, ignore_errors=True)
    observed = trial.observed
    return replace(
        Result.of(job, verdict.outcome),
        seconds=round(time.monotonic() - started, 3),
        dtype=job.dtype or observed.dtype,
        model=observed.model,
        notes=[*filter(None, [verdict.reason]), *verdict.hints, *observed.notes],
        findings=findings,
        reason=verdict.reason,
        outputs_compared=observed.outputs_compared,
        while_saving=observed.while_saving,
    )


def _run(trial: Trial) -> list[Finding]:
    if trial.job.skip:
        raise CannotRun(trial.job.skip)
    if isinstance(build := trial.case.spec.build, Tiny):
        importlib.import_module(build.module)  # Here once, and not in every rank.
    try:
        trial.empty_checkpoint()
        (trial.folder / "tmp").mkdir()
        return SCENARIOS[trial.job.scenario].run(trial)
    except OSError as error:
        message = f"{type(error).__name__}: {error}"
        return [Finding("raised", [], message, *causes.of_error(message, ""))]


def _judge(trial: Trial, findings: list[Finding], faults: list[Fault]) -> Verdict:
    build, model = trial.case.spec.build, trial.observed.model or {}
    if isinstance(build, Tiny):
        model = {"type": build.model_type, "tied": build.tied}
    faults = applicable(faults, model, trial.observed.probed)
    xfail = {**trial.case.spec.xfail, **trial.route.spec.xfail}
    return judge(findings, xfail, faults, built_in=isinstance(build, Tiny))
