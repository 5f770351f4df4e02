"""Why a restart by the Trainer of transformers or of Lightning loses a part, and what its user can do.

The usual fixes are for a loop of one's own, and such a user writes no line of the save or the load.
"""

from collections.abc import Sequence

from pytest_ckpt.checks.errors import Advice
from pytest_ckpt.checks.losses import MORE_PASSES, Loss
from pytest_ckpt.checks.resume import Resumption
from pytest_ckpt.checks.scripts.runs import Restart, ScriptRuns
from pytest_ckpt.compat.accelerate import FORGETS_THE_EPOCH
from pytest_ckpt.recording.training import Part
from pytest_ckpt.scripts.events import EpochOverrun

_FIRST_EPOCH = (
    "Trainer skips the trained batches with Accelerate, and in this version that goes back to the first "
    "epoch's order on several ranks.",
    "Upgrade Accelerate to 1.15 or later. Until then, resume only from the end of an epoch.",
)
_MISSES_THE_END = (
    "After a restart inside an epoch, an older Trainer counts its batches from 0. It then misses an "
    "end of the epoch that falls between two accumulated batches, and adds the last ones to the next step.",
    "Upgrade transformers to 4.57 or later, or make an epoch a whole number of optimizer steps.",
)
_OVERRUN = (
    "After a restart with max_steps, Lightning trains one more batch in the epoch that was finished.",
    "End the run by max_epochs, and leave max_steps out.",
)
_BEGUN_ANEW = (
    "Lightning begins the data of an unfinished epoch anew, so the batches before the save come again."
)
_MISCOUNTED_EPOCH = (
    "After a restart from an epoch's last batch, Lightning counts one epoch too few in its next checkpoints.",
    "To save at the end of an epoch, give ModelCheckpoint every_n_epochs in place of every_n_train_steps.",
)
_SKIPS = (
    "Trainer finds its place by skipping batches, unless ignore_data_skip is set. That gives the right ones "
    "only if they follow from the seed and the epoch, and not if they are grouped by length or if the "
    "dataset draws random numbers.",
    "Leave out ignore_data_skip and the grouping by length, and seed each sample's draws by its index and "
    "the epoch.",
)
_KEEP_THE_POSITION = (
    "Lightning does not save a DataLoader's position or its shuffle. Use torchdata's StatefulDataLoader, or "
    "save at the end of an epoch and draw each order from the seed and the epoch."
)
_KEEP_THE_RANDOM_STATE = (
    "Lightning saves no random state. Add each rank's in on_save_checkpoint, and set it again as the restart "
    "begins to train. Give a DataLoader a generator of its own, since it draws a seed."
)
_PLATEAU = (
    "Lightning saves before it steps a scheduler that follows a score, and a restart leaves that step out.",
    "Step the scheduler yourself in on_validation_epoch_end, and let lr_scheduler_step do nothing.",
)


def of_its_trainer(runs: ScriptRuns, restart: Restart, loss: Loss) -> Advice | None:
    if runs.whole.is_trainers and [*loss.parts] == [Part.DATA] and loss.is_of_the_order:
        return _FIRST_EPOCH if FORGETS_THE_EPOCH and _is_a_later_one_on_ranks(runs, restart) else _SKIPS
    if runs.whole.is_trainers and loss.advice == MORE_PASSES and loss.step > restart.saved_step + 1:
        return _MISSES_THE_END
    return _of_lightning(restart, loss) if runs.whole.is_lightnings and not restart.aftermath else None


def of_repeated_steps(runs: ScriptRuns, restart: Restart, losses: Sequence[Loss]) -> Advice | None:
    if not runs.whole.is_lightnings or restart.aftermath:
        return None
    if any(loss.is_of_the_order for loss in losses):
        return _BEGUN_ANEW, _KEEP_THE_POSITION
    is_of_a_restart = all(restart.began_with != save.on_disks for save in runs.whole.saves)
    return _MISCOUNTED_EPOCH if is_of_a_restart else None


def _of_lightning(restart: Restart, loss: Loss) -> Advice | None:
    now, was = loss.values.get("last_epoch", (0, 0))
    if f"{Part.RATE}: ReduceLROnPlateau.last_epoch" in loss.names and now == was - 1:
        return _PLATEAU
    cause, fixes = loss.advice[0], [_KEEP_THE_POSITION] * loss.is_of_the_order
    if loss.is_of_the_order and restart.run.launch.events(EpochOverrun):
        cause, fixes = f"{cause} {_OVERRUN[0]}", [_OVERRUN[1]]
    fixes += [_KEEP_THE_RANDOM_STATE] * (Part.RANDOM in loss.parts)
    return (cause, " ".join(fixes)) if fixes else None


def _is_a_later_one_on_ranks(runs: ScriptRuns, restart: Restart) -> bool:
    """Whether there are several, and an earlier restart has had the right data."""
    first = next(iter(runs.restarts), restart)
    if first is restart or len(runs.whole.launch.ranks) == 1:
        return False
    losses = Resumption(first.run.timeline.shifted(first.saved_step), runs.whole.timeline).losses
    return all(Part.DATA not in loss.parts for loss in losses)
