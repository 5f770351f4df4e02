"""Stop a script after a save and start it again, in a chain, beside one whole run.

Where a restart differs, or holds a variable that does, further runs find out why and whether it matters.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.scripts.faults import faults_of, goes_on, takes_it_for_a_new_run, what_they_decide
from pytest_ckpt.checks.scripts.resaves import saves_by_the_clock, varies_by_itself
from pytest_ckpt.checks.scripts.runs import Extremes, Restart, Run, is_in, unnumbered
from pytest_ckpt.checks.scripts.saves import checkpoints_of, copies_of, number_of, path_in
from pytest_ckpt.checks.scripts.starts import resumption_of
from pytest_ckpt.checks.timelines import same
from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.recording.extremes import FAR, Value
from pytest_ckpt.recording.held import Variable
from pytest_ckpt.scenarios.scripts.trial import ScriptTrial
from pytest_ckpt.scripts.loops import EarlyStage
from pytest_ckpt.scripts.spec import Experiment, epoch_within

_MOST_RESTARTS = 4
_ENOUGH = 8  # The experiments on variables after which a test that fails anyway looks no further.
_BEST = re.compile("best|improv", re.IGNORECASE)
_BEYOND = 4  # The steps that a restart with other options takes past the reference's end.


def run(trial: ScriptTrial) -> None:
    found = checkpoints(trial)
    chain(trial, found)
    runs, tried = trial.runs, set[str]()
    for restart in [
        restart for restart in runs.restarts if restart.run.launch.ok and not runs.changed_options
    ]:
        _try_the_same_chances(trial, restart)
        if goes_on(runs, restart):
            _try_variables(trial, restart, tried)
    if runs.restarts and all(restart.run.launch.ok for restart in runs.restarts) and not runs.changed_options:
        _try_another_series(trial)
        _try_a_later_save(trial, found, tried)
        if not _has_shown_enough(trial):
            _try_getting_worse(trial, found, tried)
        _try_the_best(trial, found, tried)
        _try_the_last_save(trial, found)
        _try_a_further_digit(trial, found)


def reshard(trial: ScriptTrial) -> None:
    """Restart from the first checkpoint on one rank fewer, and on one more."""
    found = checkpoints(trial)
    if not chain(trial, found, only_first=True):
        return
    restart, placement = trial.runs.restarts[-1], trial.runs.whole.launch.placement
    spec = replace(
        trial.spec_of(restart.run),
        most_steps=1,
        keeps_weights=True,
        experiment=Experiment(keeps_optimizer=True),
    )
    sizes = [placement.world_size + change for change in ((0, -1, 1) if placement.world_size > 1 else (0,))]
    for size in sizes:
        resized = trial.repeat(restart, spec, replace(placement, world_size=size, nodes=1))
        if len(resized.launch.ranks) == size:  # A script may start a fixed number by itself.
            trial.runs.resized.append(resized)


def checkpoints(trial: ScriptTrial) -> dict[int, str]:
    """Make the whole run, and return its checkpoints if it ended well."""
    whole = trial.run_whole()
    trial.runs.tried_to_resume = True
    found = checkpoints_of(whole, trial.sandbox) if whole.launch.ok else {}
    is_early = whole.was_stopped and len(whole.steps) < epoch_within(trial.settings.steps)
    trial.runs.has_only_an_early_best = is_early and bool(found) and all(map(is_the_best, found.values()))
    return {} if trial.runs.has_only_an_early_best else found


def sample(steps: Sequence[int], most: int) -> list[int]:
    """The first two, the last, and others in between. If only two are wanted, the middle one and the last.

    The last is where a step's number has the most digits.
    """
    if len(steps) <= most:
        return list(steps)
    if most == 2:
        return [steps[len(steps) // 2], steps[-1]]
    between = [steps[2 + (len(steps) - 3) * (index + 1) // (most - 2)] for index in range(most - 3)]
    return sorted({*steps[:2], *between, steps[-1]})


def _with_an_epochs_end(steps: Sequence[int], epoch: int, most: int) -> list[int]:
    """A restart from an epoch's last batch may leave out what follows it, such as a schedule's step."""
    chosen, ends = sample(steps, most), [step for step in steps if step % epoch == 0]
    return sorted([*chosen[:2], ends[-1], chosen[-1]]) if ends and {*ends}.isdisjoint(chosen) else chosen


def chain(trial: ScriptTrial, found: dict[int, str], only_first: bool = False) -> bool:
    """Each restart begins with the folders that the one before it left. It ends at the first fault.

    The first runs to the end, and past it if it can. The others stop after the next one's save. Returns
    whether the script goes on from its checkpoints at all.
    """
    runs, last = trial.runs, len(trial.runs.whole.steps)
    every = [step for step in found if step < last or (runs.changed_options and len(found) == 1)]
    # One has to fall between two stages.
    count = _MOST_RESTARTS + bool(runs.whole.launch.events(EarlyStage))
    steps = every[:1] if only_first else _with_an_epochs_end(every, epoch_within(trial.settings.steps), count)
    earlier: Restart | None = None
    for step, following in zip(steps, [*steps[1:], last], strict=False):
        save, path = runs.whole.save_after(step), found[step]
        assert save
        own = earlier and earlier.run.save_after(step - earlier.saved_step)
        if own and not runs.changed_options and (moved := path_in(own, save, path)):
            save, path = own, moved
        # The first restart has run on, so its save is no longer the newest that it left.
        beyond = _BEYOND if runs.changed_options else 0 if runs.whole.was_stopped else step + 1
        most = (
            last - step + beyond if earlier is None else following - step + (following < last or bool(beyond))
        )
        earlier = trial.restart(save.on_disks, path, step, most)
        if every[1:] and len(runs.restarts) == 1 and takes_it_for_a_new_run(runs, earlier):
            runs.from_zero = earlier
            return chain(trial, {later: found[later] for later in every[1:]}, only_first)
        if faults_of(runs, earlier):
            return goes_on(runs, earlier)
    if steps and steps != every and not only_first:
        trial.record.notes.append(f"of {len(found)} saves, {only(steps)} resumed")
    return bool(steps)


def only(steps: Sequence[int]) -> str:
    numbers = ", ".join(map(str, steps))
    return f"those after steps {numbers} were" if steps[1:] else f"the one after step {numbers} was"


def _has_shown_enough(trial: ScriptTrial) -> bool:
    """Whether a test that fails anyway has taken too long to try a further variable."""
    runs = trial.runs
    is_long = trial.is_late or sum(len(restart.extremes) for restart in runs.restarts) >= _ENOUGH
    has_failed = not trial.excuses_findings and any(faults_of(runs, restart) for restart in runs.restarts)
    runs.left_untried = is_long and has_failed
    return runs.left_untried


def _try_the_same_chances(trial: ScriptTrial, restart: Restart) -> None:
    """If the restart goes on alike with the reference's entropy or hash seed, one of them is the cause."""
    resumed = resumption_of(restart)
    if any(fault.loss for fault in faults_of(trial.runs, restart)) and resumed.losses:
        showing = max(loss.step for loss in resumed.losses) - resumed.first + 2
        spec = trial.spec_of(restart.run)
        spec = replace(spec, entropy=0, most_steps=min(showing, spec.most_steps or showing))
        restart.same_start = trial.repeat(restart, replace(spec, other_hash_seed=False))
        again = replace(restart, run=restart.same_start)
        if len(resumption_of(again).losses) < len(resumed.losses):
            restart.same_entropy = trial.repeat(restart, spec)


