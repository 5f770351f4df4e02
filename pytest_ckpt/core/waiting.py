"""What ranks wait for, and when that proves a deadlock."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Collective:
    """The `number`th collective of a process group."""

    name: str
    group: str
    number: int
    members: tuple[int, ...]


@dataclass(frozen=True)
class Position:
    """The collective that a rank's main thread is blocked in, and how many it has issued by group."""

    waits_in: Collective | None
    issued: dict[str, int]


def is_deadlock(positions: Mapping[int, Position], done: Collection[int]) -> bool:
    """Whether each rank that is not done waits for one that has not come, or is in another collective."""

    def is_stuck(mine: Collective | None) -> bool:
        if mine is None:
            return False
        for member in mine.members:
            if member not in positions:
                continue
            theirs = positions[member].waits_in
            if positions[member].issued.get(mine.group, 0) < mine.number:
                return True
            if theirs and (theirs.group, theirs.number) == (mine.group, mine.number) and theirs != mine:
                return True
        return False

    waiting = [position for rank, position in positions.items() if rank not in done]
    return bool(waiting) and all(is_stuck(position.waits_in) for position in waiting)
