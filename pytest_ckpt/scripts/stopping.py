"""When the reference run of a script has shown enough, or will not in time.

The first attempt runs the command as it is, so that a short one is left alone. If that turns out to be long,
the test starts over with a budget, and a loop that still goes on is stopped after enough saves.
"""

import enum
import time
from dataclasses import dataclass
from pathlib import Path

from pytest_ckpt.scripts.spec import RunSpec

_SHORT_STEPS, _SHORT_SAVES, _SHORT_SECONDS = 200, 24, 8.0
_ENOUGH_SAVES = 3
_MOST_STEPS = 1100  # A loop that saves every thousand steps is still followed to its first save.


class Stop(enum.Enum):
    TOO_LONG = enum.auto()
    """The command needs a budget."""
    ENOUGH = enum.auto()
    NO_SAVE = enum.auto()
    NO_TIME = enum.auto()
    """It has not saved, and a longer timeout would let it take more steps."""


@dataclass(frozen=True)
class Halted:
    why: Stop


class Stopper:
    """Rank 0 decides, and leaves a file that names the step after which every rank stops.

    Limits count CPU time where they can, so that a busy machine gets the run that an idle one does.
    """

    def __init__(self, spec: RunSpec, ranks: int) -> None:
        self._spec, self._lead = spec, 0 if ranks == 1 else 2
        self._began_at, self._training_since = time.monotonic(), 0.0
        self._saves: set[int] = set()
        self._last: int | None = None

    @staticmethod
    def file_in(records: Path) -> Path:
        return records / "last-step"

    def notice_save(self, step: int) -> None:
        self._saves.add(step)

    def is_overdue(self) -> bool:
        """Whether a first attempt has taken too long, wherever it is now, as in a long evaluation."""
        return self._spec.budget is None and self._seconds() > max(self._spec.timeout / 4, _SHORT_SECONDS)

    def decide(self, steps: int) -> Stop | None:
        """On rank 0, as it begins the step after `steps`."""
        if self._last is None and (why := self._why(steps)):
            self._last = steps + self._lead
            self.file_in(self._spec.sandbox.records).write_text(str(self._last))
            return why
        return None

    def is_due(self, steps: int) -> bool:
        file = self.file_in(self._spec.sandbox.records)
        return file.exists() and steps >= int(file.read_text() or steps + 1)

    def _seconds(self) -> float:
        self._training_since = self._training_since or time.process_time()
        return time.process_time() - self._training_since

    def _why(self, steps: int) -> Stop | None:
        spec, saves, seconds = self._spec, self._saves, self._seconds()
        is_late = time.monotonic() - self._began_at > spec.timeout * 0.6
        if spec.budget is None:
            is_slow = seconds > _SHORT_SECONDS and (steps > spec.steps or not saves)
            is_long = steps > max(_SHORT_STEPS, spec.steps) or len(saves) > _SHORT_SAVES
            return Stop.TOO_LONG if is_slow or is_long or is_late else None
        is_far = steps > max(_MOST_STEPS, spec.budget)
        if not saves:
            is_slow = is_late or (steps > spec.budget and seconds > spec.timeout / 2)
            return Stop.NO_SAVE if is_far else Stop.NO_TIME if is_slow else None
        has_enough = len(saves) >= _ENOUGH_SAVES or seconds > _SHORT_SECONDS
        is_over = steps >= spec.budget + 2 and steps >= min(saves) + 2
        return (
            Stop.ENOUGH if (has_enough and is_over) or ((is_late or is_far) and steps > min(saves)) else None
        )
