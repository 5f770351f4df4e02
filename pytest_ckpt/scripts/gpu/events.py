"""What the pretend GPU emits. A place is the number of a GPU, or `HOST`, and a size is in bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

HOST = -1


@dataclass(frozen=True)
class Footprint:
    """The training state that a rank holds at an optimizer step, when its gradients are there too.

    `weights` is the size of this rank's share of the weights, which are `tensors` tensors at `place`.
    `sizes` has the whole state by place. `loaded` has, by place, what came from a file and is no part of
    the model or the optimizer, with the line that brought most of it there.
    """

    place: int
    weights: int
    tensors: int
    sizes: Mapping[int, int]
    loaded: Mapping[int, tuple[int, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Peak:
    """The most training state that a GPU held, either in a save or before training began.

    `tensors` of it were new and never became part of the model or the optimizer. `line` made most of those,
    and `is_loaded` says whether most came straight from a file. The peak of a save follows the
    `Footprint` of the step before it.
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
