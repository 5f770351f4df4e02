"""What a training process holds beside its model and optimizer: schedules, averages, counters and the like.

A short run cannot show a schedule that decays at step 30, or a best score that matters only once validation
worsens. So two runs are compared by what they hold at the same step.
"""

import dis
import functools
import gc
import random
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from pytest_ckpt.recording.bests import is_never_restored, is_the_best
from pytest_ckpt.recording.counters import added_to, counted_names, is_set_twice
from pytest_ckpt.recording.extremes import Value, give
from pytest_ckpt.recording.position import Position, position
from pytest_ckpt.recording.scores import Scores, number_in
from pytest_ckpt.recording.training import Fingerprint, Generator, Part, plain, random_state, sample_of
from pytest_ckpt.recording.variables import Place, is_users_class, places, users_frames
from pytest_ckpt.state.containers import without_its_ways
from pytest_ckpt.state.tensors import is_dense, is_hollow, local, transient_names
from pytest_ckpt.state.wrappers import bare_tensors, clean_name, unwrap

_LARGE = 1 << 18
_INTEGERS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}
_PATIENCE = "early_stopping_patience_counter"
_OF_OPTIONS = re.compile(r"(Args|Arguments|Config|Options|Settings|Params)$")
"""A loop may note its scores there for a log. Such a number counts only if something depends on it."""
_GENERATORS = (torch._C.Generator, random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True)
class Stateful:
    """An object that a resume has to restore. `label` and `line` are what the user knows it by."""

    part: Part
    label: str
    values: dict[str, Any]
    line: str = ""
    counter: str = ""
    """The name of a value that moves only once validation worsens."""


@dataclass(frozen=True)
class Variable:
    """A number, a flag, None or the last of some `scores`. It is state if something depends on it."""

    name: str
    value: float | None
    line: str = ""
    is_counter: bool = False
    is_reset: bool = False
    """Whether it is a counter that the script sets back, as it does a count of bad scores."""
    scores: Scores | None = None
    is_never_restored: bool = False
    """Whether it is a best score of which the source shows that."""
    summands: frozenset[str] = frozenset()
    """The last name of each variable that the loop adds to it, as in `step + resume_step`."""


@dataclass(frozen=True)
class Held:
    """What a rank holds as the optimizer is about to take `step`, or else in the save after that step."""

    step: int
    objects: dict[str, Stateful] = field(default_factory=dict, repr=False)
    variables: dict[str, Variable] = field(default_factory=dict, repr=False)
    at_save: bool = False
    position: Position | None = None
    """The epoch or the step, as the training loop counts it."""
    samples: dict[str, tuple[float, ...]] = field(default_factory=dict, repr=False)
    """Of each tensor that a variable has and no gradient reaches, such as a queue of features."""
    random_state: dict[str, str] = field(default_factory=dict, repr=False)
    """At a save."""


def read_schedule(scheduler: Any) -> dict[str, Any]:
    """Its position and settings. Its private attributes have counters that a sound restart may set anew."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # Inside Accelerate's.
    attributes = getattr(scheduler, "__dict__", {}).items()
    return dict(_flattened({key: value for key, value in attributes if not key.startswith("_")}))


def _read_what_sets_the_rate(scheduler: Any) -> dict[str, Any]:
    """A constant or an exponential schedule goes on alike from any position."""
    kind, values = type(scheduler), read_schedule(scheduler)
    is_constant = kind is lr_scheduler.LambdaLR and all(map(_is_constant, scheduler.lr_lambdas))
    if is_constant or kind is lr_scheduler.ExponentialLR:
        del values["last_epoch"]
    return values


def _is_constant(factor: Callable[[int], float]) -> bool:
    """Whether the function does nothing but return a number."""
    if not isinstance(factor, FunctionType):
        return False
    return all(
        re.match("RESUME|RETURN|LOAD_(CONST|SMALL)", instruction.opname)
        for instruction in dis.Bytecode(factor)
    )


def _attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda holder: dict(_flattened({name: vars(holder).get(name) for name in names}))


def _state_dict(holder: Any) -> dict[str, Any]:
    return dict(_flattened(holder.state_dict()))


def _patience_in(handler: Any) -> dict[str, Any]:
    """Trainer restores a callback by putting a new one in its place."""
    return {
        name: value
        for callback in handler.callbacks
        for name, value in _attributes(_PATIENCE)(callback).items()
    }


def _slow_weights(wrapper: Any) -> dict[str, Any]:
    """Those that it keeps apart from the state of the optimizer inside it, which is compared by itself."""
    inner = next(each for each in vars(wrapper).values() if isinstance(each, Optimizer))
    weights = [weight for group in inner.param_groups for weight in group["params"]]
    states = {} if wrapper.state is inner.state else dict(enumerate(map(wrapper.state.get, weights)))
    return dict(_flattened({"weights": len(weights), "state": states}))


@dataclass(frozen=True)
class _Kind:
    """A library's class, by its package and name, whose instances are state wherever they are kept."""

    packages: tuple[str, ...]
    names: tuple[str, ...]
    part: Part
    read: Callable[[Any], dict[str, Any]]
    counter: str = ""
    label: str = ""


