"""What is wrong with one restart, by the experiments that have been made on it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache

from pytest_ckpt.checks.losses import ONE_AHEAD, Loss, not_deterministic
from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.scripts.causes import explained, of_a_caught_error
from pytest_ckpt.checks.scripts.endings import endings, last_output, unless_only_exported
from pytest_ckpt.checks.scripts.leaving import doubt_of_leaving, may_follow_from_leaving
from pytest_ckpt.checks.scripts.resaves import (
    depends_on,
    files_that_differ,
    lost_best,
    replaced_best,
    saves_by_the_clock,
    varies_by_itself,
)
from pytest_ckpt.checks.scripts.runs import Extremes, Restart, ScriptRuns, is_in, unnumbered
from pytest_ckpt.checks.scripts.saves import number_of
from pytest_ckpt.checks.scripts.starts import resumption_of, started_from
from pytest_ckpt.checks.scripts.trainers import of_repeated_steps
from pytest_ckpt.checks.timelines import same
from pytest_ckpt.core.result import Finding, unverified
from pytest_ckpt.recording.held import Held
from pytest_ckpt.recording.training import Part

PASSED_OVER = (
    "The restart did not find or did not choose the newest checkpoint, and said nothing.",
    "Look where the save writes, sort checkpoints by their step as a number, and let a failed load raise.",
)
_REPEATED = (
    "The checkpoint was loaded, and then the loop began too early, so an epoch or a step is repeated.",
    "Save the number of finished epochs or steps, and go on with the one after them.",
)
_NO_STEP = (
    "It catches an error of its load, or takes the job for finished, and so a scheduler sees a success.",
    "Let a failed load end the job with a status other than 0, and go on to the step at which it would end.",
)
_SEED_ALL = "Two uninterrupted runs have to train alike. Give every generator a fixed seed."
_END = (
    "The loop's end is counted from where it begins, so each restart moves the end of the job.",
    "End at the same number in every start, as in range(start, epochs).",
)
_SKIPS = (
    "The loop goes on later than the save left off, so what lies between is never trained.",
    "Go on with the first epoch or step that is not finished. A save inside an epoch has not finished it.",
)
_COUNT = (
    "The restart does not count its steps from where the save left off.",
    "Save the step, and go on from it.",
)


@dataclass(frozen=True)
class RestartFault:
    """`kind` is the same for restarts that fail alike.

    `loss` is set if a part of the state did not come back.
    """

    kind: str
    finding: Finding
    loss: Loss | None = None


def fault_of(runs: ScriptRuns, restart: Restart) -> RestartFault | None:
    return next(iter(faults_of(runs, restart)), None)


def goes_on(runs: ScriptRuns, restart: Restart) -> bool:
    """Whether it starts from its checkpoint, though it may have lost some of the state."""
    return restart.run.launch.ok and not any(
        fault.kind.startswith("began") for fault in faults_of(runs, restart)
    )


def takes_it_for_a_new_run(runs: ScriptRuns, restart: Restart) -> bool:
    """Whether it may be the test `if step:` that has kept it from loading."""
    kinds = {fault.kind for fault in faults_of(runs, restart) if fault.loss and fault.loss.at_load}
    is_zero = set(number_of(runs, restart.checkpoint)) == {"0"} and restart.run.launch.ok
    return is_zero and (not goes_on(runs, restart) or bool(kinds & {Part.WEIGHTS, Part.OPTIMIZER}))


def faults_of(runs: ScriptRuns, restart: Restart) -> list[RestartFault]:
    """All that is wrong with a restart, by the experiments that were made so far.

    A disruption is not blamed for what every restart loses, nor for what follows from that.
    """
    faults = _faults(runs, restart)
    plain = [each for each in runs.restarts if not each.aftermath] if restart.aftermath else []
    if plain and runs.from_zero and started_from(restart) > runs.from_zero.saved_step:
        plain.remove(runs.from_zero)
    if usual := {fault.kind for each in plain for fault in _faults(runs, each)}:
        certain = [fault for fault in faults if not (fault.loss and not fault.loss.at_load)]
        return [fault for fault in certain if fault.kind not in {*usual, "files", "count", "noise"}]
    return faults


def _faults(runs: ScriptRuns, restart: Restart) -> list[RestartFault]:
    extremes = sum(len(each.extremes) for each in runs.restarts)
    return _judge(runs, restart, (runs.control, restart.same_start, restart.same_entropy, extremes))


@cache
def _judge(runs: ScriptRuns, restart: Restart, experiments: Hashable) -> list[RestartFault]:
    """The answer holds until there are other `experiments`."""
    if failures := endings(runs, restart.run):
        return [RestartFault(unnumbered(failures[0].message.splitlines()[0]), failures[0])]
    start = started_from(restart)
    if not restart.run.steps and (start < len(restart.reference.steps) or restart.reference.was_stopped):
        which = "the restart" if restart.aftermath else f"the restart after step {start}"
        message = f"{which} ends well without a step{last_output(restart.run)}"
        return [RestartFault("began nothing", Finding("work-lost", [], message, *_NO_STEP))]
    if start < restart.saved_step:
        what = f"went on from step {start}" if start else "began again from the start"
        message = f"the restart {what}, though the checkpoint of step {restart.saved_step} was finished"
        if restart.checkpoint and not restart.aftermath:
            message += f"\nthat is {runs.shown(restart.checkpoint)}"
        if restart.caught and not restart.aftermath:
            lost = Finding("work-lost", [], message, *of_a_caught_error(restart.caught))
        elif _has_read_its_checkpoint(runs, restart) and not restart.aftermath:
            lost = Finding("work-lost", [], message, *_REPEATED)
        else:
            lost = unless_only_exported(runs.whole, Finding("work-lost", [], message, *PASSED_OVER))
        return [RestartFault(f"began {bool(start)}", lost)]
    if restart.aftermath and (noise := restart.aftermath.noise):
        return [RestartFault("noise", unverified(f"before its blow, the run differed {noise}", _SEED_ALL))]
    losses, resumed = _with_variables(runs, restart), resumption_of(restart)
    doubts = [loss for loss in losses if may_follow_from_leaving(restart.reference, loss)]
    losses = [loss for loss in losses if loss not in doubts]

    def with_its_cause(loss: Loss) -> RestartFault:
        """A variable has had an experiment of its own."""
        return _fault(explained(runs, restart, resumed, loss) if loss in resumed.losses else loss, start)

    if runs.changed_options:
        return [_fault(loss, start) for loss in losses if _is_of_the_model(loss)]
    if restart.reference is runs.worse and not losses and (best := lost_best(runs, restart, start)):
        return [_fault(best, start)]
    if restart.reference is not runs.whole:  # It was made to get worse, which shows only its counters.
        replaced = restart.is_worsened and restart.run.steps and replaced_best(runs, restart, start)
        faults = [with_its_cause(loss) for loss in losses if loss.at_load]
        return [*faults, RestartFault("best", replaced)] if replaced else faults
    counted = _miscounted(restart, losses)
    if counted and counted.finding.code == "work-lost":
        cause, fix = of_repeated_steps(runs, restart, losses) or _REPEATED
        counted = replace(counted, finding=replace(counted.finding, cause=cause, fix=fix))
        losses = [loss for loss in losses if loss.at_load]
    by_its_loop = None if counted else _miscounted_by_its_loop(restart)
    if by_its_loop and by_its_loop.finding.cause == _SKIPS[0]:
        losses = [loss for loss in losses if loss.advice != ONE_AHEAD]  # It is right for where the loop is.
    counted = counted or by_its_loop
    faults = [*filter(None, [counted]), *map(with_its_cause, losses)]
    if doubts and not faults:
        return [RestartFault("noise", doubt_of_leaving(restart.reference, doubts[0], start))]
    if not faults and (files := files_that_differ(runs, restart, resumed, start)):
        faults = [_fault(files, start) if isinstance(files, Loss) else RestartFault("files", files)]
    if faults and (noise := noise_in(runs)):
        certain = [fault for fault in faults if fault.loss and fault.loss.at_load]
        if by_its_loop and _keeps_pace(runs, start + 1):
            certain.insert(0, by_its_loop)
        return certain or [RestartFault("noise", not_deterministic(noise))]
    return faults


def _keeps_pace(runs: ScriptRuns, step: int) -> bool:
    """Whether two runs that train otherwise are in one epoch at this step. Episodes vary in length."""
    held = (
        run.timeline.held.get((step, False), [Held(step)])[0] for run in (runs.control, runs.whole) if run
    )
    ours, theirs = (each.position for each in held)
    return ours == theirs and bool(theirs and "epoch" in theirs.name)


def noise_in(runs: ScriptRuns) -> str:
    return Resumption(runs.control.timeline, runs.whole.timeline).noise if runs.control else ""


def _fault(loss: Loss, start: int) -> RestartFault:
    return RestartFault(next(iter(loss.parts)), loss.finding(start + 1), loss)


def _is_of_the_model(loss: Loss) -> bool:
    """Whether it is the weights or the optimizer's state, and not a setting that an option may change."""
    is_setting = all("param_groups" in name for name in loss.names)
    return loss.at_load and not is_setting and bool({Part.WEIGHTS, Part.OPTIMIZER} & loss.parts.keys())


