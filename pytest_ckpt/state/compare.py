"""How two states differ. This is data; `checks` puts it into words."""

from dataclasses import dataclass

from pytest_ckpt.state.bitwise import mismatch
from pytest_ckpt.state.parts import Change, changes
from pytest_ckpt.state.settings import differing_settings
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor, Pair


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
