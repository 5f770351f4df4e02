"""Judge by the harm what a kill, a signal, a full disk or rotation does to a script's work.

It is a finding if work is lost, a result is silently wrong, or a restart that chooses its own checkpoint
cannot start. It is a caution if a person only has to name the checkpoint before.
"""

import os
import re
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.processes import explain
from pytest_ckpt.checks.scripts.endings import asks_a_question, endings
from pytest_ckpt.checks.scripts.faults import RestartFault, fault_of, faults_of
from pytest_ckpt.checks.scripts.resaves import saved_files
from pytest_ckpt.checks.scripts.runs import Aftermath, Restart, Run, ScriptRuns, is_in, unnumbered
from pytest_ckpt.checks.scripts.saves import checkpoints_of
from pytest_ckpt.checks.scripts.torn import DELETED, advice_for, errors_of, keeps_a_torn_file, stale_best
from pytest_ckpt.core.events import Note, Raised, Stalled
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import CardRow, Caution, Finding, NotRun, Remark, unverified
from pytest_ckpt.recording.disruptions import Blow, Disruption, FolderChange, Phase, Struck, strike
from pytest_ckpt.recording.training import Part
from pytest_ckpt.scripts.events import Discarded, Moment

_KILLS = (Blow.KILL, Blow.KILL_WHILE_WRITING, Blow.KILL_AFTER, Blow.KILL_OF_ONE)
_MISTAKES = (OSError, LookupError, AttributeError, NameError, TypeError)
_UNSEEN = NotRun(
    "the writes of a save cannot be seen, as those of a subprocess or native code cannot", skips=True
)
_SWALLOWED = (
    "The error of the save is caught, and the job goes on and reports success with nothing saved.",
    "Let the error end the job, or exit with a status other than 0 if the last save has failed.",
)
_MID_STEP = (
    "The handler saves at once, in the middle of a step, when the count and the state do not agree.",
    "In the handler, only set a flag. Save and exit at the end of the step.",
)
_APART = (
    "The ranks got the signal a step apart, and only some of them stopped to save.",
    "At the end of each step, all_reduce the flag that the handler sets, so that every rank stops together.",
)
_IN_THE_HANDLER = (
    "The signal's handler calls a collective, while other ranks are elsewhere and call another.",
    "In the handler, only set a flag, and all_reduce it at the end of each step. If the handler is a "
    "library's, report this there.",
)
_ROTATION = (
    "Rotation does not order checkpoints by their step. As text, step 10 comes before step 8.",
    "Sort them by their step as a number, and never remove the newest.",
)
_NOTHING_LEFT = (
    "After {} the last checkpoint is whole. A restart with no step left fails, even after a clean end.",
    "Let the code after the loop work when the loop has not run, so that a restart can finish the export.",
)
_LINKED = (
    "Rotation has removed a checkpoint that a link still names.",
    "Keep what the link names, or copy it.",
)
_SECOND_RUN = (
    "A job that is started again by the same command, as a scheduler does, removes what the first "
    "has finished.",
    "Resume if the folder has a checkpoint, or refuse to start. Remove only checkpoints older than "
    "the new one.",
)
_SLOW = (
    "The restart finds its place by loading every earlier batch of the epoch. On real data that can "
    "take hours.",
    "Skip indexes and not batches: accelerate's skip_first_batches, torchdata's StatefulDataLoader, or a "
    "sampler that begins at the saved position.",
)


def a_killed_save_can_be_restarted(runs: ScriptRuns) -> Iterator[Remark]:
    if total := count_of(runs, _KILLS):
        yield from _of_unfinished_saves(runs, _KILLS, "killed in a save", "kills")
        yield Note(
            f"the saves were cut short at {total} point{'s' * (total > 1)}; loss of power is not tested"
        )
    else:
        yield _UNSEEN if runs.tried_to_cut is Blow.KILL else NotRun("no save was interrupted")


def a_full_disk_loses_no_checkpoint(runs: ScriptRuns) -> Iterator[Remark]:
    disrupted = [(each, run) for each, run in runs.disrupted if each.kind is Blow.FULL_DISK]
    if not disrupted:
        yield _UNSEEN if runs.tried_to_cut is Blow.FULL_DISK else NotRun("no disk was filled")
        return
    yield from _of_unfinished_saves(runs, [Blow.FULL_DISK], "a full disk", "failed writes")
    for disruption, run in disrupted:
        if run.launch.ok and run.launch.events(Struck):
            what = "goes on training" if run.was_stopped else "ends well"
            message = f"the job {what} though its saves fail\nwhen {disruption.description}"
            yield Caution(Finding("save-raised", [], message, *_SWALLOWED, [disruption.rank]))
            return


