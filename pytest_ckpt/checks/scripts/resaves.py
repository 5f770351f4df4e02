"""A restart has to save what the whole run saved. Experiments show which variables decide that."""

import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from pytest_ckpt.checks.losses import RANDOM, SAVE_VARIABLE, WHAT_IS_SAVED, Loss, how_far
from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.scripts.runs import Extremes, Restart, Run, Save, ScriptRuns, twins, unnumbered
from pytest_ckpt.checks.scripts.saves import as_named_by, copies_of
from pytest_ckpt.checks.timelines import Differing, differing, same
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.formats import Contents, plain_values
from pytest_ckpt.recording.bests import is_the_best
from pytest_ckpt.recording.training import RESULT, Fingerprint, Part
from pytest_ckpt.state.tensors import LazyTensor

_BESIDE = (
    "Training went on alike, so this is state that never reaches the model, such as an average, a count or a "
    "history, and the restart made it anew.",
    "Load it on a restart, as well as saving it.",
)
_THE_END = "when training ends"
_OF_WEIGHTS = re.compile(r"best|model|weight|ckpt|checkpoint|distcp|embed|prompt", re.IGNORECASE)
_NO_BEST = (
    "The best score was not restored, and it decides what is saved. So a worse model replaces the best one.",
    SAVE_VARIABLE,
)
_LAST_AS_BEST = (
    "Each start saves its first weights as the best, so the last model replaces a better one.",
    "Save a first best model only in a new run, and restore the best score on a restart.",
)
_REMOVED = (
    "The restart removed a file that the run before it had written.",
    "Clear the output folder only when there is no checkpoint to go on from.",
)
# The random state is judged by whether it changes anything. These are its forms in torch, CUDA and numpy.
_GENERATOR_STATES = (("uint8", [5056]), ("uint8", [16]), ("uint32", [624]))
_NO_STATE = {
    r".*_main_snapshot\._base_seed$": "torchdata draws it for the workers of each process anew.",
    r"loops\.": "Lightning counts what it has begun, which a restart begins again.",
    r"callbacks\.ModelCheckpoint": "Lightning keeps these by folder, and a restart may have its own.",
    r"log_history|total_flos|stateful_callbacks\.TrainerControl": "Trainer only logs these.",
    r".*\._step_count$": "A scheduler that is put at its position by hand has counted other calls.",
    r"(python|numpy|random_state|numpy_random_seed)\b": "Trainer and Accelerate keep the random state here.",
}
_NO_STATE_KEY = re.compile("|".join(_NO_STATE))


def depends_on(extremes: Extremes, with_training: bool) -> str | None:
    """What the variables decide, if anything."""
    high, low = extremes.high, extremes.low
    if not (high.launch.ok and low.launch.ok and high.steps and low.steps):
        return None
    last = min(len(high.steps), len(low.steps)) - 1
    # At any step, as both may end with weights that are all NaN.
    apart = (index for index in range(last + 1) if differing(high.steps[index], low.steps[index], RESULT))
    if with_training and (index := next(apart, None)) is not None:
        has_ended = begins_a_further_trial(high, index) != begins_a_further_trial(low, index)
        return _THE_END if has_ended else "how the model is trained"
    if with_training and _averages(high, last + 1) != _averages(low, last + 1):
        return "how the weights are averaged"
    if len(high.steps) != len(low.steps):
        return _THE_END
    return WHAT_IS_SAVED if saved_files(high) != saved_files(low) else None


def begins_a_further_trial(run: Run, index: int) -> bool:
    """Whether a step has other weights than the one before it left, and an optimizer without state."""
    now, before = run.steps[index][0].parts, run.steps[max(index - 1, 0)][0].parts
    return (
        bool(index)
        and not now[Part.OPTIMIZER]
        and now[Part.WEIGHTS].items().isdisjoint(before[RESULT].items())
    )


def _averages(run: Run, step: int) -> str:
    held = run.timeline.held.get((step, False), ())[:1]
    states = [state for each in held for state in each.objects.values() if state.part is Part.AVERAGE]
    return repr(
        [each.digest for state in states for each in state.values.values() if hasattr(each, "digest")]
    )


