"""Tell a model that is made for a few steps, as an evaluation's probe is, from one that has to last."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from pytest_ckpt.checks.counterparts import are_built_alike, models_in, trained_in
from pytest_ckpt.checks.scripts.runs import Run
from pytest_ckpt.recording.training import RESULT, Part, Step


def thrown_away(run: Run) -> set[str]:
    """Each comes late or has a successor, is outlasted by the training, and is trained across no save."""
    firsts, turns = dict[str, tuple[int, dict[str, Any]]](), dict[str, list[Step]]()
    for step, *_ in run.steps:
        for owner, tensors in models_in(step.parts[Part.WEIGHTS]).items():
            firsts.setdefault(owner, (step.number, tensors))
        for owner in trained_in(step):
            turns.setdefault(owner, []).append(step)

    def is_thrown_away(owner: str) -> bool:
        (first, tensors), numbers = firsts[owner], {step.number for step in turns[owner]}
        is_late = first > 1 and not owner.endswith("#1")  # The first has no number while it is alone.
        has_successor = any(at > first and are_built_alike(tensors, each) for at, each in firsts.values())
        is_outlasted = any(number + 1 not in numbers for number in numbers - {len(run.steps)})
        return (is_late or has_successor) and is_outlasted and not _spans_a_save(run, owner, turns[owner])

    return set(filter(is_thrown_away, turns))


def _spans_a_save(run: Run, owner: str, turns: Sequence[Step]) -> bool:
    for before, after in pairwise(turns):
        if any(before.number <= save.step < after.number for save in run.saves):
            left, found = models_in(before.parts[RESULT]), models_in(after.parts[Part.WEIGHTS])
            if found[owner].items() <= left[owner].items():
                return True
    return False
