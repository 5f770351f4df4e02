"""Start a script's command once, and see it to the end of its training.

A launcher is played: its ranks are forked from the warm server. A lone process is forked too, and may turn
out to start others, as a shell file does. Each of those asks the conductor to play it, and waits (see
`children.py`). The first processes that take an optimizer step are the run, and the command ends with them.
"""

import itertools
import json
import os
import pickle
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from pytest_ckpt.core.errors import BadInput, CannotRun
from pytest_ckpt.core.events import Launch, Note, Raised, RankLog, Returned, Skipped, Stalled
from pytest_ckpt.core.job import Placement, Settings, place
from pytest_ckpt.core.result import CardRow
from pytest_ckpt.core.script import Command, Starter, TargetKind, fill_in
from pytest_ckpt.recording.training import Step
from pytest_ckpt.scripts.children import StartOver, prepare_attaching
from pytest_ckpt.scripts.guard import supervising
from pytest_ckpt.scripts.imports import code_of, file_of, import_ahead, import_learnt, imported_by
from pytest_ckpt.scripts.launchers import read_words
from pytest_ckpt.scripts.outside import sitecustomize, slurm
from pytest_ckpt.scripts.run import run_script
from pytest_ckpt.scripts.spec import Purpose, RunSpec
from pytest_ckpt.workers.holding import Hold
from pytest_ckpt.workers.launch import imported_by_ranks, launch, report_progress
from pytest_ckpt.workers.other_seed import launch_there
from pytest_ckpt.workers.pickling import claim, is_library_file
from pytest_ckpt.workers.process import leaving_no_process
from pytest_ckpt.workers.scratch import shortest

_MOST_PLAYS = 40
_DECIDED_LATE = ("ranks", "asked", "nodes", "starter", "sees_every_gpu", "own_ranks_at")
_READS_ARGUMENTS = re.compile(rb"^(?![^\n]*\bawk\b)[^#\n]*\$\{?[@*]", re.MULTILINE)


def start_command(spec: RunSpec, placement: Placement, settings: Settings, hold: Hold | None) -> Launch:
    """Run the command, and return the launch of the processes that train, or else of those that failed.

    If `placement` has a backend, it says how many ranks any launcher starts. The launch has the placement
    that it really had. A run with another hash seed is forked from the second server.
    """
    report_progress(f"starting the {spec.role.name.lower()} run")
    call = partial(_start, spec, placement, settings, hold)
    if spec.other_hash_seed:
        return launch_there(call, ahead=partial(_import_all, spec.command, imported_by_ranks()))
    import_learnt(imported_by_ranks(), spec.command)
    return call()


def _import_all(command: Command, learnt: list[str]) -> None:
    import_ahead(imported_by(command))
    import_learnt(learnt, command)


