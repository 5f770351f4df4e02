"""The state of a training run, as values that two runs can be compared by. Routes and scripts both use it."""

import enum
import hashlib
import pickle
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pytest_ckpt.compat.deepspeed_engine import inside_zero
from pytest_ckpt.state.containers import without_its_ways
from pytest_ckpt.state.settings import settings_in
from pytest_ckpt.state.state import State, lazily
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor, dense, digest, is_dense, local
from pytest_ckpt.state.wrappers import Region, clean_name, unwrap

_SAMPLE = 16
_RATES_OF_LAYERS = {"momentum": "norm", "p": "drop", "drop_prob": "drop"}
"""Each with a word in the class of the layers that compute with it."""
Parts = dict[str, dict[str, Any]]
Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState


class Part(enum.StrEnum):
    """What a resume has to restore."""

    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"
    RATE = "learning rate"
    DATA = "data"
    RANDOM = "random state"
    SCALE = "loss scale"
    AVERAGE = "average"
    VARIABLE = "variable"


SETTINGS, MASTERS, BUFFERS, LOSS, RESULT = "settings", "masters", "buffers", "loss", "result"
"""Further keys of a step's parts, which show or explain that a `Part` is lost."""
LAYERS = "layers"
"""The key of the rates that a script may set in its layers, such as a batch norm's momentum."""
SKIPPED = "skipped"
"""The key of the first batch of each attempt at the step that a loss scaler has skipped."""


@dataclass(frozen=True)
class Step:
    """What an optimizer step starts from and yields: for each part, such as `weights`, its values by name.

    A step may give its parts in several events. The modules `in_eval_mode`, the `trainable` weights and the
    generators that were `drawn` from within the step may explain a difference, and are none by themselves.
    """

    number: int
    parts: Parts = field(repr=False)
    in_eval_mode: frozenset[str] = field(default=frozenset(), repr=False)
    drawn: frozenset[str] = field(default=frozenset(), repr=False)
    trainable: frozenset[str] = field(default=frozenset(), repr=False)


@dataclass(frozen=True)
class Fingerprint:
    """Stands for a tensor. The `sample` of its values says how far two tensors are apart."""

    digest: str
    dtype: str = field(default="", compare=False)
    shape: tuple[int, ...] = field(default=(), compare=False)
    sample: tuple[float, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, tensor: Tensor | LazyTensor) -> Self:
        lazy = tensor if isinstance(tensor, LazyTensor) else LazyTensor.of(local(tensor))
        sample = () if lazy.digest == HOLLOW else sample_of(lazy.read())
        return cls(lazy.digest, lazy.dtype, tuple(lazy.shape), sample)


