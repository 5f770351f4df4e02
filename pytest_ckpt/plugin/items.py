"""The generated tests, as pytest sees them."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_ckpt.core.declared import Case, Route
from pytest_ckpt.core.job import Job
from pytest_ckpt.core.result import Result
from pytest_ckpt.core.script import ScriptJob
from pytest_ckpt.plan.limits import GPU_WORKER_MEMORY, SCRIPT_RANK_MEMORY
from pytest_ckpt.plugin.runtime import ProgressLine, conclude, runtime_of, say
from pytest_ckpt.plugin.settings import rerun_line
from pytest_ckpt.reports.card import OUTPUT_IS_IN
from pytest_ckpt.reports.text import describe_findings, headline
from pytest_ckpt.workers.client import Call, Lookahead, Show, usable_cores
from pytest_ckpt.workers.pickling import Shipped
from pytest_ckpt.zoo.builders import Tiny

ANCHOR = "pytest-ckpt"
"""Stands in an id in place of a file, for a test that needs no conftest."""
_LOOKAHEAD = pytest.StashKey[Lookahead]()
_DID_NOT_START = pytest.StashKey[dict[str, str]]()
"""By a script's name, the test that has shown it."""
_TOLD = pytest.StashKey[dict[tuple[str, str], str]]()
"""By a script's name and the text of its findings, the first test that had them."""
_SCRIPTS_PATIENCE = 8.0
_WIDEST = 8


@dataclass(frozen=True)
class Planned:
    """A job with what it needs. `conftests` have to be loaded for it to exist."""

    job: Job
    case: Shipped[Case]
    route: Shipped[Route] | None
    conftests: Sequence[Path]
    is_from_option: bool

    @property
    def name(self) -> str:
        return _name_of(self.job)


@dataclass(frozen=True)
class PlannedScript:
    """`options` are those that made it, without their `--ckpt-`."""

    script_job: ScriptJob
    conftests: Sequence[Path]
    options: Sequence[tuple[str, object]]

    @property
    def job(self) -> Job:
        return self.script_job.job

    @property
    def name(self) -> str:
        return _name_of(self.job)


def _name_of(job: Job) -> str:
    return f"ckpt[{'/'.join(job.parts)}]"


