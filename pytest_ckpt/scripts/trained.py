"""What a script trains: the modules around its optimizers' tensors, and the tensors that no module holds."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ckpt.state.state import State, lazily, read_module
from pytest_ckpt.state.tensors import Ties
from pytest_ckpt.state.wrappers import bare_tensors, sharded_by, unwrap

Place = tuple[Optimizer, int, int]
"""An optimizer, a group of its tensors, and an index in that."""


class Trained:
    """Each of several models has a prefix. A loose tensor, such as a soft prompt, goes by its number."""

    def __init__(self) -> None:
        self.models: list[nn.Module] = []
        self._places: list[Place] = []
        self._searched: set[Optimizer] = set()

    def find(self, optimizer: Optimizer, called: Sequence[nn.Module], made: Iterable[Optimizer]) -> None:
        """The outermost modules around what is trained. The script may never call those themselves.

        Optimizers that were `made` and have yet to step count too, or a restart would begin with less.
        """
        called = [each for each in called if any(tensor.requires_grad for tensor in each.parameters())]
        known = {module for model in self.models for module in model.modules()}
        if optimizer in self._searched and known.issuperset(called):
            return
        self._searched.add(optimizer)
        gc.collect()  # A restart may have dropped the model and the optimizer that it first made.
        places = [place for each in dict.fromkeys([optimizer, *made]) for place in _places_of(each)]
        members = {model: _ids_in(model) for model in _outermost_modules()}
        covered = set[int]().union(*map(_ids_in, self.models))
        for seed in map(id, (*map(_at, _places_of(optimizer)), *called, *map(_at, places))):
            if seed not in covered and (holders := [member for member in members if seed in members[member]]):
                self.models.append(holders[0])
                covered |= members[holders[0]]
        self._find_loose_tensors(places, covered)

    def _find_loose_tensors(self, places: Sequence[Place], covered: set[int]) -> None:
        """A master copy is none. It stands in, alone or in a flat buffer, for a parameter of a model."""
        stepped = {id(_at(place)): place for place in places}
        unstepped = {
            parameter.shape
            for model in self.models
            for parameter in model.parameters()
            if parameter.requires_grad and id(parameter) not in stepped
        }
        known = covered | set(map(id, self.tensors().values()))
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
        return frozenset(name for name, tensor in self.tensors().items() if tensor.requires_grad)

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


def owner_of(name: str) -> str:
    """Which of several models a tensor belongs to. A loose tensor is its own."""
    return name.partition(".")[0] if "#" in name else ""


def _places_of(optimizer: Optimizer) -> list[Place]:
    groups = enumerate(optimizer.param_groups)
    return [(optimizer, number, index) for number, group in groups for index in range(len(group["params"]))]


def _at(place: Place) -> Tensor:
    optimizer, group, index = place
    tensor: Tensor = optimizer.param_groups[group]["params"][index]
    return tensor


def _ids_in(model: nn.Module) -> set[int]:
    return {*map(id, model.modules()), *map(id, model.parameters())}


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
