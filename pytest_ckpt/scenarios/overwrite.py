"""Save, change the weights, and save to the same folder: the second model has to come back."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from pytest_ckpt.checks.audit import files_in
from pytest_ckpt.core.job import Placement
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.scenarios.steps.loading import Load, load
from pytest_ckpt.scenarios.steps.reference import EXPECTED, recorded
from pytest_ckpt.scenarios.steps.saving import save
from pytest_ckpt.scenarios.steps.subject import Subject
from pytest_ckpt.scenarios.steps.verifying import verify_save
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.state.fill import nudge
from pytest_ckpt.state.snapshot import Snapshot
from pytest_ckpt.topologies.wrapped import settle, unwrap
from pytest_ckpt.workers.rank import Rank

Stamps = dict[str, tuple[int, int, int]]


def run(trial: Trial) -> list[Finding]:
    truth, route = trial.folder / "truth", trial.route.spec
    findings = _overwrite(trial, truth, None)
    if route.resave and not findings:
        saved = trial.launch(_save_over_source, truth, on=Placement(trial.job.placement.device))
        findings = _labelled(verify_save(trial, saved, truth), "saving a loaded model over its source")
    for index in range(0 if findings else len(route.earlier)):
        trial.empty_checkpoint()
        findings += _labelled(_overwrite(trial, truth, index), "over a save in another layout")
    return findings


def _overwrite(trial: Trial, truth: Path, earlier: int | None) -> list[Finding]:
    saved = trial.launch(_save_twice, truth, earlier)
    now = _stamps(trial.checkpoint)
    stale = [name for first in saved.told("first save") for name in first if now.get(name) == first[name]]
    findings = verify_save(trial, saved, truth)
    if not stale or saved.findings:
        return findings
    trial.note(f"the second save left stale files of the first: {listed(stale)}")
    if earlier is not None and all(
        each.code == "file-invalid" and {*each.names} <= {*stale} for each in findings
    ):
        return []  # This scenario changed the layout, the right model came back, and the note names the rest.
    cause = f"The second save left stale files of the first: {listed(stale, 6)}."
    fix = "Save into a new folder and rename it into place, or delete the old weight files first."
    is_stale = ("bits-changed", "file-invalid", "tensor-unexpected")
    return [
        replace(each, message=f"{each.message}\nstale: {listed(stale, 6)}", cause=cause, fix=fix)
        if each.code in is_stale
        else each
        for each in findings
    ]


def _labelled(findings: list[Finding], label: str) -> list[Finding]:
    return [replace(finding, message=f"{label}: {finding.message}") for finding in findings]


def _stamps(folder: Path) -> Stamps:
    stats = {str(file.relative_to(folder)): file.stat() for file in files_in(folder)}
    return {name: (stat.st_ino, stat.st_mtime_ns, stat.st_size) for name, stat in stats.items()}


def changed_source(subject: Subject) -> nn.Module:
    model = subject.source()
    nudge(model)
    return model


def _save_twice(trial: Trial, truth: Path, earlier: int | None, rank: Rank) -> None:
    """Both saves in one process, as in training, where a cached state dict goes stale."""
    subject = Subject(trial, rank)
    recorded(subject, lambda: changed_source(subject), truth)
    wrapped = subject.wrap(subject.source())
    save(subject, wrapped, None if earlier is None else subject.route.earlier[earlier])
    rank.barrier()
    if rank.index == 0:
        rank.tell("first save", _stamps(trial.checkpoint))
    nudge(unwrap(settle(wrapped.model)))
    rank.barrier()
    save(subject, wrapped)


def _save_over_source(trial: Trial, truth: Path, rank: Rank) -> None:
    subject = Subject(trial, rank)
    loaded = load(subject, Load(trial.checkpoint, truth), Snapshot.read(truth / EXPECTED))
    save(subject, subject.wrap(loaded.models[0]))


OVERWRITE = Scenario("overwrite", run)
