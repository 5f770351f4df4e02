"""The events that carry a model's values. The plain ones are in `core.events`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_ckpt.compat.transformers import Kernels
from pytest_ckpt.core.events import LoaderKeys, Note
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor


@dataclass(frozen=True)
class Computed:
    """What a model computed on the fixed inputs, or else the `obstacle`. It `varies` from pass to pass."""

    outputs: dict[str, LazyTensor] = field(default_factory=dict, repr=False)
    obstacle: str = ""
    varies: bool = False

    def digests(self) -> dict[str, str]:
        return {name: tensor.digest for name, tensor in self.outputs.items()}


@dataclass(frozen=True)
class RaisedOnInputs:
    """The source model raised on its inputs."""


@dataclass(frozen=True)
class NotFinite(Note):
    """The source model's outputs, or its weights after some training, are not all finite."""


@dataclass(frozen=True)
class Observed:
    """What the case's `observe` returned, as JSON data by name, or else the `error` that it raised."""

    aspects: dict[str, Any] = field(default_factory=dict, repr=False)
    error: str = ""


@dataclass(frozen=True)
class Reused:
    """The parts that a load returned as it was given them. It had to replace those that are `required`."""

    required: list[str]
    others: list[str]


@dataclass(frozen=True)
class Reference:
    """What has to come back, taken before the model met any code under test.

    `built` is the model before the route's `expect`, and `left_out` what the route does not mean to save.
    """

    expected: State
    built: State | None = None
    left_out: frozenset[str] = frozenset()
    computed: Computed = field(default_factory=Computed)
    inputs: Any = field(default=None, repr=False)
    kernels: Kernels = field(default_factory=dict, repr=False)
    observed: Observed | None = None

    @property
    def source(self) -> State:
        return self.built or self.expected


@dataclass(frozen=True)
class Saved:
    """This rank's share of the live model, before a save and after it."""

    before: State
    after: State


@dataclass(frozen=True)
class Loaded:
    """This rank's share of one model that a load returned.

    `before` has the digests of the model that it was given, and `upcast` the tensors that the model declares
    it loads in float32.
    """

    state: State
    before: dict[str, str] = field(default_factory=dict, repr=False)
    upcast: frozenset[str] = frozenset()
    is_fresh: bool = True
    """Whether it is the model that the load was given, and not one that the load built."""


@dataclass(frozen=True)
class Converted:
    """What today's transformers makes of a golden: the digests of the tensors that it saves for the loaded
    model, by key, and the settings that it reads from the golden's config."""

    tensors: dict[str, str] = field(default_factory=dict, repr=False)
    settings: dict[str, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class StepWeights:
    """This rank's share of the model that a training step starts from."""

    step: int
    state: State


@dataclass(frozen=True)
class FirstLoad:
    """The load of real weights from `folder`. `dtypes` has what each key of a file became.

    `names` are the model's tensors. `not_in_adapter` are those that the folder of an `adapter` lacks.
    """

    folder: Path
    keys: LoaderKeys
    dtypes: dict[str, str] = field(default_factory=dict, repr=False)
    names: Sequence[str] = field(default=(), repr=False)
    adapter: Path | None = None
    not_in_adapter: Sequence[str] = ()
