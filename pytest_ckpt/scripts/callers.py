"""The conductor's side of `children.py`: the Python processes that a lone one has started, and that wait.

Those that start at once are played in the same order in every run. They may turn out to be one group's ranks.
"""

import json
import os
import re
import select
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.events import Launch, Raised
from pytest_ckpt.core.script import Command, Starter, TargetKind
from pytest_ckpt.recording.training import Step
from pytest_ckpt.scripts.children import StartOver, prepare_attaching, visibility_in
from pytest_ckpt.scripts.imports import file_of
from pytest_ckpt.scripts.launchers import read_words
from pytest_ckpt.scripts.outside import sitecustomize, slurm
from pytest_ckpt.scripts.shells import PLAYING
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.workers.process import is_running, is_thread_running
from pytest_ckpt.workers.scratch import shortest

Fellows = Callable[[int], Sequence[Command]]
"""Gives that many processes of one script in their order, the one that is played among them, or none."""
Play = Callable[[Command, Fellows], Launch | None]
"""Gives None if the run is over."""

# A server never ends, so it cannot take its turn. Conda needs its own interpreter.
_LEFT_TO_RUN = re.compile(r"(tensorboard|visdom|gpustat|nvitop|http|conda)(\.(main|server))?")
_LOOKS, _PAUSE = 3, 0.01
_AT_ONCE, _BETWEEN_RANKS = 3.0, 10.0  # Seconds from one start to the next.


@dataclass(eq=False)
class _Caller:
    connection: socket.socket
    pid: int
    command: Command

    @property
    def numbers(self) -> list[int]:
        """Among the processes of one script, that of the lowest rank or seed has the lowest."""
        words = [*(value for _, value in sorted(self.command.environ.items())), *self.command.arguments]
        return [int(number) for number in re.findall(r"[0-9]+", " ".join(words))]


class Callers:
    """The Python processes below the lone process of `parent`."""

    def __init__(self, parent: Command, play: Play, folder: Path, listener: socket.socket) -> None:
        self.folder, self._parent, self._play, self._listener = folder, parent, play, listener
        self._queue: list[_Caller] = []
        self._playing: list[_Caller] = []
        self._start_over: StartOver | None = None
        self._connections: list[socket.socket] = []
        """If the run ends here, no caller must go on for lack of an answer."""

    def fileno(self) -> int:
        return self._listener.fileno()

    def answer(self, events: list[Any]) -> bool:
        # What a process starts once it trains is part of its saves, and is watched as such.
        self._accept(is_training=any(isinstance(event, Step) for event in events))
        self._gather(lambda: not self._queue or _is_calm(), _AT_ONCE)
        (self.folder / PLAYING).touch()
        while self._queue and not self._start_over:
            self._playing = self._alike(min(self._queue, key=lambda caller: caller.pid).command)[:1]
            command = self._playing[0].command
            try:
                if (done := self._play(command, partial(self._fellows, command))) is None:
                    return True
                answer = _answer_of(done)
            except BadInput as error:
                answer = _refusal(error)
            for caller in self._playing:
                self._queue.remove(caller)
                _reply(caller.connection, answer)
                answer |= {"stdout": "", "stderr": ""}
        (self.folder / PLAYING).unlink()
        events.extend(filter(None, [self._start_over]))
        return bool(self._start_over)

    def _fellows(self, command: Command, count: int) -> list[Command]:
        if len(self._playing) == 1:
            self._gather(lambda: len(self._alike(command)) >= count, _BETWEEN_RANKS)
            if self._playing[0] in (group := self._alike(command)[:count]) and len(group) == count:
                self._playing = group
        return [caller.command for caller in self._playing if len(self._playing) == count]

    def _alike(self, command: Command) -> list[_Caller]:
        alike = [caller for caller in self._queue if caller.command.target == command.target]
        return sorted(alike, key=lambda caller: (caller.numbers, caller.pid))

    def _gather(self, is_complete: Callable[[], bool], patience: float) -> None:
        end = time.monotonic() + patience
        while True:
            is_last = is_complete() or time.monotonic() > end
            if select.select([self._listener], [], [], 0 if is_last else _PAUSE)[0]:
                end = time.monotonic() + patience if self._accept() else end
            elif is_last:
                return

    def _accept(self, is_training: bool = False) -> bool:
        """Answer the next caller at once, unless it is to be played."""
        self._connections.append(connection := self._listener.accept()[0])
        request = json.loads(connection.makefile("rb").readline() or "null")
        try:
            if not request or is_training:
                _reply(connection, None)
            elif line := request.get("own_ranks_at"):
                self._start_over = StartOver(replace(self._parent, own_ranks_at=line, sees_every_gpu=True))
            elif command := self._command(request):
                self._queue.append(_Caller(connection, request["pid"], command))
                return True
            else:
                _reply(connection, None)
        except BadInput as error:
            _reply(connection, _refusal(error))
        return False

    def _command(self, request: dict[str, Any]) -> Command | None:
        """What to play for a process, or None if it is better left to run as it is."""
        parent, environ = self._parent, visibility_in(self._parent) | request["environ"]
        tasks = environ.pop(slurm.TASKS, None)
        environ.pop(sitecustomize.FOLDER, None)
        for name in environ.keys() & {"PATH", "PYTHONPATH"}:
            entries = environ[name].split(os.pathsep)
            environ[name] = os.pathsep.join(path for path in entries if not path.startswith(str(self.folder)))
        if given := request.get("command"):
            command = Command(
                **given | {"kind": TargetKind(given["kind"]), "starter": Starter(given["starter"])}
            )
        elif request["words"][1:2] in ([], ["-"]):  # It reads its code from its input.
            return None
        else:
            with chdir(request["folder"]), mock.patch.dict(os.environ, environ):
                command = read_words(request["words"], parent.most_ranks)
            command = replace(command, input=request["input"])
            is_a_helper = parent.kind is not TargetKind.PROGRAM and _is_a_helper(command, parent)
            if is_a_helper or _LEFT_TO_RUN.fullmatch(Path(command.target).name):
                return None
        if tasks:
            count, nodes = map(int, tasks.split())
            if command.ranks is None and command.kind is not TargetKind.CODE:
                ranks = min(count, parent.most_ranks)
                command = replace(command, ranks=ranks, asked=count, nodes=nodes, starter=Starter.SRUN)
        return replace(
            command,
            project=parent.project,
            folder=request["folder"],
            environ={**environ, **command.environ},
            most_ranks=parent.most_ranks,
            gpus=parent.gpus,
        )


