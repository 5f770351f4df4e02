"""What a script trains, and a log of its values after each step, against which its files are held."""

import gc
import math
import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

from pytest_ckpt.compat.deepspeed_engine import gathers_on_save
from pytest_ckpt.compat.transformers import model_type
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import Built, Sharded
from pytest_ckpt.recording import variables
from pytest_ckpt.recording.training import OptimizerShare, owner_of
from pytest_ckpt.scripts.events import CopyOfWeights, LibraryModel, Weights
from pytest_ckpt.state.state import State, lazily, read_module
from pytest_ckpt.state.tensors import LazyTensor, Ties
from pytest_ckpt.state.wrappers import bare_tensors, held_parameters, sharded_by, unwrap
from pytest_ckpt.workers.rank import Rank

Place = tuple[Optimizer, int, int]
"""An optimizer, a group of its tensors, and an index in that."""

_COPIES_ON_DISK = 12  # Three checkpoints with Adam's state, and the weights of three steps.
_MOST_STORED = 512 << 20  # Bytes of weights for each rank, beyond which only those near a save are kept.


class Trained:
    """Each of several models has a prefix. A loose tensor, such as a soft prompt, goes by its number.

    A new model of the kind of an idle one takes its place and its names, as in the next fold or trial.
    """

    def __init__(self) -> None:
        self.models: list[nn.Module] = []
        self.forerunners: dict[int, int] = {}
        """For the id of each parameter of such a model, that of the one which had its name."""
        self._places: list[Place] = []
        self._held_once = WeakIdKeyDictionary()
        """The parameters that a model has had. An old optimizer may still have those of a replaced layer."""
        self._searched: set[Optimizer] = set()
        self._other_forms: list[nn.Module] = []
        """Those that have only the tensors of a model, as its trace by TorchScript does."""
        self._passed_through: list[nn.Module] = []
        """The models that are not frozen and that no optimizer has, such as that of a perceptual loss."""

    def find(self, optimizer: Optimizer, called: Sequence[nn.Module], made: Iterable[Optimizer]) -> None:
        """The outermost modules around what is trained. The script may never call those themselves.

        Optimizers that were `made` and have yet to step count too, or a restart would begin with less.
        """
        called = [each for each in called if any(tensor.requires_grad for tensor in each.parameters())]
        known = {module for model in (*self.models, *self._other_forms) for module in model.modules()}
        if optimizer in self._searched and known.issuperset(called):
            return
        self._searched.add(optimizer)
        gc.collect()  # A restart may have dropped the model and the optimizer that it first made.
        own = {id(_at(place)) for place in _places_of(optimizer)}
        is_back = not own.isdisjoint(self.forerunners.values())  # So its model was only taking turns.
        self.forerunners = {} if is_back else self.forerunners
        retired = {*self.forerunners.values()}
        places = [place for each in dict.fromkeys([optimizer, *made]) for place in _places_of(each)]
        places = [place for place in places if id(_at(place)) not in retired]
        stepped, in_use = {id(_at(place)) for place in places}, own | {*map(id, called)}
        members = {model: _ids_in(model) for model in _outermost_modules()}
        covered = set[int]().union(*map(_ids_in, self.models))
        idle = [] if is_back else [model for model in self.models if in_use.isdisjoint(_ids_in(model))]
        idle = [model for model in idle if not _is_waiting(model)]
        for seed in map(id, (*map(_at, _places_of(optimizer)), *called, *map(_at, places))):
            if seed not in covered and (holders := [member for member in members if seed in members[member]]):
                self._add(holders[0], idle if stepped & members[holders[0]] else [])
                covered |= members[holders[0]]
        self._find_loose_tensors(places, covered)
        has_masters = not stepped <= covered | {*map(id, self._loose().values())}
        self._passed_through = [m for m in self.models if not has_masters and stepped.isdisjoint(_ids_in(m))]

    def _add(self, model: nn.Module, idle: list[nn.Module]) -> None:
        """In the place of one that is `idle` and alike, if there is any."""
        if any(_tensor_ids(model) <= _tensor_ids(other) for other in self.models):
            self._other_forms.append(model)
            return
        new = dict(model.named_parameters())
        for other in idle:
            old = dict(other.named_parameters())
            if type(unwrap(other)) is type(unwrap(model)) and old.keys() == new.keys():
                self.models[self.models.index(other)] = model
                self.forerunners |= {id(new[key]): id(old[key]) for key in new if new[key] is not old[key]}
                idle.remove(other)
                return
        self.models.append(model)

    def _find_loose_tensors(self, places: Sequence[Place], covered: set[int]) -> None:
        """A master copy is none. It stands in, alone or in a flat buffer, for a parameter of a model."""
        stepped = {id(_at(place)): place for place in places}
        unstepped = {
            parameter.shape
            for model in self.models
            for parameter in model.parameters()
            if parameter.requires_grad and id(parameter) not in stepped
        }
        self._held_once.update(dict.fromkeys(each for model in self.models for each in model.parameters()))
        known = covered | {*map(id, self.tensors().values()), *map(id, self._held_once)}
        for tensor in map(_at, stepped.values()):
            is_master = tensor.shape in unstepped or (bool(unstepped) and tensor.dim() == 1)
            if id(tensor) not in known and tensor.requires_grad and not is_master:
                self._places.append(stepped[id(tensor)])

    def state(self) -> State:
        """This rank's share of all that is trained, as one model."""
        states = {prefix: read_module(model, holders=()) for prefix, model in self._prefixed().items()}
        state = states[""] if "" in states else _as_one(states)
        return replace(state, tensors=state.tensors | lazily(self._loose()))

    def tensors(self) -> dict[str, Tensor]:
        return {
            prefix + name: tensor
            for prefix, model in self._prefixed().items()
            for name, tensor in bare_tensors(model).items()
        } | self._loose()

    def trainable(self) -> frozenset[str]:
        others = tuple(prefix for prefix, model in self._prefixed().items() if model in self._passed_through)
        names = (name for name, tensor in self.tensors().items() if tensor.requires_grad)
        return frozenset(name for name in names if not (name.startswith(others) and owner_of(name) != name))

    def parameters(self) -> frozenset[str]:
        names = (name for name, tensor in self.tensors().items() if isinstance(tensor, nn.Parameter))
        return frozenset([*names, *self._loose()])

    def _prefixed(self) -> dict[str, nn.Module]:
        if len(self.models) == 1:
            return {"": self.models[0]}
        return {
            f"{type(unwrap(model)).__name__}#{number}.": model for number, model in enumerate(self.models, 1)
        }

    def _loose(self) -> dict[str, Tensor]:
        """Go by their places, as a script may put a grown or pruned tensor where the old one was."""
        return {
            f"tensor #{number} outside any module": _at(place)
            for number, place in enumerate(self._places, 1)
            if place in _places_of(place[0])
        }