def _has_read_its_checkpoint(runs: ScriptRuns, restart: Restart) -> bool:
    checkpoint = str(runs.sandbox.root / (restart.checkpoint or "?"))
    return any(is_in(path, checkpoint) for path in restart.reads)


def _miscounted(restart: Restart, losses: list[Loss]) -> RestartFault | None:
    """A restart that ends at another step than its reference, unless a lost part explains that."""
    start, last = started_from(restart), len(restart.reference.steps)
    end, parts = start + len(restart.run.steps), {part for loss in losses for part in loss.parts}
    # Trainer takes one more step if it resumes a run that had ended. No work is lost by that.
    if Part.SCALE in parts or start == last:
        return None
    if end > last and not restart.reference.was_stopped:
        more = "at least " * restart.run.was_stopped + f"{end - last} step{'s' * (end - last > 1)}"
        message = f"the restart after step {start} trains {more} again: the whole run ended at step {last}"
        return RestartFault("count", Finding("work-lost", [], message, *_REPEATED))
    if end < last and not restart.run.was_stopped and not parts & {Part.DATA, Part.VARIABLE}:
        detail = f"the restart ended at step {end}, and the whole run ended at step {last}"
        return _fault(Loss(end + 1, {Part.VARIABLE: ["the count of steps"]}, detail, _COUNT), start)
    return None


