"""Find the step from which a restart really went on, and line it up with its reference there."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise

from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.scripts.runs import Restart, Run
from pytest_ckpt.checks.timelines import differing, unlike
from pytest_ckpt.recording.training import RESULT, Part, Step
from pytest_ckpt.scripts.events import WeightsLoaded


@cache
def resumption_of(restart: Restart) -> Resumption:
    ours = restart.run.timeline
    if ours.steps:
        ours = replace(ours, steps={**ours.steps, 1: _first_step(restart)})
    return Resumption(ours.shifted(started_from(restart)), restart.reference.timeline)


@cache
def _first_step(restart: Restart) -> Sequence[Step]:
    """A forward pass may change weights, as `max_norm` does. With another batch, those count as loaded."""
    first, pairs = restart.run.steps[0], list(pairwise(restart.reference.steps))
    loaded = {digest for event in restart.run.launch.events(WeightsLoaded) for digest in event.digests}
    restless = {
        name
        for before, then in pairs
        for name, (left, _) in unlike(before[0].parts[RESULT], then[0].parts[Part.WEIGHTS]).items()
        if left
    }
    # Those of any other step may be the loaded ones too, as in a teacher that is copied later.
    saved = {restart.saved_step, *(restart.aftermath.steps if restart.aftermath else ())}
    for before, then in reversed([pair for pair in pairs if restless and pair[0][0].number in saved]):
        number = before[0].number
        at_its_save = restart.reference.models(number) if restart.reference.save_after(number) else []
        forms = [model.digests() for model in at_its_save]
        forms.append({name: each.digest for name, each in before[0].parts[RESULT].items()})
        is_loaded = any(all(form.get(name) in loaded for name in restless) for form in forms)
        if is_loaded and len(first) == len(then) and differing(first, then, Part.DATA):
            return [
                _with_weights_of(theirs, ours, restless) for ours, theirs in zip(first, then, strict=True)
            ]
    return first


def _with_weights_of(other: Step, step: Step, names: set[str]) -> Step:
    shared = names & step.parts[Part.WEIGHTS].keys()
    weights = {name: each for name, each in other.parts[Part.WEIGHTS].items() if name in shared}
    return replace(step, parts=step.parts | {Part.WEIGHTS: step.parts[Part.WEIGHTS] | weights})


@cache
def started_from(restart: Restart) -> int:
    """After which of the reference's steps the restart went on, by what its first step began with."""
    whole, saved = (
        restart.reference,
        {restart.saved_step, *(restart.aftermath.steps if restart.aftermath else ())},
    )
    if not restart.run.steps:
        return max(saved)
    first = _first_step(restart)

    def has_the_same(number: int, *parts: str) -> bool:
        return number < len(whole.steps) and not any(differing(first, whole.steps[number], p) for p in parts)

    weights = [number for number in range(len(whole.steps)) if has_the_same(number, Part.WEIGHTS)]
    if _begins_at_the_end(first, whole):
        weights.append(len(whole.steps))
    if exact := [number for number in weights if has_the_same(number, Part.DATA, Part.OPTIMIZER, Part.RATE)]:
        return max(saved.intersection(exact) or exact)
    if saved.intersection(weights):
        return max(saved.intersection(weights))
    if restart.caught or not restart.has_read_a_saved_file:
        return max(weights, default=0)
    # Older weights with the right batch are a fault of the save or the load, and not an older checkpoint.
    is_whole = restart.aftermath and not restart.aftermath.is_unfinished
    newest = max(saved) if is_whole else restart.saved_step
    return newest if has_the_same(newest, Part.DATA) else max([n for n in weights if n] or [newest])


def _begins_at_the_end(first: Sequence[Step], whole: Run) -> bool:
    """The script may have changed its weights once more between the last step and the save."""
    ends = zip(first, whole.steps[-1], strict=True)
    digests = {name: each.digest for name, each in first[0].parts[Part.WEIGHTS].items()}
    return all(ours.parts[Part.WEIGHTS].items() <= last.parts[RESULT].items() for ours, last in ends) or any(
        digests.items() <= model.digests().items()
        for model in whole.models(len(whole.steps))
        if not model.sharded_by
    )