def _places_of(optimizer: Optimizer) -> list[Place]:
    groups = enumerate(optimizer.param_groups)
    return [(optimizer, number, index) for number, group in groups for index in range(len(group["params"]))]


def _at(place: Place) -> Tensor:
    optimizer, group, index = place
    tensor: Tensor = optimizer.param_groups[group]["params"][index]
    return tensor


def _is_waiting(model: nn.Module) -> bool:
    """Whether a variable still has its optimizer, as while an evaluation tunes a copy of it."""
    optimizers = (each.value for each in variables.places() if issubclass(type(each.value), Optimizer))
    own = _ids_in(model)
    return any(id(_at(place)) in own for each in optimizers for place in _places_of(each))


def _ids_in(model: nn.Module) -> set[int]:
    return {*map(id, model.modules()), *map(id, model.parameters())}


def _tensor_ids(model: nn.Module) -> set[int]:
    return {*map(id, model.parameters()), *map(id, model.buffers())}


def _outermost_modules() -> list[nn.Module]:
    """The sharded ones first, and then the largest."""
    every = [
        each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)
    ]
    inner = {child for each in every for child in each._modules.values()}
    outermost = (each for each in every if each not in inner)
    return sorted(outermost, key=lambda each: (bool(sharded_by(each)), len([*each.modules()])), reverse=True)


def _as_one(states: Mapping[str, State]) -> State:
    def joined(attribute: str) -> dict[str, Any]:
        by_prefix = {prefix: getattr(state, attribute) for prefix, state in states.items()}
        return {
            p + name: each[name] if isinstance(each, dict) else None
            for p, each in by_prefix.items()
            for name in each
        }

    sharding = next((state.sharded_by for state in states.values() if state.sharded_by), None)
    ties = [
        [(prefix + a, prefix + b) for prefix, state in states.items() for a, b in getattr(state.ties, kind)]
        for kind in ("share_memory", "one_parameter")
    ]
    whole = State(joined("tensors"), Ties(*ties), regions=joined("regions"), sharded_by=sharding)
    return replace(whole, transient=frozenset(joined("transient")), unsaved=frozenset(joined("unsaved")))


def outline_of(model: nn.Module) -> State:
    """The model's ties and configs. Its tensors have only their names, since the files are judged apart."""
    state = read_module(model)
    names = dict.fromkeys(state.tensors, LazyTensor("", [], partial(torch.empty, 0), "not read"))
    settings = {name: value for name, value in state.settings.items() if name.startswith("config.")}
    return State(names, state.ties, settings, state.transient, sharded_by=state.sharded_by)


