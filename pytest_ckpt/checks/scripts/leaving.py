"""What a restart may lose only because each epoch was left early, and would have after a real one."""

from pytest_ckpt.checks.losses import ACCUMULATED, Loss
from pytest_ckpt.checks.scripts.runs import Run
from pytest_ckpt.checks.timelines import same
from pytest_ckpt.core.result import Finding, unverified
from pytest_ckpt.recording.training import Part
from pytest_ckpt.scripts.events import LeftEarly


def may_follow_from_leaving(reference: Run, loss: Loss) -> bool:
    """An iterator, a cursor or an episode may be back at its start just when a real epoch ends."""
    if not reference.launch.events(LeftEarly):
        return False
    second, third = (reference.timeline.variables(step) for step in (2, 3))
    moving = {key.partition(":")[2] for key, value in second.items() if not same(value, third.get(key))}
    is_a_cursor = not moving.isdisjoint(loss.parts.get(Part.VARIABLE, ()))
    return is_a_cursor or loss.is_unseen or ([*loss.parts] == [Part.DATA] and loss.advice != ACCUMULATED)


def doubt_of_leaving(reference: Run, loss: Loss, start: int) -> Finding:
    line = reference.launch.events(LeftEarly)[0].line
    return unverified(
        loss.finding(start + 1).message,
        "Save and restore that place too, or pass the options for an epoch of under 200 steps.",
        names=loss.names,
        cause=f"The loop at {line} was left early. The restart has lost a place that goes on from epoch to "
        "epoch, which does no harm only if each real epoch ends where the first began.",
    )