class Matrix(pytest.Collector):
    def __init__(self, *, planned: Sequence[Planned | PlannedScript], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._planned = planned

    def collect(self) -> Iterator["GeneratedTest"]:
        root = self.config.rootpath
        for planned in self._planned:
            files = [Path(os.path.relpath(file, root)).as_posix() for file in planned.conftests] or [ANCHOR]
            nodeid = "::".join([*files, planned.name])
            yield GeneratedTest.from_parent(
                self, name=planned.name, nodeid=nodeid, path=root / files[0], planned=planned
            )


class GeneratedTest(pytest.Item):
    def __init__(self, *, planned: Planned | PlannedScript, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.planned = planned
        self.add_marker("ckpt")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def runtest(self) -> None:
        if isinstance(self.planned, PlannedScript):
            result = self._run_script(self.planned)
            return conclude(self, result, self._as_an_earlier_test(result))
        return conclude(self, self._run())

    def _as_an_earlier_test(self, result: Result) -> str:
        """A fault of the whole run fails each of a script's tests, and is told in full once."""
        told = self.config.stash.setdefault(_TOLD, {})
        # Each run may have its own time in the name of a folder.
        text = re.sub(r"\d+([-_:T]\d+){2,}|\d{10,}", "", describe_findings(result.findings))
        first = told.setdefault((result.case, text), self.name)
        codes = ", ".join(dict.fromkeys(finding.code for finding in result.findings))
        return f"{codes}, as in {first}" * (first != self.name)

    def _run(self, show: Show | None = None, width: int = 0) -> Result:
        call = _lookahead(self.session).wait_for(self, self.submit, show, width)
        return runtime_of(self.config).result(self, self.planned.job, call, self._rerun())

    def _run_script(self, planned: PlannedScript) -> Result:
        """A script that does not get to its first step fails in one test, and its others are skipped."""
        stuck, job = self.config.stash.setdefault(_DID_NOT_START, {}), planned.job
        if stuck.get(job.case, self.name) != self.name:
            _lookahead(self.session).cancel(self)
            reason = f"the script does not get to its first step: see {stuck[job.case]}"
            skipped = Result.of(job, "skipped")
            return replace(skipped, nodeid=self.nodeid, topology="unknown", reason=reason, notes=[reason])
        # More tests than there are cores for would wait for a workspace, and get it in any order.
        width = runtime_of(self.config).settings.jobs or min(
            usable_cores() // job.placement.world_size, _WIDEST
        )
        with closing(ProgressLine(self.config, "starting", _SCRIPTS_PATIENCE)) as progress:
            result = self._run(
                lambda text: progress.show(text and f"{job.case}, {job.scenario}: {text}"), width
            )
        if result.outcome != "failed":
            return result
        if progress.was_shown:  # A job that is killed for its time prints no summary.
            say(self.config, f"ckpt: {job.case}, {job.scenario} failed: {headline(result)}")
        if result.model is None:
            stuck[job.case] = self.name
        kept = [f"{OUTPUT_IS_IN} {self._log}"] if self._log.exists() else []
        return replace(result, notes=[*result.notes, *kept])

    @cached_property
    def _log(self) -> Path:
        """pytest keeps the temporary folders of its last few runs."""
        folders: pytest.TempPathFactory = vars(self.config)["_tmp_path_factory"]
        return folders.mktemp("ckpt") / f"{self.planned.job.scenario}.log"

    def submit(self) -> Call[Result]:
        runtime, planned = runtime_of(self.config), self.planned
        if isinstance(planned, PlannedScript):
            job = replace(planned.job, beside=self._scenarios_beside(planned))
            command = replace(planned.script_job.command, log=str(self._log))
            script_job = replace(planned.script_job, job=job, command=command)
            return runtime.submit_script(self, script_job, runtime.settings)
        return runtime.submit(self, planned.job, planned.case, planned.route, runtime.settings)

    def _scenarios_beside(self, planned: PlannedScript) -> tuple[str, ...]:
        """Those of the same script that will run, which is known only once tests have been deselected."""
        others = [item.planned for item in self.session.items if isinstance(item, GeneratedTest)]
        return tuple(
            other.job.scenario
            for other in others
            if isinstance(other, PlannedScript) and other.script_job.batch == planned.script_job.batch
            if other is not planned and not other.job.skip
        )

    def can_share_the_machine(self, width: int) -> bool:
        """A user's route may write to a fixed path. Real weights, and users' models on a GPU, need memory."""
        runtime, planned = runtime_of(self.config), self.planned
        settings = runtime.settings
        if isinstance(planned, PlannedScript):  # It has a sandbox, and a model of any size.
            ranks = planned.job.placement.world_size
            is_safe = planned.job.placement.device == "cpu" and not settings.real_weights
            # Where it fills the cores, a later test would only keep the one that is shown waiting.
            is_safe = is_safe and 2 * ranks <= usable_cores()
            is_safe = is_safe and width * ranks * SCRIPT_RANK_MEMORY <= runtime.machine.memory
            return (is_safe or settings.jobs is not None) and not any(self.iter_markers("skip"))
        fits = planned.job.placement.device == "cpu" or (
            isinstance(planned.case.spec.build, Tiny)
            and width * GPU_WORKER_MEMORY <= runtime.machine.gpu_memory
        )
        is_safe = planned.route is None and not settings.real_weights and fits
        return (is_safe or settings.jobs is not None) and not any(self.iter_markers("skip"))

    def _rerun(self) -> str:
        if isinstance(self.planned, PlannedScript):
            options = [*self.planned.options, ("scenario", self.planned.job.scenario)]
            return rerun_line(self, runtime_of(self.config).settings, options)
        settings, job, case = runtime_of(self.config).settings, self.planned.job, self.planned.case.spec
        models = [case.build.architecture] if isinstance(case.build, Tiny) else settings.models
        chosen = [("model", model) for model in models if self.planned.is_from_option]
        axes = {name: getattr(job, name) for name in ("route", "topology", "dtype", "scenario")}
        if settings.scenarios == ("roundtrip",) and not self.config.getoption("ckpt_scenario"):
            del axes["scenario"]
        settings = replace(settings, real_weights=settings.real_weights and not case.fill)
        return rerun_line(self, settings, [("roundtrip", True), *chosen, *axes.items()])


def _lookahead(session: pytest.Session) -> Lookahead:
    config = session.config
    if _LOOKAHEAD not in config.stash:
        # An xdist worker does not know its next tests, and its peers fill the other cores.
        items = [] if hasattr(config, "workerinput") else session.items
        width = runtime_of(config).settings.jobs or min(2 * usable_cores(), _WIDEST)
        upcoming = [
            (item, item.submit, item.can_share_the_machine(width))
            if isinstance(item, GeneratedTest)
            else (item, None, False)
            for item in items
        ]
        config.stash[_LOOKAHEAD] = Lookahead(width, upcoming)
        config.add_cleanup(config.stash[_LOOKAHEAD].close)
    return config.stash[_LOOKAHEAD]
