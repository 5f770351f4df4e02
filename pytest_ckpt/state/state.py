"""A model by value: read from a live module or from files, put together from pieces, and compared."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from pytest_ckpt.compat.transformers import unsaved_names
from pytest_ckpt.state.containers import unregistered_parameters
from pytest_ckpt.state.parts import Change, changes
from pytest_ckpt.state.settings import HOLDERS, differing_settings, read_settings
from pytest_ckpt.state.tensors import (
    HOLLOW,
    LazyTensor,
    Pair,
    Ties,
    buffer,
    dense,
    dtype_name,
    find_ties,
    flattened,
    lasting_digest,
    local,
    mismatch,
    transient_names,
)
from pytest_ckpt.state.wrappers import Region, bare_tensors, clean_name, sharded_by, share_of, unwrap


@dataclass(frozen=True)
class State:
    """Each tensor under all of its names, with the ties and the settings.

    `transient` names the non-persistent buffers, `unsaved` what the model declares that it never saves, and
    `unregistered` the trainable parameters that only a plain container leads to. Of a tensor with one of the
    `regions`, this state has one rank's piece. `parts` and `layers` have what `read_parts` and
    `read_layers` give, where those were called.
    """

    tensors: dict[str, LazyTensor] = field(default_factory=dict, repr=False)
    ties: Ties = field(default_factory=Ties)
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    transient: frozenset[str] = frozenset()
    unsaved: frozenset[str] = frozenset()
    unregistered: dict[str, str] = field(default_factory=dict, repr=False)
    regions: dict[str, Region] = field(default_factory=dict, repr=False)
    sharded_by: str | None = None
    subclasses: dict[str, str] = field(default_factory=dict, repr=False)
    """The class of each tensor that stands here as its inner tensors."""
    parts: dict[str, Any] = field(default_factory=dict, repr=False)
    layers: dict[str, Any] = field(default_factory=dict, repr=False)

    def digests(self) -> dict[str, str]:
        return {name: tensor.digest for name, tensor in self.tensors.items()}

    def extra_states(self) -> dict[str, str]:
        """The value of each module's extra state as text, by the name that a state dict gives it."""
        found: dict[str, str] = {}
        for name, value in self.settings.items():
            root, marker, rest = name.partition("_extra_state")
            if marker:
                found[root + marker] = found.get(root + marker, "") + repr((rest, value))
        return found

    def renamed(self, rename: Callable[[str], str]) -> Self:
        def pairs(old: list[Pair]) -> list[Pair]:
            return [(min(new := (rename(a), rename(b))), max(new)) for a, b in old]

        return replace(
            self,
            tensors={rename(name): each for name, each in self.tensors.items()},
            ties=Ties(pairs(self.ties.share_memory), pairs(self.ties.one_parameter)),
            settings={rename(name): value for name, value in self.settings.items()},
            transient=frozenset(map(rename, self.transient)),
        )

    def without(self, names: Collection[str]) -> Self:
        return replace(self, tensors={name: each for name, each in self.tensors.items() if name not in names})

    def stored(self, file: Path, known: Iterable[LazyTensor] = ()) -> Self:
        """A state that outlives its model, and that can be sent to another process."""
        return replace(self, tensors=store(self.tensors, file, known))


def read_module(model: nn.Module, holders: tuple[str, ...] = HOLDERS) -> State:
    """This rank's share of a model in any wrapper. Its tensors are still the live ones."""
    inner, share = unwrap(model), share_of(model)
    named = {name: tensor for name, (tensor, _) in share.items()}
    tensors = flattened(named)
    transient = {clean_name(name) for name in transient_names(inner)}
    return State(
        lazily(tensors),
        find_ties({name: named.get(name, tensor) for name, tensor in tensors.items()}),
        read_settings(inner, holders),
        frozenset(transient & set(tensors)),
        frozenset(map(clean_name, unsaved_names(inner))),
        {name: lasting_digest(each) for name, each in flattened(unregistered_parameters(inner)).items()},
        {name: region for name, (_, region) in share.items() if region},
        sharded_by(model),
        {name: type(local(each)).__name__ for name, each in named.items() if name not in tensors},
    )


def digests_of(model: nn.Module) -> dict[str, str]:
    """Of `read_module`, only what shows whether a tensor has changed."""
    return {name: tensor.digest for name, tensor in lazily(flattened(bare_tensors(model))).items()}


