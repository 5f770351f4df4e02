"""Cut a second save short at every point: the folder has to load as wholly the old model or the new.

This tests the death of a process and a full disk. It does not test loss of power, where what was not
synced is lost too.
"""

import ctypes
import hashlib
import os
import resource
import shutil
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from pytest_ckpt.checks.audit import files_in
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.recording.file_log import Operation
from pytest_ckpt.scenarios.overwrite import changed_source
from pytest_ckpt.scenarios.steps.loading import Load, load, whole_tensors
from pytest_ckpt.scenarios.steps.reference import EXPECTED, recorded
from pytest_ckpt.scenarios.steps.saving import operations, save
from pytest_ckpt.scenarios.steps.subject import Subject
from pytest_ckpt.scenarios.steps.verifying import load_placement, round_trip, verify_save
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.state.snapshot import Snapshot
from pytest_ckpt.state.tensors import digest
from pytest_ckpt.workers.rank import Rank

_WRITES = ("write", "create", "update", "append to")


@dataclass(frozen=True)
class Cut:
    """Stop `rank` at its `index`th operation: before it, or once it has written `limit` bytes."""

    rank: int
    index: int
    description: str
    limit: int | None = None
    disk_full: bool = False


def run(trial: Trial) -> list[Finding]:
    old, new = trial.folder / "old", trial.folder / "new"
    if findings := round_trip(trial, old):
        return findings
    saved, pristine, evidence = trial.checkpoint.parent, trial.folder / "pristine", trial.folder / "torn"
    _copy(saved, pristine)
    rehearsal = trial.launch(_save_changed, new, None)
    if findings := verify_save(trial, rehearsal, new):
        return findings
    cuts = [cut for rank, log in operations(rehearsal).items() for cut in _cuts(rank, log, saved)]
    if not cuts:
        raise CannotRun("the save's file operations cannot be seen, so it cannot be interrupted")

    verdicts: dict[str, tuple[str, str, list[str]] | None] = {_fingerprint(pristine): None}
    torn: dict[str, list[tuple[Cut, str, list[str]]]] = {}
    for cut in cuts:
        _copy(pristine, saved)
        trial.launch(_save_changed, None, cut)
        if (state := _fingerprint(saved)) not in verdicts:
            verdicts[state] = _judge_folder(trial, old, new)
        if verdict := verdicts[state]:
            if not torn:
                _copy(saved, evidence)
            torn.setdefault(verdict[0], []).append((cut, *verdict[1:]))
    if torn:
        _copy(evidence, saved)  # For --ckpt-keep.
    trial.note(f"the save was cut short at {len(cuts)} points; loss of power is not tested")
    return [_finding(kind, found, len(cuts)) for kind, found in torn.items()]


def _finding(kind: str, found: list[tuple[Cut, str, list[str]]], total: int) -> Finding:
    cut, detail, names = found[0]
    lines = [f"{cut.description}: the folder {kind}{more(len(found) - 1)}", detail]
    lines += [f"also when {each.description}" for each, _, _ in found[1:6]]
    cause = (
        f"The save changes the old checkpoint in place, so {len(found)} of {total} interruptions destroy it."
    )
    fix = (
        "Write everything under new names, then switch over by one os.replace: of a single file, or of a "
        "symlink or pointer file that names the new folder. Delete the old one last."
    )
    return Finding(
        "torn-checkpoint", names, "\n".join(lines), cause, fix, sorted({each.rank for each, _, _ in found})
    )


def _inside(operation: Operation, folder: Path) -> bool:
    return Path(operation.path).is_relative_to(folder)


