"""Do to a script what a cluster does, and start it again from whatever that leaves."""

import itertools
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.scripts.disruptions import (
    a_full_disk_loses_no_checkpoint,
    a_killed_save_can_be_restarted,
    count_of,
    heeds_its_signal,
)
from pytest_ckpt.checks.scripts.faults import faults_of
from pytest_ckpt.checks.scripts.runs import Aftermath, Restart, Run, is_in, unnumbered
from pytest_ckpt.checks.scripts.saves import as_named_by, checkpoint_in, checkpoints_of, path_in
from pytest_ckpt.checks.scripts.starts import started_from
from pytest_ckpt.core.order import is_log
from pytest_ckpt.core.result import Finding
from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.recording.disruptions import Blow, Disruption, FolderChange, Handles, Phase, disruptions_of
from pytest_ckpt.scenarios.scripts import resume
from pytest_ckpt.scenarios.scripts.kills import left_by_kills
from pytest_ckpt.scenarios.scripts.trial import ScriptTrial
from pytest_ckpt.scripts.loops import has_an_interval_between
from pytest_ckpt.scripts.snapshots import Entry, Snapshot
from pytest_ckpt.scripts.spec import Experiment

_MOST_SAVES, _MOST_FULL_DISKS = 3, 12
_MANY_KILLS = 36  # With more, a test that fails anyway interrupts no further save.
_FAR, _MOST_FAR = 24, 2  # Only so many runs of a test take more steps than that to reach a save.
_SHOWING = 3  # The steps that the others take, which show what they have loaded.

_State = tuple[Disruption, Snapshot, Run]
"""The folders that a disruption of a run has left."""


def interrupt(trial: ScriptTrial) -> None:
    found = resume.checkpoints(trial)
    # This also shows what any restart loses, for which no kill is then blamed.
    if not resume.chain(trial, found):
        return
    trial.runs.tried_to_cut = Blow.KILL
    steps, whole = resume.sample(list(found), _MOST_SAVES), trial.runs.whole
    kills = {step: [(kill, left, whole) for kill, left in left_by_kills(trial, step)] for step in steps}
    is_long, done = sum(map(len, kills.values())) > _MANY_KILLS, list[int]()
    # The second save says the most, as it has a checkpoint before it.
    for step in [*steps[1:], *steps[:1]] if is_long or trial.is_late else steps:
        untried = _less_repeats(trial, kills[step], kills[done[0]]) if is_long and done else kills[step]
        _restart_from_each(trial, step, untried)
        done.append(step)
        if (is_long or trial.is_late) and _has_failed(trial):
            break
    if len(done) < len(found):
        trial.record.notes.append(f"of {len(found)} saves, {resume.only(sorted(done))} interrupted")
    first = min(found) if trial.runs.is_named_by_hand else 0
    trial.runs.second = trial.run_again(Experiment(), whole.saves[-1].on_disks, most_steps=first)


def _less_repeats(trial: ScriptTrial, kills: Sequence[_State], tried: Sequence[_State]) -> Sequence[_State]:
    """Of the points in which a save begins as the one that was `tried`, only a few. All later ones stay.

    A first save has no checkpoint before it, which matters to a restart that chooses its own.
    """
    if not (kills and tried) or (not trial.runs.is_named_by_hand and kills[0][0].step < tried[0][0].step):
        return kills
    # The ranks may take turns in another order.
    theirs = {kill.rank: iter([each for each, *_ in tried if each.rank == kill.rank]) for kill, *_ in kills}

    def repeats(state: _State) -> bool:
        twin = next(theirs[state[0].rank], None)
        return twin is not None and unnumbered(twin.description) == unnumbered(state[0].description)

    alike = len(list(itertools.takewhile(repeats, kills)))
    if (left_out := alike - len(chosen := resume.sample(range(alike), _MOST_FAR))) > 0:
        points = f"{left_out} points of the save after step {kills[0][0].step}"
        trial.record.notes.append(f"{points} were not tried, as another save does the same there")
    return [*(kills[index] for index in chosen), *kills[alike:]]


