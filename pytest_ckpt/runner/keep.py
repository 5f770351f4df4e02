"""`--ckpt-keep`: a folder for each failure, with its checkpoint and a script that shows it again."""

import contextlib
import itertools
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_ckpt.core.result import Finding, Result
from pytest_ckpt.goldens.store import slug
from pytest_ckpt.reports.text import describe, describe_findings
from pytest_ckpt.workers.client import Server

if TYPE_CHECKING:
    from pytest_ckpt.scenarios.trial import Trial


@dataclass(frozen=True)
class Keep:
    """Made in pytest and called in the conductor, before that removes the trial's folder."""

    root: Path

    def __call__(self, trial: "Trial", findings: list[Finding]) -> None:
        from pytest_ckpt.runner.repro import write_repro

        try:
            folder = self._new_folder(slug("-".join(trial.job.parts)))
            (folder / "findings.txt").write_text(describe_findings(findings) + "\n", encoding="utf-8")
            if trial.checkpoint.is_dir():
                shutil.copytree(trial.checkpoint, folder / "checkpoint", ignore_dangling_symlinks=True)
            write_repro(trial, findings, folder)
        except Exception as error:  # The findings matter more than their copy.
            trial.note(f"could not be kept in {self.root}: {type(error).__name__}: {error}")
        else:
            trial.note(f"kept in {folder}")

    def _new_folder(self, name: str) -> Path:
        """Never one that exists, so nothing is overwritten or deleted."""
        self.root.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = self.root / (name if number == 1 else f"{name}-{number}")
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
        return folder


def run_again(test: Path) -> int:
    """What the `repro.py` of a user's case or route calls. Returns its exit status."""
    with contextlib.closing(Server()) as server:
        job, case, route, settings = pickle.loads(test.read_bytes())
        machine = server.call("pytest_ckpt.runner.machine:survey", job.placement.device)
        arguments = job, case, route, settings, machine, server.scratch
        result: Result = server.call("pytest_ckpt.runner.execute:execute", *arguments)
    print(describe(result) if result.findings else f"The failure did not show. {result.reason}")
    return int(bool(result.findings))
