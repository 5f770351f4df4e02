"""Judge the order of a save: between its ranks, and between its background work and the next step."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path, PurePath
from typing import Literal

from pytest_ckpt.checks.record import Check, Record
from pytest_ckpt.core.events import FileOperation, Launch, Note, Raised, RankLog
from pytest_ckpt.core.order import FINISH, MAKE, Suspect, is_log
from pytest_ckpt.core.phrasing import listed, more, name_ranks
from pytest_ckpt.core.result import Caution, Finding, NotRun, Remark, unverified
from pytest_ckpt.formats.folder import is_text

_ONLY_ASKS = re.compile(
    r"(git (cat-file|describe|log|rev-parse|status|version)|(\S*/)?(ldconfig|ld|gcc|uname|nvidia-smi))"
    r"( [^;&|>]*)?|\S+ --?version"
)
"""What a library runs to learn of its machine, or of the project's commit."""
_ARGUMENTS = re.compile(
    r"(args|arguments|h?params|hyperparam\w+|opt(s|ions)?|flags|cmd|command)\.(pkl|pickle|txt|json|ya?ml)"
)
_MANY_WRITERS = (
    "The write is not guarded, so the ranks race. The file can load, and be either rank's or a mix of both.",
    "Write or copy on one rank (`if dist.get_rank() == 0:`), with dist.barrier() on every rank between "
    "the save and anything that reads it. Or give each rank a file of its own.",
)
_RACE = (
    "Nothing orders the two: with one held back, the other rank went ahead. A sleep only makes that rarer.",
    "Call dist.barrier() on every rank between the two, and leave removing and renaming to one rank.",
)
# For each kind of unfinished save: what is wrong with its files, the cause and the fix.
_UNFINISHED = {
    "live": (
        "gets the values of a later step",
        "The background work holds live tensors. It was paused while they changed, and wrote the new values.",
        "Copy before handing over: copy.deepcopy(model.state_dict()), and the optimizer's state too. "
        "cpu() does not copy what is on the host already, as Adam's count of steps is.",
    ),
    "daemon": (
        "is written by a daemon that nothing waits for",
        "The daemon was paused, and the process ended without it. A job's last checkpoint is lost that way.",
        "Leave out daemon=True, or join it before the exit, or return it or its future from save.",
    ),
    "command": (
        "is given to a subprocess that nothing waits for",
        "The job can end, and be cleaned up, before the subprocess has finished.",
        "Use subprocess.run, or return the Popen from save.",
    ),
}


@dataclass(frozen=True)
class Unfinished:
    """Background work on `paths`, which `line` started. `keys` are the live tensors in the first."""

    kind: Literal["live", "daemon", "command"]
    paths: list[str]
    line: str
    ranks: list[int]
    keys: Sequence[str] = ()


@dataclass(frozen=True)
class Proof:
    """What further runs showed about a launch that saved below `saved`.

    They did not get to the `unproved` suspects. A background save's `varying` files differ in any two runs.
    The `unsettled` lines started background work, and the run that paused it did not finish.
    """

    saved: Path
    races: list[Suspect] = field(default_factory=list)
    unproved: list[Suspect] = field(default_factory=list)
    unfinished: list[Unfinished] = field(default_factory=list)
    varying: list[str] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)

    def name(self, path: str) -> str:
        """As the user's code knows it: from the folder that it was given."""
        inside = path.removeprefix(f"{self.saved}/")
        return "the checkpoint's folder" if inside == "checkpoint" else inside.removeprefix("checkpoint/")


def _for_each_proof(check: Callable[[Launch, Proof], Iterator[Remark]]) -> Check:
    @wraps(check)
    def checked(record: Record) -> Iterator[Remark]:
        if not (proved := [launch for launch in record.launches if launch.proof]):
            yield NotRun("nothing was saved in this run")
        for launch in proved:
            yield from check(launch, launch.proof)

    return checked


def each_path_has_one_writer(record: Record) -> Iterable[Remark]:
    """Settings that a script's ranks all write as they start harm no checkpoint, but for its config."""
    remarks = _writers(record)
    if not (runs := record.script):
        return remarks
    homes = {PurePath(runs.shown(name)).parent for save in runs.whole.saves for name in save.with_tensors}
    at_start = {runs.shown(name) for save in runs.whole.saves if not save.step for name in save.written}
    at_start -= {runs.shown(name) for save in runs.whole.saves if save.step for name in save.written}
    aside = {name for name in at_start if is_text(name) and PurePath(name).parent not in homes}
    aside |= {name for name in at_start if _ARGUMENTS.fullmatch(PurePath(name).name)}
    return [
        Caution(remark)
        if isinstance(remark, Finding) and aside.issuperset(map(runs.sandbox.shown, remark.names))
        else remark
        for remark in remarks
    ]


