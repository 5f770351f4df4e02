"""One test under way, as its conductor holds it."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.table import judge
from pytest_ckpt.core.declared import Case, Route
from pytest_ckpt.core.events import Launch
from pytest_ckpt.core.job import Job, Machine, Placement, Settings
from pytest_ckpt.scenarios.steps.proofs import launch_and_prove
from pytest_ckpt.state.fill import Fallbacks
from pytest_ckpt.topologies import TOPOLOGIES
from pytest_ckpt.topologies.nodes import copy_lacking, node_folders
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.workers.holding import Hold
from pytest_ckpt.workers.launch import launch
from pytest_ckpt.workers.other_seed import launch_there
from pytest_ckpt.workers.pickling import Shipped


@dataclass(frozen=True)
class Trial:
    job: Job
    case: Shipped[Case]
    route: Shipped[Route]
    settings: Settings
    machine: Machine
    folder: Path
    probes: Mapping[str, Callable[[Any], Collection[str]]] = field(default_factory=dict)
    """Each names the tensors of the built model that a known fault would hit."""
    record: Record = field(default_factory=Record)
    fallbacks: Fallbacks = field(default_factory=dict)
    """The tensors whose usual fill the model cannot compute with."""
    place: Path | None = None
    """Where the checkpoint is, if not where the first save put it."""
    has_other_seed: bool = False
    """Whether ranks start with another hash seed than those of the first save."""
    lone_node: int = 0
    """The node on which a load in one process runs."""
    copies_between_nodes: bool = False
    """Whether each node gets the others' files after a save, to show that it lacked nothing else."""

    @property
    def topology(self) -> Topology:
        return TOPOLOGIES[self.job.topology]

    @property
    def checkpoint(self) -> Path:
        """Its parent holds nothing else, so that a save may stage its files beside it."""
        return self.place or self.folder / "saved" / "checkpoint"

    @property
    def temporary(self) -> Path:
        return self.folder / "tmp"

    def copy_of_checkpoint(self) -> Path:
        nodes = node_folders(self.checkpoint, self.job.placement.nodes) if self.copies_between_nodes else []
        for folder in nodes:
            copy_lacking(nodes, folder)
        copy = self.new_folder() / self.checkpoint.name
        if self.checkpoint.is_dir():
            return Path(shutil.copytree(self.checkpoint, copy, symlinks=True))
        copy.mkdir()
        return copy

    def empty_checkpoint(self) -> None:
        shutil.rmtree(self.checkpoint.parent, ignore_errors=True)
        self.checkpoint.mkdir(parents=True)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def launch(
        self,
        task: Callable[..., Any],
        *args: Any,
        on: Placement | None = None,
        is_experiment: bool = False,
        saves: bool = False,
    ) -> Launch:
        """Run `task(trial, *args, rank)` on new ranks, and add them to the record.

        A launch that `saves` is run again wherever its order is in doubt, and comes back with that proof.
        """
        call = partial(task, replace(self, record=Record()), *args)
        limits = self.settings.timeout, self.settings.native_stack

        def start(hold: Hold | None) -> Launch:
            here = partial(launch, call, on or self.job.placement, self.folder, *limits, hold=hold)
            done = launch_there(here) if self.has_other_seed else here()
            if hold:
                self.record.experiments.append(done)
            return done

        done = launch_and_prove(start, self.checkpoint.parent, self.folder) if saves else start(None)
        (self.record.experiments if is_experiment else self.record.launches).append(done)
        return done

    def note(self, text: str) -> None:
        self.record.notes.append(text)

    def is_sound(self) -> bool:
        """Whether the record so far passes, so that going on can show something new."""
        judgement = judge(self.record)
        return not (judgement.findings or judgement.skip)


@dataclass(frozen=True)
class Scenario:
    """What happens between build and compare. `run` fills the trial's record, and judges nothing.

    `unsuited` says why a route and topology cannot run it, and `unavailable` which option it lacks.
    `extra_ranks` is how many ranks beyond the world size it starts at once.
    """

    name: str
    run: Callable[[Trial], object]
    unsuited: Callable[[Route, Topology], str | None] = lambda route, topology: None
    unavailable: Callable[[Settings], str | None] = lambda settings: None
    extra_ranks: int = 0
    trains: bool = False
    """Whether it can test a route that has only `train`."""
    runs_on_nodes: bool = False