def _miscounted_by_its_loop(restart: Restart) -> RestartFault | None:
    """Where the reference was stopped, the loop's own counter shows what its end would have."""
    start, resumed = started_from(restart), resumption_of(restart)
    held = [run.held.get((start + 1, False)) for run in (resumed.ours, resumed.reference)]
    now, was = (each[0].position if each else None for each in held)
    if not (restart.reference.was_stopped and now and was) or now == was:
        return None
    if now.line != was.line or (now.end != was.end and not now.may_begin_later):
        return None  # It may run over what is left.
    if now.value == was.value:
        detail = f"{was.name} runs up to {now.end}, and did so up to {was.end} in the whole run"
        return _fault(Loss(start + 1, {Part.VARIABLE: [was.name]}, detail, _END, line=was.line), start)
    if now.may_break and now == resumed.reference.held[1, False][0].position:
        return None  # Another count may end the loop, and this one was never meant to be restored.
    detail = f"{was.name} is {now.value}, and was {was.value} in the whole run"
    if now.value > was.value:
        return _fault(Loss(start + 1, {Part.VARIABLE: [was.name]}, detail, _SKIPS, line=was.line), start)
    message = f"the restart after step {start} trains again what was finished: {detail}, at {was.line}"
    return RestartFault("count", Finding("work-lost", [], message, *_REPEATED))


def what_they_decide(runs: ScriptRuns, restart: Restart, extremes: Extremes) -> str | None:
    """An effect on training counts only if nothing but their own loss can have made them differ.

    That holds for one which has begun anew. Any other may have been restored, and then updated from another
    batch. If nothing else is lost it holds for a real number too, while a whole one may count what is left.
    """
    resumed = resumption_of(restart)
    first = resumed.reference.variables(1)

    def is_lost(key: str) -> bool:
        now, was = (each.value for each in resumed.variables.suspects[key])
        is_anew = not isinstance(was, bool) and same(now, first.get(key))
        return is_anew or (isinstance(was, float) and not resumed.losses)

    is_unexplained = any(loss.is_unexplained for loss in resumed.losses)
    return depends_on(extremes, (is_unexplained or any(map(is_lost, extremes.keys))) and not noise_in(runs))


def _with_variables(runs: ScriptRuns, restart: Restart) -> list[Loss]:
    """The lost parts, with each variable that an experiment has shown to matter."""
    resumed, variables = resumption_of(restart), []
    for extremes in (
        each for each in restart.extremes if len(each.keys) == 1 and not saves_by_the_clock(runs)
    ):
        (key,) = extremes.keys
        if not varies_by_itself(runs, key) and (what := what_they_decide(runs, restart, extremes)):
            variables.append(resumed.variables.loss_of(key, what))
    kept = [loss for loss in resumed.losses if not (variables and loss.is_unexplained)]
    return [*(loss for loss in kept if not _is_a_time(runs, loss)), *variables]


def _is_a_time(runs: ScriptRuns, loss: Loss) -> bool:
    """Whether an object's state differs between two uninterrupted runs too, though they train alike."""
    if runs.control is None or Part.VARIABLE not in loss.parts:
        return False
    control = Resumption(runs.control.timeline.since(loss.step), runs.whole.timeline)
    return control.divergence is None and set(loss.names) <= {
        name for each in control.losses for name in each.names
    }