def _restarts(runs: ScriptRuns, kinds: Sequence[Blow]) -> list[tuple[Restart, Aftermath]]:
    pairs = [(restart, restart.aftermath) for restart in runs.restarts if restart.aftermath]
    return [(restart, aftermath) for restart, aftermath in pairs if aftermath.disruptions[0].kind in kinds]


def count_of(runs: ScriptRuns, kinds: Sequence[Blow]) -> int:
    harmless = sum(disruption.kind in kinds for disruption in runs.harmless)
    return harmless + sum(len(aftermath.disruptions) for _, aftermath in _restarts(runs, kinds))


def _costs_only_a_manual_step(runs: ScriptRuns, restart: Restart, aftermath: Aftermath) -> bool:
    """The restart refuses an unfinished checkpoint aloud, and the person who names it has the one before."""
    is_loud = bool(restart.run.launch.events(Raised)) and not restart.run.steps
    will_be_overwritten = (only := _only_save_reached(runs)) and not re.search(r"\d", only)
    is_harmless = not (aftermath.damaged or will_be_overwritten)
    return runs.is_named_by_hand and is_loud and aftermath.is_unfinished and is_harmless


def _only_save_reached(runs: ScriptRuns) -> str:
    """Its checkpoint, if a slow loop was stopped before a second one."""
    found = list(checkpoints_of(runs.whole, runs.sandbox).values())
    return runs.shown(found[0]) if runs.whole.was_stopped and len(found) == 1 else ""


def _of_unfinished_saves(runs: ScriptRuns, kinds: Sequence[Blow], topic: str, what: str) -> Iterator[Remark]:
    """One finding for each code, with a paragraph for each way in which restarts fail."""
    total = count_of(runs, kinds)
    groups: dict[tuple[bool, bool, str], list[tuple[Aftermath, RestartFault]]] = {}
    at_the_end = (
        [each.message.splitlines()[0] for each in endings(runs, runs.after_the_end)]
        if runs.after_the_end
        else []
    )
    # The first save makes a poor example, as it has no checkpoint before it.
    for restart, aftermath in sorted(_restarts(runs, kinds), key=lambda pair: not pair[0].saved_step):
        if not restart.checkpoint and asks_a_question(restart.run):
            continue  # Whether to overwrite a folder that has no checkpoint yet.
        if fault := fault_of(runs, restart):
            code = fault.finding.code
            kind = (
                fault.finding.message.splitlines()[0] in at_the_end,
                code if code in ("work-lost", "unverified") else "torn-checkpoint",
            )
            is_like_the_later_ones = not restart.saved_step and (False, *kind) in groups
            is_mild = _costs_only_a_manual_step(runs, restart, aftermath) and not is_like_the_later_ones
            key = is_mild or keeps_a_torn_file(runs, aftermath, fault), *kind
            groups.setdefault(key, []).append((aftermath, fault))

    def share_of(group: Sequence[tuple[Aftermath, RestartFault]]) -> str:
        count = sum(len(aftermath.disruptions) for aftermath, _ in group)
        return f"{count} of {total} {what.removesuffix('s') if total == 1 else what}"

    for (is_caution, is_of_the_end, code), group in groups.items():
        share = share_of(group)
        outcome = (
            "loses work" if code == "work-lost" else "needs the checkpoint before" if is_caution else "fails"
        )
        if all(fault.kind == "files" for _, fault in group):
            outcome = "comes to other files"
        elif outcome == "fails" and any(silent := [fault.loss for _, fault in group]):
            outcome = "fails or " * (not all(silent)) + "silently goes on otherwise"
        leaves = "leaves a folder" if share.startswith("1 of") else "leave folders"
        lines = [f"{share} {leaves} from which the restart {outcome}"]
        by_kind: dict[str, tuple[Finding, list[Disruption]]] = {}
        for aftermath, fault in group:
            by_kind.setdefault(fault.kind, (fault.finding, []))[1].extend(aftermath.disruptions)
        for finding, points in by_kind.values():
            lines += [
                f"{points[0].description}{more(len(points) - 1)}",
                f"  {finding.message.splitlines()[0]}",
            ]
        cause, fix = _NOTHING_LEFT if is_of_the_end else advice_for(runs, code, group)
        names = list(dict.fromkeys(name for _, fault in group for name in fault.finding.names))
        if (cause, fix) == DELETED:
            share = share_of([pair for pair in group if pair[0].damaged])
        ranks = sorted({each.rank for aftermath, _ in group for each in aftermath.disruptions})
        found = Finding(code, names, "\n".join(lines), cause.format(share), fix, ranks)
        yield Caution(found) if is_caution else group[0][1].finding if code == "unverified" else found
    if not groups:
        stale = next(filter(None, (stale_best(runs, *pair) for pair in _restarts(runs, kinds))), None)
        yield stale or _survives(runs, topic, f"{total} of {total} points")


