"""Why a save that was cut short harms a restart, by what it has left and by how the restart fails."""

import builtins
from collections.abc import Sequence
from pathlib import PurePath

from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.scripts.faults import PASSED_OVER, RestartFault
from pytest_ckpt.checks.scripts.runs import Aftermath, Restart, Run, ScriptRuns, unnumbered
from pytest_ckpt.checks.scripts.saves import checkpoints_of, copies_of, unread
from pytest_ckpt.checks.scripts.starts import started_from
from pytest_ckpt.core.events import Raised
from pytest_ckpt.core.result import Caution, Finding
from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.recording.disruptions import ACROSS_DISKS, Blow

DELETED = (
    "After {} the save has changed or removed the old checkpoint, and the new one is not yet whole.",
    "Write to a temporary name, close the file, and os.replace it into place. Delete older checkpoints last, "
    "and only if the save has succeeded.",
)
_UNFINISHED = (
    "After {} the newest checkpoint is not finished, and has the name of one that is.",
    "Write each checkpoint under a name that the restart does not look for, in the same folder, close its "
    "files, and rename it once it is whole.",
)
_UNLINKED = (
    "The save removes the link to the newest checkpoint before it makes the new one, and {} come in between.",
    "Make the link under another name, and os.replace it into place.",
)
_ANNOUNCED = (
    "After {} a file or a link already names the new checkpoint, which is not there yet.",
    "Update what names the newest checkpoint last, once that checkpoint is whole.",
)
_IN_THE_WAY = (
    "After {} the restart trains well, and its next save trips over what the last one has left.",
    "Remove or overwrite an unfinished save's folder, temporary file or link before making it again.",
)
_UNAWAITED = (
    "One rank declares the checkpoint finished without waiting for the others, so after {} it lacks a file.",
    "Call a barrier once every rank has written its files, and only then write the marker or rename.",
)
_OUT_OF_STEP = (
    "After {} the restart has the new checkpoint, and takes its count from a file that is still the old one.",
    "Keep the step or the epoch in the checkpoint itself.",
)
_STALE_BEST = (
    "The checkpoint is finished before the best model is. If it holds the new best score, the restart keeps "
    "the older file until a still better score comes.",
    "Write the best model first, under a temporary name, and the checkpoint that a restart takes last.",
)
_KEPT = (
    "After {} the restart falls back rightly, and its next save keeps the torn file as the backup. A second "
    "blow in that save would leave nothing.",
    "Write to a temporary name and os.replace it into place, so that no torn file has a final name.",
)
_LEFT_BEHIND = (
    "After {} training goes on alike, but a file that the save had yet to write is stale or missing.",
    "Write the checkpoint that a restart takes last, after the best model and any other file.",
)
_TRAINERS_FOLDER = (
    "Trainer writes straight into checkpoint-N, and after {} that newest folder is unfinished.",
    "In a TrainerCallback's on_save, call wait_for_everyone() and then write an empty file into the folder "
    "on the main process. Resume from the newest folder that has this file, and keep "
    "save_total_limit above 1.",
)
_LIGHTNINGS_MOVE = (
    "Lightning writes a checkpoint in the temporary folder and then moves it. Between two disks that is a "
    "copy in place, so after {} the file is torn.",
    "Give Trainer a CheckpointIO that writes beside the checkpoint and calls os.replace. A TMPDIR on the "
    "checkpoint's disk cures it too, but this test cannot see that.",
)
_TORN_WEIGHTS = (
    "After {} a file of weights that the restart reads is not whole, as the save writes it in place.",
    DELETED[1],
)
_BESIDE_IT = (
    "After {} the restart fails on another file that it reads beside the checkpoint, and that is not whole.",
    "Write that file under another name and rename it once it is whole. If it is only a log, let the restart "
    "do without it.",
)


def advice_for(runs: ScriptRuns, code: str, group: Sequence[tuple[Aftermath, RestartFault]]) -> Advice:
    restarts = [_restart_after(runs, aftermath) for aftermath, _ in group]
    if all(fault.kind == "files" for _, fault in group):
        return _KEPT if all(keeps_a_torn_file(runs, *pair) for pair in group) else _LEFT_BEHIND
    if all(each.run.steps and _has_raised(each.run, OSError) for each in restarts):
        return _IN_THE_WAY
    together = [
        each for each, _ in group if all(one.kind is not Blow.KILL_OF_ONE for one in each.disruptions)
    ]
    if len(together) < len(group) and not any(aftermath.damaged for aftermath in together):
        return _UNAWAITED
    points = [each.description for aftermath, _ in group for each in aftermath.disruptions]
    if runs.whole.is_lightnings and all(ACROSS_DISKS in each for each in points):
        return _LIGHTNINGS_MOVE
    if any(aftermath.damaged for aftermath, _ in group):
        return DELETED
    if any(_has_lost_a_link(runs, aftermath) for aftermath, _ in group):
        return _UNLINKED
    if all(_misses_the_new_one(runs, aftermath) for aftermath, _ in group):
        return _ANNOUNCED
    is_finished = code != "work-lost" and not any(aftermath.is_unfinished for aftermath, _ in group)
    if is_finished or all(_fails_beside_its_checkpoint(runs, each) for each in restarts):
        return _TORN_WEIGHTS if all(_cuts_weights(runs, aftermath) for aftermath, _ in group) else _BESIDE_IT
    if all(fault.kind == "count" for _, fault in group):
        return _OUT_OF_STEP
    if runs.whole.is_trainers:
        return _TRAINERS_FOLDER
    return PASSED_OVER if code == "work-lost" else _UNFINISHED