_DEEPSPEEDS_SCHEDULES = ("WarmupLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")
_KINDS = (
    _Kind(("torch",), ("LRScheduler",), Part.RATE, _read_what_sets_the_rate),
    _Kind(("deepspeed",), _DEEPSPEEDS_SCHEDULES, Part.RATE, read_schedule),
    _Kind(("torch",), ("GradScaler",), Part.SCALE, _state_dict),
    _Kind(("deepspeed",), ("DynamicLossScaler",), Part.SCALE, _attributes("cur_scale")),
    _Kind(("diffusers",), ("EMAModel",), Part.AVERAGE, _attributes("optimization_step", "shadow_params")),
    _Kind(("torch_ema",), ("ExponentialMovingAverage",), Part.AVERAGE, _state_dict),
    _Kind(
        ("transformers",),
        ("CallbackHandler",),
        Part.VARIABLE,
        _patience_in,
        _PATIENCE,
        "EarlyStoppingCallback",
    ),
    _Kind(
        ("lightning", "pytorch_lightning"),
        ("EarlyStopping",),
        Part.VARIABLE,
        _attributes("wait_count", "best_score"),
        "wait_count",
    ),
)
_WITH_A_STATE_DICT = _Kind((), (), Part.VARIABLE, _state_dict)
_LOOKAHEAD = _Kind((), (), Part.OPTIMIZER, _slow_weights)