def lazily(tensors: Mapping[str, Tensor]) -> dict[str, LazyTensor]:
    distinct = {id(tensor): LazyTensor.of(local(tensor)) for tensor in tensors.values()}
    return {name: distinct[id(tensor)] for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Blob:
    """Reads the bytes of one tensor back from a file."""

    file: str
    offset: int
    dtype: str
    shape: list[int]

    def __call__(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=getattr(torch, self.dtype))
        with open(self.file, "rb") as opened:
            opened.seek(self.offset)
            opened.readinto(buffer(tensor))
        return tensor


def store(
    tensors: Mapping[str, LazyTensor], file: Path, known: Iterable[LazyTensor] = ()
) -> dict[str, LazyTensor]:
    """Append the values to `file`, except those that one of the `known` tensors has on disk already."""
    readers = {each.digest: each.read for each in known} | {HOLLOW: partial(torch.empty, 0)}
    with open(file, "ab") as opened:
        for tensor in tensors.values():
            if tensor.digest not in readers:
                values = dense(tensor.read())
                readers[tensor.digest] = Blob(str(file), opened.tell(), dtype_name(values), tensor.shape)
                opened.write(buffer(values))
    return {
        name: replace(each, read=readers[each.digest], known_digest=each.digest)
        for name, each in tensors.items()
    }


def assemble(shares: Sequence[State]) -> list[State]:
    """The whole model as each rank has it. Where ranks hold the same piece, its own counts."""

    def whole(name: str, own: State) -> LazyTensor:
        pieces = [(each.tensors[name], each.regions[name]) for each in (*shares, own) if name in each.regions]
        is_hollow = any(piece.digest == HOLLOW for piece, _ in pieces)
        read = partial(_join, pieces)
        return LazyTensor(own.tensors[name].dtype, own.regions[name].shape, read, HOLLOW * is_hollow)

    return [
        replace(own, tensors=own.tensors | {name: whole(name, own) for name in own.regions}, regions={})
        for own in shares
    ]


def _join(pieces: Sequence[tuple[LazyTensor, Region]]) -> Tensor:
    last, region = pieces[-1]
    dtype = getattr(torch, last.dtype)
    whole = torch.zeros([*region.shape, dtype.itemsize], dtype=torch.uint8)  # Not every dtype can be indexed.
    for piece, region in pieces:
        if piece.numel:
            target = whole.view(-1, dtype.itemsize) if len(region.indexes) == 1 else whole
            grid = torch.meshgrid(*map(torch.as_tensor, region.indexes), indexing="ij")
            target[grid] = piece.read().view(-1).view(torch.uint8).view(*grid[0].shape, -1)
    return whole.view(dtype).squeeze(-1)


@dataclass(frozen=True)
class Differences:
    """`tensors` has the finding code of each tensor that differs.

    The names of `ties_split` still share memory, but as two parameters.
    """

    tensors: dict[str, str]
    ties_lost: list[Pair]
    ties_split: list[Pair]
    ties_added: list[Pair]
    settings: list[str]
    parts: list[Change]


def compare(actual: State, expected: State) -> Differences:
    """Hold two states against each other, wherever each was read from. Only digests are read."""
    names = {**expected.tensors, **actual.tensors}
    codes = {name: _code(actual.tensors.get(name), expected.tensors.get(name)) for name in names}
    shared = (actual.tensors.keys() & expected.tensors.keys()) - actual.transient - expected.transient

    def only_in(first: list[Pair], second: list[Pair]) -> list[Pair]:
        return sorted(pair for pair in set(first) - set(second) if shared.issuperset(pair))

    ours, theirs = actual.ties, expected.ties
    split = only_in(theirs.one_parameter, ours.one_parameter)
    if actual.sharded_by or expected.sharded_by:  # Sharding keeps ties, but not overlapping views.
        lost, added = split, only_in(ours.one_parameter, theirs.one_parameter)
    else:
        lost, added = (
            only_in(theirs.share_memory, ours.share_memory),
            only_in(ours.share_memory, theirs.share_memory),
        )
    return Differences(
        {name: code for name, code in codes.items() if code},
        lost,
        [pair for pair in split if pair not in lost],
        added,
        differing_settings(actual.settings, expected.settings),
        list(changes(actual.parts, expected.parts)),
    )


def _code(actual: LazyTensor | None, expected: LazyTensor | None) -> str | None:
    if actual is None or expected is None:
        return mismatch(actual, expected)
    if actual.digest == HOLLOW:
        return "tensor-missing"
    return mismatch(actual, expected) or (None if actual.digest == expected.digest else "bits-changed")