def saved_files(run: Run) -> dict[int, int]:
    """By step, how many may hold weights. A dump of a batch has no tensor that is named as one is."""
    own = {name.rpartition(".")[2] for step in run.steps[:1] for name in step[0].parts[Part.WEIGHTS]}

    def counts(name: str, save: Save) -> bool:
        keys = {key.rpartition(".")[2] for key in save.contents[name].tensors}
        return bool(own & keys or _OF_WEIGHTS.search(PurePath(name).name))

    files = {save.step: sum(counts(name, save) for name in save.with_tensors) for save in run.saves}
    return {step: count for step, count in files.items() if step and count}


def varies_by_itself(runs: ScriptRuns, key: str) -> bool:
    """Whether a variable differs between two uninterrupted runs, as a time does."""
    if runs.control is None:
        return False
    ours, theirs = (run.timeline.history(key) for run in (runs.control, runs.whole))
    return not all(same(a.value, b.value) for a, b in zip(ours, theirs, strict=False))


def saves_by_the_clock(runs: ScriptRuns) -> bool:
    """Whether two uninterrupted runs save at other steps, or a time has been shown to decide a save."""
    if runs.control is None or not runs.control.launch.ok:  # It may have run out of time.
        return False
    every = (extremes for restart in runs.restarts for extremes in restart.extremes)
    of_times = (each for each in every if all(varies_by_itself(runs, key) for key in each.keys))
    return saved_files(runs.control) != saved_files(runs.whole) or any(
        depends_on(each, False) for each in of_times
    )


def lost_best(runs: ScriptRuns, restart: Restart, start: int) -> Loss | None:
    """If a restart replaces a file that the whole run saves only for as long as its scores improve."""
    if saves_by_the_clock(runs):
        return None
    for save in (save for save in restart.run.saves if 0 < save.step < len(restart.reference.steps) - start):
        saves = (run.save_after(start + save.step) for run in (runs.whole, restart.reference))
        better, worse = ({*map(unnumbered, each.with_tensors if each else ())} for each in saves)
        for name in save.with_tensors:
            if name in restart.began_with and unnumbered(name) in better - worse:
                detail = f"once the scores get worse, only the restart saves {runs.shown(name)}"
                return Loss(start + save.step, {Part.VARIABLE: ["the best score"]}, detail, _NO_BEST, [0])
    return None


def replaced_best(runs: ScriptRuns, restart: Restart, start: int) -> Finding | None:
    """If a restart, before its first step, writes other weights over the best ones."""
    ours, theirs = restart.run.save_after(0), restart.reference.save_after(start)
    if not (ours and theirs):
        return None
    last = {each.digest for each in restart.run.steps[0][0].parts[Part.WEIGHTS].values()}
    for name in (name for name in ours.with_tensors if is_the_best(name) and name in theirs.folder.contents):
        now, was = (
            {each.digest for each in save.folder.contents[name].tensors.values()} for save in (ours, theirs)
        )
        if last <= now and not last <= was:
            message = f"before its first step, the restart after step {start} overwrites {runs.shown(name)}"
            return Finding("resume-diverged", [runs.shown(name)], message, *_LAST_AS_BEST)
    return None


def files_that_differ(
    runs: ScriptRuns, restart: Restart, resumed: Resumption, start: int
) -> Finding | Loss | None:
    """The first save of the restart that lacks a file, or has other values in one."""
    loaded = {unnumbered(PurePath(path).name) for path in restart.reads}
    for save in restart.run.saves:
        theirs = runs.whole.save_after(start + save.step)
        if not (save.step and theirs):
            continue
        found = _differences(runs, restart.run, save, theirs, loaded)
        if (
            found and runs.control
        ):  # What differs between two uninterrupted runs, such as a time, is left out.
            twin = runs.control.save_after(theirs.step)
            noise = _differences(runs, runs.control, twin, theirs, loaded) if twin else {}
            found = {
                file: {k: v for k, v in each.items() if k not in noise.get(file, ())}
                for file, each in found.items()
            }
        if found := {runs.shown(file): values for file, values in found.items() if values}:
            return _finding(found, theirs.step, start, resumed)
        if not saves_by_the_clock(runs) and (lost := _lost_file(runs, restart, save, start)):
            return lost
    return None