def _find_kind(cls: type) -> _Kind | None:
    ancestors = {(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__}
    for kind in _KINDS:
        if any((package, name) in ancestors for package in kind.packages for name in kind.names):
            return kind
    if any(name == "ModelCheckpoint" for _, name in ancestors):  # Lightning keeps its state by folder.
        return None
    if "lookahead" in cls.__name__.lower() and hasattr(cls, "step"):
        return _LOOKAHEAD
    has_state = isinstance(getattr(cls, "state_dict", None), FunctionType) and is_users_class(cls)
    is_apart = issubclass(cls, nn.Module | Optimizer) or _OF_OPTIONS.search(cls.__name__)
    return _WITH_A_STATE_DICT if has_state and not is_apart else None


_kind_of: Callable[[type], _Kind | None] = functools.cache(_find_kind)


class Holdings:
    """Reads what this process holds. `modules` has every module that is alive, where they are followed.

    After each `read`, `generators` has those that the user's code keeps, and `copies` the modules and the
    collections of tensors that lie beside the trained model. `views` names those that share its memory.
    """

    def __init__(self, modules: Mapping[int, nn.Module] | None = None) -> None:
        self._modules = modules if modules is not None else {}
        self._found: list[weakref.ref[Any]] | None = None
        self._large: dict[int, tuple[object, Fingerprint]] = {}
        self.generators: dict[str, Generator] = {}
        self.copies: dict[str, nn.Module | dict[str, Tensor]] = {}
        self.views: set[str] = set()

    def read(self, step: int, trained: Mapping[str, Tensor], at_save: bool = False) -> Held:
        """`trained` has the tensors of the model, which are compared by themselves."""
        found = self._search()
        every = list(places(holder for holder in found if is_users_class(type(holder))))
        named = {id(place.value): place for place in reversed(every)}
        self.find_generators(every)
        self.copies, objects = {}, dict[str, Stateful]()
        holders = {id(each): each for each in (*found, *(place.value for place in every))}.values()
        for key, holder in _keyed([holder for holder in holders if _kind_of(type(holder))], named).items():
            objects |= self._read_object(key, holder, named.get(id(holder)), trained)
        for key, copy in _keyed(self._copies_of(trained, every), named).items():
            self.copies[key] = copy if isinstance(copy, nn.Module) else _by_key(copy)
            place, values = named.get(id(copy)), self._read_copy(self.copies[key])
            objects[key] = Stateful(
                Part.AVERAGE, place.name if place else key, values, place.line if place else ""
            )
        variables = dict(_variables_among(every, self._codes(found)))
        samples = {place.name: sample_of(place.value) for place in every if _is_plain_data(place.value)}
        return Held(step, objects, variables, at_save, position(), samples, random_state() if at_save else {})

    def find_generators(self, among: Iterable[Place] | None = None) -> None:
        found = [(place, _generator_in(place.value)) for place in (places() if among is None else among)]
        nearest = {
            id(generator): (place.name, generator) for place, generator in reversed(found) if generator
        }
        self.generators = dict(nearest.values())

    def assign(self, values: Mapping[str, Value]) -> None:
        """Give variables other values, in order, by their keys in `Held.variables`."""
        every = list(places(holder for holder in self._search() if is_users_class(type(holder))))
        for key, value in values.items():
            for place in (place for place in every if place.key_in_run == key):
                give(place, value)

    def _search(self) -> list[Any]:
        """The libraries' objects of a known kind, and the only instance of each class of the user's."""
        if self._found is None:
            gc.collect()
            every = gc.get_objects()
            counts = Counter(map(type, every)).items()
            wanted = {cls for cls, count in counts if _kind_of(cls) or (count == 1 and is_users_class(cls))}
            wanted = {cls for cls in wanted if cls.__weakrefoffset__}
            self._found = [weakref.ref(each) for each in every if type(each) in wanted]
        return [holder for reference in self._found if (holder := reference()) is not None]

    def _read_object(
        self, key: str, holder: Any, place: Place | None, trained: Mapping[str, Tensor]
    ) -> dict[str, Stateful]:
        kind, attributes = _kind_of(type(holder)), getattr(holder, "__dict__", {})
        assert kind
        if any(_is_collection(value, trained) for value in attributes.values()):
            self.copies[key] = next(_by_key(v) for v in attributes.values() if _is_collection(v, trained))
        # The state dict of an object that wraps the training state may be a collective, or change that state.
        is_wrapper = any(isinstance(value, nn.Module | Optimizer) for value in attributes.values())
        if kind is _WITH_A_STATE_DICT and is_wrapper and torch.distributed.is_initialized():
            return {}
        with suppress(Exception):  # It is the user's to call, and may not be ready for that.
            values = kind.read(holder)
            if kind is _WITH_A_STATE_DICT and is_wrapper:
                values = {name: value for name, value in values.items() if name in attributes}
            part = Part.AVERAGE if key in self.copies else kind.part
            return (
                {
                    key: Stateful(
                        part,
                        kind.label or type(holder).__name__,
                        values,
                        place.line if place else "",
                        kind.counter,
                    )
                }
                if values
                else {}
            )
        return {}

    def _copies_of(self, trained: Mapping[str, Tensor], every: list[Place]) -> list[Any]:
        """The outermost modules, and the lists and dicts of tensors, that share nothing with the model."""
        taken = set(map(_memory_of, trained.values()))
        modules = [*self._modules.values(), *(p.value for p in every if issubclass(type(p.value), nn.Module))]
        modules = [module for module in modules if "_modules" in vars(module)]
        inner = {id(child) for module in modules for child in module._modules.values()}
        outermost = {id(module): module for module in modules if id(module) not in inner}.values()
        collections = {id(p.value): p.value for p in every if _is_collection(p.value, trained)}
        spans = {key: set(map(_memory_of, _by_key(each).values())) for key, each in collections.items()}
        self.views = {p.name for p in every if id(p.value) in spans and spans[id(p.value)] <= taken}
        # A merged model keeps some of the trained one's tensors, and is no view of it.
        memories = [(each, set(map(_memory_of, bare_tensors(each).values()))) for each in outermost]
        copies: list[Any] = [module for module, memory in memories if not memory <= taken]
        taken.update(*(memory for _, memory in memories))  # A module's state dict is no further copy.
        return copies + [each for key, each in collections.items() if not spans[key] <= taken]

    def _read_copy(self, copy: nn.Module | dict[str, Tensor]) -> dict[str, Any]:
        if not isinstance(copy, nn.Module):
            return {name: self._value_of(tensor) for name, tensor in copy.items()}
        transient = set(map(clean_name, transient_names(unwrap(copy))))
        return {
            name: self._value_of(each) for name, each in bare_tensors(copy).items() if name not in transient
        }

    def _value_of(self, tensor: Tensor) -> Any:
        """A large tensor, as of a frozen teacher, is hashed again only if the sum of its bits has changed."""
        if nn.parameter.is_lazy(tensor) or is_hollow(tensor):
            return None
        own, whole = local(tensor).detach(), _INTEGERS.get(tensor.dtype)
        if own.numel() < _LARGE or not (whole and is_dense(own)):
            return plain(tensor)
        sums = sample_of(own), int(own.view(whole).sum(dtype=whole))
        if self._large.get(id(tensor), [None])[0] != sums:
            self._large[id(tensor)] = sums, Fingerprint.of(tensor)
        return self._large[id(tensor)][1]

    @staticmethod
    def _codes(found: Iterable[Any]) -> list[CodeType]:
        """Of the running functions, and of the methods of the user's objects."""
        codes = [frame.f_code for frame in users_frames()]
        for cls in filter(is_users_class, set(map(type, found))):
            codes += [method.__code__ for method in vars(cls).values() if isinstance(method, FunctionType)]
        return codes


def _variables_among(every: Iterable[Place], codes: list[CodeType]) -> Iterator[tuple[str, Variable]]:
    counted = {name for code in codes for name in counted_names(code)}
    files = {code.co_filename for code in codes}
    for place in every:
        name, value, line = place.name, place.value, place.line
        if type(value) is Tensor and value.dim() and name.endswith("]"):
            continue  # A bias among other weights may be a single number.
        if scores := Scores.of(value):
            yield place.key_in_run, Variable(name, scores.last, line, scores=scores)
        elif place.key in counted and type(value) is int:
            is_reset, summands = is_set_twice(place.key, files), added_to(place.key, files)
            yield place.key_in_run, Variable(name, value, line, True, is_reset, summands=summands)
        elif name == place.key and is_the_best(name) and line and number_in(value) is not None:
            is_lost = not isinstance(value, bool) and is_never_restored(name, line.rpartition(":")[0])
            yield place.key_in_run, Variable(name, number_in(value), line, is_never_restored=is_lost)
        elif value is None or number_in(value) is not None:
            yield place.key_in_run, Variable(name, number_in(value), line, place.key in counted)


def _keyed(holders: list[Any], named: Mapping[int, Place]) -> dict[str, Any]:
    """By a key that is the same in another run: its variable, or else its class and its place among those."""
    keyed, counts = {}, Counter[str]()
    for holder in sorted(holders, key=_rank_among_its_class):
        if (place := named.get(id(holder))) and place.scope:
            keyed[place.key_in_run] = holder
        else:
            counts[name := type(holder).__name__] += 1
            keyed[name if counts[name] == 1 else f"{name} #{counts[name]}"] = holder
    return keyed


def _rank_among_its_class(holder: Any) -> str:
    """Schedulers of one class differ in what they schedule.

    Modules keep the order in which they were made.
    """
    if (kind := _kind_of(type(holder))) is None or kind.part is not Part.RATE:
        return ""
    groups = getattr(getattr(holder, "optimizer", None), "param_groups", ())
    settings = {key: value for key, value in read_schedule(holder).items() if key != "last_epoch"}
    return repr(([[each.shape for each in group["params"]] for group in groups], sorted(settings.items())))


def _generator_in(value: Any) -> Any:
    """That of a loader which neither shuffles by it nor has workers only draws a seed that nothing uses."""
    if issubclass(type(value), torch.utils.data.DataLoader) and not vars(value).get("num_workers"):
        value = vars(value).get("sampler")
    if issubclass(type(value), torch.utils.data.DataLoader | torch.utils.data.Sampler):
        value = vars(value).get("generator")
    is_stateless = issubclass(type(value), random.SystemRandom)
    return value if issubclass(type(value), _GENERATORS) and not is_stateless else None


def _is_collection(value: Any, trained: Mapping[str, Tensor]) -> bool:
    """Whether a list or a dict has tensors of the model's shapes, and nothing else."""
    value = without_its_ways(value)
    if not issubclass(type(value), list | tuple | dict) or not min(2, len(trained)) <= len(value) <= len(
        trained
    ):
        return False
    items = value.values() if isinstance(value, dict) else value
    if not value or not all(map(_has_a_shape, items)):
        return False
    if all(item.dtype is torch.bool for item in items):
        return False  # Masks are no copy of the weights.
    ours, theirs = {item.shape for item in items}, {tensor.shape for tensor in trained.values()}
    # Numbers and vectors alone are losses, scores or targets, which may have a bias's length by chance.
    return ours <= theirs and (ours == theirs or any(len(shape) > 1 < shape.numel() for shape in ours))


def _has_a_shape(value: Any) -> bool:
    return issubclass(type(value), Tensor) and not (nn.parameter.is_lazy(value) or value.is_nested)


def _is_plain_data(value: Any) -> bool:
    if type(value) is not Tensor or value.requires_grad or not is_dense(value) or is_hollow(value):
        return False
    return value.dim() > 0 and value.is_contiguous()  # A sample of any other would need a copy.


def _by_key(collection: Any) -> dict[str, Tensor]:
    pairs = collection.items() if isinstance(collection, dict) else enumerate(collection)
    return {str(key): tensor for key, tensor in pairs}


def _memory_of(tensor: Tensor) -> int:
    if nn.parameter.is_lazy(tensor) or not is_dense(local(tensor)):
        return id(tensor)
    return int(local(tensor).untyped_storage()._cdata)


def _flattened(state: Any, prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    if isinstance(state, Mapping) and depth:
        for key, value in state.items():
            yield from _flattened(value, f"{prefix}.{key}" if prefix else str(key), depth - 1)
    elif (value := state if isinstance(state, str | bool) else plain(state)) is not None:
        yield prefix, value
