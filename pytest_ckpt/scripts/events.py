"""What only a script's ranks emit.

In the events of the pretend GPU, a place is the number of a GPU or `HOST`, and a size is in bytes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.scripts.snapshots import Snapshot
from pytest_ckpt.state.state import State

HOST = -1


@dataclass(frozen=True)
class Weights:
    """This rank's share of the live model at one moment after `step` optimizer steps."""

    step: int
    state: State
    trainable: frozenset[str] = field(repr=False)


@dataclass(frozen=True)
class LeftEarly:
    """A loop that makes up an epoch was left before its end."""

    line: str


@dataclass(frozen=True)
class Shrunk:
    """A pretrained model has got a tiny config."""

    is_narrower: bool
    is_smaller: bool


@dataclass(frozen=True)
class EvaluationCut:
    """A dataset has been cut that the script does not seem to train on."""


@dataclass(frozen=True)
class PersistentWorkers:
    """The loader that `line` makes shuffles, and keeps its workers from epoch to epoch."""

    line: str


@dataclass(frozen=True)
class NoOptimizer:
    """The script has computed gradients, and never made an optimizer."""


@dataclass(frozen=True)
class OtherThread:
    """Before any step, `line` has computed gradients in a thread that is not the main one."""

    line: str


@dataclass(frozen=True)
class Passes:
    """The script begins backward pass number `count`, and has yet to take a step."""

    count: int


@dataclass(frozen=True)
class Moment:
    """The script's folders at a monotonic time after `step` steps, just before any `operation`."""

    step: int
    at: float
    snapshot: Snapshot = field(repr=False)
    operation: FileOperation | None = None
    still_open: frozenset[str] = field(default=frozenset(), repr=False)


@dataclass(frozen=True)
class CopyOfWeights:
    """This rank's share of a module, or of a list or dict of tensors, that lies beside the trained model.

    It was seen after `step` steps: `in_step`, as the next one was taken, or else in a save.
    """

    step: int
    name: str
    state: State
    is_module: bool
    is_called: bool
    in_step: bool


@dataclass(frozen=True)
class LibraryModel:
    """The ties and settings of the trained transformers model, of class `cls`, as a config is written."""

    step: int
    cls: str
    type: str
    state: State


@dataclass(frozen=True)
class Discarded:
    """How many `batches` a loader gave at `line` in a row before the first step."""

    batches: int
    line: str


@dataclass(frozen=True)
class LoadEnded:
    """Before a restart's first step, `line` has tried to load a file, or into a module: the `subject`."""

    subject: str
    line: str
    error: str = ""


@dataclass(frozen=True)
class WeightsLoaded:
    """The digests of a module's tensors, right after `line` loaded a state dict into it."""

    digests: frozenset[str] = field(repr=False)
    line: str


@dataclass(frozen=True)
class RandomLoaded:
    """The state of the global generators, right after `line` has set one of torch's."""

    state: dict[str, str] = field(repr=False)
    line: str


@dataclass(frozen=True)
class OwnRanks:
    """The script was about to start its own ranks, which could not have been watched.

    With a `size`, it is a lone process that takes itself for one of so many ranks.
    """

    line: str
    size: int = 0


@dataclass(frozen=True)
class StaleLast:
    """Lightning's `last.ckpt` was left with step `held`, when it was due to be written at `step`.

    If the two are equal, that is only because each score so far was the best.
    """

    path: str
    held: int
    step: int
    monitor: str | None


@dataclass(frozen=True)
class EpochOverrun:
    """Lightning has trained a batch in an epoch that had none left."""


@dataclass(frozen=True)
class OwnProcess:
    """The script starts a process by multiprocessing. If it takes no step itself, that one trains."""

    line: str


@dataclass(frozen=True)
class Footprint:
    """The training state that a rank holds at an optimizer step, when its gradients are there too.

    `weights` is the size of this rank's share of the weights, which are `tensors` tensors at `place`.
    `sizes` has the whole state by place. `loaded` has, by place, what came from a file and is no part of
    the model or the optimizer, with the count of the weights' tensors that it has, and the line that brought
    most of it there.
    """

    place: int
    weights: int
    tensors: int
    sizes: Mapping[int, int]
    loaded: Mapping[int, tuple[int, int, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Peak:
    """The most training state that a GPU held, either in a save or before training began.

    Some of it was new and never became part of the model or the optimizer. That has `tensors` of the
    weights, `line` made most of it, and `is_loaded` says whether most came straight from a file. The peak of
    a save follows the `Footprint` of the step before it.
    """

    place: int
    size: int
    tensors: int
    line: str
    is_loaded: bool = False
    is_save: bool = False


@dataclass(frozen=True)
class UnfinishedCopy:
    """`saved_at` saved a tensor that `copied_at` was still copying from a GPU."""

    copied_at: str
    saved_at: str


@dataclass(frozen=True)
class NoPython:
    """A shell has started no Python script that could be watched."""
