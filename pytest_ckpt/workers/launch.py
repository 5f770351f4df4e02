"""Run a task on a group of ranks and see it to its end, whatever that is."""

import os
import select
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from pytest_ckpt.core.events import FileOperation, Launch, Position, Raised, Stalled, is_deadlock
from pytest_ckpt.core.job import Placement
from pytest_ckpt.workers import process, rank_process
from pytest_ckpt.workers.channel import Channel
from pytest_ckpt.workers.holding import SAMPLE, Hold, Resume, Stillness
from pytest_ckpt.workers.rank import STACK_SIGNAL, Control, Rank
from pytest_ckpt.workers.rank_process import RankProcess

OUTPUT_LIMIT = 64 << 20
_TICK = 0.25
_GRACE = 3.0  # How long the other ranks get to fail too, after one has.
_GRACE_FOR_A_FILE = 10.0  # If it lacked a file, which a slower rank may yet be seen to make.

_client: Channel | None = None
_imported: dict[str, None] = {}


class Callers(Protocol):
    """Processes that a rank has started, and that ask the conductor for something."""

    def fileno(self) -> int:
        """Is readable when one of them waits."""

    def answer(self, events: list[Any]) -> bool:
        """Serve one, given the first rank's events so far. True ends the launch."""


def serve(client: Channel) -> None:
    """Tie this conductor to its client: when that hangs up, everything here is killed."""
    global _client
    _client = client


def report_progress(text: str) -> None:
    if _client:
        _client.send(("progress", text, []))


def note_imports(modules: Iterable[str]) -> None:
    _imported.update(dict.fromkeys(modules))


def imported_by_ranks() -> list[str]:
    return list(_imported)


def launch(
    task: Callable[[Rank], Any],
    placement: Placement,
    scratch: Path,
    timeout: float,
    native_stack: bool = False,
    learn: bool = True,
    hold: Hold | None = None,
    callers: Callers | None = None,
) -> Launch:
    """Run `task(rank)` in new processes, and return their events, however they end.

    With `learn`, the server is told which library modules the ranks had to import. With a `hold`, each file
    operation waits until that lets it go. The time that it takes to answer `callers` does not count.
    """
    store = scratch / f"rendezvous-{uuid.uuid4().hex}"
    debug = native_stack and rank_process.is_installed()
    ranks: list[RankProcess] = []
    inherited = [_client.fileno()] if _client else []
    try:
        for index in range(placement.world_size):
            ranks.append(RankProcess(task, index, placement, str(store), debug, inherited, hold))
            inherited = [*inherited, *ranks[-1].descriptors]
        _Supervisor(ranks, timeout, debug, hold, callers).run()
    finally:
        for rank in ranks:
            rank.stop()
        for rank in ranks:
            rank.close()
            note_imports(rank.imported if learn else ())
        store.unlink(missing_ok=True)
    if native_stack and not debug:
        for rank in ranks:
            rank.native_stack = "gdb is not installed, so there is no native stack"
    return Launch([rank.log() for rank in ranks], placement, hold)


