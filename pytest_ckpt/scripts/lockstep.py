"""Keep ranks at one step, so that the folders after a step hold nothing of a later one.

DDP and FSDP do that by themselves. Ranks that meet less often, as in local SGD, would drift apart.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from pytest_ckpt.workers import process
from pytest_ckpt.workers.rank import Rank

_GLANCE, _PAUSE = 0.001, 0.05
_MOST_ASLEEP, _MOST_BUSY = 2.0, 30.0


class Lockstep:
    """At each step a rank leaves a link to its pid. A collective of ours could pair with one of the script's.

    A rank may take fewer steps than the others, or need one of them to go on. So one that does not come is
    waited for only once. A launch that holds an operation back is left alone, as it is to show a race.
    """

    def __init__(self, prefix: Path, rank: Rank) -> None:
        self._prefix, self._index = prefix, rank.index
        self._others = set() if rank.hold else {*range(rank.placement.world_size)} - {rank.index}
        self._arrive(0)

    def meet(self, step: int) -> None:
        """Wait until every rank has taken this step."""
        self._arrive(step)
        self._others = {other for other in self._others if self._comes(other, step)}

    def _link(self, index: int, step: int) -> str:
        return f"{self._prefix}-rank{index}-step{step}"

    def _arrive(self, step: int) -> None:
        if self._others:
            with suppress(FileExistsError):  # Several optimizers may take part in one step.
                os.symlink(str(os.getpid()), self._link(self._index, step))

    def _pid_at(self, index: int, step: int) -> int | None:
        with suppress(FileNotFoundError):
            return int(os.readlink(self._link(index, step)))
        return None

    def _comes(self, other: int, step: int) -> bool:
        began = ran = looked = time.monotonic()
        while not self._pid_at(other, step):
            time.sleep(_GLANCE)
            if (now := time.monotonic()) - looked > _PAUSE:
                pid, looked = self._pid_at(other, 0), now
                ran = now if pid and process.is_running(pid) else ran
                if now - ran > _MOST_ASLEEP or now - began > _MOST_BUSY:
                    return False
        return True
