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
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_ckpt.checks.interruption import tear_in
from pytest_ckpt.checks.record import Interruption, Trip
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.scenarios.overwrite import changed_source
from pytest_ckpt.scenarios.steps.loading import load_and_record
from pytest_ckpt.scenarios.steps.reference import with_reference
from pytest_ckpt.scenarios.steps.saving import save
from pytest_ckpt.scenarios.steps.subject import Subject
from pytest_ckpt.scenarios.steps.trips import complete, load_placement, round_trip, saved_by
from pytest_ckpt.scenarios.trial import Scenario, Trial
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


def run(trial: Trial) -> None:
    old = round_trip(trial)
    if not (old.reference and old.folder and trial.is_sound()):
        return
    saved, pristine, evidence = trial.checkpoint.parent, trial.new_folder(), trial.new_folder()
    _copy(saved, pristine)
    earlier = {"of the first save": old.reference.expected}
    rehearsal = trial.launch(_save_changed, None)
    new = complete(trial, replace(saved_by(trial, rehearsal), earlier=earlier))
    if not trial.is_sound():
        return
    cuts = [cut for rank in rehearsal.ranks for cut in _cuts(rank.index, rank.of(FileOperation), saved)]
    if not cuts:
        raise CannotRun("the save's file operations cannot be seen, so it cannot be interrupted")

    whole, weights = _fingerprint(pristine), [*old.folder.contents, *old.folder.unknown]
    trips: dict[str, Trip] = {}
    for cut in cuts:
        _copy(pristine, saved)
        trial.launch(_save_changed, cut, is_experiment=True)
        left = _fingerprint(saved)
        if (key := repr(left)) not in trips:
            on = load_placement(trial)
            load = trial.launch(load_and_record, old.reference, None, on=on, is_experiment=True)
            trips[key] = Trip(new.reference, load=load, earlier=earlier)
            if tear_in(trips[key]) and not any(evidence.iterdir()):
                _copy(saved, evidence)
        damaged = [
            name for name in weights if left.get(f"checkpoint/{name}") != whole.get(f"checkpoint/{name}")
        ]
        trial.record.interruptions.append(Interruption(cut.description, cut.rank, trips[key], damaged))
    _copy(evidence, saved)  # For --ckpt-keep.


def _inside(operation: FileOperation, folder: Path) -> bool:
    return operation.changes and Path(operation.path).is_relative_to(folder)


def _cuts(rank: int, log: Sequence[FileOperation], folder: Path) -> Iterator[Cut]:
    log = [operation for operation in log if _inside(operation, folder)]
    for index, operation in enumerate(log):
        name = str(Path(operation.path).relative_to(folder)).removeprefix("checkpoint/")
        where = "" if operation.line == "library code" else f" at {operation.line}"
        yield Cut(rank, index, f"rank {rank} is killed as it is about to {operation.verb} {name}{where}")
        if operation.verb in _WRITES:
            limit = _final_size(operation.path, log[index + 1 :]) // 2
            yield Cut(rank, index, f"rank {rank} is killed {limit} bytes into writing {name}{where}", limit)
            yield Cut(rank, index, f"the disk fills {limit} bytes into writing {name}{where}", limit, True)


def _final_size(path: str, later: Sequence[FileOperation]) -> int:
    for operation in later:
        if operation.verb == "rename to" and Path(path).is_relative_to(operation.source):
            path = str(operation.path / Path(path).relative_to(operation.source))
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _save_changed(trial: Trial, cut: Cut | None, rank: Rank) -> None:
    subject = Subject(trial, rank)
    model = changed_source(subject) if cut else with_reference(subject, lambda: changed_source(subject))[0]
    count = -1

    def before(operation: FileOperation) -> None:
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


def _copy(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, symlinks=True)


def _fingerprint(folder: Path) -> dict[str, str]:
    def of(path: Path) -> str:
        if path.is_symlink() or not path.is_file():
            return os.readlink(path) if path.is_symlink() else ""
        with open(path, "rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()

    return {str(path.relative_to(folder)): of(path) for path in sorted(folder.rglob("*"))}


INTERRUPT = Scenario("interrupt", run)
