"""The variables that a restart may have lost, and the values by which experiments show if that matters."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_ckpt.checks.losses import SAVE_VARIABLE, WHAT_IS_SAVED, Loss, figure
from pytest_ckpt.checks.timelines import Timeline, same
from pytest_ckpt.recording.extremes import FAR, Count, Value
from pytest_ckpt.recording.held import Held, Variable
from pytest_ckpt.recording.training import Part

_BEGINS_WITH_BEST = re.compile(r"[.:']_?best", re.IGNORECASE)  # And not as `save_best` does.
_BUDGET = re.compile(r"max|total|budget|limit", re.IGNORECASE)
_OF_ONE_START = re.compile(r"this_(run|job|session)$|since_(restart|resume|launch)$")
_NO_LIMIT = 10**15


@dataclass(frozen=True, eq=False)
class Variables:
    """Those of a restart and of its reference, as both take the step `first`."""

    ours: Timeline
    reference: Timeline
    first: int

    @cached_property
    def pairs(self) -> dict[str, tuple[Variable, Variable]]:
        """Each that both runs have, as the restart and as the reference has it."""
        ours, theirs = (_held(run, self.first).variables for run in (self.ours, self.reference))
        return {key: (ours[key], was) for key, was in theirs.items() if key in ours and was.value is not None}

    @cached_property
    def suspects(self) -> dict[str, tuple[Variable, Variable]]:
        """Those that the reference keeps up and the restart has otherwise."""
        return {key: pair for key, pair in self.pairs.items() if self._is_a_suspect(key, *pair)}

    @property
    def begun_anew(self) -> list[str]:
        initial = self.reference.variables(1)
        return [was.name for key, (now, was) in self.suspects.items() if same(now.value, initial.get(key))]

    @property
    def come_back(self) -> list[str]:
        """The names of those that had moved, and are as they were."""
        initial = self.reference.variables(1)
        moved = (pair for key, pair in self.pairs.items() if not same(pair[1].value, initial.get(key)))
        return list(dict.fromkeys(was.name for now, was in moved if same(now.value, was.value)))

    @property
    def idle_best(self) -> str:
        """The name of a best score, if none has moved."""
        values = self.reference.variables(max(self.reference.steps))
        bests = [key for key in values if type(values[key]) in (int, float) and _BEGINS_WITH_BEST.search(key)]
        return "" if any(map(self.reference.keeps_up, bests)) else min(bests, default="").partition(":")[2]

    def _is_a_suspect(self, key: str, now: Variable, was: Variable) -> bool:
        if _OF_ONE_START.search(was.name):
            return False
        if not self.reference.keeps_up(key):
            return was.is_never_restored
        return not (
            same(now.value, was.value) or self._is_made_up_for(now, was) or self._is_data(key, now, was)
        )

    def _is_made_up_for(self, now: Variable, was: Variable) -> bool:
        """Whether it counts from the start of its process, and the script adds what came before."""
        others = (pair for pair in self.pairs.values() if pair[0].name.rpartition(".")[2] in now.summands)
        return any(
            (now.value or 0) + (ours.value or 0) == (was.value or 0) + (theirs.value or 0)
            for ours, theirs in others
        )

    def _is_data(self, key: str, now: Variable, was: Variable) -> bool:
        """Whole numbers, rows and arrays are a history only if they grow, and the restart has fewer."""
        if not (was.scores and was.scores.may_be_data):
            return False
        lengths = [each.scores.length for each in self.reference.history(key) if each.scores]
        has_fewer = now.value is None or (now.scores is not None and now.scores.length < was.scores.length)
        return not (has_fewer and lengths == sorted(lengths))

    def extremes(self, keys: Sequence[str]) -> list[dict[str, Value]]:
        """Values far above and far below those of some suspects.

        If nothing tells them apart, none matters. The other suspects get the reference's values, since one
        lost variable can hide another, as a best score of infinity resets a patience counter.
        """
        right = {key: self._moved(key, 0) for key in self.suspects if key not in keys}
        return [right | {key: self._moved(key, sign) for key in keys} for sign in (1, -1)]

    def _moved(self, key: str, sign: int) -> Value:
        value, scores = (was := self.suspects[key][1]).value, was.scores
        assert value is not None
        if scores or not sign:
            return scores.moved(sign) if scores else value
        if isinstance(value, bool):
            return sign > 0
        if was.is_reset and self._mostly_rests(key):
            return Count.UP_TO_ITS_LIMIT if sign > 0 else Count.DOWN_TO_0
        if sign > 0 and type(value) is int:
            return value + FAR * (1 + 2 * int(self._largest_budget) // FAR)
        return value + sign * FAR if math.isfinite(value) else float(sign * FAR)

    def _mostly_rests(self, key: str) -> bool:
        counts = [self.reference.variables(number).get(key) for number in self.reference.steps]
        return 2 * sum(map(same, counts, counts[1:])) >= len(counts)

    @cached_property
    def _largest_budget(self) -> float:
        """A count of tokens may end training only in the billions."""
        values = (was.value or 0 for _, was in self.pairs.values() if _BUDGET.search(was.name))
        return max((0, *(each for each in values if each < _NO_LIMIT)))

    def loss_of(self, key: str, decides: str) -> Loss:
        now, was = self.suspects[key]
        cause = f"{was.name} {self._what_became_of(key)}, and it decides {decides}."
        if decides == WHAT_IS_SAVED and not was.is_counter:
            cause += " So a worse model can overwrite the best one."
        if not self.reference.keeps_up(key):
            detail = f"{was.name} never moved in this run, and no line restores it"
        elif now.scores and was.scores and now.scores.length != was.scores.length:
            detail = f"the length of {was.name}: {was.scores.length} became {now.scores.length}"
        else:
            detail = f"{was.name}: {figure(was.value)} became {figure(now.value)}"
        parts = {str(Part.VARIABLE): [was.name]}
        return Loss(self.first, parts, detail, (cause, SAVE_VARIABLE), [0], was.line, at_load=True)

    def _what_became_of(self, key: str) -> str:
        value = self.suspects[key][0].value
        is_loaded = isinstance(value, float) and not same(value, self.reference.variables(1).get(key))
        saved = _held(self.reference, self.first - 1, at_save=True).variables.values()
        if (
            is_loaded
            and _BEGINS_WITH_BEST.search(key)
            and (twins := [each for each in saved if each.value == value])
        ):
            return f"came back with the value of {twins[0].name}"
        return "was not restored"


def _held(run: Timeline, step: int, at_save: bool = False) -> Held:
    return run.held.get((step, at_save), [Held(step)])[0]
