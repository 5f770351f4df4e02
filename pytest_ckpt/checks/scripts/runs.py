"""The runs of a script, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pytest_ckpt.core.events import FileOperation, Launch
from pytest_ckpt.core.result import Finding
from pytest_ckpt.formats import Contents, Folder
from pytest_ckpt.recording.events import Step
from pytest_ckpt.scripts.events import Weights
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshot
from pytest_ckpt.state.state import State, assemble


@dataclass(frozen=True, eq=False)
class Save:
    """The files that a run wrote between one step and the next, and its folders at the end of that."""

    step: int
    snapshot: Snapshot
    written: Sequence[str]
    folder: Folder
    on_disks: Snapshot = field(default_factory=dict, repr=False)
    """The snapshot as it is. In the other fields, the files of several nodes are put together."""

    @cached_property
    def contents(self) -> dict[str, Contents]:
        return {name: self.folder.contents[name] for name in self.written if name in self.folder.contents}

    @cached_property
    def with_optimizer(self) -> list[str]:
        return [name for name, contents in self.contents.items() if optimizer_prefixes(contents)]


@dataclass(frozen=True, eq=False)
class Run:
    """One start of the script. Its steps and saves count from that start."""

    launch: Launch
    saves: Sequence[Save] = ()
    was_stopped: bool = False
    """Whether it had shown enough, and was stopped before its end."""
    started_at: float = 0.0

    @cached_property
    def steps(self) -> list[list[Step]]:
        """Each step that every rank took, by rank."""
        by_rank = [{step.number: step for step in rank.of(Step)} for rank in self.launch.ranks]
        return [list(step) for step in zip(*(each.values() for each in by_rank), strict=False)]

    @cached_property
    def trainable(self) -> frozenset[str]:
        return frozenset(name for each in self.launch.events(Weights) for name in each.trainable)

    def shares(self, step: int) -> list[list[State]]:
        """For each rank, its share of the model at each moment that was seen after a step."""
        return [[each.state for each in rank.of(Weights) if each.step == step] for rank in self.launch.ranks]

    def models(self, step: int) -> list[State]:
        """Every form that the whole model had after a step, on any rank."""
        shares = self.shares(step)
        if not any(state.regions for rank in shares for state in rank):
            return [state for rank in shares for state in rank]
        return [assemble(moment)[0] for moment in zip(*shares, strict=False)]

    def line_that_wrote(self, sandbox: Sandbox, file: str) -> str:
        """Words that say where, or none."""
        path = str(sandbox.root / file)
        operations = self.launch.events(FileOperation)
        lines = [each.line for each in operations if each.changes and f"{path}/".startswith(f"{each.path}/")]
        return f", written at {lines[-1]}" if lines and lines[-1] != "library code" else ""


@dataclass(frozen=True)
class Kill:
    """A point in the save after `step`. It has `damaged` these files of the last finished checkpoint."""

    description: str
    rank: int
    step: int
    damaged: Sequence[str] = ()
    is_of_trainer: bool = False


@dataclass(frozen=True, eq=False)
class Restart:
    """A run from folders whose newest finished checkpoint is that of step `due`.

    The `kills` all leave those folders. Without any, the run before had finished its save.
    """

    run: Run
    due: int
    kills: Sequence[Kill] = ()
    began_with: Snapshot = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Lacking:
    """Folders from whose `checkpoint` a restart failed, though not with every file on every node."""

    began_with: Snapshot
    checkpoint: str
    symptom: Finding


@dataclass
class ScriptRuns:
    """If a restart differs, the `whole` run is made `again`, to show whether it is deterministic."""

    sandbox: Sandbox
    whole: Run
    form: str = ""
    """The command as `torchrun` would take it."""
    allow_warnings: Sequence[str] = ()
    timeout: float = 0.0
    restarts: list[Restart] = field(default_factory=list)
    again: Run | None = None
    cannot_restart: str = ""
    lacking: Lacking | None = None

    def shown(self, file: str) -> str:
        return self.sandbox.shown(str(self.sandbox.root / file))


def optimizer_prefixes(contents: Contents) -> set[str]:
    """The keys under which a file holds an optimizer's state dict."""
    return {
        key.partition("param_groups")[0]
        for key in (*contents.others, *contents.tensors)
        if "param_groups" in key
    }
