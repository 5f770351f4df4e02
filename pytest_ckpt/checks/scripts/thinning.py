"""Whether a run with thin batches or layers can stand for the command."""

from pytest_ckpt.checks.scripts.files import of_the_training
from pytest_ckpt.checks.scripts.refusals import is_of_the_machine
from pytest_ckpt.checks.scripts.runs import Run
from pytest_ckpt.checks.scripts.saves import holds_weights
from pytest_ckpt.core.events import Launch, Raised, Stalled
from pytest_ckpt.recording.training import LOSS
from pytest_ckpt.scripts.events import Passes
from pytest_ckpt.scripts.thinning import SAMPLES, Thinned


def bears_thinning(run: Run, can_resume: bool) -> bool:
    """It may have the size of a batch written into it, or need more samples for a gradient or a score."""
    if run.launch.events(Stalled):  # Whole batches would be slower still, unless it waits for one.
        return bool(run.launch.events(Passes))
    if any(map(is_of_the_machine, run.launch.events(Raised))):
        return True
    if not (run.launch.ok and run.steps) or any(of_the_training(run)):
        return False
    has_saved = any(holds_weights(run, save) for save in run.saves)
    return (has_saved or run.was_stopped) and not (can_resume and _saves_a_count_of_samples(run))


def may_need_whole_evaluations(launch: Launch) -> bool:
    """One that has raised may hold its outputs against all of its dataset's labels."""
    thinned = {each.is_in_order for each in launch.events(Thinned)}
    return thinned == {True, False} and not all(map(is_of_the_machine, launch.events(Raised)))


def unit_of_its_batches(run: Run) -> int:
    """The smallest size, if a first step that failed may count on another batch being a multiple of it."""
    sizes = sorted({each.size for each in run.launch.events(Thinned)})
    is_in_proportion = any(size % sizes[0] == 0 for size in sizes[1:])
    return sizes[0] if is_in_proportion and run.launch.failed and not run.steps else 0


def _saves_a_count_of_samples(run: Run) -> bool:
    """Or of tokens. A restart that skips so many would begin too early."""
    samples = SAMPLES * max(len(run.steps[0][0].parts[LOSS][LOSS]), 1)
    first, second = _integers(run, 1), _integers(run, 2)
    growth = {key: second[key] - first[key] for key in first.keys() & second.keys()}
    counts = [key for key, more in growth.items() if more > 0 and more % samples == 0]
    for save in run.saves:
        values = (value for contents in save.contents.values() for value in contents.values.values())
        saved = {value for value in values if type(value) is int and value}
        now = _integers(run, save.step, at_save=True) or _integers(run, save.step + 1)
        if any(now.get(key) in saved for key in counts):
            return True
    return False


def _integers(run: Run, step: int, at_save: bool = False) -> dict[str, int]:
    values = run.timeline.variables(step, at_save)
    return {key: int(value or 0) for key, value in values.items() if type(value) is int}
