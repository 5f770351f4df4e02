"""A script is run again for a race only as far as that needs."""

from types import SimpleNamespace

import pytest

from pytest_ckpt.checks.scripts.runs import Run
from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.recording.holds import Delay, Postponement, Until
from pytest_ckpt.recording.training import Step
from pytest_ckpt.scenarios.scripts.replays import steps_to_replay
from pytest_ckpt.scripts.spec import Halted, Stop
from suites.unit.test_records import launch


def run_of(*ending):
    """It looks for a file before each of its eight steps, and saves after every third."""
    looks = [FileOperation("look for", f"{step}.pt", "train.py:9") for step in range(8)]
    events = [event for step, look in enumerate(looks, 1) for event in (look, Step(step, {}))]
    saves = [SimpleNamespace(step=step, with_tensors=["last.pt"]) for step in (0, 3, 6)]
    return Run(launch([*events, *ending]), saves)


@pytest.mark.parametrize(("look", "steps"), [(1, 3), (4, 3), (5, 6), (8, 8), (99, 8)])
def test_a_stopped_run_is_repeated_up_to_the_save_after_the_held_operation(look, steps):
    assert (
        steps_to_replay(run_of(Halted(Stop.ENOUGH)), Delay((0, "look for", "train.py:9", look), 1)) == steps
    )


def test_a_run_that_ends_is_repeated_whole_for_a_look_or_a_background_save():
    holds = Delay((0, "look for", "train.py:9", 1), 1), Postponement(Until.THE_EXIT, [], [], 1)
    assert [steps_to_replay(run_of(), hold) for hold in holds] == [-1, -1]
