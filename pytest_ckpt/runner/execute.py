"""What a conductor does: run one job to its result, or a user's function for `ckpt_run`."""

import importlib
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_ckpt.checks import errors
from pytest_ckpt.checks.processes import explain
from pytest_ckpt.checks.record import Record, Setup
from pytest_ckpt.checks.table import CHECKS, Judgement, judge
from pytest_ckpt.core.declared import Case, Route
from pytest_ckpt.core.errors import CannotRun, canonical, choose
from pytest_ckpt.core.events import Built, Launch, Probed, Warned
from pytest_ckpt.core.job import Job, Machine, Settings, place
from pytest_ckpt.core.result import Finding, Result, root_cause_first
from pytest_ckpt.plan.faults import FAULTS
from pytest_ckpt.plan.faults.fault import Fault
from pytest_ckpt.plan.matrix import make_job
from pytest_ckpt.plan.verdict import Verdict, applicable, decide, possible
from pytest_ckpt.routes import EXTRAS, ROUTES
from pytest_ckpt.scenarios import SCENARIOS
from pytest_ckpt.scenarios.steps.fallbacks import run_filled
from pytest_ckpt.scenarios.steps.trips import try_with_copies
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.topologies import TOPOLOGIES
from pytest_ckpt.topologies.environment import prepare_process
from pytest_ckpt.workers.launch import launch, note_imports
from pytest_ckpt.workers.pickling import Pickled, Shipped, pack
from pytest_ckpt.workers.preloading import preload
from pytest_ckpt.workers.rank import Rank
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
    return make_job(
        settings,
        machine,
        case,
        chosen,
        topology,
        scenario,
        dtype,
        by_name={canonical(chosen.name), canonical(topology)},
    )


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
    chosen = route or Shipped(ROUTES[job.route])
    record = Record(_setup(job, case.spec, chosen, settings))
    trial = Trial(job, case, chosen, settings, machine, folder, probes, record)
    try:
        judgement = _run(trial).strictly() if settings.strict else _run(trial)
        verdict = _verdict(trial, judgement, faults)
        if judgement.findings and on_failure:
            on_failure(trial, judgement.findings)
    finally:
        shutil.rmtree(trial.folder, ignore_errors=True)
    return result_of(job, record, judgement, verdict, settings, started)


def result_of(
    job: Job, record: Record, judgement: Judgement, verdict: Verdict, settings: Settings, started: float
) -> Result:
    built = next(iter(record.events(Built)), None)
    said = [
        (rank.index, event)
        for launch in record.launches
        for rank in launch.ranks
        for event in rank.of(Warned, "save")
    ]
    return replace(
        Result.of(job, verdict.outcome),
        seconds=round(time.monotonic() - started, 3),
        dtype=job.dtype or (built.dtype if built else None),
        model={"type": built.type, "parameters": built.parameters, "tied": built.tied} if built else None,
        notes=[
            *filter(None, [verdict.reason]),
            *verdict.hints,
            *dict.fromkeys([*judgement.notes, *record.notes]),
        ],
        findings=judgement.findings,
        cautions=judgement.cautions,
        card=judgement.card,
        restored=judgement.restored,
        reason=verdict.reason,
        outputs_compared=judgement.checks["outputs"] in ("passed", "failed"),
        while_saving=list(dict.fromkeys(f"rank {rank}: {each.text[:3000]}" for rank, each in said))[:20],
        checks=judgement.checks,
        golden=str(record.golden.entry) if record.golden else None,
        events=list(record.describe()) if settings.debug else [],
    )


def _setup(job: Job, case: Case, route: Shipped[Route], settings: Settings) -> Setup:
    return Setup(
        allow_warnings=(*settings.allow_warnings, *case.allow_warnings, *route.spec.allow_warnings),
        is_filled=case.fill,
        sharding=TOPOLOGIES[job.topology].sharding,
        route_wraps=bool(route.spec.wrap or route.spec.train),
        built_in_route=None if route.pickled else job.route,
    )


def _run(trial: Trial) -> Judgement:
    """What was recorded before a scenario had to stop is judged all the same."""
    try:
        if trial.job.skip:
            raise CannotRun(trial.job.skip)
        if isinstance(build := trial.case.spec.build, Tiny):
            importlib.import_module(build.module)  # Here once, and not in every rank.
        if extra := trial.topology.extra or EXTRAS.get(trial.job.route):
            preload([extra])
            note_imports([extra])
        trial.empty_checkpoint()
        (trial.folder / "tmp").mkdir()
        run = partial(run_filled, SCENARIOS[trial.job.scenario].run)
        run(trial)
        try_with_copies(trial, run)
    except CannotRun as reason:
        return replace(judge(trial.record), skip=str(reason))
    except OSError as error:
        message = f"{type(error).__name__}: {error}"
        finding = Finding("raised", [], message, *(errors.recognized(message) or ("", "")))
        return Judgement([finding], dict.fromkeys(CHECKS, "the test could not go on"), [], None)
    return judge(trial.record)


def _verdict(trial: Trial, judgement: Judgement, faults: list[Fault]) -> Verdict:
    if judgement.skip and not judgement.findings:
        return Verdict("skipped", judgement.skip)
    build, model = trial.case.spec.build, next(map(vars, trial.record.events(Built)), {})
    if isinstance(build, Tiny):
        model = {"type": build.model_type, "tied": build.tied}
    faults = applicable(faults, model, {event.key: event.names for event in trial.record.events(Probed)})
    faults = [fault for fault in faults if not judgement.findings or fault.is_borne_out_by(trial.record)]
    xfail = {**trial.settings.expected, **trial.case.spec.xfail, **trial.route.spec.xfail}
    return decide(
        judgement.findings, xfail, faults, built_in=isinstance(build, Tiny), accepted=trial.job.accepted
    )


def run_function(
    function: Pickled[Callable[[], Any]], settings: Settings, machine: Machine, scratch: Path
) -> tuple[Launch, list[Finding]] | CannotRun:
    """The ranks, whose values are pickled, and the findings on how they ended."""
    try:
        placement = place(
            settings.device, machine.gpus, settings.world_size, distributed=settings.world_size > 1
        )
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            task = partial(_call, function, Path(folder))
            done = launch(task, placement, scratch, settings.timeout, settings.native_stack)
    except CannotRun as reason:
        return reason
    return CannotRun(done.skipped) if done.skipped else (done, root_cause_first(explain(done)))


def _call(function: Pickled[Callable[[], Any]], folder: Path, rank: Rank) -> Pickled[Any]:
    prepare_process(rank.placement, folder, every_gpu=True)
    rank.stage("run")
    return pack(function.open()())
