"""Train, save and go on. A new process that loads the checkpoint has to go on in the same way.

That process saves too, and a third resumes from there.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_ckpt.checks.record import ResumeTrial, RoundTrip
from pytest_ckpt.checks.timelines import Timeline
from pytest_ckpt.checks.training import decides_a_save, resumption_of
from pytest_ckpt.core.declared import Route
from pytest_ckpt.core.events import FileOperation, Launch
from pytest_ckpt.formats.folder import is_text
from pytest_ckpt.recording.events import Reference, StepWeights
from pytest_ckpt.recording.training import Part, Step
from pytest_ckpt.scenarios.steps.training import FIRST_SAVE, SECOND_SAVE, TrainingSpec, run_training
from pytest_ckpt.scenarios.steps.trips import load_elsewhere, with_files
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.state.state import State, assemble
from pytest_ckpt.topologies.topology import Topology

_WRITES = ("write", "create", "rename to")


def run(trial: Trial, in_step: bool = False) -> None:
    record, spec = trial.record, TrainingSpec(in_step=in_step)
    whole, saved = first_run(trial, spec)
    second = TrainingSpec(FIRST_SAVE, SECOND_SAVE, in_step=in_step)
    there = replace(trial, place=trial.copy_of_checkpoint())
    trip = _resume(trial, trained_trip(trial, saved, FIRST_SAVE), there.checkpoint, second)
    if not (trip.reference and trip.load and trip.load.ok):
        return
    if not in_step and _share_one_random_state(trip.load, whole):
        record.launches.clear()
        record.trips.clear()
        trial.empty_checkpoint()
        return run(trial, in_step=True)
    saves_again = _saves_between(trip.load, there.checkpoint, SECOND_SAVE - 1, SECOND_SAVE + 1)
    training = ResumeTrial(whole, trip.load, FIRST_SAVE, until=SECOND_SAVE if saves_again else None)
    _compare(trial, _with_extremes(trial, training, second, trip.reference), spec)
    if trial.is_sound() and saves_again:
        _resume_again(trial, there, trip.load, second, trip.reference)
    elif trial.is_sound():
        trial.note("the resumed run wrote no checkpoint of its own, so it was not resumed a second time")


def first_run(trial: Trial, spec: TrainingSpec) -> tuple[Launch, Launch]:
    """The uninterrupted run, and the one that left its checkpoint in the trial's folder.

    They are one, unless the loop goes on saving. A restart might then take a later checkpoint.
    """
    whole = trial.launch(run_training, spec, None, saves=True)
    if not (whole.ok and trial.route.spec.train and _saves_between(whole, trial.checkpoint, FIRST_SAVE + 1)):
        return whole, whole
    trial.empty_checkpoint()
    return whole, trial.launch(run_training, replace(spec, stop_at=FIRST_SAVE), None, saves=True)


def trained_trip(trial: Trial, saved: Launch, step: int) -> RoundTrip:
    """The first half of a trip, for a run that saved before this step."""

    def at(number: int) -> list[State]:
        firsts = (
            next(event for event in rank.of(StepWeights) if event.step == number) for rank in saved.ranks
        )
        return assemble([each.state for each in firsts])

    trip = RoundTrip(save=saved, saved_to=trial.checkpoint, step=step)
    if not saved.ok:
        return trip
    by_rank = at(step)
    earlier = {f"from before step {each}": at(each)[0] for each in Timeline.of(saved).steps if each < step}
    reference = replace(saved.events(Reference)[0], expected=by_rank[0])
    return with_files(trial, replace(trip, reference=reference, by_rank=by_rank, earlier=earlier))


def _resume(trial: Trial, trip: RoundTrip, copy: Path, spec: TrainingSpec) -> RoundTrip:
    if trip.has_content:
        trip = load_elsewhere(trial, trip, copy, partial(_load, spec))
    trial.record.trips.append(trip)
    return trip


def _load(spec: TrainingSpec, trial: Trial, trip: RoundTrip) -> RoundTrip:
    return replace(trip, load=trial.launch(run_training, spec, trip.reference, saves=bool(spec.save_at)))


def _resume_again(trial: Trial, there: Trial, parent: Launch, spec: TrainingSpec, source: Reference) -> None:
    saved = parent
    if trial.route.spec.train and _saves_between(parent, there.checkpoint, SECOND_SAVE + 1):
        there = replace(trial, place=trial.copy_of_checkpoint())
        saved = there.launch(run_training, replace(spec, stop_at=SECOND_SAVE), source, saves=True)
    trip = trained_trip(there, saved, SECOND_SAVE)
    reference = trip.reference and replace(trip.reference, built=source.built)
    trip = replace(trip, reference=reference, label="from the checkpoint that the resumed run wrote")
    trip = _resume(
        there, trip, there.copy_of_checkpoint(), TrainingSpec(SECOND_SAVE, None, in_step=spec.in_step)
    )
    if trip.load and trip.load.ok:
        _compare(trial, ResumeTrial(parent, trip.load, SECOND_SAVE), TrainingSpec(in_step=spec.in_step))


def _with_extremes(trial: Trial, training: ResumeTrial, spec: TrainingSpec, source: Reference) -> ResumeTrial:
    """Try the variables that differ in the resumed loop: all at once, and if that tells, one by one."""
    resumed = resumption_of(training)

    def extremes(*keys: str) -> tuple[Launch, ...]:
        there = (replace(trial, place=trial.copy_of_checkpoint()) for _ in range(2))
        specs = zip(
            there,
            (replace(spec, variables=values) for values in resumed.variables.extremes(keys)),
            strict=True,
        )
        return tuple(place.launch(run_training, moved, source, is_experiment=True) for place, moved in specs)

    together = extremes(*resumed.variables.suspects) if resumed.variables.suspects else ()
    if not decides_a_save(together) and all(run.ok for run in together):
        return training
    return replace(training, extremes={key: extremes(key) for key in resumed.variables.suspects})


def _compare(trial: Trial, training: ResumeTrial, first: TrainingSpec) -> None:
    """Runs that agree have proved themselves deterministic. If they differ, that has to be checked."""
    training = replace(training, has_one_random_state=first.in_step)
    if resumption_of(training).losses:
        scratch = replace(
            trial, place=trial.new_folder() / "checkpoint", has_other_seed=bool(trial.route.pickled)
        )
        scratch.checkpoint.mkdir()
        again = scratch.launch(run_training, first, None, is_experiment=True)
        training = replace(training, twins=(again, trial.record.launches[0]))
    trial.record.trainings.append(training)


def _saves_between(run: Launch, folder: Path, after: int, before: int | None = None) -> bool:
    """Whether more than text was written to the folder after the start of one step, and before another's."""
    for rank in run.ranks:
        step = -1
        for event in rank.events:
            step = event.number if isinstance(event, Step) else step
            is_due = after <= step and (before is None or step < before)
            if not (is_due and isinstance(event, FileOperation) and event.verb in _WRITES):
                continue
            if Path(event.path).is_relative_to(folder.parent) and not is_text(event.path):
                return True
    return False


def _share_one_random_state(resumed: Launch, whole: Launch) -> bool:
    ours, theirs = Timeline.of(resumed).steps, Timeline.of(whole).steps
    if next(iter(ours), None) != FIRST_SAVE:
        return False
    restored, saved = (
        {step.parts[Part.RANDOM]["torch"] for step in run[FIRST_SAVE]} for run in (ours, theirs)
    )
    return len(restored) == 1 and restored < saved


def unsuited(route: Route, topology: Topology) -> str | None:
    if route.resumable:
        return None
    return f"route {route.name} does not save training state; resume needs resumable=True"


RESUME = Scenario("resume", run, unsuited, trains=True, runs_on_nodes=True)