def disk_full(trial: ScriptTrial) -> None:
    """The disk fills in the second save, at each of its writes in turn, and stays full."""
    found = resume.checkpoints(trial)
    if not resume.chain(trial, found, only_first=True):
        return
    trial.runs.tried_to_cut = Blow.FULL_DISK
    step, whole = list(found)[:2][-1], trial.runs.whole
    every = disruptions_of(whole.launch, trial.sandbox.shown, lambda _: 0, step, trial.sandbox.root)
    points = [point for point in every if point.kind is Blow.FULL_DISK]
    chosen = _most_telling(trial, points, step, _MOST_FULL_DISKS if step <= _FAR else _MOST_FAR)
    # A slow script may fail on the first that are tried, and then needs no more.
    first = _most_telling(trial, chosen, step, _MOST_FAR) if trial.is_late else chosen
    for some in (first, [point for point in chosen if point not in first]):
        if some and not _has_failed(trial):
            runs = [(point, trial.run_again(Experiment(disruption=point))) for point in some]
            trial.runs.disrupted += runs
            _restart_from_each(trial, step, [(point, run.left, run) for point, run in runs])
    if (tried := count_of(trial.runs, [Blow.FULL_DISK])) < len(points):
        trial.record.notes.append(f"a full disk was tried at {tried} of the save's {len(points)} writes")


def _most_telling(trial: ScriptTrial, writes: list[Disruption], step: int, most: int) -> list[Disruption]:
    """One of the checkpoint's own tensors comes first, then those of other tensors, and logs last."""
    whole, root = trial.runs.whole, trial.sandbox.root
    save, checkpoint = whole.save_after(step), checkpoints_of(whole, trial.sandbox)[step]
    assert save
    names = {str(root / name): name for name in save.with_tensors}
    tensors = [index for index, each in enumerate(writes) if each.file in names]
    own = [index for index in tensors if is_in(names[writes[index].file], checkpoint)]
    others = [index for index, each in enumerate(writes) if not is_log(each.file)]
    groups = own[:1], resume.sample(tensors, _MOST_FAR), resume.sample(others, most), range(len(writes))
    return [writes[index] for index in sorted([*dict.fromkeys(itertools.chain(*groups))][:most])]


def _has_failed(trial: ScriptTrial) -> bool:
    checks = a_killed_save_can_be_restarted, a_full_disk_loses_no_checkpoint
    remarks = (remark for check in checks for remark in check(trial.runs))
    return not trial.excuses_findings and any(isinstance(remark, Finding) for remark in remarks)


def _restart_from_each(trial: ScriptTrial, step: int, states: Iterable[_State]) -> None:
    """Of the states in which the save after `step` was cut short, restart from each that differs."""
    whole = trial.runs.whole
    found, new = checkpoints_of(whole, trial.sandbox), whole.save_after(step)
    assert new
    alike: dict[frozenset[object], tuple[Snapshot, Run, list[Disruption]]] = {}
    for disruption, snapshot, run in states:
        if _files(snapshot) == _files(new.snapshot):
            trial.runs.harmless.append(disruption)
        else:
            alike.setdefault(frozenset(_files(snapshot).items()), (snapshot, run, []))[2].append(disruption)
    saved_step = max((each for each in found if each < step), default=0)
    to_the_save = resume.sample(range(len(alike)), len(alike) if step - saved_step <= _FAR else _MOST_FAR)
    if len(to_the_save) < len(alike):
        trial.record.notes.append(
            f"as the saves lie far apart, only {_MOST_FAR} restarts went on to the next"
        )
    for index, (snapshot, run, disruptions) in enumerate(alike.values()):
        if trial.is_late and _has_failed(trial):
            trial.record.notes.append("as the script is slow, no further point of that save was tried")
            return
        paths = [as_named_by(run, whole, trial.sandbox, path) for path in found.values()]
        present = [path for path in paths if any(e and is_in(name, path) for name, e in snapshot.items())]
        is_unfinished = bool(_changed(trial, step, run, snapshot))
        damaged = _changed(trial, saved_step, run, snapshot, step) if is_unfinished else []
        aftermath = Aftermath(disruptions, [step], damaged, is_unfinished, _noise(trial, run, step))
        steps = step - saved_step + 1 if index in to_the_save else _SHOWING
        named = _saved_more_often(trial, damaged) or (present[-1] if present else None)
        restart = trial.restart(snapshot, named, saved_step, steps, aftermath)
        if saved_step and faults_of(trial.runs, restart):
            _restart_undisturbed(trial, saved_step, steps)
        is_at_the_end = step == len(whole.steps) and not (whole.was_stopped or is_unfinished)
        if is_at_the_end and restart.run.launch.failed and run is whole and not trial.runs.after_the_end:
            finished = replace(restart, began_with=new.on_disks)
            trial.runs.after_the_end = trial.repeat(finished, trial.spec_of(restart.run))


