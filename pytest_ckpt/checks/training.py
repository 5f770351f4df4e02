"""A route's resumed run has to go on exactly as the uninterrupted one does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_ckpt.checks.losses import WHAT_IS_SAVED, Loss, not_deterministic
from pytest_ckpt.checks.record import Record, ResumeTrial
from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.timelines import Timeline
from pytest_ckpt.core.events import FileOperation, Launch
from pytest_ckpt.core.result import Caution, Finding, NotRun, Remark, Restored
from pytest_ckpt.formats.folder import is_text
from pytest_ckpt.recording.training import LOSS, RESULT, Part, Parts

_WORK_LOST = (
    "The restart takes an older checkpoint or none, or does not restore the step count.",
    "Resume from the checkpoint with the highest step, compared as a number, and go on from that step.",
)
_SKIPPED = (
    "The restart counts more steps as done than the checkpoint holds.",
    "Save the number of finished steps, and start the loop at that number.",
)
_ONE_RANDOM_STATE = Finding(
    "resume-diverged",
    ["random state: torch"],
    "every rank resumes with one rank's random state",
    "That is right only while all ranks draw alike, as they were made to here. Yours may not.",
    "Save and restore each rank's own random state.",
)
_SCHEDULER = "scheduler"


def training_goes_on_alike(record: Record) -> Iterator[Remark]:
    if not record.trainings:
        yield NotRun("no training was resumed")
    for training in record.trainings:
        trips = [trip for trip in record.trips if trip.load is training.resumed]
        yield from _judge(
            training, any(comparison.differences.tensors for trip in trips for comparison in trip.comparisons)
        )


def _judge(training: ResumeTrial, lost_weights: bool) -> Iterator[Remark]:
    """The tensors check speaks of weights that did not come back, and of all that follows from them."""
    resumed = resumption_of(training)
    start = next(iter(resumed.ours.steps), None)
    trained = Timeline.of(training.resumed).steps
    if start is not None and start < training.step:
        message = (
            f"the checkpoint of step {training.step} was finished, but the restart began at step {start}"
        )
        yield Finding("work-lost", [], message, *_WORK_LOST)
        return
    if skipped := [step for step in resumed.reference.steps if step >= training.step and step not in trained]:
        yield Finding("resume-diverged", [], f"step {skipped[0]} was not trained after the load", *_SKIPPED)
        return
    losses = [loss for loss in resumed.losses if not (lost_weights and Part.WEIGHTS in loss.parts)]
    decisive = [key for key, runs in training.extremes.items() if decides_a_save(runs)]
    losses += [resumed.variables.loss_of(key, WHAT_IS_SAVED) for key in decisive]
    if losses and training.twins and (noise := Resumption(*map(Timeline.of, training.twins)).noise):
        losses = [loss for loss in losses if loss.at_load]
        if not losses:
            yield not_deterministic(noise)
            return
    yield from (_finding(loss, training.step) for loss in losses)
    statuses = resumed.restored() | ({Part.VARIABLE: "lost"} if decisive else {})
    yield from (Restored(part, status) for part, status in statuses.items())
    if training.has_one_random_state:
        yield Caution(_ONE_RANDOM_STATE)


def decides_a_save(extremes: Sequence[Launch]) -> bool:
    writes = ([event for event in run.events(FileOperation) if event.verb == "write"] for run in extremes)
    counts = {sum(not (is_text(each.path) or each.path.endswith(".json")) for each in run) for run in writes}
    return all(run.ok for run in extremes) and len(counts) > 1


def _finding(loss: Loss, first: int) -> Finding:
    """A route's findings name a weight without its part, and call the learning rate's part the scheduler."""
    parts = {_SCHEDULER if part == Part.RATE else part: names for part, names in loss.parts.items()}
    parts = {LOSS: []} if parts == {Part.WEIGHTS: [LOSS]} else parts
    found = replace(loss, parts=parts).finding(first)
    return replace(found, names=[name.removeprefix(f"{Part.WEIGHTS}: ") for name in found.names])


def resumption_of(training: ResumeTrial) -> Resumption:
    ours, theirs = Timeline.of(training.resumed).until(training.until), Timeline.of(training.whole)
    steps = dict(ours.steps)
    # Batches are recorded when the optimizer steps, and some of the first may have come before the save.
    for number in steps:
        if number - 1 not in theirs.steps or Part.DATA in theirs.steps[number - 1][0].parts:
            break
        steps[number] = [replace(step, parts=step.parts | {Part.DATA: {}}) for step in steps[number]]
    return Resumption(replace(ours, steps=steps), theirs)


def first_parts(launch: Launch) -> list[Parts] | None:
    """What each rank's first step starts from. None if a rank made no step."""
    timeline = Timeline.of(launch)
    if (first := next(iter(timeline.steps), None)) is None:
        return None
    return [
        {part: values for part, values in step.parts.items() if part != RESULT}
        | {_SCHEDULER: {key: state.values for key, state in held.objects.items() if state.part is Part.RATE}}
        for step, held in zip(timeline.steps[first], timeline.held[first, False], strict=True)
    ]