@dataclass
class _Learnt:
    """What a test's runs have shown of its command, so that later ones need not find it out again."""

    start_overs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By target, the changes to its command."""
    trains_at: int | None = None
    """The number of the play that trains."""
    entry: str = ""
    """The target of the outermost Python process on the way there."""
    makes_out: bool | None = None
    """Whether the command insists on making `{out}` itself."""


def _start(spec: RunSpec, placement: Placement, settings: Settings, hold: Hold | None) -> Launch:
    file, out = spec.sandbox.records / "command.pickle", spec.sandbox.out
    learnt = pickle.loads(file.read_bytes()) if file.exists() else _Learnt()
    given = spec.command
    command = replace(
        given,
        arguments=[fill_in(word, {"out": out}) for word in given.arguments],
        environ={name: fill_in(value, {"out": out}) for name, value in given.environ.items()},
    )

    def run(makes_out: bool) -> Launch:
        if makes_out and spec.role is not Purpose.RESTART:
            with suppress(OSError):
                out.rmdir()
        with supervising(spec.sandbox, settings.unconfined) as stopped, leaving_no_process():
            done = _Run(spec, placement, settings, hold, learnt).play_all(command)
        done.ranks[0].events.extend(stopped)
        return done

    may_make_out = learnt.makes_out is None and command != given and placement.nodes == 1
    before = spec.snapshots.take() if may_make_out else {}
    done = run(bool(learnt.makes_out))
    if may_make_out and _may_object_to_out(done):
        spec.snapshots.restore(before)
        if (again := run(makes_out=True)).events(Step):
            done, learnt.makes_out = again, True
    learnt.makes_out = bool(learnt.makes_out)
    file.write_bytes(pickle.dumps(learnt))
    return done


def _may_object_to_out(done: Launch) -> bool:
    lacks = ("ModuleNotFoundError", "ImportError", "FileNotFoundError", "PermissionError", "NoProgram")
    return not done.events(Step) and any(error.kind not in lacks for error in done.events(Raised))


@dataclass
class _Run:
    """One run of a command, with each process or group of ranks that is played for it."""

    spec: RunSpec
    placement: Placement
    settings: Settings
    hold: Hold | None
    learnt: _Learnt
    plays: int = 0
    result: Launch | None = None
    """The launch with which the run is over."""
    failures: dict[tuple[str, Starter], Launch] = field(default_factory=dict)
    last: Launch | None = None
    """The last launch that ended well and started no other."""

    def play_all(self, command: Command) -> Launch:
        if command.kind is not TargetKind.PROGRAM or _hands_on_arguments(command):
            command = replace(command, arguments=[*command.arguments, *self.spec.resume])
            self.spec = replace(self.spec, resume=())
        outer = self.play(command, entry="")
        done = self.result or next(iter(self.failures.values()), None) or self.last or outer
        if self.placement.nodes > done.placement.nodes:
            done.ranks[0].events.append(Note("the command starts a single process, so it ran on one node"))
        if done is self.result and done is not outer and done.ok and done.events(Returned):
            done.ranks[0].events.append(CardRow("not tried", "", "what the command does after its training"))
        return done

    def play(self, command: Command, entry: str) -> Launch:
        """`entry` is the target of the outermost Python process above this one, if there is any."""
        self.plays += 1
        number = self.plays
        if not entry and command.kind is not TargetKind.PROGRAM:
            entry = command.target
            if entry == self.learnt.entry:
                command = replace(command, arguments=[*command.arguments, *self.spec.resume])
        if command.ranks is None:
            command = replace(command, **self.learnt.start_overs.get(command.target, {}))
        before = None if command.ranks or self.learnt.trains_at else self.spec.snapshots.take()
        done = self._launch(command, entry, self.hold if number == self.learnt.trains_at else None)
        wanted = [event.command for event in done.events(StartOver)]
        if not (wanted or self.plays > number or self.learnt.trains_at) and _may_want_gpus(command, done):
            wanted = [replace(command, sees_every_gpu=True)]
        if wanted:
            changes = {name: new for name, new in vars(wanted[0]).items() if name in _DECIDED_LATE}
            self.learnt.start_overs[command.target] = changes
            if before is not None:
                self.spec.snapshots.restore(before)
            done = self._launch(replace(command, **changes), entry, None)
        if not self.hold:
            self._keep_output(command, done)
        if self.result:
            return done
        name = command.target, command.starter
        if done.events(Step):
            self.result = done
            if self.spec.role is Purpose.REFERENCE and not self.hold:
                self.learnt.trains_at, self.learnt.entry = number, entry
        elif done.events(Stalled) or done.skipped or (done.failed and name in self.failures):
            self.result = done
        elif done.failed and command.kind is not TargetKind.CODE:
            # The cause is the innermost failure, or the latest where a command has gone on after one.
            inner = self.failures if self.plays > number else {}
            self.failures = {**inner, name: done}
        elif self.plays == number and command.kind is not TargetKind.CODE:
            self.last = done
        return done

    def _keep_output(self, command: Command, done: Launch) -> None:
        with open(self.spec.command.log or os.devnull, "a", encoding="utf-8") as log:
            for rank, stream in itertools.product(done.ranks, ("stdout", "stderr")):
                if text := rank.text.get(stream):
                    title = (
                        f"{self.spec.role.name.lower()}: {command.target:.80}, rank {rank.index}, {stream}"
                    )
                    print(f"==== {title}", text, sep="\n", file=log)

    def _launch(self, command: Command, entry: str, hold: Hold | None) -> Launch:
        for path in code_of(command):
            claim(path)
        try:
            placement = self._place(command)
        except CannotRun as reason:
            return Launch([RankLog(0, [Skipped(str(reason))])])
        spec, limits = (
            replace(self.spec, command=command),
            (self.settings.timeout, self.settings.native_stack),
        )
        for stale in spec.sandbox.temporary.glob(f"{spec.sandbox.meetings.name}-*"):
            stale.unlink()
        if placement.backend:
            return launch(partial(run_script, spec, None), placement, spec.sandbox.folder, *limits, hold=hold)
        with _listening(spec.sandbox.folder) as (folder, listener):
            task, callers = (
                partial(run_script, spec, folder),
                _Callers(self, command, entry, folder, listener),
            )
            return launch(task, placement, spec.sandbox.folder, *limits, hold=hold, callers=callers)

    def _place(self, command: Command) -> Placement:
        device, given = self.settings.device, self.placement
        if command.ranks is None:
            return place(device, command.gpus, 1, distributed=False)
        # The function that `mp.spawn` calls has its own count of the ranks, so there can be no other.
        is_fixed = command.starter is Starter.SPAWN
        ranks = given.world_size if given.backend and not is_fixed else command.ranks
        nodes = given.nodes if ranks % given.nodes == 0 else 1
        device = given.device if given.backend and not is_fixed else device
        return replace(place(device, command.gpus, ranks, distributed=True), nodes=nodes)


def _may_want_gpus(command: Command, done: Launch) -> bool:
    """Whether a script that could spawn ranks has given up, as it may have for seeing only one GPU."""
    if command.ranks or command.sees_every_gpu or done.events(Step) or not file_of(command).is_file():
        return False
    return not done.events(Stalled) and b"spawn(" in file_of(command).read_bytes()


def _hands_on_arguments(command: Command) -> bool:
    """Whether a shell file has `"$@"`. If not, a restart's arguments go straight to the script."""
    for word in (command.target, *command.arguments):
        with suppress(OSError, ValueError), open(command.project / word, "rb") as file:
            text = file.read(1 << 20)
            if not word.endswith(".py") and b"\0" not in text and _READS_ARGUMENTS.search(text):
                return True
    return False