def _saved_more_often(trial: ScriptTrial, damaged: Sequence[str]) -> str | None:
    """A torn `last.pt` that has a numbered twin only by a lowered interval. The real run would need it."""
    whole, root = trial.runs.whole, trial.sandbox.root
    found = checkpoints_of(whole, trial.sandbox)
    saves = [save for save in whole.saves if found.get(save.step) in save.with_optimizer]
    if not (saves[1:] and any("{checkpoint}" in word for word in trial.script.resume_words)):
        return None
    for name in damaged:
        is_a_twin = all(name in save.with_optimizer for save in saves) and not is_the_best(name)
        if is_a_twin and has_an_interval_between(whole.launch, root / name, root / found[saves[0].step]):
            return name
    return None


def _noise(trial: ScriptTrial, run: Run, steps: int, start: int = 0) -> str:
    """Where the first `steps` of a disrupted run differ from the reference's, which then is no measure."""
    return Resumption(run.timeline.until(steps + 1).shifted(start), trial.runs.whole.timeline).noise


def _restart_undisturbed(trial: ScriptTrial, step: int, most_steps: int) -> None:
    """A fault has ended the chain before this save, and a later restart may do worse without any blow."""
    runs = trial.runs
    plain = [restart for restart in runs.restarts if not restart.aftermath]
    is_new = all(restart.saved_step != step for restart in plain)
    if is_new and any(faults_of(runs, each) for each in plain) and (save := runs.whole.save_after(step)):
        trial.restart(save.on_disks, checkpoints_of(runs.whole, trial.sandbox)[step], step, most_steps)


def _changed(trial: ScriptTrial, step: int, run: Run, left: Snapshot, cut: int = 0) -> list[str]:
    """The files of a checkpoint that `run` has not left as its save did. Its parts may lie side by side."""
    whole = trial.runs.whole
    save, path = whole.save_after(step), checkpoints_of(whole, trial.sandbox).get(step)
    if not (save and path):
        return []
    last_names = {PurePath(name).name for name in save.with_optimizer}
    namesakes = [name for name in save.with_tensors if PurePath(name).name in last_names]
    files = [name for name in save.written if is_in(name, path) or name in (*save.with_optimizer, *namesakes)]
    if cut and path in save.with_optimizer and (new := whole.save_after(cut)):
        # Another whole checkpoint, such as `last.pt`, does no harm once it is replaced.
        files = [
            name
            for name in files
            if name == path or not _is_whole(left.get(name), new.snapshot.get(name), run is whole)
        ]
    # What it saved before step `cut` may differ from the reference's bytes, by a time or a path.
    own = run.save_after(step) if step < cut else None
    names = {name: as_named_by(run, whole, trial.sandbox, name) for name in files}
    return [
        ours
        for name, ours in names.items()
        if left.get(ours) != ((own and own.snapshot.get(ours)) or save.snapshot[name])
    ]


