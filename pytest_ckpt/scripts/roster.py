"""Give a later run's models and optimizers the numbers that they had in the reference.

A run numbers them as they first step, and a restart may begin with another of those that take turns.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_ckpt.state.wrappers import unwrap


@dataclass(frozen=True, order=True)
class Numbered:
    """A model or an optimizer of this `build` has got the `number`."""

    build: str
    number: int


class Roster:
    """Emits each number that it gives. What the reference did not have keeps the order in which it is met."""

    def __init__(self, of_reference: Iterable[Numbered], emit: Callable[[Numbered], None]) -> None:
        self._known, self._emit = sorted(of_reference), emit
        self._names: dict[int, tuple[str, str]] = {}
        """By the id of each parameter, the build of its model and its name there."""

    def in_order(self, models: Sequence[nn.Module], stepped: Sequence[Tensor]) -> list[nn.Module]:
        """`stepped` has the tensors of all optimizers, those of the oldest first."""
        builds, numbers = _builds_of(models, stepped), dict[nn.Module, int]()
        for model in models:
            if (number := self._free(builds[model], numbers.values())) is not None:
                numbers[model] = number
        ordered = sorted(models, key=numbers.__getitem__) if len(numbers) == len(models) else list(models)
        for number, model in enumerate(ordered):
            self._emit(Numbered(builds[model], number))
            self._names |= {id(each): (builds[model], name) for name, each in model.named_parameters()}
        return ordered

    def number_of(self, optimizer: Optimizer, taken: Collection[int], inherited: int | None) -> int:
        """One that takes over another's weights has `inherited` its number."""
        weights = (each for group in optimizer.param_groups for each in group["params"])
        build = _digest([self._names.get(id(each)) for each in weights])
        choices = inherited, self._free(build, taken), min({*range(len(taken) + 1)} - {*taken})
        self._emit(Numbered(build, number := next(each for each in choices if each is not None)))
        return number

    def _free(self, build: str, taken: Collection[int]) -> int | None:
        numbers = (each.number for each in self._known if each.build == build)
        return next((number for number in numbers if number not in taken), None)


def _builds_of(models: Sequence[nn.Module], stepped: Sequence[Tensor]) -> dict[nn.Module, str]:
    """Twins are told apart by the age of their optimizers."""
    places = {id(tensor): place for place, tensor in enumerate(stepped)}

    def age(model: nn.Module) -> int:
        return min((places.get(id(each), len(stepped)) for each in model.parameters()), default=0)

    builds, twins = {}, Counter[str]()
    for model in sorted(models, key=age):
        shapes = [nn.parameter.is_lazy(each) or each.shape for each in model.parameters()]
        twins[kind := _digest([type(unwrap(model)).__name__, shapes])] += 1
        builds[model] = f"{kind} {twins[kind]}"
    return builds


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
