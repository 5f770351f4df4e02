"""The runs of a script, as plain data."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pytest_ckpt.checks.timelines import Timeline
from pytest_ckpt.core.events import FileOperation, Launch
from pytest_ckpt.core.result import Finding
from pytest_ckpt.formats import Contents, Folder
from pytest_ckpt.inspection.weights import MOMENT
from pytest_ckpt.recording.disruptions import Blow, Disruption
from pytest_ckpt.recording.training import Step
from pytest_ckpt.scripts.events import CopyOfWeights, LoadEnded, Weights
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.snapshots import Snapshot
from pytest_ckpt.state.state import State, assemble


@dataclass(frozen=True, eq=False)
class Save:
    """The files that a run wrote between one step and the next, and its folders at the end of that.

    `on_disks` is the snapshot as it is; in `snapshot`, the files of several nodes are put together. The run
    had yet to close those that are `still_open`.
    """

    step: int
    snapshot: Snapshot
    written: Sequence[str]
    read: Callable[[], Folder] = field(repr=False)
    on_disks: Snapshot = field(default_factory=dict, repr=False)
    still_open: frozenset[str] = frozenset()

    @cached_property
    def folder(self) -> Folder:
        return self.read()

    @cached_property
    def contents(self) -> dict[str, Contents]:
        return {name: self.folder.contents[name] for name in self.written if name in self.folder.contents}

    @cached_property
    def with_tensors(self) -> list[str]:
        return [name for name, contents in self.contents.items() if contents.tensors]

    @cached_property
    def with_optimizer(self) -> list[str]:
        """A file of tensors alone has the optimizer's settings in another."""
        return [
            name
            for name, contents in self.contents.items()
            if optimizer_prefixes(contents) or any(map(MOMENT.search, contents.tensors))
        ]


@dataclass(frozen=True, eq=False)
class Run:
    """One start of the script. Its steps and saves count from that start."""

    launch: Launch
    saves: Sequence[Save] = ()
    was_stopped: bool = False
    """Whether it had shown enough, and was stopped before its end."""
    started_at: float = 0.0
    left: Snapshot = field(default_factory=dict, repr=False)
    """The folders after its end, however it ended."""

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline.of(self.launch)

    @cached_property
    def steps(self) -> list[Sequence[Step]]:
        """Each step that every rank took, by rank."""
        return list(self.timeline.steps.values())

    @property
    def is_trainers(self) -> bool:
        return any(name.endswith("/trainer_state.json") for save in self.saves for name in save.written)

    @property
    def is_lightnings(self) -> bool:
        files = (contents for save in self.saves for contents in save.contents.values())
        return any("pytorch-lightning_version" in contents.others for contents in files)

    @cached_property
    def trainable(self) -> frozenset[str]:
        return frozenset(name for event in self.launch.events(Weights) for name in event.trainable)

    @cached_property
    def _weights(self) -> dict[int, list[list[State]]]:
        by_step: dict[int, list[list[State]]] = {}
        for rank in self.launch.ranks:
            for event in rank.of(Weights):
                by_step.setdefault(event.step, [[] for _ in self.launch.ranks])[rank.index].append(
                    event.state
                )
        return by_step

    def models(self, step: int) -> list[State]:
        """Every form that the whole model had after a step, on any rank."""
        return _wholes(self._weights.get(step, []))

    def copies(self, name: str, step: int) -> list[State]:
        """Every form that a copy of the weights had after a step."""
        events = (
            [e for e in rank.of(CopyOfWeights) if (e.name, e.step) == (name, step)]
            for rank in self.launch.ranks
        )
        return _wholes([[event.state for event in rank] for rank in events])

    def save_after(self, step: int) -> Save | None:
        return next((save for save in self.saves if save.step == step), None)

    def line_that_wrote(self, sandbox: Sandbox, file: str) -> str:
        """Words that say where, or none."""
        path = str(sandbox.root / file)
        operations = self.launch.events(FileOperation)
        lines = [
            operation.line
            for operation in operations
            if operation.changes and f"{path}/".startswith(f"{operation.path}/")
        ]
        return f", written at {lines[-1]}" if lines and lines[-1] != "library code" else ""


def _wholes(shares: Sequence[Sequence[State]]) -> list[State]:
    """From each rank's shares, in the order in which it saw them."""
    if not any(state.regions for rank in shares for state in rank):
        return [state for rank in shares for state in rank]
    return [assemble(moment)[0] for moment in zip(*shares, strict=False)]


@dataclass(frozen=True)
class Aftermath:
    """The `disruptions` all leave the same folders, in which the saves after the `steps` may be found.

    They have `damaged` these files of the last finished checkpoint. `is_unfinished` is said of the newest.
    `noise` says where the disrupted run had already differed from the reference, if it had.
    """

    disruptions: Sequence[Disruption]
    steps: Sequence[int]
    damaged: Sequence[str] = ()
    is_unfinished: bool = False
    noise: str = ""


@dataclass(frozen=True)
class Extremes:
    """A restart made twice more, with these variables far above and far below their values."""

    keys: frozenset[str]
    high: Run
    low: Run


