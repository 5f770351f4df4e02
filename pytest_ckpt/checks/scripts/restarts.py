"""A script that is started again has to go on exactly as its whole run did, from its newest checkpoint."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_ckpt.checks.losses import Loss
from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.scripts.faults import RestartFault, faults_of, goes_on, noise_in
from pytest_ckpt.checks.scripts.files import how_to_save_sooner, is_cut_short
from pytest_ckpt.checks.scripts.resaves import (
    depends_on,
    varies_by_itself,
)
from pytest_ckpt.checks.scripts.runs import Restart, Run, ScriptRuns
from pytest_ckpt.checks.scripts.saves import holds_weights
from pytest_ckpt.checks.scripts.starts import resumption_of
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import CardRow, NotRun, Remark, Restored, unverified
from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.recording.training import Part
from pytest_ckpt.scripts.events import LeftEarly

_NUMBER_ZERO = (
    "This happens only with the first checkpoint, whose number 0 the restart takes for a new run.",
    "Number each checkpoint by the epochs or steps that are finished, or let the option's default be None.",
)
_WORSENED = "\nthis is from a run whose loss was negated, so that its scores get worse"
_MORE_TIME = "Raise --ckpt-timeout, lower --ckpt-steps, or pass the options that make a step faster."


def restarts_go_on_alike(runs: ScriptRuns) -> Iterator[Remark]:
    yield from (note for restart in runs.restarts for note in restart.run.launch.events(Note))
    restarts = [restart for restart in runs.restarts if not restart.aftermath and restart.run.launch.ok]
    if not restarts:
        yield _why_none_was_resumed(runs)
        return
    if runs.leaves_resume_to_its_test:
        is_lost = any(not goes_on(runs, restart) for restart in restarts if restart is not runs.from_zero)
        yield NotRun(
            "the script does not go on from its checkpoints; see resume" if is_lost else "see resume", is_lost
        )
        return
    first = next((restart for restart in restarts if restart is not runs.from_zero), restarts[0])
    statuses = resumption_of(first).restored() if first.run.steps else {}
    if runs.whole.was_stopped and statuses.get(Part.RATE) == "restored" and _has_one_rate(runs.whole):
        statuses[Part.RATE] = "not compared, as it never changed in this run"
    if statuses.get(Part.VARIABLE) == "restored" and (untried := _untried_variables(runs, restarts)):
        statuses[Part.VARIABLE] = (
            f"not compared, as the effect of another {listed(untried)} could not be tried"
        )
    if statuses.get(Part.VARIABLE) == "restored" and not resumption_of(first).variables.come_back:
        statuses[Part.VARIABLE] = "unused"
    if runs.left_untried:
        statuses[Part.VARIABLE] = "not compared, as the other faults have to be fixed first"
        yield Note("more variables may be lost, and will be tried once these faults are fixed")
    told: set[object] = set()
    for restart in sorted(restarts, key=lambda restart: restart is runs.from_zero):
        # A further restart loses again what the first did, and no experiment may have explained it there.
        new = [fault for fault in faults_of(runs, restart) if _subject_of(fault) not in told]
        new = [fault for fault in new if not (told and fault.loss and fault.loss.is_unexplained)]
        told.update(
            map(_subject_of, new), *({*each.loss.parts} - {Part.VARIABLE} for each in new if each.loss)
        )
        for fault in new:
            is_of_zero = restart is runs.from_zero and restart is not first
            cause, fix = _NUMBER_ZERO if is_of_zero else (fault.finding.cause, fault.finding.fix)
            message = fault.finding.message + _WORSENED * restart.is_worsened
            yield replace(fault.finding, message=message, cause=cause, fix=fix)
            if (loss := fault.loss) and loss.is_unseen:
                detail = f"step {loss.step} goes otherwise, though all that is compared came back"
                yield CardRow("other state", "LOST", detail)
            elif loss:
                detail = loss.detail or listed([name for names in loss.parts.values() for name in names])
                detail = "only from the checkpoint with the number 0" if is_of_zero else detail
                yield CardRow(", ".join([*loss.parts, *loss.along]), "LOST", detail, loss.line)
        if runs.changed_options and (others := resumption_of(restart).losses):
            yield _with_other_options(runs, others)
    faults = [fault for restart in restarts for fault in faults_of(runs, restart)]
    losses = [fault.loss for fault in faults if fault.loss]
    losses = [loss for loss in losses if not loss.is_a_guess] or losses
    lost = {part for loss in losses if not loss.is_unseen for part in (*loss.parts, *loss.along)}
    is_a_guess = any(loss.is_a_guess for loss in resumption_of(first).losses)
    if Part.RANDOM not in lost and (is_a_guess or (losses and _may_have_lost_its_draws(first))):
        statuses[Part.RANDOM] = "not compared, as the other faults have to be fixed first"
    if not goes_on(runs, first):
        statuses = dict.fromkeys(Part, "not compared, as the restart did not go on from the checkpoint")
    why = f"two uninterrupted runs differ {noise_in(runs)}".rstrip()
    why = "each epoch was left early" if runs.whole.launch.events(LeftEarly) and not noise_in(runs) else why
    why = "the restart has other options" if runs.changed_options else why
    if any(fault.kind == "count" for fault in faults):
        why = "the restart repeats finished steps"
        if statuses.get(Part.VARIABLE) == "restored":
            statuses[Part.VARIABLE] = f"not compared, as {why}"
    elif losses and statuses.get(Part.WEIGHTS) == "lost" and not runs.changed_options:
        statuses[Part.WEIGHTS] = "restored"  # They went otherwise only by what was lost, or are in `lost`.
    for part, status in statuses.items():
        yield Restored(
            part, "lost" if part in lost else f"not compared, as {why}" if status == "lost" else status
        )
    resumed = resumption_of(first)
    if statuses.get(Part.VARIABLE) == "restored" and Part.VARIABLE not in lost:
        yield CardRow(Part.VARIABLE, "restored", listed(resumed.variables.come_back, 6))
    states = resumed.differing(resumed.first, Part.RANDOM) if resumed.numbers and not faults else {}
    if names := [
        name for name in states if name == "torch" or name in resumed.drawn_otherwise(resumed.first)
    ]:
        yield Note(f"a restart has another random state ({listed(names)}), which changed nothing here")


def _may_have_lost_its_draws(restart: Restart) -> bool:
    """Whether a generator differs from which some step of the reference draws."""
    resumed, drawn = (
        resumption_of(restart),
        {name for step in restart.reference.steps for name in step[0].drawn},
    )
    return bool(resumed.numbers) and not drawn.isdisjoint(resumed.drawn_otherwise(resumed.first))


def _untried_variables(runs: ScriptRuns, restarts: Sequence[Restart]) -> list[str]:
    """Those that differ in a restart, other than times, and that no experiment has shown to be harmless."""
    harmless = {
        key
        for restart in restarts
        for each in restart.extremes
        if each.high.launch.ok and each.low.launch.ok and not depends_on(each, with_training=True)
        for key in each.keys
    }
    suspects = {
        key: was for each in restarts for key, (_, was) in resumption_of(each).variables.suspects.items()
    }
    # Where training itself differs from run to run, so does a score.
    times = set() if noise_in(runs) else {key for key in suspects if varies_by_itself(runs, key)}
    untried = [was.name for key, was in suspects.items() if key not in harmless | times]
    return untried + (_unset_bests(resumption_of(restarts[0])) if runs.worse is None else [])


def _unset_bests(resumed: Resumption) -> list[str]:
    """A variable that a restart has yet to assign cannot be given another value."""
    if not resumed.numbers:
        return []
    ours, theirs = (run.variables(resumed.first) for run in (resumed.ours, resumed.reference))
    unset = (key.partition(":")[2] for key, was in theirs.items() if key not in ours and type(was) is float)
    return list(filter(is_the_best, unset))


def _has_one_rate(run: Run) -> bool:
    """A later step may change it, by hand or by a schedule."""
    rates = {
        (name, repr(rate)) for step in run.steps for name, rate in step[0].parts.get(Part.RATE, {}).items()
    }
    return len(rates) == len(dict(rates))


def _subject_of(fault: RestartFault) -> object:
    return tuple(fault.loss.names) if fault.loss and fault.kind == Part.VARIABLE else fault.kind


def _with_other_options(runs: ScriptRuns, losses: list[Loss]) -> Remark:
    """More steps change a schedule's rates, but not its position, the next batch or the random state."""
    options = " ".join(f"{name} {value}" for name, value in runs.changed_options.items())
    doubtful = [
        loss
        for loss in losses
        if {Part.DATA, Part.RANDOM} & loss.parts.keys() or any("last_epoch" in name for name in loss.names)
    ]
    names = [name for loss in doubtful or losses for name in loss.names]
    message = f"with {options}, the restart differs in {listed(names)}"
    if not doubtful:
        return Note(message)
    fix = f"Either the checkpoint lacks it, or the option changes it. Resume without {options} to find out."
    return unverified(message, fix, names=names)


def _why_none_was_resumed(runs: ScriptRuns) -> Remark:
    whole = runs.whole
    if runs.has_only_an_early_best:
        what = f"the time ran out at step {len(whole.steps)}, when only a best model had been saved"
        return unverified(what, _MORE_TIME)
    if (
        runs.tried_to_resume
        and whole.launch.ok
        and {save.step for save in whole.saves if holds_weights(whole, save)} - {0} == {len(whole.steps)}
    ):
        if whole.was_stopped:
            what = f"the time ran out right after the first save, at step {len(whole.steps)}"
            return unverified(f"{what}, so a restart has no later step to be compared with", _MORE_TIME)
        which = "the shortened run" if is_cut_short(whole) else "the script"
        what = f"{which} saves only after its last step ({len(whole.steps)}), so there is nothing to resume"
        return unverified(what, how_to_save_sooner(whole))
    return NotRun("no training was resumed")
