"""How far a reference has to be run again to settle the order of its file operations."""

from pytest_ckpt.checks.scripts.runs import Run
from pytest_ckpt.core.order import Place, Places
from pytest_ckpt.recording.holds import Meeting, places_of
from pytest_ckpt.recording.training import Step
from pytest_ckpt.scripts.spec import Halted
from pytest_ckpt.workers.holding import Hold


def steps_to_replay(run: Run, hold: Hold) -> int:
    """Up to the save after the held operations, or else to the end, which is -1.

    Whether a rank has found a file may show only in the final export.
    """
    was_stopped, steps = bool(run.launch.events(Halted)), [_step_of(run, each) for each in places_of(hold)]
    saves = (save.step for save in run.saves if save.step >= max([1, *steps]) and save.with_tensors)
    every = len(run.steps) if was_stopped else -1
    is_decided_there = bool(steps) and (was_stopped or isinstance(hold, Meeting))
    return next((step for step in saves if step < len(run.steps)), every) if is_decided_there else every


def _step_of(run: Run, place: Place) -> int:
    """The last one before this operation."""
    places, step = Places(), 0
    for event in run.launch.ranks[place[0]].events:
        step = event.number if isinstance(event, Step) else step
        if places.hear(place[0], event) == place:
            break
    return step
