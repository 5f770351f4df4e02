"""What may rightly differ after a load: by another machine or library version, or by a declared upcast."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import buffer, digest, dtype_name


@dataclass(frozen=True)
class Drift:
    """`environment` says how the environment differs, if it does. `library` is set if transformers does."""

    written_with: str = ""
    environment: str = ""
    library: bool = False

    def set_aside(self, actual: State, expected: State) -> tuple[State, State, list[str]]:
        """Both states without what cannot be compared by name here, and notes on that."""
        if not self.environment:
            return actual, expected, []
        computed = actual.transient | expected.transient  # Not stored, and so of a kind with the outputs.
        actual, expected = actual.without(computed), replace(expected.without(computed), unregistered={})
        if not self.library:
            return actual, expected, []
        shared = actual.settings.keys() & expected.settings.keys()  # Versions add, move and drop settings.
        actual, expected = (
            replace(each, settings={name: each.settings[name] for name in shared})
            for each in (actual, expected)
        )
        gone = {name: each for name, each in expected.tensors.items() if name not in actual.tensors}
        new = {name: each for name, each in actual.tensors.items() if name not in expected.tensors}
        # Each value is unique to its tensor, so the bytes tell which tensor was renamed to which.
        kept = {each.digest for each in new.values()} & {each.digest for each in gone.values()}
        rows = [
            _rows(each.read() for each in side.values() if each.digest not in kept) for side in (new, gone)
        ]
        if not (gone and new) or rows[0] != rows[1]:
            return actual, expected, []
        how = "renamed or regrouped" if rows[0] else "renamed"
        note = f"transformers has {how} {listed(list(gone))}; their values came back under new names"
        return actual.without(new), expected.without(gone), [note]


def set_aside_upcasts(
    actual: State, expected: State, declared: Collection[str]
) -> tuple[State, State, list[str]]:
    """A model may declare modules that it loads in float32. Their values must still be exact."""
    exact = [
        name
        for name, tensor in expected.tensors.items()
        if name in declared and name in actual.tensors
        if digest(tensor.read().float()) == actual.tensors[name].digest
    ]
    return (actual.without(exact), expected.without(exact), exact) if exact else (actual, expected, [])


def _rows(tensors: Iterable[Tensor]) -> Counter[tuple[str, bytes]]:
    """The rows of some tensors, which stacking and concatenating leave as they are."""
    rows: Counter[tuple[str, bytes]] = Counter()
    for tensor in tensors:
        if tensor.numel():
            width = (tensor.shape[-1] if tensor.dim() > 1 else 1) * tensor.itemsize
            matrix = np.frombuffer(buffer(tensor), np.uint8).reshape(-1, width)
            rows.update((dtype_name(tensor), row.tobytes()) for row in matrix)
    return rows