def stale_best(runs: ScriptRuns, restart: Restart, aftermath: Aftermath) -> Caution | None:
    """A short run soon has a better score, which hides this. A real one may never have."""
    save, anew = runs.whole.save_after(max(aftermath.steps)), restart.run.save_after(0)
    if not (save and restart.run.steps and started_from(restart) == save.step):
        return None
    for name in save.with_tensors:
        is_stale = restart.began_with.get(name) != save.snapshot[name] and not (anew and name in anew.written)
        if is_the_best(name) and is_stale and aftermath.disruptions[0].kind is not Blow.FULL_DISK:
            what = f"the restart goes on from step {save.step} without that step's {runs.shown(name)}"
            message = f"{what}\n{aftermath.disruptions[0].description}"
            return Caution(Finding("torn-checkpoint", [runs.shown(name)], message, *_STALE_BEST))
    return None


def _restart_after(runs: ScriptRuns, aftermath: Aftermath) -> Restart:
    return next(restart for restart in runs.restarts if restart.aftermath is aftermath)


def errors_of(run: Run) -> list[type]:
    """One that is not Python's own stands as an exit."""
    return [getattr(builtins, error.kind, SystemExit) for error in run.launch.events(Raised)]


def _has_raised(run: Run, kind: type) -> bool:
    return any(issubclass(each, kind) for each in errors_of(run))


def _misses_the_new_one(runs: ScriptRuns, aftermath: Aftermath) -> bool:
    restart, new = (
        _restart_after(runs, aftermath),
        checkpoints_of(runs.whole, runs.sandbox)[max(aftermath.steps)],
    )
    own = PurePath(new).name  # The folder around it may have the time of its run in its name.
    is_absent = not any(entry and own in PurePath(name).parts for name, entry in restart.began_with.items())
    return is_absent and any(own in each.text for each in restart.run.launch.events(Raised))


def _fails_beside_its_checkpoint(runs: ScriptRuns, restart: Restart) -> bool:
    """Whether it has raised on a file of a save before it came to read any checkpoint."""
    names = {unnumbered(PurePath(path).name) for path in checkpoints_of(runs.whole, runs.sandbox).values()}
    parts = {unnumbered(part) for path in restart.reads for part in PurePath(path).parts}
    return bool(restart.run.launch.events(Raised)) and restart.has_read_a_saved_file and not names & parts


def _cuts_weights(runs: ScriptRuns, aftermath: Aftermath) -> bool:
    """A checkpoint may be several files, as an actor's and a critic's, of which only one is named."""
    save = runs.whole.save_after(max(aftermath.steps))
    files = [*(copy.file for copy in copies_of(runs.whole, save)), *unread(runs.whole, save)] if save else []
    return any(PurePath(file).name in each.description for file in files for each in aftermath.disruptions)


def keeps_a_torn_file(runs: ScriptRuns, aftermath: Aftermath, fault: RestartFault) -> bool:
    """Whether the files that differ are only what the blow has left, moved aside by the restart's save."""
    if fault.kind != "files" or not aftermath.is_unfinished:
        return False
    restart = _restart_after(runs, aftermath)
    left = {entry: name for name, entry in restart.began_with.items() if entry and entry.kind == "file"}
    moved = {
        runs.shown(name)
        for save in restart.run.saves
        for name, entry in save.snapshot.items()
        if entry in left
        and name.startswith(PurePath(left[entry]).with_suffix("").as_posix())
        and name != left[entry]
    }
    return {name.partition(": ")[0] for name in fault.finding.names} <= moved


def _has_lost_a_link(runs: ScriptRuns, aftermath: Aftermath) -> bool:
    restart = _restart_after(runs, aftermath)
    before, after = (runs.whole.save_after(step) for step in (restart.saved_step, max(aftermath.steps)))
    links = (
        [name for name, entry in before.on_disks.items() if entry and entry.kind == "link"] if before else []
    )
    return any(after and after.on_disks.get(name) and not restart.began_with.get(name) for name in links)
