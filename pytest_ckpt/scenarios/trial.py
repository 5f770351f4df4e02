"""One test under way, as its conductor holds it."""

import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pytest_ckpt.core.case import Case
from pytest_ckpt.core.job import Job, Machine, Placement, Settings
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.route import Route
from pytest_ckpt.topologies import TOPOLOGIES
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.workers.launch import Launched, launch
from pytest_ckpt.workers.shipped import Shipped


@dataclass
class Observed:
    """What a trial learns beside its findings."""

    model: dict[str, Any] | None = None
    dtype: str | None = None
    notes: list[str] = field(default_factory=list)
    while_saving: list[str] = field(default_factory=list)
    outputs_compared: bool = False
    probed: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    job: Job
    case: Shipped[Case]
    route: Shipped[Route]
    settings: Settings
    machine: Machine
    folder: Path
    probes: Mapping[str, Callable[[Any], Collection[str]]] = field(default_factory=dict)
    """Each names some tensors of the built model. `observed.probed` gets the answers."""
    observed: Observed = field(default_factory=Observed)

    @property
    def topology(self) -> Topology:
        return TOPOLOGIES[self.job.topology]

    @property
    def checkpoint(self) -> Path:
        """Its parent holds nothing else, so that a save may stage its files beside it."""
        return self.folder / "saved" / "checkpoint"

    def empty_checkpoint(self) -> None:
        shutil.rmtree(self.checkpoint.parent, ignore_errors=True)
        self.checkpoint.mkdir(parents=True)

    def launch(self, task: Callable[..., Any], *args: Any, on: Placement | None = None) -> Launched:
        """Run `task(trial, *args, rank)` on new ranks, and take in what they observe."""
        placement = on or self.job.placement
        done = launch(
            partial(task, self, *args),
            placement,
            self.folder,
            self.settings.timeout,
            self.settings.native_stack,
        )
        if self.observed.model is None and (described := done.told("model")):
            self.observed.model, self.observed.dtype = described[0]
        self.observed.outputs_compared |= any(done.told("outputs compared"))
        self.observed.probed.update(done.told("probed"))
        self.note(*done.told("note"))
        return done

    def note(self, *notes: str) -> None:
        self.observed.notes = list(dict.fromkeys([*self.observed.notes, *notes]))


@dataclass(frozen=True)
class Scenario:
    """What happens between build and compare. `unsuited` says why a route and topology cannot run it.

    `extra_ranks` is how many ranks beyond the world size it starts at once.
    """

    name: str
    run: Callable[[Trial], list[Finding]]
    unsuited: Callable[[Route, Topology], str | None] = lambda route, topology: None
    extra_ranks: int = 0
