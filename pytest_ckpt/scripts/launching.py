"""Start a script's command once, and see it to the end of its training.

A launcher is played: its ranks are forked from the warm server. A lone process is forked too, and may turn
out to start others, as a shell file does. Each of those asks the conductor to play it, and waits (see
`callers.py`). The first processes that take an optimizer step are the run, and the command ends with them.
"""

import itertools
import os
import pickle
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pytest_ckpt.core.errors import BadInput, CannotRun
from pytest_ckpt.core.events import Launch, Note, Raised, RankLog, Returned, Skipped, Stalled
from pytest_ckpt.core.job import Placement, Settings, place
from pytest_ckpt.core.result import CardRow
from pytest_ckpt.core.script import Command, Resume, Starter, TargetKind, fill_in
from pytest_ckpt.recording.training import Step
from pytest_ckpt.scripts.callers import Fellows, listening
from pytest_ckpt.scripts.children import StartOver
from pytest_ckpt.scripts.events import NoPython, OwnRanks
from pytest_ckpt.scripts.guard import supervising
from pytest_ckpt.scripts.imports import code_of, file_of, import_ahead, import_learnt, imported_by
from pytest_ckpt.scripts.run import run_script
from pytest_ckpt.scripts.spec import Purpose, RunSpec
from pytest_ckpt.workers.holding import Hold
from pytest_ckpt.workers.launch import imported_by_ranks, launch, report_progress
from pytest_ckpt.workers.other_seed import launch_there
from pytest_ckpt.workers.pickling import claim
from pytest_ckpt.workers.process import leaving_no_process

_MOST_PLAYS, _MOST_START_OVERS = 40, 3
_GPUS_OF_A_NODE = 8
_COUNTS_GPUS = re.compile(r"device_count|n(um)?_?(gpu|device)|\bgpus\b", re.IGNORECASE)
_DECIDED_LATE = ("ranks", "asked", "nodes", "starter", "sees_every_gpu", "most_ranks", "own_ranks_at")
# A shell's function has arguments of its own. It ends on its first line, or at a brace as far indented.
_FUNCTION = re.compile(
    rb"^([ \t]*)(function +[\w:-]+|[\w:-]+ *\(\))[ ()]*\s*\{([^\n]*;[ \t]*\}|.*?^\1\})",
    re.MULTILINE | re.DOTALL,
)
_LAUNCHES = re.compile(
    rb"^[^#\n]*(torchrun|accelerate launch|deepspeed |distributed\.(launch|run))", re.MULTILINE
)
_READS_ARGUMENTS = re.compile(rb"^(?![^\n]*\bawk\b)([^#\n]|(?<=\S)#)*\$\{?[@*]", re.MULTILINE)


