"""What experiments have shown of a script's variables: which decide something, and which are times."""

from pytest_ckpt.checks.resume import WHAT_IS_SAVED, differing, same
from pytest_ckpt.checks.scripts.runs import Extremes, Run, ScriptRuns
from pytest_ckpt.recording.training import RESULT


def depends_on(extremes: Extremes, with_weights: bool) -> str | None:
    """What the variables decide, if anything."""
    high, low = extremes.high, extremes.low
    if not (high.launch.ok and low.launch.ok and high.steps and low.steps):
        return None
    if len(high.steps) != len(low.steps):
        return "when training ends"
    if saved_files(high) != saved_files(low):
        return WHAT_IS_SAVED
    return (
        "how the model is trained"
        if with_weights and differing(high.steps[-1], low.steps[-1], RESULT)
        else None
    )


def saved_files(run: Run) -> dict[int, int]:
    return {save.step: len(save.with_tensors) for save in run.saves if save.step and save.with_tensors}


def varies_by_itself(runs: ScriptRuns, key: str) -> bool:
    """Whether a variable differs between two uninterrupted runs, as a time does."""
    if runs.control is None:
        return False
    ours, theirs = (run.timeline.history(key) for run in (runs.control, runs.whole))
    return not all(same(a.value, b.value) for a, b in zip(ours, theirs, strict=False))


def saves_by_the_clock(runs: ScriptRuns) -> bool:
    """Whether two uninterrupted runs save at other steps, or a time has been shown to decide a save."""
    if runs.control is None:
        return False
    every = (extremes for restart in runs.restarts for extremes in restart.extremes)
    of_times = (each for each in every if all(varies_by_itself(runs, key) for key in each.keys))
    return saved_files(runs.control) != saved_files(runs.whole) or any(
        depends_on(each, False) for each in of_times
    )