def sample_of(tensor: Tensor) -> tuple[float, ...]:
    if not tensor.is_floating_point() or tensor.itemsize < 2 or tensor.is_meta:
        return ()
    values = tensor if is_dense(tensor) else dense(tensor)
    with torch._C.DisableTorchFunctionSubclass():  # MONAI's tensors slice their metadata too.
        values = values.contiguous().detach().view(-1)
        return tuple(values[:: len(values) // _SAMPLE | 1][:_SAMPLE].tolist())


def owner_of(name: str) -> str:
    """Which of several models a tensor belongs to. A loose tensor is its own."""
    return name.partition(".")[0] if "#" in name else ""


def optimizer_of(name: str) -> str:
    """Which of several optimizers a value belongs to, unless it is the first."""
    return name.partition(" ")[0] if name.startswith("#") else ""


def fingerprints(tensors: Mapping[str, LazyTensor]) -> dict[str, Fingerprint]:
    return {name: Fingerprint.of(tensor) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Batch:
    """What one call of a model was fed."""

    digest: str
    shapes: tuple[tuple[int, ...], ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, arguments: Any) -> Self:
        """Its tensors, less those that another model has computed with a gradient."""
        fed = (tensor for tensor in tensors_in(arguments) if not tensor.requires_grad)
        tensors = [part for tensor in fed for part in (tensor.unbind() if tensor.is_nested else [tensor])]
        return cls(_hash(list(map(digest, tensors))), tuple(tuple(tensor.shape) for tensor in tensors))

    @classmethod
    def described(cls, batch: Any) -> Self:
        """A batch of any kind, which a route has handed over."""
        return cls(_hash(repr(list(settings_in("", batch)))), cls.of(batch).shapes)


def tensors_in(value: Any, depth: int = 5) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield torch.func.debug_unwrap(value)
    elif depth and not isinstance(value, nn.Module | type):
        if isinstance(value := without_its_ways(value), Mapping):
            value = [value[key] for key in sorted(value.keys(), key=str)]  # A TensorDict iterates its rows.
        for item in value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values():
            yield from tensors_in(item, depth - 1)


def plain(value: Any) -> Any:
    """A value as it compares across a save, which may turn a tuple into a list or a number into a tensor.

    None stands for a value that says nothing about training, such as a function.
    """
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Tensor):
        is_number = value.dim() == 0 and not (value.is_meta or value.is_complex())
        return float(local(value).detach()) if is_number else Fingerprint.of(value)
    if isinstance(value, list | tuple):
        return [item for item in map(plain, without_its_ways(value)) if item is not None] or None
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


@dataclass(frozen=True)
class OptimizerShare:
    """A rank's part of an optimizer's state, as `parameter.key`, so that it can be compared across layouts.

    The rank is due to have some for each of the `parameters`. What belongs to none of the model's own tensors
    is `flat`, as ZeRO's and FSDP1's is.
    """

    state: State
    flat: State
    parameters: frozenset[str]

    @classmethod
    def of(
        cls, optimizer: Any, tensors: Mapping[str, Tensor], regions: Mapping[str, Region], file: Path
    ) -> Self:
        """`tensors` and `regions` are the model's. The values are stored in `file`."""
        named, flat, pieces, due = dict[str, Tensor](), dict[str, Tensor](), {}, set()
        for name, parameter, state in _stepped(optimizer, tensors):
            if name not in tensors:
                flat |= {f"{name}.master": parameter} if inside_zero(optimizer)[1] else {}
            elif local(parameter).numel():
                due.add(name)
            for key, value in state.items():
                if isinstance(value, Tensor | int | float):
                    (named if name in tensors else flat)[f"{name}.{key}"] = value = torch.as_tensor(value)
                    if name in regions and value.dim() and local(value).shape == local(parameter).shape:
                        pieces[f"{name}.{key}"] = regions[name]
        rates = _settings_of(optimizer)[Part.RATE]
        whole = State(lazily(named), settings=rates, regions=pieces)
        return cls(whole.stored(file), State(lazily(flat)).stored(file), frozenset(due))


def read_optimizer(optimizer: Any, tensors: Mapping[str, Tensor], prefix: str = "") -> Parts:
    """This rank's share, which is enough if both runs shard alike. `tensors` gives the parameters' names."""
    parts: Parts = {Part.OPTIMIZER: {}, MASTERS: {}, **_settings_of(optimizer)}
    for name, parameter, state in _stepped(optimizer, tensors):
        if name not in tensors:
            parts[MASTERS][name] = Fingerprint.of(parameter)
        for key, value in state.items():
            is_master = parameter.itemsize < 4 and is_copy_of(value, parameter)
            parts[MASTERS if is_master else Part.OPTIMIZER][f"{name}.{key}"] = plain(value)
    return {part: {prefix + name: value for name, value in values.items()} for part, values in parts.items()}


def _settings_of(optimizer: Any) -> Parts:
    parts: Parts = {SETTINGS: {}, Part.RATE: {}}
    for number, group in enumerate(inside_zero(optimizer)[0].param_groups):
        for key, value in group.items():
            if key != "params" and not key.endswith("_lr") and (setting := plain(value)) is not None:
                parts[Part.RATE if key == "lr" else SETTINGS][f"param_groups.{number}.{key}"] = setting
    return parts


def _stepped(optimizer: Any, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
    """Each tensor that this rank steps, with its name and its state. It has none if it holds no row."""
    names = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
    optimizer, flats = inside_zero(optimizer)
    optimizer = getattr(optimizer, "__dict__", {}).get("optim", optimizer)  # In a ZeroRedundancyOptimizer.
    for number, group in enumerate([flats] if flats else (each["params"] for each in optimizer.param_groups)):
        for index, parameter in enumerate(group):
            state = optimizer.state.get(parameter) if local(parameter).numel() else None
            yield names.get(id(parameter), f"parameter {index} of group {number}"), parameter, state or {}


def is_copy_of(master: Any, parameter: Tensor) -> bool:
    """Whether a value is a wider form of the parameter."""
    if not isinstance(master, Tensor) or master.itemsize <= parameter.itemsize:
        return False
    return sample_of(local(master).to(parameter.dtype)) == sample_of(local(parameter))


def random_state(own: Mapping[str, Generator] | None = None) -> dict[str, str]:
    """The global generators, and the run's `own`."""
    states = {"torch": digest(torch.get_rng_state()), "python": _hash(random.getstate())}
    states["numpy"] = _hash([np.asarray(part).tobytes() for part in np.random.get_state()])
    if torch.cuda.is_initialized():
        states["cuda"] = digest(torch.cuda.get_rng_state())
    return states | {name: _state_of(generator) for name, generator in (own or {}).items()}


def _state_of(generator: Generator) -> str:
    if isinstance(generator, random.Random):
        return _hash(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return _hash(repr(generator.bit_generator.state))
    if isinstance(generator, np.random.RandomState):
        return _hash([np.asarray(part).tobytes() for part in generator.get_state()])
    return digest(generator.get_state())


def in_eval_mode(model: nn.Module) -> frozenset[str]:
    return frozenset(
        clean_name(name)
        for name, each in unwrap(model).named_modules()
        if not getattr(each, "training", False)
    )


def rates_of_layers(model: nn.Module) -> dict[str, float]:
    return {
        f"{clean_name(name)}.{key}".lstrip("."): value
        for name, each in unwrap(model).named_modules()
        for key, kind in _RATES_OF_LAYERS.items()
        if kind in type(each).__name__.lower()
        if vars(each).get("training") and isinstance(value := vars(each).get(key), float)
    }


def _hash(value: object) -> str:
    return hashlib.sha256(pickle.dumps(value)).hexdigest()[:32]
