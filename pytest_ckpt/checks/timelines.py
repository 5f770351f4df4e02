"""A run's steps by their numbers, and where those of two runs differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pytest_ckpt.checks.counterparts import NUMBERED, in_the_terms_of
from pytest_ckpt.core.events import Launch
from pytest_ckpt.recording.held import Held, Stateful, Variable
from pytest_ckpt.recording.training import (
    Step,
)

Differing = dict[str, tuple[Any, Any]]
"""By name, the value in the restart and that in the reference."""


@dataclass(frozen=True, eq=False)
class Timeline:
    """A run's steps, and what it held at each step and save.

    Both are by the step's number, and then by rank.
    """

    steps: Mapping[int, Sequence[Step]]
    held: Mapping[tuple[int, bool], Sequence[Held]] = field(default_factory=dict)

    @classmethod
    def of(cls, launch: Launch) -> Self:
        """Of the steps that every rank took. A rank that did not save holds nothing at that save."""
        by_rank: list[dict[int, Step]] = [{} for _ in launch.ranks]
        for steps, rank in zip(by_rank, launch.ranks, strict=True):
            for step in rank.of(Step):
                first = steps.setdefault(step.number, step)
                steps[step.number] = replace(
                    first, parts=first.parts | step.parts, drawn=first.drawn | step.drawn
                )
        held = [{(event.step, event.at_save): event for event in rank.of(Held)} for rank in launch.ranks]
        return cls(
            {n: [steps[n] for steps in by_rank] for n in by_rank[0] if all(n in steps for steps in by_rank)},
            {key: [each.get(key, Held(key[0])) for each in held] for key in sorted(held[0])},
        )

    def shifted(self, by: int) -> Self:
        """For a restart, whose own count begins anew."""
        held = {(step + by, at_save): each for (step, at_save), each in self.held.items()}
        return type(self)({number + by: step for number, step in self.steps.items()}, held)

    def until(self, end: int | None) -> Self:
        return self if end is None else replace(self, steps={n: s for n, s in self.steps.items() if n < end})

    def since(self, first: int) -> Self:
        return replace(self, steps={n: s for n, s in self.steps.items() if n >= first})

    def varies(self, part: str, name: str) -> bool:
        return (
            len({repr([each.parts.get(part, {}).get(name) for each in s]) for s in self.steps.values()}) > 1
        )

    def states(self, key: str, rank: int = 0) -> dict[int, Stateful | None]:
        """An object as each step is taken."""
        return {
            step: held[rank].objects.get(key) for (step, at_save), held in self.held.items() if not at_save
        }

    def variables(self, step: int, at_save: bool = False) -> dict[str, float | None]:
        """The values that the first rank has."""
        held = self.held.get((step, at_save), [Held(step)])[0]
        return {key: each.value for key, each in held.variables.items()}

    def keeps_up(self, key: str) -> bool:
        """Whether the variable has more than one value."""
        return len({repr(each.value) for each in self.history(key)}) > 1

    def history(self, key: str, rank: int = 0) -> list[Variable]:
        return [held[rank].variables[key] for held in self.held.values() if key in held[rank].variables]


def differing(ours: Sequence[Step], theirs: Sequence[Step], part: str) -> Differing:
    """By the names that `theirs` has."""
    pairs = [(in_the_terms_of(b, a) if part in NUMBERED else a, b) for a, b in zip(ours, theirs, strict=True)]
    return {
        name: pair
        for a, b in reversed(pairs)
        for name, pair in unlike(a.parts.get(part, {}), b.parts.get(part, {})).items()
    }


def unlike(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Differing:
    """A load may add empty state for a parameter that has none, so only the reference's names count."""
    return {name: (ours.get(name), was) for name, was in theirs.items() if not same(ours.get(name), was)}


def same(one: Any, other: Any) -> bool:
    return bool(one == other) or repr(one) == repr(other)  # NaN equals NaN.
