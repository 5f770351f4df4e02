"""A script that is started again has to go on exactly as its whole run did, from its newest checkpoint."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from pytest_ckpt.checks.losses import Loss, not_deterministic
from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.scripts.causes import explained, of_a_caught_error
from pytest_ckpt.checks.scripts.endings import endings, last_output, unless_only_exported
from pytest_ckpt.checks.scripts.files import how_to_save_sooner
from pytest_ckpt.checks.scripts.leaving import doubt_of_leaving, may_follow_from_leaving
from pytest_ckpt.checks.scripts.resaves import (
    depends_on,
    files_that_differ,
    lost_best,
    replaced_best,
    saves_by_the_clock,
    varies_by_itself,
)
from pytest_ckpt.checks.scripts.runs import Extremes, Restart, Run, ScriptRuns, is_in, unnumbered
from pytest_ckpt.checks.scripts.saves import holds_weights, number_of
from pytest_ckpt.checks.scripts.trainers import of_repeated_steps
from pytest_ckpt.checks.timelines import differing, same, unlike
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import CardRow, Finding, NotRun, Remark, Restored, unverified
from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.recording.training import RESULT, Part, Step
from pytest_ckpt.scripts.events import LeftEarly, WeightsLoaded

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
_NUMBER_ZERO = (
    "This happens only with the first checkpoint, whose number 0 the restart takes for a new run.",
    "Number each checkpoint by the epochs or steps that are finished, or let the option's default be None.",
)
_WORSENED = "\nthis is from a run whose loss was negated, so that its scores get worse"
_SEED_ALL = "Two uninterrupted runs have to train alike. Give every generator a fixed seed."
_MORE_TIME = "Raise --ckpt-timeout, lower --ckpt-steps, or pass the options that make a step faster."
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
    if statuses.get(Part.VARIABLE) == "restored" and not resumption_of(first).variables.has_one_come_back:
        statuses[Part.VARIABLE] = "unused"
    if runs.left_untried:
        statuses[Part.VARIABLE] = "not compared, as the other faults have to be fixed first"
        yield Note("more variables may be lost, and will be tried once these faults are fixed")
    told: set[object] = set()
    for restart in sorted(restarts, key=lambda restart: restart is runs.from_zero):
        # A further restart loses again what the first did, and no experiment may have explained it there.
        new = [fault for fault in faults_of(runs, restart) if _subject_of(fault) not in told]
        new = [fault for fault in new if not (told and fault.loss and fault.loss.is_unexplained)]
        told.update(map(_subject_of, new))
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
    why = f"two uninterrupted runs differ {_noise(runs)}".rstrip()
    why = "each epoch was left early" if runs.whole.launch.events(LeftEarly) and not _noise(runs) else why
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
    times = set() if _noise(runs) else {key for key in suspects if varies_by_itself(runs, key)}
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
        return unverified(
            f"the script saves only after its last step ({len(whole.steps)}), so there is nothing to resume",
            how_to_save_sooner(whole),
        )
    return NotRun("no training was resumed")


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
    counted = counted or _miscounted_by_its_loop(restart)
    faults = [*filter(None, [counted]), *map(with_its_cause, losses)]
    if doubts and not faults:
        return [RestartFault("noise", doubt_of_leaving(restart.reference, doubts[0], start))]
    if not faults and (files := files_that_differ(runs, restart, resumed, start)):
        faults = [_fault(files, start) if isinstance(files, Loss) else RestartFault("files", files)]
    if faults and (noise := _noise(runs)):
        certain = [fault for fault in faults if fault.loss and fault.loss.at_load]
        return certain or [RestartFault("noise", not_deterministic(noise))]
    return faults


def _noise(runs: ScriptRuns) -> str:
    return Resumption(runs.control.timeline, runs.whole.timeline).noise if runs.control else ""


def _fault(loss: Loss, start: int) -> RestartFault:
    return RestartFault(next(iter(loss.parts)), loss.finding(start + 1), loss)


def _is_of_the_model(loss: Loss) -> bool:
    """Whether it is the weights or the optimizer's state, and not a setting that an option may change."""
    is_setting = all("param_groups" in name for name in loss.names)
    return loss.at_load and not is_setting and bool({Part.WEIGHTS, Part.OPTIMIZER} & loss.parts.keys())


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
    return depends_on(extremes, (is_unexplained or any(map(is_lost, extremes.keys))) and not _noise(runs))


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
