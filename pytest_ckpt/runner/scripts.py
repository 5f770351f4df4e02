"""Run one job of a script to its result."""

import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_ckpt.checks.scripts.faults import fault_of
from pytest_ckpt.checks.scripts.runs import Run
from pytest_ckpt.checks.scripts.saves import holds_weights
from pytest_ckpt.checks.scripts.sharding import topology_of
from pytest_ckpt.checks.table import CHECKS, Judgement, judge
from pytest_ckpt.core.job import Settings
from pytest_ckpt.core.result import CardRow, Finding, Result
from pytest_ckpt.core.script import ScriptJob, TargetKind
from pytest_ckpt.goldens import slug
from pytest_ckpt.plan.verdict import Verdict, decide
from pytest_ckpt.reports.text import describe_findings
from pytest_ckpt.runner.execute import result_of
from pytest_ckpt.scenarios.scripts import SCRIPT_SCENARIOS
from pytest_ckpt.scenarios.scripts.trial import ScriptTrial
from pytest_ckpt.scenarios.scripts.workspace import workspace_for
from pytest_ckpt.workers.launch import report_progress
from pytest_ckpt.workers.scratch import new_folder

_REPRO = '''\
"""Runs one script's test again: `python repro.py [PROJECT]` fails for as long as the failure stands."""

import os
import sys
from pathlib import Path

import pytest

here = Path(__file__).resolve().parent
places = [*map(Path, sys.argv[1:2]), here / {beside!r}, Path({project!r}), Path.cwd()]
os.chdir(next(place for place in places if (place / {target!r}).exists()))
raise SystemExit(pytest.main({arguments!r}))
'''


def execute_script(planned: ScriptJob, settings: Settings, scratch: Path) -> Result:
    job = planned.job
    if job.skip:
        checks = dict.fromkeys(CHECKS, "the script was not run")
        return replace(
            Result.of(job, "skipped"), topology="unknown", notes=[job.skip], reason=job.skip, checks=checks
        )
    with workspace_for(planned, scratch) as workspace:
        started = time.monotonic()
        trial = ScriptTrial(job, planned.script, planned.command, settings, workspace)
        SCRIPT_SCENARIOS[job.scenario](trial)
        report_progress("judging the runs")
        judgement, shown = judge(trial.record), trial.sandbox.shown
        judgement = _as_shown(judgement.strictly() if settings.strict else judgement, shown)
        findings, about = judgement.findings, list(_about_the_run(trial.runs.whole))
        kept = [_keep(trial, findings, settings.keep)] if findings and settings.keep else []
    is_skipped, xfail = judgement.skip and not findings, {**settings.expected, **planned.script.xfail}
    verdict = (
        Verdict("skipped", str(judgement.skip))
        if is_skipped
        else decide(findings, xfail, (), built_in=False, accepted=planned.job.accepted)
    )
    result = result_of(job, trial.record, judgement, verdict, settings, started)
    return replace(
        result,
        **vars(trial.runs.whole.launch.placement),
        topology=topology_of(trial.runs.whole.launch),
        notes=[*map(shown, result.notes), *kept],
        events=list(map(shown, result.events)),
        card=[*about, *result.card],
    )


def _about_the_run(run: Run) -> Iterator[CardRow]:
    steps, saves = len(run.steps), sum(holds_weights(run, save) for save in run.saves)
    yield CardRow("run", f"{steps} step{'s' * (steps != 1)}, {saves} save{'s' * (saves != 1)}")
    if run.was_stopped and steps:
        yield CardRow("not tried", "", "a later stage or a final export, as the loop was stopped")


def _as_shown(judgement: Judgement, shown: Callable[[str], str]) -> Judgement:
    """With the sandbox's paths as the user would write them."""

    def reworded(finding: Finding) -> Finding:
        names, message, cause, fix = finding.names, *map(shown, (finding.message, finding.cause, finding.fix))
        return replace(finding, names=list(map(shown, names)), message=message, cause=cause, fix=fix)

    return replace(
        judgement,
        findings=list(map(reworded, judgement.findings)),
        cautions=list(map(reworded, judgement.cautions)),
        card=[replace(row, detail=shown(row.detail), line=shown(row.line)) for row in judgement.card],
    )


def _keep(trial: ScriptTrial, findings: list[Finding], root: Path) -> str:
    """Keep the files from which the first failing restart began, or else those that the whole run left."""
    runs = trial.runs
    snapshots = [restart.began_with for restart in runs.restarts if fault_of(runs, restart)]
    snapshot = next(iter([*snapshots, *(save.snapshot for save in reversed(runs.whole.saves))]), {})
    try:
        folder = new_folder(root, slug("-".join(trial.job.parts)))
        (folder / "findings.txt").write_text(describe_findings(findings) + "\n", encoding="utf-8")
        trial.snapshots.lay_out(snapshot, files := trial.sandbox.records / f"kept-{trial.job.scenario}")
        sandbox = trial.sandbox
        for name, source in {"checkpoint": sandbox.out, "work": sandbox.work, "home": sandbox.home}.items():
            if (source := files / source.relative_to(sandbox.root)).exists():
                shutil.copytree(source, folder / name)
        (folder / "repro.py").write_text(_repro(trial, folder), encoding="utf-8")
    except OSError as error:  # The findings matter more than their copy.
        return f"could not be kept in {root}: {type(error).__name__}: {error}"
    return f"kept in {folder}"


def _repro(trial: ScriptTrial, folder: Path) -> str:
    script, command, settings = trial.script, trial.command, trial.settings
    options = {
        "script": shlex.join([*(f"{name}={value}" for name, value in script.environ.items()), *script.words]),
        "resume": script.resume and (shlex.join(script.resume_words) or script.resume),
        "scenario": trial.job.scenario,
        "world-size": settings.is_world_size_given and settings.world_size,
        "nodes": settings.nodes,
        "device": trial.job.placement.device,
        "timeout": settings.timeout,
        "steps": settings.steps,
        "derived": ",".join(trial.runs.derived),
    }
    arguments = [f"--ckpt-{name}={value}" for name, value in options.items() if value]
    return _REPRO.format(
        beside=os.path.relpath(command.project, folder),
        project=str(command.project),
        target=command.target if command.kind is TargetKind.FILE else ".",
        arguments=[
            *arguments,
            *(f"--ckpt-allow-warning={pattern}" for pattern in trial.runs.allow_warnings),
            *["--ckpt-real-weights"] * settings.real_weights,
            *["--ckpt-strict"] * settings.strict,
            *["--ckpt-unconfined"] * settings.unconfined,
            "-m",
            "ckpt",
            "--ignore-glob=*",
        ],
    )