@dataclass(eq=False)
class Restart:
    """A run from folders whose newest finished checkpoint is that of the `reference`'s step `saved_step`.

    Those folders may be the `aftermath` of a disruption. If not, the run before had finished its save. The
    fields from `same_start` on have the experiments that were made to explain it.
    """

    run: Run
    reference: Run
    saved_step: int
    checkpoint: str | None = None
    aftermath: Aftermath | None = None
    began_with: Snapshot = field(default_factory=dict, repr=False)
    is_worsened: bool = False
    """Whether it and its reference climb their loss."""
    same_start: Run | None = None
    """The restart with the reference's entropy and hash seed."""
    same_entropy: Run | None = None
    """The restart with the reference's entropy, and its own hash seed."""
    extremes: list[Extremes] = field(default_factory=list)

    @property
    def reads(self) -> list[str]:
        """The paths that it has read before its first step."""
        return [each.path for each in self.run.launch.events(FileOperation, "load") if each.verb == "read"]

    @property
    def caught(self) -> LoadEnded | None:
        """A load that has raised, and that was not made up for in another way."""
        last = {event.subject: event for event in self.run.launch.ranks[0].of(LoadEnded)}
        return next((event for event in last.values() if event.error), None)

    @property
    def has_read_a_saved_file(self) -> bool:
        return any(path.endswith(f"/{name}") for path in self.reads for name in self.began_with)


@dataclass(frozen=True)
class MissingOnNode:
    """Folders from whose `checkpoint` a restart failed, though not with every file on every node."""

    began_with: Snapshot
    checkpoint: str
    symptom: Finding


@dataclass(eq=False)
class ScriptRuns:
    """The `whole` run is the reference. If a restart differs, a `control` shows what differs in any two runs.

    `changed_options` has those to which the resume arguments give another value, each with that value.
    """

    sandbox: Sandbox
    whole: Run
    allow_warnings: Sequence[str] = ()
    timeout: float = 0.0
    derived: Sequence[str] = ()
    can_resume: bool = False
    changed_options: Mapping[str, str] = field(default_factory=dict)
    tried_to_resume: bool = False
    has_only_an_early_best: bool = False
    """Whether the time ran out inside the first epoch, whose end may bring the real checkpoint."""
    leaves_resume_to_its_test: bool = False
    """Whether another test of this run reports what a plain restart loses."""
    restarts: list[Restart] = field(default_factory=list)
    from_zero: Restart | None = None
    """One from a first checkpoint with the number 0, which lost so much that later ones were tried too."""
    left_untried: bool = False
    """Whether the search for lost variables was given up, as the test was slow and had failed already."""
    control: Run | None = None
    worse: Run | None = None
    """The reference once more, with its loss negated, so that its first score stays the best."""
    missing_on_node: MissingOnNode | None = None
    is_named_by_hand: bool = False
    """Whether a restart is told its checkpoint, so that the plugin plays the person who names it."""
    is_told_an_epoch: bool = False
    """Whether `{number}` is given to an option such as `--start-epoch`."""
    tried_to_cut: Blow | None = None
    """What the test has set out to do to the saves."""
    disrupted: list[tuple[Disruption, Run]] = field(default_factory=list)
    harmless: list[Disruption] = field(default_factory=list)
    """Those that left folders from which another restart was made."""
    handled_signals: Sequence[int] | None = None
    second: Run | None = None
    """The command once more, in the folders that the whole run left."""
    after_the_end: Run | None = None
    """A restart from the folders of the finished job, where one from just before its end has failed."""
    resized: list[Run] = field(default_factory=list)

    def shown(self, file: str) -> str:
        return self.sandbox.shown(str(self.sandbox.root / file))


def optimizer_prefixes(contents: Contents) -> set[str]:
    """The keys under which a file holds an optimizer's state dict."""
    return {
        key.partition("param_groups")[0]
        for key in (*contents.others, *contents.tensors)
        if "param_groups" in key
    }


def unnumbered(text: str) -> str:
    """What the names of one series of files have in common, as `last.ckpt` and `last-v1.ckpt` do."""
    return re.sub(r"-v\d+|\d+", "", text)


def is_in(name: str, path: str) -> bool:
    return f"{name}/".startswith(f"{path}/")


def twins(ours: Save, theirs: Save) -> dict[str, str]:
    """For each file of a restart's save, the one that the reference's save of that step wrote in its place.

    A restart may make a folder of its own, or put a time or a score into a name.
    """
    pairs = {name: name for name in ours.written if name in theirs.written}
    spellings: list[Callable[[str], str]] = [
        lambda name: unnumbered(name.rpartition("/")[0]) + name.rpartition("/")[2],
        lambda name: name.rpartition("/")[2],
        unnumbered,
        lambda name: name.rpartition(".")[2],
    ]
    for spell in spellings:
        left = [name for name in ours.written if name not in pairs]
        right = [name for name in theirs.written if name not in pairs.values()]
        for name in left:
            alike = [other for other in right if spell(other) == spell(name)]
            if len(alike) == 1 and sum(spell(other) == spell(name) for other in left) == 1:
                pairs[name] = alike[0]
    return pairs
