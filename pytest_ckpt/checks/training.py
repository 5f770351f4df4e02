"""A run that resumes from a checkpoint has to go on exactly as the uninterrupted one does."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_ckpt.checks.blame import rounded_through
from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.record import Record, Training
from pytest_ckpt.core.events import Launch
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark
from pytest_ckpt.recording.events import Step
from pytest_ckpt.state.tensors import LazyTensor

# The parts of a step, in the order in which one's difference brings on the next's.
PARTS = ("weights", "optimizer", "scheduler", "data", "random state", "loss")
_SAVED = ("weights", "optimizer", "scheduler", "random state")
Parts = dict[str, dict[str, Any]]

_SAVE_OPTIMIZER = (
    "Save optimizer.state_dict() and load it. Under FSDP use get_optimizer_state_dict on both sides."
)
AT_LOAD = {
    "scheduler": (
        "The schedule was not restored.",
        "Save scheduler.state_dict(), and load it after the optimizer's.",
    ),
    "data": (
        "The resumed run feeds the model other batches, so it has lost its place in the data.",
        "Save the epoch, the position in it and the sampler's seed, and skip the batches that were trained.",
    ),
    "random state": (
        "Dropout and shuffling draw other numbers from here on.",
        "Save each rank's torch.get_rng_state(), on a GPU torch.cuda.get_rng_state() too, and numpy's and "
        "Python's if used. Restore them last.",
    ),
    "loss": (
        "The recorded state is equal, so the model keeps state that no checkpoint holds.",
        "Keep it in a persistent buffer, or in get_extra_state().",
    ),
}
_OTHER_PARAMETERS = (
    "The load gave the model new parameters, and the optimizer still holds the old ones.",
    "Load without assign=True, or make the optimizer after the load.",
)
_SAVED_EARLY = (
    "The schedule was restored, but it is one step behind.",
    "Save after scheduler.step().",
)
_WORK_LOST = (
    "The restart takes an older checkpoint or none, or does not restore the step count.",
    "Resume from the checkpoint with the highest step, compared as a number, and go on from that step.",
)
_SKIPPED = (
    "The restart counts more steps as done than the checkpoint holds.",
    "Save the number of finished steps, and start the loop at that number.",
)
_LATER = (
    "All that is recorded matched after the load, so training depends on state that the checkpoint lacks, "
    "such as a counter, a loss scaler or accumulated gradients.",
    "Save every variable that the loop carries from one step to the next, and restore it.",
)


@dataclass(frozen=True)
class Divergence:
    """The first step and part in which two runs differ, with both values of each name that does."""

    step: int
    part: str
    values: dict[str, tuple[Any, Any]]
    ranks: list[int]

    def describe(self, saved_at: int) -> str:
        when = "right after the load" if self.step == saved_at else f"the save was before step {saved_at}"
        return (
            f"first difference at step {self.step} ({when}), in the {self.part}: {listed(list(self.values))}"
        )


def training_goes_on_alike(record: Record) -> Iterator[Remark]:
    if not record.trainings:
        yield NotRun("no training was resumed")
    for training in record.trainings:
        trips = [trip for trip in record.trips if trip.load is training.resumed]
        if any(each.differences.tensors for trip in trips for each in trip.comparisons):
            yield NotRun("the weights did not come back")
        else:
            yield from _judge(training)


def _judge(training: Training) -> Iterator[Remark]:
    start = first_step(training.resumed)
    if start is not None and start < training.step:
        message = (
            f"the checkpoint of step {training.step} was finished, but the restart began at step {start}"
        )
        yield Finding("work-lost", [], message, *_WORK_LOST)
        return
    trained = steps_of(training.resumed)[0]
    if skipped := [
        step for step in steps_of(training.whole)[0] if step >= training.step and step not in trained
    ]:
        yield Finding("resume-diverged", [], f"step {skipped[0]} was not trained after the load", *_SKIPPED)
        return
    if (found := first_divergence(training.resumed, training.whole, training.until)) is None:
        return
    is_of_the_save = found.step == training.step and found.part in _SAVED  # No noise can excuse that.
    if training.twins and not is_of_the_save and (noise := first_divergence(*training.twins)):
        where = f"at step {noise.step}, in the {noise.part}"
        reason = f"training is not deterministic: two uninterrupted runs differ {where}"
        yield NotRun(f"{reason}. The state right after the load is right", skips=True)
        return
    names = [name if found.part in ("weights", "loss") else f"{found.part}: {name}" for name in found.values]
    advice = _advice(training, found)
    yield Finding("resume-diverged", names, found.describe(training.step), *advice, found.ranks)


def _advice(training: Training, found: Divergence) -> Advice:
    is_at_load = found.step == training.step
    if is_at_load and found.part == "optimizer":
        return of_optimizer(found.values)
    now, was = found.values.get("last_epoch", ("", ""))
    if is_at_load and now.isdigit() and was == str(int(now) + 1):
        return _SAVED_EARLY
    resumed, whole = (
        [each for each in launch.events(Step) if training.step <= each.number <= found.step]
        for launch in (training.resumed, training.whole)
    )
    if found.part not in ("scheduler", "data") and (advice := of_mode(resumed, whole)):
        return advice
    return AT_LOAD.get(found.part, ("", "")) if is_at_load or found.part in ("data", "loss") else _LATER


def steps_of(launch: Launch) -> list[dict[int, Parts]]:
    """For each rank, the parts of each step."""
    runs: list[dict[int, Parts]] = [{} for _ in launch.ranks]
    for run, rank in zip(runs, launch.ranks, strict=True):
        for step in rank.of(Step):
            run.setdefault(step.number, {}).update(step.parts)
    return runs


def first_step(launch: Launch) -> int | None:
    return next(iter(steps_of(launch)[0]), None)


def first_parts(launch: Launch) -> list[Parts] | None:
    """What each rank's first step starts from, by digest. None if a rank made no step."""
    firsts = [next(iter(steps.values()), None) for steps in steps_of(launch)]
    if None in firsts:
        return None
    return [
        {
            part: {name: _value(each) for name, each in values.items()}
            for part, values in (parts or {}).items()
        }
        for parts in firsts
    ]


