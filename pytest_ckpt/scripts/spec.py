"""How to start one run of a script."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_ckpt.core.script import Command
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshots
from pytest_ckpt.topologies.nodes import node_names


class Role(enum.Enum):
    REFERENCE = enum.auto()
    """The uninterrupted run, against which the others are held."""
    CONTROL = enum.auto()
    """Repeats the reference, to show what differs between any two runs."""
    RESTART = enum.auto()


@dataclass(frozen=True)
class RunSpec:
    """One start of a script, with `resume` added to its arguments.

    The global generators begin with `entropy`. Unless that is 0, the run also has another hash seed than the
    reference. It is stopped once it has taken `most_steps`. It `keeps_weights` to hold its files against, and
    with `every_operation` takes a snapshot before each file operation as well as between steps.
    """

    command: Command
    sandbox: Sandbox
    snapshots: Snapshots
    real_weights: bool = False
    role: Role = Role.REFERENCE
    resume: Sequence[str] = ()
    entropy: int = 0
    most_steps: int | None = None
    keeps_weights: bool = False
    every_operation: bool = False

    def on_node(self, node: int, nodes: int) -> "RunSpec":
        if nodes == 1:
            return self
        first, own = self.sandbox.node, node_names(nodes)[node]
        resume = [word.replace(first, own) for word in self.resume]
        return replace(self, sandbox=replace(self.sandbox, node=own), resume=resume)