def _is_whole(file: Entry | None, model: Entry | None, is_of_its_run: bool) -> bool:
    """Another run's file may have a time in it. A full disk leaves none of a write."""
    return file == model or bool(not is_of_its_run and file and model and 2 * file.size > model.size)


def preempt(trial: ScriptTrial) -> None:
    """Send each signal that the script handles, start it again, and preempt that run too."""
    found = resume.checkpoints(trial)
    whole = trial.runs.whole
    handled = sorted({number for event in whole.launch.events(Handles) for number in event.signals})
    trial.runs.handled_signals = handled
    step = min([each for each in found if each < len(whole.steps) - 1], default=1) + 1
    if not (handled and whole.launch.ok and step < len(whole.steps)):
        return
    if min(found, default=len(whole.steps)) < len(whole.steps) and not resume.chain(
        trial, found, only_first=True
    ):
        return
    for number in handled:
        _preempt_by(trial, number, step, found)


def _preempt_by(trial: ScriptTrial, number: int, step: int, found: Mapping[int, str]) -> None:
    runs, last = trial.runs, len(trial.runs.whole.steps)
    grace, tried, sound = min([each for each in found if each >= step] + [last]) + 1, list[Snapshot](), []

    def signalled(disruption: Disruption, steps: int) -> Run:
        return trial.run_again(Experiment(disruption=disruption), most_steps=steps, keeps_weights=True)

    for index, disruption in enumerate(_signals(trial, number, step)):
        run = signalled(disruption, grace)
        # A loop may look at its flag only every few steps.
        if not index and run.was_stopped and grace < last - 1 and not heeds_its_signal(runs, run):
            if heeds_its_signal(runs, longer := signalled(disruption, last - 1)):
                grace = last - 1
            run = longer
        if (restart := _restart_after(trial, disruption, run, 0, tried)) and not faults_of(runs, restart):
            sound.append(restart)
    for restart in sound[:1]:
        if (start := started_from(restart)) + 1 < last:
            what = f"{signal.Signals(number).name} comes again in the restart, in step {start + 1}"
            again = Disruption(Blow.SIGNAL, what, 0, Phase.UPDATED, 1, signal=number)
            steps = min(grace, last - start - 1) if runs.whole.was_stopped else grace
            spec = replace(trial.spec_of(restart.run), most_steps=steps, keeps_weights=True)
            run = trial.repeat(restart, replace(spec, experiment=Experiment(disruption=again)))
            _restart_after(trial, again, run, start, tried, restart)
        if not runs.is_named_by_hand:
            _kill_after_its_next_save(trial, restart, found)


def _kill_after_its_next_save(trial: ScriptTrial, restart: Restart, found: Mapping[int, str]) -> None:
    """What the signal has saved is then no longer the newest checkpoint, though it may still be preferred."""
    start, run = started_from(restart), restart.run
    if not (step := min((each for each in found if start < each < len(trial.runs.whole.steps)), default=0)):
        return
    if len(run.steps) < step - start:
        run = trial.repeat(restart, replace(trial.spec_of(run), most_steps=step - start))
    save, theirs = run.save_after(step - start), trial.runs.whole.save_after(step)
    if restart.aftermath and save and theirs and (path := path_in(save, theirs, found[step])):
        (first,) = restart.aftermath.disruptions
        what = f"{first.description}, and the restart is killed after its own save of step {step}"
        noise = _noise(trial, run, step - start, start)
        aftermath = Aftermath([replace(first, description=what)], [step], noise=noise)
        trial.restart(save.on_disks, path, step, 1, aftermath)


def _is_caught(trial: ScriptTrial, number: int) -> bool:
    """Whether it is Ctrl-C, which ends every rank at once, and on which a script may merely export."""
    return number == signal.SIGINT and any(each.by_except for each in trial.runs.whole.launch.events(Handles))