def _cuts(rank: int, log: Sequence[Operation], folder: Path) -> Iterator[Cut]:
    log = [operation for operation in log if _inside(operation, folder)]
    for index, operation in enumerate(log):
        name = str(Path(operation.path).relative_to(folder)).removeprefix("checkpoint/")
        where = "" if operation.line == "library code" else f" at {operation.line}"
        yield Cut(rank, index, f"rank {rank} is killed as it is about to {operation.verb} {name}{where}")
        if operation.verb in _WRITES:
            limit = _final_size(operation.path, log[index + 1 :]) // 2
            yield Cut(rank, index, f"rank {rank} is killed {limit} bytes into writing {name}{where}", limit)
            yield Cut(rank, index, f"the disk fills {limit} bytes into writing {name}{where}", limit, True)


def _final_size(path: str, later: Sequence[Operation]) -> int:
    for operation in later:
        if operation.verb == "rename to" and Path(path).is_relative_to(operation.source):
            path = str(operation.path / Path(path).relative_to(operation.source))
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _save_changed(trial: Trial, truth: Path | None, cut: Cut | None, rank: Rank) -> None:
    subject = Subject(trial, rank)
    model = recorded(subject, lambda: changed_source(subject), truth) if truth else changed_source(subject)
    count = -1

    def before(operation: Operation) -> None:
        nonlocal count
        count += _inside(operation, trial.checkpoint.parent)
        if cut is None or (cut.rank, cut.index) != (rank.index, count):
            return
        if cut.limit is None:
            os.kill(os.getpid(), signal.SIGKILL)
        else:  # This limit stops native writers too. Python ignores its signal, and the write then fails.
            if not cut.disk_full:
                ctypes.CDLL(None).signal(int(signal.SIGXFSZ), None)  # Unlike `signal`, works on any thread.
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (cut.limit, resource.getrlimit(resource.RLIMIT_FSIZE)[1])
            )

    save(subject, subject.wrap(model), before_operation=before)


def _judge_folder(trial: Trial, old: Path, new: Path) -> tuple[str, str, list[str]] | None:
    """How the folder is torn, a detail, and the tensors that stayed old. None if it is whole."""
    done = trial.launch(_load_digests, old, on=load_placement(trial))
    if done.findings:
        return "fails to load", done.findings[0].message.splitlines()[0], []
    before, after = (Snapshot.read(folder / EXPECTED).digests() for folder in (old, new))
    # What a route leaves out is the old model's here, whichever save the rest came from.
    left_out, *models = done.ranks[0].value
    changed = [name for name in before if before[name] != after[name] and name not in left_out]
    for found in models:
        stayed = [name for name in changed if found.get(name) == before[name]]
        moved = [name for name in changed if found.get(name) == after[name]]
        if lost := [name for name in changed if name not in stayed and name not in moved]:
            return (
                "silently loads mixed or damaged tensors",
                f"wholly neither old nor new: {listed(lost)}",
                lost,
            )
        if stayed and moved:
            return "silently mixes the two models", f"old: {listed(stayed)}; new: {listed(moved)}", stayed
    return None


def _load_digests(trial: Trial, truth: Path, rank: Rank) -> list[object]:
    snapshot = Snapshot.read(truth / EXPECTED)
    loaded = load(Subject(trial, rank), Load(trial.checkpoint, truth), snapshot)
    dtypes = {name: getattr(torch, entry.stored_as) for name, entry in snapshot.tensors.items()}
    models = (whole_tensors(model).items() for model in loaded.models)
    # The round trip before has judged the dtypes, of which a model may upcast some on purpose.
    return [
        loaded.left_out,
        *({name: digest(t.to(dtypes.get(name))) for name, t in tensors} for tensors in models),
    ]


def _copy(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, symlinks=True)


def _fingerprint(folder: Path) -> str:
    state = hashlib.sha256(
        repr(
            [(str(p.relative_to(folder)), p.is_symlink() and p.readlink()) for p in sorted(folder.rglob("*"))]
        ).encode()
    )
    for file in files_in(folder):
        with open(file, "rb") as opened:
            state.update(hashlib.file_digest(opened, "sha256").digest())
    return state.hexdigest()


INTERRUPT = Scenario("interrupt", run)