class WeightLog:
    """Stores the live model's values, and emits where they are."""

    def __init__(self, folder: Path, rank: Rank) -> None:
        self._folder, self._rank = folder, rank
        self._first: list[LazyTensor] = []
        self._kept: dict[int, list[State]] = {}
        self._copies: dict[str, State] = {}
        self._bytes = self._bytes_of_copies = 0

    def add(self, step: int, state: State, trained: Trained) -> None:
        if not state.tensors:
            return
        earlier = self._kept.setdefault(step, [])
        # The ranks' shares are put together in the order in which they come, so none may be left out.
        if not state.sharded_by and any(each.digests() == state.digests() for each in earlier):
            return
        if not self._first:
            self._require_room(state)
            self._describe(state, trained)
        known = [*self._first, *(tensor for each in earlier for tensor in each.tensors.values())]
        earlier.append(kept := state.stored(self._file(step), known))
        self._first = self._first or list(kept.tensors.values())
        self._rank.emit(Weights(step, kept, trained.trainable()))
        if step > 2 and step - 2 in self._kept:
            del self._kept[step - 2]
            if self._bytes > _MOST_STORED and not (self._folder / f"saved-{step - 2}").exists():
                self._file(step - 2).unlink()
            else:
                self._bytes += self._file(step - 2).stat().st_size

    def add_copies(
        self,
        step: int,
        copies: Mapping[str, nn.Module | dict[str, Tensor]],
        called: Collection[int],
        in_step: bool,
    ) -> None:
        """Each is stored when it has changed. Past the limit, only those at a save are."""
        for name, copy in copies.items():
            is_module = isinstance(copy, nn.Module)
            state = read_module(copy, holders=()) if isinstance(copy, nn.Module) else State(lazily(copy))
            last = self._copies.get(name, State())
            if state.sharded_by or state.digests() != last.digests():
                if in_step and self._bytes_of_copies > _MOST_STORED and not state.sharded_by:
                    continue
                file = self._folder / f"copies-{os.getpid()}"
                self._copies[name] = state.stored(file, [*self._first, *last.tensors.values()])
                self._bytes_of_copies = file.stat().st_size
            is_called = isinstance(copy, nn.Module) and any(id(module) in called for module in copy.modules())
            self._rank.emit(CopyOfWeights(step, name, self._copies[name], is_module, is_called, in_step))

    def add_library_model(self, step: int, trained: Trained) -> None:
        """A class of the user's own is not loaded, since that would run their code outside the sandbox."""
        modules = (module for model in trained.models for module in model.modules())
        for module in (module for module in modules if isinstance(module, PreTrainedModel)):
            cls = next(base for base in type(module).__mro__ if not base.__module__.startswith("torch."))
            if cls.__module__.startswith("transformers.models.") and not hasattr(module, "peft_config"):
                name = f"{cls.__module__}:{cls.__name__}"
                self._rank.emit(LibraryModel(step, name, module.config.model_type, outline_of(module)))
            return

    def add_optimizer(self, optimizer: Any, state: State, trained: Trained) -> None:
        file = self._folder / f"optimizer-{os.getpid()}"
        self._rank.emit(OptimizerShare.of(optimizer, trained.tensors(), state.regions, file))

    def notice_save(self, step: int) -> None:
        """One rank writes, and every rank has to keep its share."""
        (self._folder / f"saved-{step}").touch()

    def _require_room(self, state: State) -> None:
        """Before the first step, so that a run which cannot fit is refused and does not fill the disk."""
        size = sum(
            tensor.numel * tensor.read().itemsize
            for tensor in {id(t): t for t in state.tensors.values()}.values()
        )
        needed, free = _COPIES_ON_DISK * size, shutil.disk_usage(self._folder).free
        if needed > free:
            raise CannotRun(
                f"this model needs about {needed / 1e9:.1f} GB of scratch, and {free / 1e9:.1f} GB are "
                "free. Point TMPDIR at a larger disk, or pass options that make the model smaller"
            )

    def _file(self, step: int) -> Path:
        return self._folder / f"weights-{os.getpid()}-{step}"

    def _describe(self, state: State, trained: Trained) -> None:
        pieces = {id(each): (name, each) for name, each in state.tensors.items()}.values()
        names = trained.parameters()
        sizes = [
            math.prod(state.regions[name].shape) if name in state.regions else each.numel
            for name, each in pieces
            if name in names
        ]
        dtype = next((each.dtype for name, each in pieces if name in names), None)
        kind = model_type(unwrap(trained.models[0])) if trained.models else "tensors"
        self._rank.emit(Built(kind, sum(sizes), bool(state.ties.one_parameter), dtype))
        held = sum(map(held_parameters, trained.models))
        self._rank.emit(Sharded(state.sharded_by, held, all(map(gathers_on_save, trained.models))))