def _signals(trial: ScriptTrial, number: int, step: int) -> Iterator[Disruption]:
    """In each phase of a step, with the ranks a step apart, and at the start and the end of a save."""
    launch, name = trial.runs.whole.launch, signal.Signals(number).name
    for phase in Phase:
        yield Disruption(Blow.SIGNAL, f"{name} comes {phase} step {step}", 0, phase, step, signal=number)
    for rank in (0, len(launch.ranks) - 1) if len(launch.ranks) > 1 and not _is_caught(trial, number) else ():
        description = f"{name} reaches rank {rank} in step {step}, and the others a step later"
        yield Disruption(Blow.SIGNAL, description, rank, Phase.FORWARD, step, signal=number, lag=1)
    saves = [
        each for each in checkpoints_of(trial.runs.whole, trial.sandbox) if each < len(trial.runs.whole.steps)
    ]
    changes = [
        change for change in launch.ranks[0].of(FolderChange) if saves and change.step == saves[:2][-1]
    ]
    for index in sorted({0, len(changes) - 1}) if changes else ():
        operation = changes[index].operation
        description = (
            f"{name} comes as a save is about to {operation.verb} {trial.sandbox.shown(operation.path)}"
        )
        yield Disruption(Blow.SIGNAL, description, 0, index, changes[index].step, signal=number)


def _restart_after(
    trial: ScriptTrial,
    disruption: Disruption,
    run: Run,
    start: int,
    tried: list[Snapshot],
    parent: Restart | None = None,
) -> Restart | None:
    """`run` began after `start` steps.

    What it left is tried unless an ordinary checkpoint, or another run, had it.
    """
    runs, left = trial.runs, run.left
    runs.disrupted.append((disruption, run))
    found = checkpoints_of(runs.whole, trial.sandbox)
    ordinary = [save.snapshot for save in runs.whole.saves if save.step < len(runs.whole.steps)]
    if any(_files(left) == _files(other) for other in (*tried, *ordinary)):
        runs.harmless.append(disruption)
        return None
    tried.append(left)
    own = {
        start + save.step: (save, path)
        for save in run.saves
        if (path := checkpoint_in(run, save, runs.whole, trial.sandbox)) and not _is_temporary(trial, path)
    }
    is_in_a_save = not isinstance(disruption.point, Phase)
    has_optimizer = any(save.with_optimizer for save in runs.whole.saves)
    finished = [step for step, (save, _) in own.items() if save.with_optimizer or not has_optimizer]
    if _is_caught(trial, disruption.signal):
        own = {step: own[step] for step in finished}
    finished = [step for step in finished if not (is_in_a_save and step == disruption.step)]
    saved_step = max([start, *finished])
    path = own[max(own)][1] if own else parent.checkpoint if parent else None
    is_unfinished = is_in_a_save and max(own, default=0) == disruption.step
    damaged = (
        _changed(trial, saved_step, run, left, 0 if start else disruption.step)
        if is_unfinished and saved_step in found
        else []
    )
    is_early = not is_in_a_save and disruption.point is not Phase.UPDATED
    noise = _noise(trial, run, disruption.step - is_early, start)
    aftermath = Aftermath([disruption], list(own), damaged, is_unfinished, noise)
    return trial.restart(left, path, saved_step, max([saved_step, *own]) - saved_step + 2, aftermath)


def _is_temporary(trial: ScriptTrial, path: str) -> bool:
    """Whether every save renames it away, so that nobody would name it."""
    whole = trial.runs.whole
    renamed = {change.operation.source for change in whole.launch.events(FolderChange)}
    return str(trial.sandbox.root / path) in renamed and not any(
        save.snapshot.get(path) for save in whole.saves
    )


def _files(snapshot: Snapshot) -> dict[str, Entry | None]:
    """What a restart may depend on, which leaves out the logs."""
    return {name: entry for name, entry in snapshot.items() if not is_log(name)}
