"""What may rightly differ when a checkpoint is loaded on another machine or library version."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from pytest_ckpt.checks.compare import Expected
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.state.tensors import buffer, digest, dtype_name


@dataclass(frozen=True)
class Drift:
    """`environment` says how the environment differs, if it does. `library` is set if transformers does."""

    environment: str = ""
    library: bool = False

    def set_aside(
        self,
        actual: dict[str, Tensor],
        expected: dict[str, Expected],
        transient: Collection[str],
        note: Callable[[str], None],
    ) -> None:
        """Take out of both what cannot be compared by name here."""
        if not self.environment:
            return
        for name in transient:  # Computed, not stored, and so of a kind with the outputs.
            actual.pop(name, None)
            expected.pop(name, None)
        gone = [name for name in expected if name not in actual]
        new = [name for name in actual if name not in expected]
        if not (self.library and gone and new):
            return
        # Each value is unique to its tensor, so the bytes tell which tensor was renamed to which.
        kept = {digest(actual[name]) for name in new} & {expected[name].digest for name in gone}
        regrouped = _rows(actual[name] for name in new if digest(actual[name]) not in kept)
        if regrouped == _rows(expected[name].value() for name in gone if expected[name].digest not in kept):
            how = "renamed or regrouped" if regrouped else "renamed"
            note(f"transformers has {how} {listed(gone)}; their values came back under new names")
            for name in gone:
                del expected[name]
            for name in new:
                del actual[name]

    def comparable(
        self, actual: dict[str, Any], expected: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Versions add, move and drop settings, so only those that both have are compared."""
        if not self.library:
            return actual, expected
        shared = [name for name in expected if name in actual]
        return {name: actual[name] for name in shared}, {name: expected[name] for name in shared}


def _rows(tensors: Iterable[Tensor]) -> Counter[tuple[str, bytes]]:
    """The rows of some tensors, which stacking and concatenating leave as they are."""
    rows: Counter[tuple[str, bytes]] = Counter()
    for tensor in tensors:
        if tensor.numel():
            width = (tensor.shape[-1] if tensor.dim() > 1 else 1) * tensor.itemsize
            matrix = np.frombuffer(buffer(tensor), np.uint8).reshape(-1, width)
            rows.update((dtype_name(tensor), row.tobytes()) for row in matrix)
    return rows