class _Supervisor:
    def __init__(
        self,
        ranks: list[RankProcess],
        timeout: float,
        debug: bool,
        hold: Hold | None,
        callers: Callers | None,
    ) -> None:
        self._hold, self._callers, self._is_called = hold, callers, False
        self._stillness = Stillness([rank.pid for rank in ranks])
        self._heard = [0] * len(ranks)
        self._ranks = ranks
        self._timeout = timeout
        self._debug = debug
        self._owners = {descriptor: rank for rank in ranks for descriptor in rank.descriptors}
        self._poll = select.poll()
        for descriptor in [*self._owners, *(other.fileno() for other in (_client, callers) if other)]:
            self._poll.register(descriptor, select.POLLIN)
        self._stuck_at: dict[int, Position] | None = None

    def run(self) -> None:
        """Returns when no rank has more to say, or when some have to be stopped."""
        deadline = time.monotonic() + self._timeout
        next_tick = time.monotonic() + _TICK
        while any(rank.ended_at is None for rank in self._ranks):
            self._listen(min(next_tick - time.monotonic(), SAMPLE if self._hold else _TICK))
            if self._callers and self._is_called:
                self._drain(0, 1)
                called_at, self._is_called = time.monotonic(), False
                if self._callers.answer(self._ranks[0].events):
                    return None
                deadline += time.monotonic() - called_at
            if self._hold:
                self._steer(self._hold)
            if all(rank.at_barrier for rank in self._ranks):
                for rank in self._ranks:
                    rank.at_barrier = False
                    rank.send(Control.RELEASE)
            if any(rank.printed > OUTPUT_LIMIT for rank in self._ranks):
                return self._stall(f"printed more than {OUTPUT_LIMIT >> 20} MB")
            failed_at = [rank.ended_at for rank in self._ranks if rank.has_failed and rank.ended_at]
            if failed_at and all(rank.at_barrier or rank.ended_at for rank in self._ranks):
                break
            if (now := time.monotonic()) < next_tick:
                continue
            next_tick = now + _TICK
            self._notice_deaths()
            if shown := self._ranks[0].progress:
                self._ranks[0].progress = ""
                report_progress(shown)
            is_stuck = not any(rank.paused for rank in self._ranks) and self._is_stuck()
            if failed_at and (is_stuck or now > min(failed_at) + self._grace()):
                break
            if is_stuck:
                return self._stall("the ranks wait for each other", deadlock=True)
            if now > deadline and not failed_at and any(rank.ended_at is None for rank in self._ranks):
                return self._stall(f"no end after {self._timeout:g} s")

    def _steer(self, hold: Hold) -> None:
        for rank in self._ranks:
            for event in rank.events[self._heard[rank.index] :]:
                hold.hear(rank.index, event)
                self._stillness.hear(rank.index, event)
            self._heard[rank.index] = len(rank.events)
        if hold.held and self._stillness.outlasts(hold.patience):
            hold.hear_stillness()
        for rank in self._ranks:
            for paused in [
                each for each in rank.paused if all(each.event is not held for _, held in hold.held)
            ]:
                rank.paused.remove(paused)
                rank.send(Resume(paused.thread))

    def _grace(self) -> float:
        logs = [rank.log() for rank in self._ranks if rank.has_failed]
        lasts = [log.last(FileOperation) for log in logs if log.last(Raised)]
        return _GRACE_FOR_A_FILE if any(each and each.size is None for each in lasts) else _GRACE

    def _listen(self, seconds: float) -> bool:
        ready = self._poll.poll(max(seconds, 0) * 1000)
        if self._callers and (call := (self._callers.fileno(), select.POLLIN)) in ready:
            self._is_called = True
            ready.remove(call)
        for descriptor, _ in ready:
            if descriptor not in self._owners:
                process.kill_group(os.getpid())
            elif not self._owners[descriptor].read(descriptor):
                self._poll.unregister(descriptor)
        return bool(ready)

    def _drain(self, quiet: float, most: float) -> None:
        end = time.monotonic() + most
        while self._listen(quiet) and time.monotonic() < end:
            pass

    def _notice_deaths(self) -> None:
        for rank in self._ranks:
            if rank.ended_at is None and rank.is_gone():
                self._drain(0, 1)
                rank.notice_death()
            elif (
                rank.ended_at is None
                and self._debug
                and (number := rank_process.held_by(rank.decoded("stacks")))
            ):
                rank.native_stack = rank_process.stack(rank.pid)
                rank.stop()
                rank.notice_death(-number)

    def _is_stuck(self) -> bool:
        """Ask each rank where it stands. Two like answers in a row rule out a moment of passage."""
        if len(self._ranks) == 1:
            return False
        positions = {rank.index: rank.position for rank in self._ranks if rank.position}
        done = [rank.index for rank in self._ranks if rank.at_barrier or rank.ended_at]
        if len(positions) < len(self._ranks):
            if self._stuck_at is None:
                self._stuck_at = {}
                self._ask()
            return False
        previous, self._stuck_at = self._stuck_at, positions if is_deadlock(positions, done) else {}
        if self._stuck_at and self._stuck_at == previous:
            return True
        self._ask()
        return False

    def _ask(self) -> None:
        for rank in self._ranks:
            rank.position = None
            rank.send(Control.ASK_POSITION)

    def _stall(self, reason: str, *, deadlock: bool = False) -> None:
        stalled = [rank for rank in self._ranks if rank.ended_at is None and not rank.at_barrier]
        for rank in stalled:
            with suppress(ProcessLookupError):
                rank.signal(STACK_SIGNAL)
        end = time.monotonic() + 5
        while time.monotonic() < end and not all(rank.text["stacks"] or rank.ended_at for rank in stalled):
            self._listen(0.05)
        self._drain(0.05, 0.5)
        for rank in stalled:
            if self._debug and rank.ended_at is None:
                rank.native_stack = rank_process.stack(rank.pid)
            collective = rank.position and rank.position.waits_in
            waits_in = collective.name if collective else None
            rank.events.append(Stalled(reason, waits_in, deadlock, rank.printed > OUTPUT_LIMIT))