def first_divergence(second: Launch, first: Launch, until: int | None = None) -> Divergence | None:
    """Compare the steps before `until` that both runs made, rank by rank."""
    runs = list(zip(steps_of(second), steps_of(first), strict=True))
    for step in sorted(set.intersection(*(set(run) for pair in runs for run in pair))):
        for part in PARTS if until is None or step < until else ():
            by_rank = {
                rank: values for rank, pair in enumerate(runs) if (values := _differing(*pair, step, part))
            }
            if by_rank:
                values = {name: pair for each in by_rank.values() for name, pair in each.items()}
                return Divergence(step, part, values, list(by_rank))
    return None


def _differing(
    ours: Mapping[int, Parts], theirs: Mapping[int, Parts], step: int, part: str
) -> dict[str, tuple[Any, Any]]:
    actual, expected = (run[step].get(part, {}) for run in (ours, theirs))
    if part == "data" and not (actual and expected):  # What a model in eval mode is fed is not recorded.
        return {}
    if part == "data" and _began_before(ours, theirs, step):
        return {}
    names = [
        name for name in {**expected, **actual} if _value(actual.get(name)) != _value(expected.get(name))
    ]
    if part == "random state":  # A generator that training never draws from need not be saved.
        first, last = (theirs[end(theirs)].get(part, {}) for end in (min, max))
        names = [name for name in names if first.get(name) != last.get(name)]
    return {name: (actual.get(name), expected.get(name)) for name in names}


def _began_before(ours: Mapping[int, Parts], theirs: Mapping[int, Parts], step: int) -> bool:
    """Batches are recorded when the optimizer steps, and some of these may have come before the save."""
    return min(ours) - 1 in theirs and not any("data" in theirs[each] for each in range(min(ours) - 1, step))


def _value(value: Any) -> Any:
    return value.digest if isinstance(value, LazyTensor) else value


def of_mode(resumed: Iterable[Step], whole: Iterable[Step]) -> Advice | None:
    """If the two runs made the same steps with other modules in eval mode."""
    ours, theirs = ({name for step in steps for name in step.in_eval_mode} for steps in (resumed, whole))
    if ours == theirs:
        return None
    names, run = (ours - theirs, "resumed") if ours - theirs else (theirs - ours, "uninterrupted")
    what = "the model" if "" in names else f"the submodule {listed(sorted(names))}"
    return (
        f"Only the {run} run trains with {what} in eval mode, which changes dropout and batch norm.",
        "Call model.train() after a load, and after a save or an evaluation that calls model.eval().",
    )


def of_optimizer(values: Mapping[str, tuple[Any, Any]]) -> Advice:
    state = {name: pair for name, pair in values.items() if not name.startswith("param_groups")}
    if any(name.startswith("parameter ") and was is None for name, (_, was) in state.items()):
        return _OTHER_PARAMETERS
    if any(now is None for now, _ in state.values()):
        cause = (
            "The optimizer has no state after the load: it was not loaded, or the load fills only the keys "
            "that it finds in a new optimizer, which has none."
        )
        return cause, _SAVE_OPTIMIZER
    for name, (now, was) in state.items():
        if isinstance(now, LazyTensor) and isinstance(was, LazyTensor) and (narrow := _cast(now, was)):
            return (
                f"The optimizer's state was cast to {narrow} on the way.",
                "Save and load it in its own dtype.",
            )
        if name.endswith(".step") and was is not None:
            return (
                f"The optimizer counts {now:g} steps after the load, and had counted {was:g}.",
                _SAVE_OPTIMIZER,
            )
    if state:
        return "The optimizer's state came back with other values.", _SAVE_OPTIMIZER
    name, (now, was) = next(iter(values.items()))
    cause = f"The optimizer's state came back, but {name} is {now} and was {was}."
    if all(name.endswith("lr") for name in values):
        cause += " A scheduler sets the learning rate when it is made, and when it steps."
        return (
            cause,
            "Make the scheduler first, then load the optimizer, then the scheduler, and do not step it.",
        )
    return cause, "Load the optimizer's param_groups too, and do not set them afterwards."


def _cast(now: LazyTensor, was: LazyTensor) -> str | None:
    return now.dtype if now.dtype != was.dtype else rounded_through(was, now)