@contextmanager
def _listening(scratch: Path) -> Iterator[tuple[Path, socket.socket]]:
    folder = Path(tempfile.mkdtemp(dir=shortest(scratch)))
    prepare_attaching(folder)
    try:
        with socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as listener:
            yield folder, listener
    finally:
        shutil.rmtree(folder)


@dataclass(frozen=True)
class _Callers:
    """The Python processes below the lone process of `parent`."""

    run: _Run
    parent: Command
    entry: str
    folder: Path
    listener: socket.socket
    waiting: list[socket.socket] = field(default_factory=list)

    def fileno(self) -> int:
        return self.listener.fileno()

    def answer(self, events: list[Any]) -> bool:
        caller = self.listener.accept()[0]
        self.waiting.append(caller)  # If the run ends here, it must not go on for lack of an answer.
        answer: dict[str, object] | None = None
        try:
            request = json.loads(caller.makefile("rb").readline() or "null")
            # What a process starts once it trains is part of its saves, and is watched as such.
            if request and not any(isinstance(event, Step) for event in events):
                if line := request.get("own_ranks_at"):
                    events += [StartOver(replace(self.parent, own_ranks_at=line, sees_every_gpu=True))]
                    return True
                answer = self._play(request)
        except BadInput as error:
            answer = {"status": 2, "stdout": "", "stderr": f"{error}\n"}
        if self.run.result:
            return True
        with self.waiting.pop(), suppress(ConnectionError):
            caller.sendall(json.dumps(answer).encode() + b"\n")
        return False

    def _play(self, request: dict[str, Any]) -> dict[str, object] | None:
        if self.run.plays >= _MOST_PLAYS:
            raise BadInput(f"pytest-ckpt has played {_MOST_PLAYS} Python processes, and none of them trained")
        if (command := self._command(request)) is None:
            return None
        done = self.run.play(command, self.entry)
        output = {
            name: "".join(rank.text.get(name, "") for rank in done.ranks) for name in ("stdout", "stderr")
        }
        errors = done.events(Raised)
        exits = [int(error.text) for error in errors if error.kind == "SystemExit" and error.text.isdigit()]
        output["stderr"] += "" if exits else "".join(error.trace for error in errors[:1])
        return {"status": next(iter(exits), int(not done.ok)), **output}

    def _command(self, request: dict[str, Any]) -> Command | None:
        """What to play for a process, or None if it is better left to run as it is."""
        parent, environ = self.parent, request["environ"]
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
            if parent.kind is not TargetKind.PROGRAM and _is_a_helper(command, parent):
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
