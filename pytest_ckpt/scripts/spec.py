"""How to start one run of a script, and when to stop it.

The first attempt runs the command as it is, so that a short one is left alone. If that turns out to be long,
the test starts over with a budget, and a loop that still goes on is stopped after enough saves.
"""

import enum
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ckpt.core.job import Settings
from pytest_ckpt.core.script import Command, Resume
from pytest_ckpt.recording.disruptions import Disruption
from pytest_ckpt.recording.extremes import Value
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshots

_SHORT_STEPS, _SHORT_SAVES, _SHORT_SECONDS = 200, 24, 8.0
_ENOUGH_SAVES = 3
_MOST_STEPS = 1100  # A loop that saves every thousand steps is still followed to its first save.


def epoch_within(budget: int) -> int:
    """Its steps. With 12, epochs end at 5 and 10, so there is a restart from a step of two digits."""
    return max(budget * 5 // 12, 2)


class Purpose(enum.Enum):
    REFERENCE = enum.auto()
    """The uninterrupted run, against which the others are held."""
    CONTROL = enum.auto()
    """Repeats the reference, to show what differs between any two runs."""
    RESTART = enum.auto()


class Size(enum.Enum):
    """That of a run's batches, or of its layers."""

    UNWEIGHED = enum.auto()
    """They are whole, and a reference gives up if they are too heavy."""
    THIN = enum.auto()
    WHOLE = enum.auto()


class Cut(enum.Enum):
    EVERY_DATASET = enum.auto()
    THE_TRAININGS = enum.auto()
    """An evaluation may count on all of its samples or classes."""
    NOTHING = enum.auto()


class Kept(enum.Flag):
    """The sizes that a tiny model keeps, as the script has them written into it."""

    NOTHING = 0
    WIDTH = enum.auto()
    DEPTH = enum.auto()
    OTHERS = enum.auto()


@dataclass(frozen=True)
class Experiment:
    """What a run does differently, so as to show why another went as it did.

    As it takes the step `assigns_in_step`, its `variables` get these values. From the step after
    `worsens_after` on, it climbs its loss. One that `traces_chance` emits the lines that lack a seed.
    One that `keeps_optimizer` stores the state with which each optimizer begins.
    """

    variables: Mapping[str, Value] = field(default_factory=dict)
    assigns_in_step: int = 1
    worsens_after: int | None = None
    traces_chance: bool = False
    keeps_optimizer: bool = False
    disruption: Disruption | None = None


@dataclass(frozen=True)
class RunSpec:
    """One start of a script, with its command changed by `resume`.

    Whatever has no seed begins with `entropy`, which is 0 for the reference. The run is stopped once it has
    taken `most_steps`, and without those as `Stopper` decides. With a `budget` it is shortened to about that
    many steps, after which one that `ends_loops` goes on to what follows them. Its epochs are short too,
    by the datasets that it `cuts`. One that `nudges` gets gradients that its loss does not give.

    It `keeps_weights` to hold its files against, and with `every_operation` takes a snapshot
    before each file operation as well as between steps.
    """

    command: Command
    sandbox: Sandbox
    snapshots: Snapshots
    real_weights: bool = False
    role: Purpose = Purpose.REFERENCE
    resume: Resume = field(default_factory=Resume)
    entropy: int = 0
    most_steps: int | None = None
    keeps_weights: bool = False
    every_operation: bool = False
    other_hash_seed: bool = False
    budget: int | None = None
    ends_loops: bool = False
    insists: bool | None = None
    """Whether it insists on a save. If that is still open, a reference gives up on one that is not soon."""
    cuts: Cut = Cut.EVERY_DATASET
    batches: Size = Size.UNWEIGHED
    unit: int = 0
    """The size of batch that thin ones keep their proportion to, if any."""
    thins_evaluations: bool = True
    layers: Size = Size.UNWEIGHED
    kept: Kept = Kept.NOTHING
    nudges: bool = False
    steps: int = Settings.steps
    timeout: float = Settings.timeout
    experiment: Experiment = field(default_factory=Experiment)

    @property
    def description(self) -> str:
        """That of a reference says how it differs from the command, as it may be started several times."""
        ways = {
            "a budget": self.budget,
            "thin batches": self.batches is Size.THIN,
            "thin layers": self.layers is Size.THIN,
            "forced saves": self.insists,
            "an early end": self.ends_loops,
        }
        used = ", ".join(way for way, is_used in ways.items() if is_used and self.role is Purpose.REFERENCE)
        return f"the {self.role.name.lower()} run" + f" with {used}" * bool(used)


class Stop(enum.Enum):
    TOO_LONG = enum.auto()
    """The command needs a budget."""
    TOO_HEAVY = enum.auto()
    """Its batches have to be thinned."""
    TOO_WIDE = enum.auto()
    """Its layers have to be thinned."""
    ENOUGH = enum.auto()
    NOT_SOON = enum.auto()
    """It has not saved in the time of a short run, and there is a way to insist."""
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
        self._first_call_at = 0.0
        self._saves: set[int] = set()
        self._last: int | None = None
        self.known_end = 0
        """A step a little past its budget, at which the run ends by itself or makes a needed save."""
        self.could_insist = False

    @staticmethod
    def file_in(records: Path) -> Path:
        return records / "last-step"

    def notice_save(self, step: int) -> None:
        self._saves.add(step)

    def is_overdue(self) -> bool:
        """Whether a first attempt has taken too long, wherever it is now, as in a long evaluation."""
        self._first_call_at = self._first_call_at or time.monotonic()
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

    def _has_time_for_more(self, steps: int) -> bool:
        """A slow start may have used most of the timeout, and left enough for the steps up to a save."""
        now = time.monotonic()
        step = (now - (self._first_call_at or self._began_at)) / max(steps, 1)
        return now + (self._lead + 2) * step < self._began_at + 0.9 * self._spec.timeout

    def _why(self, steps: int) -> Stop | None:
        spec, saves, seconds = self._spec, self._saves, self._seconds()
        is_late = time.monotonic() - self._began_at > spec.timeout * 0.6
        if spec.budget is None:
            is_slow = seconds > _SHORT_SECONDS and (steps > spec.steps or not saves)
            is_long = steps > max(_SHORT_STEPS, spec.steps) or len(saves) > _SHORT_SAVES
            return Stop.TOO_LONG if is_slow or is_long or is_late else None
        is_late = is_late and (steps > spec.budget or not self._has_time_for_more(steps))
        is_far = steps > max(_MOST_STEPS, spec.budget)
        is_long = steps > _SHORT_STEPS or seconds > _SHORT_SECONDS
        if not saves and self.could_insist and steps > epoch_within(spec.budget) and is_long:
            return Stop.NOT_SOON
        if not saves:
            is_slow = is_late or (steps > spec.budget and seconds > spec.timeout / 2)
            return Stop.NO_SAVE if is_far else Stop.NO_TIME if is_slow else None
        has_enough = len(saves) >= _ENOUGH_SAVES or seconds > _SHORT_SECONDS * (1 if len(saves) > 1 else 3)
        is_over = steps >= max(spec.budget, self.known_end, sorted(saves)[:2][-1]) + 2
        return (
            Stop.ENOUGH if (has_enough and is_over) or ((is_late or is_far) and steps > min(saves)) else None
        )