def _survives(runs: ScriptRuns, topic: str, points: str) -> CardRow:
    loses_anyway = any(faults_of(runs, restart) for restart in runs.restarts if not restart.aftermath)
    points += " of the one save that was reached" * bool(_only_save_reached(runs))
    return CardRow(topic, "survives", points + ", but for what any restart loses" * loses_anyway)


def a_preempted_job_goes_on(runs: ScriptRuns) -> Iterator[Remark]:
    if runs.handled_signals is None or not (runs.whole.launch.ok and runs.whole.steps):
        yield NotRun("no signal was sent")
        return
    names = listed([signal.Signals(number).name for number in runs.handled_signals])
    signalled = [run for disruption, run in runs.disrupted if disruption.step > 1]
    if not runs.handled_signals:
        yield CardRow("preempted", "as a kill", "the script handles no signal")
    elif not count_of(runs, [Blow.SIGNAL]) and not any(faults_of(runs, restart) for restart in runs.restarts):
        yield unverified(
            f"the run is too short to get {names} and go on", "Let it take at least three steps."
        )
    elif remarks := list(_of_signals(runs)):
        yield from remarks
    elif signalled and not any(heeds_its_signal(runs, run) for run in signalled):
        most = max(len(run.steps) for run in signalled)
        yield CardRow("preempted", "as a kill", f"by step {most}, {names} had led to no save and no exit")
    elif total := count_of(runs, [Blow.SIGNAL]):
        yield _survives(runs, "preempted", f"{names} at {total} of {total} points")


def heeds_its_signal(runs: ScriptRuns, run: Run) -> bool:
    """Whether it has ended early, or saved what the whole run did not."""
    usual = {step: count for step, count in saved_files(runs.whole).items() if step <= len(run.steps)}
    has_gone_on = run.was_stopped or len(run.steps) == len(runs.whole.steps)
    return not has_gone_on or saved_files(run) != usual


def _of_signals(runs: ScriptRuns) -> Iterator[Finding | Caution]:
    """The first point at which each kind of harm shows."""
    found: dict[str, Finding | Caution] = {}
    for disruption, run in (pair for pair in runs.disrupted if pair[0].kind is Blow.SIGNAL):
        for finding in _failures_to_save(runs, run):
            advice = _APART if disruption.lag and finding.code == "hung" else (finding.cause, finding.fix)
            advice = _IN_THE_HANDLER if _waits_in_its_handler(run) else advice
            found.setdefault(finding.code, _when(disruption, finding, advice))
    for restart, aftermath in _restarts(runs, [Blow.SIGNAL]):
        (disruption,), faults = aftermath.disruptions, faults_of(runs, restart)
        for fault in faults:
            is_mid_step = fault.kind in (Part.DATA, Part.RATE, Part.RANDOM, "count") and isinstance(
                disruption.point, Phase
            )
            is_mid_step = is_mid_step and not _saves_at_one_moment(runs)
            advice = (
                _APART
                if disruption.lag
                else _MID_STEP
                if is_mid_step
                else (fault.finding.cause, fault.finding.fix)
            )
            finding = _when(disruption, fault.finding, advice)
            if _costs_only_a_manual_step(runs, restart, aftermath):
                found.setdefault("caution", Caution(replace(finding, code="torn-checkpoint")))
            else:
                found.setdefault("mid-step" if is_mid_step else fault.kind, finding)
    yield from found.values()


def _waits_in_its_handler(run: Run) -> bool:
    """A handler runs on top of the call that has raised its signal."""
    is_deadlock = any(event.deadlock for event in run.launch.events(Stalled))
    return is_deadlock and any(f" in {strike.__name__}\n" in each.message for each in explain(run.launch))


def _saves_at_one_moment(runs: ScriptRuns) -> bool:
    """Whether every phase of a step leads to one saved state, as it does if the handler only sets a flag."""
    in_a_step = [
        disruption
        for _, a in _restarts(runs, [Blow.SIGNAL])
        for disruption in a.disruptions
        if isinstance(disruption.point, Phase)
    ]
    return len({each.point for each in in_a_step if each.step > 1 and not each.lag}) == 1


