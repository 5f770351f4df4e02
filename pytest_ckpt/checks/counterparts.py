"""Tell which of one run's models and optimizers are which of another's.

A run numbers them as it meets them. A restart may begin with another of those that take turns, and never
meets one that has done its work, such as a first stage or the probe of an evaluation.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from pytest_ckpt.recording.training import (
    MASTERS,
    RESULT,
    SETTINGS,
    Part,
    Parts,
    Step,
    optimizer_of,
    owner_of,
)

_OF_OPTIMIZERS = (Part.OPTIMIZER, MASTERS, SETTINGS, Part.RATE)
NUMBERED = (Part.WEIGHTS, RESULT, *_OF_OPTIMIZERS)
"""The parts of a step whose names have those numbers."""

Groups = dict[str, dict[str, Any]]
"""For each model or optimizer, its values by their names within it."""


@dataclass(frozen=True)
class _Name:
    """Such as `#2 Critic#3.bias.step`. The first optimizer has no number, and neither has a lone model."""

    optimizer: str
    owner: str
    rest: str

    @classmethod
    def of(cls, name: str) -> Self:
        inner = name.removeprefix(optimizer := optimizer_of(name)).lstrip()
        return cls(optimizer, owner := owner_of(inner), inner.removeprefix(owner).lstrip("."))

    def __str__(self) -> str:
        return f"{self.optimizer} {'.'.join(filter(None, (self.owner, self.rest)))}".lstrip()


def in_the_terms_of(theirs: Step, ours: Step) -> Step:
    """Our step with their names. A model that ours lacks, and that rests in theirs, is taken from theirs."""
    if not any(
        "#" in name for step in (ours, theirs) for part in NUMBERED for name in step.parts.get(part, ())
    ):
        return ours
    their_models = _met_in(theirs)
    owners = _pair_models(_met_in(ours), their_models)
    parts = ours.parts | {part: _renamed(ours.parts.get(part, {}), "owner", owners) for part in NUMBERED}
    optimizers = _pair_optimizers(_optimizers_in(parts), _optimizers_in(theirs.parts))
    parts |= {part: _renamed(parts[part], "optimizer", optimizers) for part in _OF_OPTIMIZERS}
    resting = their_models.keys() - owners.values() - trained_in(theirs) if owners else set()
    met_late = models_in(parts[RESULT]).keys() - models_in(parts[Part.WEIGHTS]).keys()
    for part, absent in ((Part.WEIGHTS, resting | met_late), (RESULT, resting)):
        parts[part] |= {name: each for name, each in theirs.parts[part].items() if owner_of(name) in absent}
    trainable = {*_renamed(dict.fromkeys(ours.trainable), "owner", owners)}
    trainable |= {name for name in theirs.trainable if owner_of(name) in resting}
    return replace(ours, parts=parts, trainable=frozenset(trainable))


def models_in(tensors: Mapping[str, Any]) -> Groups:
    groups: Groups = {}
    for name, tensor in tensors.items():
        groups.setdefault((parsed := _Name.of(name)).owner, {})[parsed.rest] = tensor
    return groups


def trained_in(step: Step) -> set[str]:
    """The models whose weights it changes."""
    result = step.parts.get(RESULT, {})
    return {owner_of(name) for name, was in step.parts[Part.WEIGHTS].items() if result.get(name, was) != was}


def are_built_alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return one.keys() == other.keys() and all(each.shape == other[name].shape for name, each in one.items())


def _met_in(step: Step) -> Groups:
    """An optimizer that is made within the step may bring a further one."""
    return models_in(step.parts.get(RESULT, {})) | models_in(step.parts.get(Part.WEIGHTS, {}))


def _optimizers_in(parts: Parts) -> Groups:
    groups: Groups = {
        optimizer_of(name): {} for part in (Part.RATE, SETTINGS) for name in parts.get(part, ())
    }
    for name, value in parts.get(Part.OPTIMIZER, {}).items():
        groups.setdefault(optimizer_of(name), {})[str(replace(_Name.of(name), optimizer=""))] = value
    return groups


def _pair_models(ours: Groups, theirs: Groups) -> dict[str, str]:
    return _paired(
        ours,
        theirs,
        lambda a, b: a == b and ours[a] == theirs[b],
        lambda a, b: ours[a] == theirs[b],
        lambda a, b: a == b and are_built_alike(ours[a], theirs[b]),
        lambda a, b: are_built_alike(ours[a], theirs[b]),
        lambda a, b: a == b,
        lambda a, b: ours[a].keys() == theirs[b].keys() != {""},
        lambda a, b: "" in (a, b) and f"{a}{b}".endswith("#1"),
    )


def _pair_optimizers(ours: Groups, theirs: Groups) -> dict[str, str]:
    """By the weights that they have a state for, and else by their order within the step."""
    return _paired(
        ours,
        theirs,
        lambda a, b: bool(ours[a]) and ours[a].keys() == theirs[b].keys(),
        lambda a, b: a == b or len(ours) == len(theirs),
    )


def _paired(
    ours: Collection[str], theirs: Collection[str], *tests: Callable[[str, str], bool]
) -> dict[str, str]:
    """Each test pairs some of what the earlier ones have left."""
    pairs, left = dict[str, str](), list(theirs)
    for test in tests:
        for name in [name for name in ours if name not in pairs]:
            if (other := next((each for each in left if test(name, each)), None)) is not None:
                pairs[name] = other
                left.remove(other)
    return pairs


def _renamed(values: Mapping[str, Any], field: str, pairs: Mapping[str, str]) -> dict[str, Any]:
    """One that has no counterpart is left out if another gets its name."""
    renamed, taken = {}, {*pairs.values()}
    for name, value in values.items():
        old = getattr(parsed := _Name.of(name), field)
        if field == "owner" and parsed.rest.startswith(("param_groups.", "parameter ")):  # It has no owner.
            renamed[name] = value
        elif old in pairs or old not in taken:
            renamed[str(replace(parsed, **{field: pairs.get(old, old)}))] = value
    return renamed
