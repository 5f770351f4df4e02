"""A run that resumes from a checkpoint has to go on exactly as the uninterrupted one does."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_ckpt.checks.blame import rounded_through
from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.record import NotRun, Record, Remark, Training
from pytest_ckpt.core.events import Launch
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.recording.events import Step
from pytest_ckpt.state.tensors import LazyTensor

# The parts of a step, in the order in which one's difference brings on the next's.
PARTS = ("weights", "optimizer", "scheduler", "random state", "loss")

_SAVE_OPTIMIZER = (
    "Save optimizer.state_dict() and load it. Under FSDP use get_optimizer_state_dict on both sides."
)
_AT_LOAD = {
    "scheduler": (
        "The schedule was not restored.",
        "Save scheduler.state_dict(), and load it after the optimizer's.",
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
    trained = steps_of(training.resumed)[0]
    for step in steps_of(training.whole)[0]:
        if step >= training.step and step not in trained:
            yield Finding(
                "resume-diverged", [], f"step {step} was not trained after the load", *_AT_LOAD["scheduler"]
            )
            return
    if (found := first_divergence(training.resumed, training.whole)) is None:
        return
    if training.again and (noise := first_divergence(training.again, training.whole)):
        where = f"at step {noise.step}, in the {noise.part}"
        yield NotRun(f"training is not deterministic: two uninterrupted runs differ {where}", skips=True)
        return
    names = [name if found.part in ("weights", "loss") else f"{found.part}: {name}" for name in found.values]
    if found.step > training.step:
        advice = _AT_LOAD["loss"] if found.part == "loss" else _LATER
    else:
        advice = (
            of_optimizer(found.values) if found.part == "optimizer" else _AT_LOAD.get(found.part, ("", ""))
        )
    yield Finding("resume-diverged", names, found.describe(training.step), *advice, found.ranks)


def steps_of(launch: Launch) -> list[dict[int, Step]]:
    return [{step.number: step for step in rank.of(Step)} for rank in launch.ranks]


def first_divergence(second: Launch, first: Launch) -> Divergence | None:
    """Compare the steps that both runs made, rank by rank."""
    runs = list(zip(steps_of(second), steps_of(first), strict=True))
    for step in sorted(set.intersection(*(set(run) for pair in runs for run in pair))):
        for part in PARTS:
            by_rank = {
                rank: values for rank, pair in enumerate(runs) if (values := _differing(*pair, step, part))
            }
            if by_rank:
                values = {name: pair for each in by_rank.values() for name, pair in each.items()}
                return Divergence(step, part, values, list(by_rank))
    return None


def _differing(
    ours: Mapping[int, Step], theirs: Mapping[int, Step], step: int, part: str
) -> dict[str, tuple[Any, Any]]:
    actual, expected = (run[step].parts.get(part, {}) for run in (ours, theirs))
    names = [
        name for name in {**expected, **actual} if _value(actual.get(name)) != _value(expected.get(name))
    ]
    if part == "random state":  # A generator that training never draws from need not be saved.
        first, last = (theirs[end(theirs)].parts[part] for end in (min, max))
        names = [name for name in names if first.get(name) != last.get(name)]
    return {name: (actual.get(name), expected.get(name)) for name in names}


def _value(value: Any) -> Any:
    return value.digest if isinstance(value, LazyTensor) else value


def of_optimizer(values: Mapping[str, tuple[Any, Any]]) -> Advice:
    state = {name: pair for name, pair in values.items() if not name.startswith("param_groups")}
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