def _failures_to_save(runs: ScriptRuns, run: Run) -> list[Finding]:
    """A job may exit or raise on purpose after its signal. It may not hang unsaved, or fail by a mistake."""
    is_saved = any(save.with_tensors and save.step >= len(run.steps) for save in run.saves)
    is_mistake = any(
        issubclass(kind, _MISTAKES) and not issubclass(kind, ConnectionError) for kind in errors_of(run)
    )
    is_at_fault = {"hung": not is_saved, "raised": is_mistake, "save-raised": is_mistake}
    return [finding for finding in endings(runs, run) if is_at_fault.get(finding.code)]


def _when(disruption: Disruption, finding: Finding, advice: Advice) -> Finding:
    headline, _, rest = finding.message.partition("\n")
    message = "\n".join(filter(None, [headline, f"when {disruption.description}", rest]))
    return replace(finding, message=message, cause=advice[0], fix=advice[1])


def finished_work_is_kept(runs: ScriptRuns) -> Iterator[Remark]:
    """Neither a save nor a second run in the same folder removes a newer checkpoint than it keeps."""
    found = checkpoints_of(runs.whole, runs.sandbox) if runs.whole.launch.ok else {}
    if not found:
        yield NotRun("no checkpoint was saved")
        return
    yield from _rotation(runs, found)
    yield from _dangling_links(runs)
    newest = found[max(found)]
    for moment in runs.second.launch.events(Moment) if runs.second else ():
        if not any(entry and is_in(name, newest) for name, entry in moment.snapshot.items()):
            when = f"as it saves after step {moment.step}" if moment.step else "before it has saved anything"
            message = (
                f"a second run in the same folder removes {runs.shown(newest)}, of step {max(found)}, {when}"
            )
            finding = Finding("work-lost", [runs.shown(newest)], message, *_SECOND_RUN)
            yield Caution(finding) if moment.step and runs.is_named_by_hand else finding
            return


def _rotation(runs: ScriptRuns, found: dict[int, str]) -> Iterator[Finding]:
    series, root = set(map(unnumbered, found.values())), runs.sandbox.root
    made: dict[str, int] = {}
    for change in runs.whole.launch.events(FolderChange):
        path = PurePath(os.path.relpath(change.operation.path, root))
        if not change.operation.verb.startswith("remove"):
            made |= {
                str(each): change.step for each in (path, *path.parents) if unnumbered(str(each)) in series
            }
    for step, snapshot in {
        event.step: event.snapshot for event in sorted(runs.whole.launch.events(Moment), key=lambda m: m.at)
    }.items():
        saved = {name: at for name, at in made.items() if at <= step}
        kept = [
            save.step
            for save in runs.whole.saves
            for name in save.with_optimizer
            if save.step <= step and snapshot.get(name) == save.snapshot[name]
        ]
        kept += [at for name, at in saved.items() if snapshot.get(name)]
        newest = max(saved, key=saved.__getitem__, default="")
        if newest and kept and max(kept) < saved[newest]:
            message = (
                f"after step {step}, {runs.shown(newest)} has been removed, and the newest that is left "
                f"is of step {max(kept)}"
            )
            yield Finding("work-lost", [runs.shown(newest)], message, *_ROTATION)
            return


def _dangling_links(runs: ScriptRuns) -> Iterator[Finding]:
    """Such as one to the best checkpoint."""
    earlier: set[str] = set()
    for save in runs.whole.saves:
        for name, entry in save.snapshot.items():
            if entry and entry.kind == "link":
                target = os.path.relpath(
                    runs.sandbox.root / os.path.dirname(name) / entry.content, runs.sandbox.root
                )
                if target in earlier and not save.snapshot.get(target):
                    message = (
                        f"after step {save.step}, {runs.shown(name)} leads to {runs.shown(target)}, which "
                        "is gone"
                    )
                    yield Finding("work-lost", [runs.shown(name)], message, *_LINKED)
                    return
        earlier.update(name for name, entry in save.snapshot.items() if entry)


def a_restart_skips_cheaply(runs: ScriptRuns) -> Iterator[Remark]:
    restarts = [restart for restart in runs.restarts if not restart.aftermath and restart.run.steps]
    if not restarts:
        yield NotRun("no training was resumed")
    usual = max((each.batches for each in runs.whole.launch.ranks[0].of(Discarded)), default=1)
    for restart in restarts:
        fetched = max(restart.run.launch.ranks[0].of(Discarded), key=lambda each: each.batches, default=None)
        if fetched and (extra := fetched.batches - usual) > 0:
            batches = f"{extra} batch{'es' * (extra > 1)}"
            message = (
                f"the restart after step {restart.saved_step} loads and discards {batches}, at {fetched.line}"
            )
            yield Caution(Finding("slow-restart", [], message, *_SLOW))
            return