def _finding(found: dict[str, Differing], step: int, start: int, resumed: Resumption) -> Finding | Loss:
    file, values = next(iter(found.items()))
    headline = f"after step {step}, {file} differs from the whole run's: {listed(list(values))}".removesuffix(
        ": "
    )
    has_tensors = any(all(isinstance(each, Fingerprint) for each in pair) for pair in values.values())
    for number in (n for n in resumed.numbers if n <= step and has_tensors):
        if drawn := resumed.drawn_otherwise(number):
            return Loss(number, {Part.RANDOM: list(drawn)}, headline, RANDOM)
    names = [f"{file}: {key}".removesuffix(": ") for file, keys in found.items() for key in keys]
    message = f"{headline}\n{how_far(values).removeprefix(': ')}\nthe restart was after step {start}"
    return Finding("resume-diverged", names, message, *_BESIDE)


def _differences(
    runs: ScriptRuns, run: Run, ours: Save, theirs: Save, loaded: set[str]
) -> dict[str, Differing]:
    """By the reference's file. Those of earlier saves count too, if both runs save alike.

    A file without tensors is a log, unless it is of a kind that the restart has `loaded`.
    """
    pairs = twins(ours, theirs)
    known = {name for save in runs.whole.saves for name in save.written}
    has_moved = any(
        name not in known for save in run.saves if save.step <= ours.step for name in save.with_tensors
    )
    if not (has_moved or saves_by_the_clock(runs)):
        pairs = {name: name for name in ours.folder.contents} | pairs
    found: dict[str, Differing] = {}
    for name, twin in pairs.items():
        # The values of a distributed checkpoint lie in other files than the one that lists them.
        if twin not in theirs.snapshot or (
            ours.snapshot[name] == theirs.snapshot[twin] and not name.endswith(".metadata")
        ):
            continue
        if name in ours.folder.contents and twin in theirs.folder.contents:
            found[twin] = dict(_tensors(ours.folder.contents[name], theirs.folder.contents[twin]))
        if twin in found or unnumbered(PurePath(name).name) in loaded:
            values = plain_values(ours.folder, name), plain_values(theirs.folder, twin)
            found[twin] = found.get(twin, {}) | dict(_values(runs, twin, *values))
    return {file: values for file, values in found.items() if values}


def _tensors(ours: Contents, theirs: Contents) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for key, was in theirs.tensors.items():
        now: LazyTensor | None = ours.tensors.get(key)
        is_state = (was.dtype, was.shape) not in _GENERATOR_STATES and not _NO_STATE_KEY.match(key)
        if is_state and (now is None or now.digest != was.digest):
            yield key, (now and Fingerprint.of(now), Fingerprint.of(was))


def _values(
    runs: ScriptRuns, file: str, ours: dict[str, Any], theirs: dict[str, Any]
) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Those that the reference changes from save to save.

    The others are options, which a restart has its own of.
    """
    names = ((save, name) for save in runs.whole.saves for name in save.written)
    series = [plain_values(save.folder, name) for save, name in names if unnumbered(name) == unnumbered(file)]
    for key, was in theirs.items():
        if same(now := ours.get(key), was) or _NO_STATE_KEY.match(key) or "param_groups" in key:
            continue
        is_path = isinstance(was, str) and "/" in was
        if not is_path and not all(same(values.get(key), was) for values in series):
            yield key, (now, was)


def _lost_file(runs: ScriptRuns, restart: Restart, save: Save, start: int) -> Finding | None:
    """A file of weights that the whole run had at the step of the restart, and kept to its end."""
    saves = runs.whole.saves
    for name in (copy.file for each in saves if each.step <= start for copy in copies_of(runs.whole, each)):
        is_unwritten = (
            bool(restart.aftermath) and as_named_by(restart.run, runs.whole, runs.sandbox, name) == name
        )
        is_due = name in saves[-1].snapshot and (name in restart.began_with or is_unwritten)
        if is_due and name not in save.snapshot and not _is_rotated(restart, save, name):
            message = f"after step {start + save.step}, {runs.shown(name)} is missing; the whole run has it"
            return Finding("resume-diverged", [runs.shown(name)], message, *_REMOVED)
    return None


def _is_rotated(restart: Restart, save: Save, name: str) -> bool:
    """Whether it gave way to a newer one. What a kill leaves counts among the checkpoints to keep."""
    written = {file for each in restart.run.saves if each.step <= save.step for file in each.written}
    newer = {unnumbered(file) for file in written if file in save.snapshot}
    return bool(restart.aftermath) and name in restart.began_with and unnumbered(name) in newer