def _try_variables(trial: ScriptTrial, restart: Restart, tried: set[str]) -> None:
    """Find the variables that differ and matter, by moving groups of them far up and far down."""
    resumed, runs = resumption_of(restart), trial.runs
    keys = sorted(resumed.variables.suspects.keys() - tried)
    tried.update(keys)

    def may_matter(group: Sequence[str]) -> bool:
        is_a_date = any(_is_when_it_was_best(resumed.variables.suspects[key][1]) for key in group)
        unbeaten = dict(_out_of_reach(restart.reference, group)) if is_a_date else {}
        high, low = (
            _with_values(trial, restart, values | unbeaten) for values in resumed.variables.extremes(group)
        )
        restart.extremes.append(extremes := Extremes(frozenset(group), high, low))
        return not (high.launch.ok and low.launch.ok) or bool(what_they_decide(runs, restart, extremes))

    def search(group: Sequence[str]) -> None:
        for half in (group[: len(group) // 2], group[len(group) // 2 :]) if len(group) > 1 else ():
            if not _has_shown_enough(trial) and may_matter(half):
                search(half)

    if keys and _has_shown_enough(trial):
        values = {key: resumed.variables.suspects[key][1] for key in keys}
        bests = [key for key, was in values.items() if is_the_best(was.name) and isinstance(was.value, float)]
        if bests and not any(each.extremes for each in runs.restarts):
            may_matter(bests[:1])  # No loss costs more, so it is tried even then.
    if not keys or runs.left_untried:
        return
    if not may_matter(keys) or Resumption(trial.control().timeline, runs.whole.timeline).noise:
        return
    times = [key for key in keys if varies_by_itself(runs, key)]
    if times and times != keys:
        may_matter(times)
    if saves_by_the_clock(runs):
        trial.record.notes.append("the script saves by the clock, so what its variables decide was not tried")
    elif (others := [key for key in keys if key not in times]) and (not times or may_matter(others)):
        search(others)


def _is_when_it_was_best(variable: Variable) -> bool:
    """Such an epoch is overwritten before it is read, for as long as the scores improve."""
    return type(variable.value) is int and not variable.is_counter and bool(_BEST.search(variable.name))


def _out_of_reach(run: Run, but: Sequence[str] = ()) -> Iterator[tuple[str, float]]:
    """A value for each best score that no later one can beat. It lies where the score has been moving."""
    for key in run.timeline.variables(len(run.steps)).keys() - but:
        values = [
            each.value for each in run.timeline.history(key) if each.value is not None and not each.scores
        ]
        if values and math.isinf(values[0]):
            yield key, -math.copysign(FAR, values[0])
        elif _BEST.search(key.partition(":")[2]) and len({*values}) > 1 and isinstance(values[-1], float):
            yield key, math.copysign(FAR, values[-1] - values[0])


def _with_values(trial: ScriptTrial, restart: Restart, values: dict[str, Value]) -> Run:
    spec = trial.spec_of(restart.run)
    experiment = replace(spec.experiment, variables=values)
    saves = sorted({save.step for save in restart.reference.saves if save.with_tensors})
    to_a_save = min((later - earlier for earlier, later in itertools.pairwise(saves)), default=0)
    # One more step shows what the last save has led to.
    steps = max(len(restart.reference.steps) - restart.saved_step, to_a_save) + 1
    return trial.repeat(restart, replace(spec, most_steps=steps, experiment=experiment))


def _try_another_series(trial: ScriptTrial) -> None:
    """A restart that passes over `latest.pt` may go on from the numbered files, and lose something there."""
    runs, whole = trial.runs, trial.runs.whole
    if runs.is_named_by_hand or goes_on(runs, runs.restarts[-1]):
        return
    for save in (save for save in whole.saves if runs.restarts[-1].saved_step < save.step < len(whole.steps)):
        known = {
            unnumbered(name) for each in whole.saves if each.step < save.step for name in each.with_tensors
        }
        if new := [
            name for name in save.with_tensors if unnumbered(name) not in known and not is_the_best(name)
        ]:
            trial.restart(save.on_disks, new[0], save.step, len(whole.steps) - save.step)
            return


def _try_a_later_save(trial: ScriptTrial, found: dict[int, str], tried: set[str]) -> None:
    """A fault has ended the chain, and a variable such as a best score may first move after that."""
    runs, whole = trial.runs, trial.runs.whole
    if not goes_on(runs, runs.restarts[-1]):
        return
    reached = runs.restarts[-1].saved_step
    first, then = whole.timeline.variables(1), whole.timeline.variables(reached + 1)
    resting = [key for key, value in first.items() if same(then.get(key), value)]
    for step in (step for step in found if reached < step < len(whole.steps)):
        now, save = whole.timeline.variables(step + 1), whole.save_after(step)
        if save and any(not same(now.get(key), first[key]) for key in resting):
            if _has_shown_enough(trial):
                return
            restart = trial.restart(save.on_disks, found[step], step, 1)
            if restart.run.launch.ok:
                _try_variables(trial, restart, tried)
            return


def _try_the_last_save(trial: ScriptTrial, found: dict[int, str]) -> None:
    """A loss has ended the chain, and a later checkpoint may not load at all, as with a score of NumPy's."""
    runs, step = trial.runs, max(step for step in found if step < len(trial.runs.whole.steps))
    is_new = all(goes_on(runs, restart) and restart.saved_step != step for restart in runs.restarts)
    if is_new and (save := runs.whole.save_after(step)):
        trial.restart(save.on_disks, found[step], step, 1)


def _try_a_further_digit(trial: ScriptTrial, found: dict[int, str]) -> None:
    """A script that finds its own checkpoint may sort their names as text, which puts epoch 9 after 10."""
    runs, whole = trial.runs, trial.runs.whole
    numbers = {step: int(text) for step, path in found.items() if len(text := number_of(runs, path)) == 1}
    is_numbered = len({*numbers.values()}) == len(found) > 1
    if runs.is_named_by_hand or not (is_numbered and whole.was_stopped and goes_on(runs, runs.restarts[-1])):
        return
    (before, earlier), (last, number) = list(numbers.items())[-2:]
    if number < earlier or not all(name in whole.saves[-1].snapshot for name in list(found.values())[-2:]):
        return  # It keeps only one.
    steps = last + math.ceil((10 - number) / (number - earlier)) * (last - before) + 1
    if not trial.has_time_for(steps):
        trial.record.notes.append(
            "as the script is slow, no checkpoint with a number of two digits was tried"
        )
        return
    longer = trial.run_again(Experiment(), most_steps=steps, keeps_weights=True)
    for step, path in checkpoints_of(longer, trial.sandbox).items() if longer.launch.ok else ():
        if len(number_of(runs, path)) > 1 and step < len(longer.steps) and (save := longer.save_after(step)):
            trial.restart(save.on_disks, path, step, 1, reference=longer)
            return


def _try_getting_worse(trial: ScriptTrial, found: dict[int, str], tried: set[str]) -> None:
    """A patience counter stays at 0 for as long as validation improves.

    So resume a run in which it worsens.
    """
    whole = trial.runs.whole
    before = _counters(whole, 1)
    seen = range(1, max(restart.saved_step for restart in trial.runs.restarts) + 2)
    resting = {
        key for key, value in before.items() if all(_counters(whole, n).get(key) == value for n in seen)
    }
    if not resting:
        return
    best = dict(_out_of_reach(whole))  # The scores need not follow the loss.
    worse = trial.run_again(Experiment(best, min(found) + 1, worsens_after=0))
    for step in (step for step in found if step < len(worse.steps)):
        has_moved = any(_counters(worse, step + 1).get(key) != before[key] for key in resting)
        if has_moved and (restart := _restart_of(trial, worse, step, found, len(worse.steps) - step)):
            if restart.run.launch.ok:
                _try_variables(trial, restart, tried)
            return


def _try_the_best(trial: ScriptTrial, found: dict[int, str], tried: set[str]) -> None:
    """A lost best score, or copy of the best weights, is missed only once the scores get worse.

    A restart from the first save shows that wherever the script keeps it, if nothing else is lost. One from
    the second shows whether the last score was saved in place of the best.
    """
    runs, first, whole = trial.runs, trial.runs.restarts[0], trial.runs.whole
    names = [name for save in whole.saves for name in save.with_tensors]
    names += whole.timeline.variables(len(whole.steps))
    has_a_best = any(map(is_the_best, names)) or _renews_a_second_copy(whole, found)
    has_a_best = has_a_best and not any(faults_of(runs, each) for each in runs.restarts)
    is_whole = not faults_of(runs, first) and (has_a_best or bool(resumption_of(first).refilled))
    later = [step for step in found if first.saved_step < step < len(whole.steps)][:1]
    may_be_the_last = any(is_the_best(key) and key not in tried for key, _ in _out_of_reach(whole))
    if not (may_be_the_last and goes_on(runs, first)) or _has_shown_enough(trial):
        later = []
    if not (is_whole or later):
        return
    worse = trial.run_again(Experiment(worsens_after=0), most_steps=None if is_whole else later[0] + 1)
    if is_whole:
        runs.worse = worse
        _restart_of(trial, worse, first.saved_step, found, len(worse.steps) - first.saved_step)
    if later and (restart := _restart_of(trial, worse, later[0], found, 1)) and restart.run.launch.ok:
        _try_variables(trial, restart, tried)


def _renews_a_second_copy(run: Run, found: dict[int, str]) -> bool:
    """Weights that are saved again and again beside the checkpoint may be the best ones, by any name."""
    files = Counter(
        file
        for save in run.saves
        for file in {copy.file for copy in copies_of(run, save)} - {*save.with_optimizer}
        if not any(is_in(file, checkpoint) for checkpoint in found.values())
    )
    return max(files.values(), default=0) > 1


def _restart_of(
    trial: ScriptTrial, other: Run, step: int, found: dict[int, str], steps: int
) -> Restart | None:
    """From another reference's checkpoint of this step, if it has one."""
    own, theirs = other.save_after(step), trial.runs.whole.save_after(step)
    if not (other.launch.ok and step < len(other.steps) and own and theirs):
        return None
    path = path_in(own, theirs, found[step])
    return trial.restart(own.on_disks, path, step, steps, reference=other) if path else None


def _counters(run: Run, step: int) -> dict[str, object]:
    """What may count bad scores, as the run takes a step."""
    held = run.timeline.held.get((step, False), [None])[0]
    if held is None:
        return {}
    counters: dict[str, object] = {key: each.value for key, each in held.variables.items() if each.is_counter}
    states = {key: state for key, state in held.objects.items() if state.counter in state.values}
    return counters | {key: state.values[state.counter] for key, state in states.items()}