def start_command(spec: RunSpec, placement: Placement, settings: Settings, hold: Hold | None) -> Launch:
    """Run the command, and return the launch of the processes that train, or else of those that failed.

    If `placement` has a backend, it says how many ranks any launcher starts. The launch has the placement
    that it really had. A run with another hash seed is forked from the second server.
    """
    report_progress(f"starting {spec.description}")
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
    if done.events(OwnRanks):
        return False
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
        resume, replaced = self.spec.resume, self.spec.resume.replaced
        if command.kind is not TargetKind.PROGRAM or replaced is not None or _hands_on_arguments(command):
            kept = command.arguments[: len(command.arguments) - (replaced or 0)]
            environ = {**command.environ, **resume.environ}
            command = replace(command, arguments=[*kept, *resume.words], environ=environ)
            self.spec = replace(self.spec, resume=Resume())
        outer = self.play(command, entry="")
        done = self.result or next(iter(self.failures.values()), None) or self.last or outer
        if done is outer and command.kind is TargetKind.PROGRAM:
            done.ranks[0].events.append(NoPython())
        if self.placement.nodes > done.placement.nodes:
            done.ranks[0].events.append(Note("the command starts a single process, so it ran on one node"))
        if done is self.result and done is not outer and done.ok and done.events(Returned):
            done.ranks[0].events.append(CardRow("not tried", "", "what the command does after its training"))
        return done

    def play(self, command: Command, entry: str, fellows: Fellows = lambda _: ()) -> Launch:
        """`entry` is the target of the outermost Python process above this one, if there is any."""
        self.plays += 1
        number, added = self.plays, list[str]()
        if not entry and command.kind is not TargetKind.PROGRAM:
            entry = command.target
            added += self.spec.resume.words if entry == self.learnt.entry else ()
        given = replace(command, arguments=[*command.arguments, *added])
        command = _as_learnt(given, self.learnt, fellows, added)
        before = None if command.ranks or self.learnt.trains_at else self.spec.snapshots.take()
        is_judged = number == self.learnt.trains_at if self.learnt.trains_at else command.ranks
        done = self._launch(command, entry, self.hold if is_judged else None)
        for _ in range(_MOST_START_OVERS):
            is_untried = self.plays == number and not self.learnt.trains_at
            if not (wanted := _in_another_way(command, done, fellows, is_untried)):
                break
            changes = {name: new for name, new in vars(wanted).items() if name in _DECIDED_LATE}
            self.learnt.start_overs[command.target] = changes
            if before is not None:
                self.spec.snapshots.restore(before)
            command = _as_learnt(given, self.learnt, fellows, added)
            done = self._launch(command, entry, None)
        if not self.hold:
            self._keep_output(command, done)
        if self.result:
            return done
        name = given.target, given.starter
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

    def _play_for_a_caller(self, entry: str, command: Command, fellows: Fellows) -> Launch | None:
        if self.plays >= _MOST_PLAYS:
            raise BadInput(f"pytest-ckpt has played {_MOST_PLAYS} Python processes, and none of them trained")
        done = self.play(command, entry, fellows)
        return None if self.result else done

    def _keep_output(self, command: Command, done: Launch) -> None:
        with open(self.spec.command.log or os.devnull, "a", encoding="utf-8") as log:
            if self.spec.role is Purpose.RESTART:
                print("==== restart:", shlex.join([command.target, *command.arguments]), file=log)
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
        with listening(command, partial(self._play_for_a_caller, entry), spec.sandbox.folder) as callers:
            task = partial(run_script, spec, callers.folder)
            return launch(task, placement, spec.sandbox.folder, *limits, hold=hold, callers=callers)

    def _place(self, command: Command) -> Placement:
        device, given = self.settings.device, self.placement
        if command.ranks is None:
            return place(device, command.gpus, 1, distributed=False)
        is_fixed = command.starter.is_the_script  # It has its own count of the ranks.
        ranks = given.world_size if given.backend and not is_fixed else command.ranks
        nodes = given.nodes if ranks % given.nodes == 0 else 1
        device = given.device if given.backend and not is_fixed else device
        return replace(place(device, command.gpus, ranks, distributed=True), nodes=nodes)


def _as_learnt(command: Command, learnt: _Learnt, fellows: Fellows, added: Sequence[str]) -> Command:
    """What a lone process has turned out to be. `added` are the arguments that each of its fellows gets."""
    known = command if command.ranks else replace(command, **learnt.start_overs.get(command.target, {}))
    if known.starter is not Starter.LOOP:
        return known
    group = [replace(each, arguments=[*each.arguments, *added]) for each in fellows(known.ranks or 1)]
    return replace(known, each=group) if group else command


def _in_another_way(command: Command, done: Launch, fellows: Fellows, is_untried: bool) -> Command | None:
    """How a lone process has to be started over, if it has. One that `is_untried` may lack GPUs."""
    if wanted := done.events(StartOver):
        return wanted[0].command
    if (size := max((own.size for own in done.events(OwnRanks)), default=0)) and fellows(size):
        return replace(command, ranks=size, asked=size, starter=Starter.LOOP)
    if not is_untried or command.ranks or done.events(Step) or any(done.events(Stalled)):
        return None
    has_counted = any(_COUNTS_GPUS.search(" ".join(e.trace.splitlines()[-3:])) for e in done.events(Raised))
    if (has_counted or _may_spawn(command)) and not command.sees_every_gpu:
        return replace(command, sees_every_gpu=True)
    if has_counted and not command.gpus and command.most_ranks < _GPUS_OF_A_NODE:
        return replace(command, most_ranks=_GPUS_OF_A_NODE)
    return None


def _may_spawn(command: Command) -> bool:
    return file_of(command).is_file() and b"spawn(" in file_of(command).read_bytes()


def may_start_ranks(command: Command) -> bool:
    is_a_program = command.kind is TargetKind.PROGRAM
    return _may_spawn(command) or (
        is_a_program
        and any(map(_LAUNCHES.search, (" ".join(command.arguments).encode(), *_shell_files(command))))
    )


def _hands_on_arguments(command: Command) -> bool:
    """Whether a shell file has `"$@"`. If not, a restart's arguments go straight to the script."""
    return any(_READS_ARGUMENTS.search(_FUNCTION.sub(b"", text)) for text in _shell_files(command))


def _shell_files(command: Command) -> Iterator[bytes]:
    for word in (word for word in (command.target, *command.arguments) if not word.endswith(".py")):
        with suppress(OSError, ValueError), open(command.project / word, "rb") as file:
            if b"\0" not in (text := file.read(1 << 20)):
                yield text
