"""How to start one run of a script."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pytest_ckpt.core.job import Settings
from pytest_ckpt.core.script import Command
from pytest_ckpt.recording.disruptions import Disruption
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshots


class Purpose(enum.Enum):
    REFERENCE = enum.auto()
    """The uninterrupted run, against which the others are held."""
    CONTROL = enum.auto()
    """Repeats the reference, to show what differs between any two runs."""
    RESTART = enum.auto()


@dataclass(frozen=True)
class Experiment:
    """What a run does differently, so as to show why another went as it did.

    As it takes the step `assigns_in_step`, its `variables` get these values. From the step after
    `worsens_after` on, it climbs its loss. One that `traces_chance` emits the lines that lack a seed.
    One that `keeps_optimizer` stores the state with which each optimizer begins.
    """

    variables: Mapping[str, float] = field(default_factory=dict)
    assigns_in_step: int = 1
    worsens_after: int | None = None
    traces_chance: bool = False
    keeps_optimizer: bool = False
    disruption: Disruption | None = None


@dataclass(frozen=True)
class RunSpec:
    """One start of a script, with `resume` added to its arguments.

    Whatever has no seed begins with `entropy`, which is 0 for the reference. The run is stopped once it has
    taken `most_steps`, and without those as `Stopper` decides. With a `budget` it is shortened to about that
    many steps. It `keeps_weights` to hold its files against, and with `every_operation` takes a snapshot
    before each file operation as well as between steps.
    """

    command: Command
    sandbox: Sandbox
    snapshots: Snapshots
    real_weights: bool = False
    role: Purpose = Purpose.REFERENCE
    resume: Sequence[str] = ()
    entropy: int = 0
    most_steps: int | None = None
    keeps_weights: bool = False
    every_operation: bool = False
    other_hash_seed: bool = False
    budget: int | None = None
    steps: int = Settings.steps
    timeout: float = Settings.timeout
    experiment: Experiment = field(default_factory=Experiment)
