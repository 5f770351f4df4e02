"""Tell a model that a checkpoint may leave out, such as an evaluation's probe, from one that has to last."""

from itertools import pairwise
from typing import Any

from pytest_ckpt.checks.counterparts import are_built_alike, models_in, trained_in
from pytest_ckpt.checks.scripts.runs import Run
from pytest_ckpt.recording.training import RESULT, Part, Step


def thrown_away(run: Run) -> set[str]:
    """Each is made again and again, is outlasted by the training, and is trained across no save."""
    firsts, turns = dict[str, tuple[int, dict[str, Any]]](), dict[str, list[Step]]()
    for step, *_ in run.steps:
        for owner, tensors in models_in(step.parts[Part.WEIGHTS]).items():
            firsts.setdefault(owner, (step.number, tensors))
        for owner in trained_in(step):
            turns.setdefault(owner, []).append(step)

    def is_thrown_away(owner: str) -> bool:
        (first, tensors), numbers = firsts[owner], {step.number for step in turns[owner]}
        others = [at for at, each in firsts.values() if at != first and are_built_alike(tensors, each)]
        has_siblings = len(others) > 1 or any(at > first for at in others)
        goes_on = {(a.number, b.number): _goes_on(owner, a, b) for a, b in pairwise(turns[owner])}
        is_late = first > 1 and not owner.endswith("#1")  # The first has no number while it is alone.
        is_made_anew = has_siblings or (is_late and not all(goes_on.values()))
        is_outlasted = any(number + 1 not in numbers for number in numbers - {len(run.steps)})
        spans_a_save = any(a <= save.step < b for (a, b), on in goes_on.items() if on for save in run.saves)
        return is_made_anew and is_outlasted and not spans_a_save

    return set(filter(is_thrown_away, turns))


def untrained_twins(run: Run) -> set[str]:
    """Each is built like a trained one, as a target network is, and has an optimizer that never steps."""
    models = models_in(run.steps[-1][0].parts[Part.WEIGHTS])
    trained = {owner for step, *_ in run.steps for owner in trained_in(step)} & models.keys()
    untrained = models.keys() - trained
    return {each for each in untrained if any(are_built_alike(models[each], models[own]) for own in trained)}


def _goes_on(owner: str, before: Step, after: Step) -> bool:
    """Whether the later step finds the model as the earlier one has left it."""
    left, found = models_in(before.parts[RESULT]), models_in(after.parts[Part.WEIGHTS])
    return found[owner].items() <= left[owner].items()
