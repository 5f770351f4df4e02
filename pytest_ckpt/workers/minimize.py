"""Find the fewest changes that bring on a failure."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Literal

Verdict = Literal["same failure", "works", "other failure"]
_MOST_BOUND = 6  # Changes that are valid only together are searched in every subset, up to this many.


def fewest(changes: Sequence[str], run: Callable[[frozenset[str]], Verdict]) -> list[str]:
    """A smallest subset of `changes` for which `run` gives the same failure as for all of them."""
    verdict = cache(run)
    best = _reduce(list(changes), verdict)
    # A smaller, independent cause lacks one of these changes, so it survives that change's removal.
    for change in best if len(best) > 1 else ():
        rest = [each for each in changes if each != change]
        if verdict(frozenset(rest)) == "same failure":
            best = min(best, _reduce(rest, verdict), key=len)
    return best


def _reduce(kept: list[str], verdict: Callable[[frozenset[str]], Verdict]) -> list[str]:
    def without(dropped: Sequence[str]) -> Verdict:
        rest = frozenset(kept) - set(dropped)
        return verdict(rest) if rest else "works"

    size = len(kept)
    while True:
        size = (size + 1) // 2
        before = kept
        for start in range(0, len(before), size):
            if without(chunk := before[start : start + size]) == "same failure":
                kept = [each for each in kept if each not in chunk]
        if size > 1 or kept != before:
            continue
        # No single change can go. Those whose removal makes the mixture invalid may go together.
        bound = [each for each in kept if without([each]) == "other failure"]
        largest = len(bound) if len(bound) <= _MOST_BOUND else 2
        groups = (group for count in range(2, largest + 1) for group in itertools.combinations(bound, count))
        group = next((group for group in groups if without(group) == "same failure"), None)
        if group is None:
            return kept
        kept = [each for each in kept if each not in group]