@_for_each_proof
def _writers(launch: Launch, proof: Proof) -> Iterator[Remark]:
    for rank in launch.ranks:
        spawns = (event for event in rank.of(FileOperation) if event.verb == "spawn")
        for spawn in (each for each in spawns if not _ONLY_ASKS.fullmatch(each.path)):
            yield Note(
                f"rank {rank.index} started a subprocess ({spawn.path[:80]}) at {spawn.line}, "
                "whose writes cannot be seen"
            )
    shared: dict[str, dict[int, str]] = {}
    for suspect in sorted((race for race in proof.races if race.both_write), key=lambda each: each.path):
        for side in (suspect.first, suspect.second):
            shared.setdefault(proof.name(suspect.path), {}).setdefault(side.rank, side.event.line)
    for path, lines in list(shared.items())[:1]:
        message = f"{path} is written by {name_ranks(sorted(lines))}{more(len(shared) - 1)}"
        message += "".join(f"\nrank {rank} at {line}" for rank, line in sorted(lines.items()))
        ranks = sorted({rank for each in shared.values() for rank in each})
        yield Finding("many-writers", list(shared), message, *_MANY_WRITERS, ranks)


@_for_each_proof
def ranks_wait_for_each_other(launch: Launch, proof: Proof) -> Iterator[Remark]:
    for race in (race for race in proof.races if not race.both_write):
        is_for_a_log = is_log(race.path) and MAKE in (race.first.event.verb, race.second.event.verb)
        yield Caution(_race(race, proof)) if is_for_a_log else _race(race, proof)
    if proof.unproved and not proof.races:
        reason = f"not proved either way: {_describe(proof.unproved[0], proof).splitlines()[0]}"
        yield Caution(unverified(reason, "Put a barrier between the two."))
        yield NotRun(reason)


def lost_race(proof: Proof, rank: int, error: Raised) -> Finding | None:
    """An error at a rank's side of a race is that race, so that every run has the same findings."""
    for race in (race for race in proof.races if not race.both_write):
        if any(
            (side.rank, side.event.line) == (rank, error.users_line) for side in (race.first, race.second)
        ):
            finding, said = _race(race, proof), f"{error.kind}: {error.text}".splitlines()[0]
            return replace(
                finding, message=f"{finding.message}\nrank {rank} lost it in this run, with {said}"
            )
    return None


def made_twice(launch: Launch, rank: RankLog) -> Finding | None:
    """A rank that failed to make a folder which another rank makes too has lost a race."""
    error, makes = rank.last(Raised), [event for event in rank.of(FileOperation) if event.verb == MAKE]
    if not (error and error.kind == "FileExistsError" and makes and makes[-1].line == error.users_line):
        return None
    path = makes[-1].path
    ranks = [
        each.index
        for each in launch.ranks
        if any((op.verb, op.path) == (MAKE, path) for op in each.of(FileOperation))
    ]
    if len(ranks) < 2:
        return None
    name = launch.proof.name(path) if launch.proof else path
    message = (
        f"{name_ranks(ranks)} make the folder {name}, at {error.users_line}\nrank {rank.index} lost that "
        "race in this run"
    )
    return Finding("race", [name], message, "Only the first of them can.", "Pass exist_ok=True.", ranks)


def _race(race: Suspect, proof: Proof) -> Finding:
    return Finding("race", [proof.name(race.path)], _describe(race, proof), *_RACE, race.ranks)


def _describe(suspect: Suspect, proof: Proof) -> str:
    """The rank that writes comes last, in whichever order the two happened."""
    sides = sorted(
        (suspect.first, suspect.second),
        key=lambda each: (each.event.verb in ("write", FINISH), each.event.changes, -each.rank),
    )
    one, other = (_action(side.event, proof) for side in sides)
    message = f"rank {sides[0].rank} can {one} just as rank {sides[1].rank} is about to {other}"
    return message + "".join(f"\nrank {side.rank} at {side.event.line}" for side in sides)


def _action(operation: FileOperation, proof: Proof) -> str:
    path, source = proof.name(operation.path), proof.name(operation.source)
    if operation.source:
        return f"{operation.verb.split()[0]} {source} to {path}"
    return f"{operation.verb.removesuffix(' the folder')} {path}"


@_for_each_proof
def background_saves_finish(launch: Launch, proof: Proof) -> Iterator[Remark]:
    if not launch.ok:
        yield NotRun("the save did not finish")
    for work in proof.unfinished:
        names, (fault, cause, fix) = [proof.name(path) for path in work.paths], _UNFINISHED[work.kind]
        message = f"{names[0]} {fault}{more(len(names) - 1)}\nstarted at {work.line}"
        message += f"\nthey are those of {listed(work.keys)}" * bool(work.keys)
        yield Finding("save-unfinished", names, message, cause, fix, work.ranks)
    for line in proof.unsettled:
        reason = f"the save did not finish when the background work of {line} was paused"
        yield Caution(unverified(reason, "Wait for that work by join() or result(), and not by polling."))
        yield NotRun(reason)
    if proof.varying:
        names = sorted(map(proof.name, proof.varying))
        yield Note(
            f"{listed(names)} came out differently in each run, so live tensors in there would not be seen"
        )
