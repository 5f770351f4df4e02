"""Find a reference that is short and light enough, and that has been changed no more than it bears."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pytest_ckpt.checks.errors import recognized
from pytest_ckpt.checks.scripts.endings import sizes_it_may_need
from pytest_ckpt.checks.scripts.files import changes_no_weight, weightless_saves
from pytest_ckpt.checks.scripts.resaves import begins_a_further_trial
from pytest_ckpt.checks.scripts.runs import Run
from pytest_ckpt.checks.scripts.saves import holds_weights
from pytest_ckpt.checks.scripts.thinning import (
    bears_thinning,
    may_need_whole_evaluations,
    unit_of_its_batches,
)
from pytest_ckpt.core.events import Launch, Raised, Stalled
from pytest_ckpt.recording.training import Step
from pytest_ckpt.scripts.budget import Shortened
from pytest_ckpt.scripts.events import EvaluationCut
from pytest_ckpt.scripts.loops import skips_a_save
from pytest_ckpt.scripts.spec import Cut, Halted, RunSpec, Size, Stop


class Candidate(NamedTuple):
    """An uninterrupted run, what it was started with, and how long it took."""

    run: Run
    spec: RunSpec
    seconds: float


@dataclass(frozen=True)
class Search:
    """Each method takes the best candidate so far, and returns a better one or the same."""

    make: Callable[[RunSpec], Candidate]
    can_resume: bool
    needs_an_early_save: bool

    def find(self, spec: RunSpec) -> Candidate:
        """The command as it is, if that is short and saves in time."""
        best = self._short_enough(spec)
        while (sizes := sizes_it_may_need(best.run)) not in best.spec.kept:
            best = self._short_enough(best.spec, kept=best.spec.kept | sizes)
        if unit := unit_of_its_batches(best.run):
            best = self._short_enough(best.spec, unit=unit)
        best = self._with_the_layers_it_needs(best)
        if best.spec.batches is Size.THIN and not bears_thinning(best.run, self.can_resume):
            whole = self._heavier(best, batches=Size.WHOLE, layers=Size.UNWEIGHED)
            best = best if whole is best else self._with_the_layers_it_needs(whole)
        if _has_trained(best.run) and changes_no_weight(best.run):
            nudged = self._light_enough(best.spec, nudges=True)
            best = nudged if _has_trained(nudged.run) and not changes_no_weight(nudged.run) else best
        return best

    def _light_enough(self, spec: RunSpec, **changes: Any) -> Candidate:
        """A run gives up as soon as it knows a way to be faster."""
        made = self.make(spec := replace(spec, **changes))
        stops = _stops_of(made.run.launch)
        if Stop.TOO_HEAVY in stops:
            return self._light_enough(spec, batches=Size.THIN)
        if Stop.TOO_WIDE in stops:
            return self._light_enough(spec, layers=Size.THIN)
        if may_need_whole_evaluations(made.run.launch):
            return self._light_enough(spec, thins_evaluations=False)
        if Stop.NOT_SOON in stops and spec.insists is None:
            forced = self._light_enough(spec, insists=True)
            return forced if _trains_on_from_a_save(forced.run) else self._light_enough(spec, insists=False)
        return made

    def _short_enough(self, spec: RunSpec, **changes: Any) -> Candidate:
        spec = replace(spec, budget=None, ends_loops=False, insists=None, cuts=Cut.EVERY_DATASET)
        best = self._light_enough(spec, **changes)
        saves_too_late = self.needs_an_early_save and _saves_only_at_its_end(best.run)
        if Stop.TOO_LONG in _stops_of(best.run.launch) or saves_too_late:
            best = self._light_enough(best.spec, budget=spec.steps)
            if _may_not_bear_a_cut(best.run) and _has_cut_an_evaluation(best.run):
                best = self._with_less_cut(best, Cut.THE_TRAININGS)
            if _may_not_bear_a_cut(best.run):
                best = self._with_less_cut(best, Cut.NOTHING)
        if {Stop.NO_SAVE, Stop.NO_TIME} & _stops_of(best.run.launch) and len(best.run.steps) >= spec.steps:
            best = self._with_its_end(best)
        # A save may wait for a score that a part of the classes cannot give.
        is_unsaved = (
            best.run.launch.ok and len(best.run.steps) >= spec.steps and not _has_tried_to_save(best.run)
        )
        if is_unsaved and _has_cut_an_evaluation(best.run):
            best = self._with_less_cut(best, Cut.THE_TRAININGS)
        return best

    def _with_the_layers_it_needs(self, best: Candidate) -> Candidate:
        is_too_thin = best.spec.layers is Size.THIN and not bears_thinning(best.run, can_resume=False)
        return self._heavier(best, layers=Size.WHOLE) if is_too_thin else best

    def _heavier(self, thin: Candidate, **changes: Any) -> Candidate:
        """If that outlasts the timeout, an error of the `thin` run says more."""
        heavy = self._short_enough(thin.spec, **changes)
        return thin if thin.run.launch.failed and heavy.run.launch.events(Stalled) else heavy

    def _with_less_cut(self, failed: Candidate, cuts: Cut) -> Candidate:
        """A run that only ends before the place of an error does not show that the cut has caused it."""
        less = self._light_enough(failed.spec, cuts=cuts)
        is_cured = _has_saved(less.run) or (less.run.launch.ok and _has_raised_by_its_data(failed.run))
        return less if is_cured else failed

    def _with_its_end(self, unsaved: Candidate) -> Candidate:
        """A loop that has not saved may do so once it is over, so leave it and see.

        A final export does not stand for the checkpoints that the loop would have saved later.
        """
        ended = self._light_enough(unsaved.spec, ends_loops=True)
        return ended if _has_tried_to_save(ended.run) and not skips_a_save(ended.run.launch) else unsaved


def has_given_up(launch: Launch) -> bool:
    """Such a run is of no use as it is, so that nothing in it is worth a proof."""
    is_too_slow = not launch.events(Step) and any(not each.deadlock for each in launch.events(Stalled))
    return is_too_slow or bool(
        {Stop.TOO_LONG, Stop.TOO_HEAVY, Stop.TOO_WIDE, Stop.NOT_SOON} & _stops_of(launch)
    )


def _stops_of(launch: Launch) -> set[Stop]:
    return {each.why for each in launch.events(Halted)}


def _has_trained(run: Run) -> bool:
    return run.launch.ok and bool(run.steps)


def _saves_only_at_its_end(run: Run) -> bool:
    """As Trainer does in a run of under 500 steps. With a budget it saves sooner."""
    return run.launch.ok and {save.step for save in run.saves if save.step and save.with_tensors} == {
        len(run.steps)
    }


def _has_saved(run: Run) -> bool:
    return run.launch.ok and any(holds_weights(run, save) for save in run.saves)


def _trains_on_from_a_save(run: Run) -> bool:
    """A loop that was left early may have been the whole of a fold or a trial."""
    if not _has_saved(run):
        return False
    step = min(save.step for save in run.saves if holds_weights(run, save))
    return step < len(run.steps) and not begins_a_further_trial(run, step)


def _has_tried_to_save(run: Run) -> bool:
    return _has_saved(run) or (run.launch.ok and bool(weightless_saves(run)))


def _has_cut_an_evaluation(run: Run) -> bool:
    return bool(run.launch.events(EvaluationCut))


def _may_not_bear_a_cut(run: Run) -> bool:
    """Whether it has raised with cut data, and for no reason that is known."""
    is_cut = _has_cut_an_evaluation(run) or any(each.is_of_data for each in run.launch.events(Shortened))
    return is_cut and any(not recognized(error.text) for error in run.launch.events(Raised))


def _has_raised_by_its_data(run: Run) -> bool:
    """As it made or loaded that, or divided by a tenth of a short epoch."""
    return any(
        not run.steps or "_next_data" in error.functions or error.kind == "ZeroDivisionError"
        for error in run.launch.events(Raised)
    )