def _is_a_helper(command: Command, parent: Command) -> bool:
    """Whether its parent may talk to it. The output of a process that is played comes only at its end.

    A library's file is the program itself if it is handed the parent's arguments, as by `trl sft`.
    """
    if command.ranks:
        return False
    is_handed_on = any(len(word) > 2 and word in parent.arguments for word in command.arguments)
    is_a_service = is_library_file(str(file_of(command))) and not is_handed_on
    return bool(command.input) or command.kind is TargetKind.CODE or is_a_service


@contextmanager
def listening(parent: Command, play: Play, scratch: Path) -> Iterator[Callers]:
    folder = Path(tempfile.mkdtemp(dir=shortest(scratch)))
    prepare_attaching(folder)
    try:
        with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as listener:
            yield Callers(parent, play, folder, listener)
    finally:
        shutil.rmtree(folder)


def _is_calm() -> bool:
    """If so, each process that was started so far has called. One may sleep on our guard's thread."""
    for _ in range(_LOOKS):
        time.sleep(_PAUSE)
        threads = {thread.id for thread in psutil.Process().threads()} - {threading.get_native_id()}
        children = [child.pid for child in psutil.Process().children()]
        if any(map(is_thread_running, threads)) or any(map(is_running, children)):
            return False
    return True


def _answer_of(done: Launch) -> dict[str, object]:
    output = {name: "".join(rank.text.get(name, "") for rank in done.ranks) for name in ("stdout", "stderr")}
    errors = done.events(Raised)
    exits = [int(error.text) for error in errors if error.kind == "SystemExit" and error.text.isdigit()]
    output["stderr"] += "" if exits else "".join(error.trace for error in errors[:1])
    return {"status": next(iter(exits), int(not done.ok)), **output}


def _refusal(error: BadInput) -> dict[str, object]:
    return {"status": 2, "stdout": "", "stderr": f"{error}\n"}


def _reply(connection: socket.socket, answer: dict[str, object] | None) -> None:
    with connection, suppress(ConnectionError):
        connection.sendall(json.dumps(answer).encode() + b"\n")
