"""Cut a second save short at every point: the folder has to load as wholly the old state or the new.

This tests the death of a process and a full disk. It does not test loss of power, where what was not
synced is lost too.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_ckpt.checks.interruption import tear_in
from pytest_ckpt.checks.record import Interruption, Restarts, RoundTrip
from pytest_ckpt.checks.timelines import Timeline
from pytest_ckpt.checks.training import first_parts
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import Launch
from pytest_ckpt.formats.folder import is_text
from pytest_ckpt.recording.disruptions import Disruption, Disruptor, disruptions_of
from pytest_ckpt.recording.events import Reference
from pytest_ckpt.recording.file_log import size_of
from pytest_ckpt.scenarios.overwrite import changed_source
from pytest_ckpt.scenarios.steps.loading import load_and_record
from pytest_ckpt.scenarios.steps.saving import save, with_reference
from pytest_ckpt.scenarios.steps.subject import UnderTest
from pytest_ckpt.scenarios.steps.training import FIRST_SAVE, TrainingSpec, run_training
from pytest_ckpt.scenarios.steps.trips import complete, load_placement, round_trip, saved_by
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.workers.rank import Rank

_SETTINGS = re.compile(r"config[^/]*\.(json|ya?ml|toml)$")
_NEXT_SAVE = 2 * FIRST_SAVE


def run(trial: Trial) -> None:
    if trial.route.spec.save:
        _interrupt_weights(trial)
    if trial.route.spec.resumable and trial.is_sound():
        _interrupt_training(trial)


def _interrupt_weights(trial: Trial) -> None:
    old = round_trip(trial)
    if not (old.reference and trial.is_sound()):
        return
    pristine, earlier = (
        _copy(trial.checkpoint.parent, trial.new_folder()),
        {"of the first save": old.reference.expected},
    )
    rehearsal = trial.launch(_save_changed, None, saves=True)
    new = complete(trial, replace(saved_by(trial, rehearsal), earlier=earlier))

    def load() -> RoundTrip:
        done = trial.launch(
            load_and_record, old.reference, None, on=load_placement(trial), is_experiment=True
        )
        return RoundTrip(new.reference, load=done, earlier=earlier)

    if trial.is_sound():
        _cut_everywhere(trial, pristine, rehearsal, _save_changed, load)


def _save_changed(trial: Trial, cut: Disruption | None, rank: Rank) -> None:
    subject = UnderTest(trial, rank)
    model = changed_source(subject) if cut else with_reference(subject, lambda: changed_source(subject))[0]
    save(
        subject,
        subject.wrap(model),
        before_operation=Disruptor(cut, trial.checkpoint.parent, rank.index, rank.emit).before,
    )


def _interrupt_training(trial: Trial) -> None:
    """The second save is that of a resumed run. Restarts from the whole folders show what is right."""
    trial.empty_checkpoint()
    is_optional = trial.route.spec.save is not None  # The model need not be one that can be trained.
    first = trial.launch(
        run_training,
        TrainingSpec(stop_at=FIRST_SAVE, in_step=True),
        None,
        is_experiment=is_optional,
        saves=not is_optional,
    )
    if not first.ok:
        trial.note("the training state was not interrupted, as the model could not be trained; see resume")
        return
    saved, source = trial.checkpoint.parent, first.events(Reference)[0]
    pristine = _copy(saved, trial.new_folder())
    rehearsal = trial.launch(_train_and_save, source, None, is_experiment=is_optional, saves=not is_optional)
    if not (rehearsal.ok and _NEXT_SAVE in (steps := Timeline.of(rehearsal).steps)):
        trial.note("the training state was not interrupted, as the run could not be resumed; see resume")
        return

    def restart(folder: Path) -> list[Launch]:
        """Only a route's own loop is told from which step to go on."""
        done = []
        for start in (FIRST_SAVE, _NEXT_SAVE) if trial.route.spec.train else (FIRST_SAVE,):
            _copy(folder, saved)
            done.append(
                trial.launch(
                    run_training, TrainingSpec(start, None, 0, in_step=True), source, is_experiment=True
                )
            )
        _copy(folder, saved)
        return done

    new = _copy(saved, trial.new_folder())
    weights = [[each.parts["weights"] for each in steps[step]] for step in (FIRST_SAVE, _NEXT_SAVE)]
    wholes = [parts for each in (*restart(pristine), *restart(new)) if (parts := first_parts(each))]
    wholes = [parts for parts in wholes if [part["weights"] for part in parts] in weights]
    _cut_everywhere(
        trial,
        pristine,
        rehearsal,
        partial(_cut_training, source),
        lambda: Restarts(restart(_copy(saved, trial.new_folder())), wholes),
    )


def _train_and_save(trial: Trial, source: Reference, cut: Disruption | None, rank: Rank) -> None:
    spec = TrainingSpec(FIRST_SAVE, _NEXT_SAVE, _NEXT_SAVE, in_step=True, overwrites=True)
    run_training(
        trial, spec, source, rank, Disruptor(cut, trial.checkpoint.parent, rank.index, rank.emit).before
    )


def _cut_training(source: Reference, trial: Trial, cut: Disruption, rank: Rank) -> None:
    _train_and_save(trial, source, cut, rank)


def _cut_everywhere(
    trial: Trial,
    pristine: Path,
    rehearsal: Launch,
    task: Callable[..., None],
    load: Callable[[], RoundTrip | Restarts],
) -> None:
    """Run `task(trial, cut, rank)` over the pristine folder for each cut, and load each new state of it."""
    saved, evidence = trial.checkpoint.parent, None

    def name_of(path: str) -> str:
        return str(Path(path).relative_to(saved)).removeprefix("checkpoint/")

    if not (cuts := list(disruptions_of(rehearsal, name_of, lambda path: size_of(path) or 0))):
        raise CannotRun("the save's file operations cannot be seen, so it cannot be interrupted")
    old, new = _fingerprint(pristine), _fingerprint(saved)
    loads: dict[str, RoundTrip | Restarts] = {}
    for cut in cuts:
        _copy(pristine, saved)
        trial.launch(task, cut, is_experiment=True)
        left = _fingerprint(saved)
        if (key := repr(left)) not in loads:
            loads[key] = load()
        changed = [name for name, was in old.items() if was and left.get(name) != was]
        torn = [
            name
            for name in changed
            if _SETTINGS.search(name) and name in left and left[name] != new.get(name, left[name])
        ]
        damaged = [
            name for name in changed if name in torn or (not is_text(name) and _is_large(pristine / name))
        ]
        each = Interruption(
            cut.description, cut.rank, loads[key], damaged, [Path(name).name for name in torn]
        )
        trial.record.interruptions.append(each)
        if evidence is None and tear_in(each):
            evidence = _copy(saved, trial.new_folder())
    if evidence:
        _copy(evidence, saved)  # For --ckpt-keep.


def _is_large(file: Path) -> bool:
    """Too large for a link or a pointer to the newest checkpoint."""
    return not file.is_symlink() and file.stat().st_size > 128


def _copy(source: Path, target: Path) -> Path:
    shutil.rmtree(target, ignore_errors=True)
    return Path(shutil.copytree(source, target, symlinks=True))


def _fingerprint(folder: Path) -> dict[str, str]:
    def of(path: Path) -> str:
        if path.is_symlink() or not path.is_file():
            return os.readlink(path) if path.is_symlink() else ""
        with open(path, "rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()

    return {str(path.relative_to(folder)): of(path) for path in sorted(folder.rglob("*"))}


INTERRUPT = Scenario("interrupt", run, trains=True)
