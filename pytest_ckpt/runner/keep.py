"""`--ckpt-keep`: a folder for each failure, with its checkpoint and a script that shows it again."""

import contextlib
import os
import pickle
import shutil
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_ckpt.core.result import Finding
from pytest_ckpt.goldens import slug
from pytest_ckpt.reports.text import describe, describe_findings
from pytest_ckpt.runner import remote
from pytest_ckpt.workers.client import Server
from pytest_ckpt.workers.pickling import MOVED, relocated, users_files
from pytest_ckpt.workers.scratch import new_folder
from pytest_ckpt.zoo.builders import Configured

if TYPE_CHECKING:
    from pytest_ckpt.scenarios.trial import Trial

_SCRIPT = '''\
"""Runs one checkpoint test again: `python repro.py [PROJECT]` fails for as long as the failure stands."""

from pathlib import Path

from pytest_ckpt.runner.keep import run_again

raise SystemExit(run_again(Path(__file__).resolve().parent))
'''


@dataclass(frozen=True)
class Keep:
    """Made in pytest and called in the conductor, before that removes the trial's folder."""

    root: Path
    project: Path
    sources: list[Path]
    """The project's modules that pytest has imported, relative to it."""

    @classmethod
    def of(cls, root: Path, project: Path) -> "Keep":
        inside = [file for file in users_files() if file.is_relative_to(project) and file.exists()]
        return cls(root, project, [file.relative_to(project) for file in inside])

    def __call__(self, trial: "Trial", findings: list[Finding]) -> None:
        from pytest_ckpt.runner.repro import plain_script

        try:
            folder = new_folder(self.root, slug("-".join(trial.job.parts)))
            (folder / "findings.txt").write_text(describe_findings(findings) + "\n", encoding="utf-8")
            if trial.checkpoint.is_dir():
                shutil.copytree(trial.checkpoint, folder / "checkpoint", symlinks=True)
            script = plain_script(trial, findings, folder) or self._pack(trial, folder)
            (folder / "repro.py").write_text(script, encoding="utf-8")
        except Exception as error:  # The findings matter more than their copy.
            trial.note(f"could not be kept in {self.root}: {type(error).__name__}: {error}")
        else:
            trial.note(f"kept in {folder}")

    def _pack(self, trial: "Trial", folder: Path) -> str:
        route = trial.route if trial.route.pickled else None
        sources = self.sources if route or trial.case.pickled else []
        for source in sources:
            (folder / "project" / source).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.project / source, folder / "project" / source)
        path = [entry for entry in sys.path if not entry.startswith((sys.prefix, sys.base_prefix))]
        place = self.project, os.path.relpath(self.project, folder), sources, os.getcwd(), path
        test = trial.job, trial.case, route, trial.settings
        (folder / "test.pickle").write_bytes(pickle.dumps((place, test)))
        return _SCRIPT


def run_again(folder: Path) -> int:
    """Run a kept test on the project's code as it is now, or else on its copy. Returns the exit status."""
    place, (job, case, route, settings) = pickle.loads((folder / "test.pickle").read_bytes())
    old, beside, sources, cwd, path = place
    places = [*map(Path, sys.argv[1:2]), folder / beside, old, Path.cwd(), folder / "project", folder]
    project = next(place for place in places if all((place / file).exists() for file in [".", *sources]))
    print(f"The project is {project.resolve()}")
    os.environ[MOVED] = f"{old}\n{project.resolve()}"
    sys.path[:0] = map(relocated, path)
    os.chdir(relocated(cwd) if os.path.isdir(relocated(cwd)) else project)
    if isinstance(build := case.spec.build, Configured):
        build = replace(
            build,
            file=relocated(build.file),
            code_from=relocated(build.code_from),
            adapter=relocated(build.adapter),
        )
        case = replace(case, spec=replace(case.spec, build=build))
    settings = replace(settings, golden=relocated(settings.golden))
    with contextlib.closing(Server(remote.WARM_UP)) as server:
        machine = server.call(remote.survey, job.placement.device)
        task = partial(remote.execute, job, case, route, settings, machine, server.scratch)
        result = server.submit(task, needs_other_seed=route is not None).result()
    print(describe(result) if result.findings else f"The failure did not show. {result.reason}")
    return 2 if result.outcome == "skipped" else int(bool(result.findings))
