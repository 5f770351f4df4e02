"""Which training script, and what its launcher would start."""

import enum
import itertools
import operator
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from pytest_ckpt.core import declared
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.job import Job

ROUTE = "script"
"""What stands for the route in a script's ids and results."""
AUTO = "auto"
FORMS = (
    "python train.py ..., python -m MODULE ..., torchrun --nproc_per_node 8 train.py ..., "
    "accelerate launch train.py ..., deepspeed train.py ..., bash run.sh ..., sbatch job.sh ..., "
    "or a program on the PATH"
)

_PLACEHOLDER = re.compile(r"\{(\{(?:\w+|number\+1)\})\}|(?<!\$)\{([A-Za-z_]\w*|number\+1)\}")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})")
_PIECE = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^'"\\]+|.""", re.DOTALL)


@dataclass(frozen=True)
class Script:
    """A training script, by the command that you already run.

    Args:
        name: Stands in test ids and reports.
        command: As text or as a list of words. It may have `{out}`, which is a new folder.
        resume: The arguments to add for a restart, where `{checkpoint}` is the newest folder or file that
            a save made, `{folder}` the folder around it, and `{number}` the last number in its name.
            `{number+1}` is the one after that. `"auto"` says that the command resumes by itself. It may also
            be the whole command of a restart.
        env: Environment variables for the script.
        derived: Patterns, as in a shell, for the files of weights that are computed on purpose, and so
            equal no live model.
        allow_warnings: Regular expressions for load warnings to accept.
        xfail: Finding codes that are expected, each with its reason.
    """

    name: str
    command: str | Sequence[str] = field(hash=False)
    _: KW_ONLY
    resume: str | Sequence[str] | None = field(default=None, hash=False)
    env: Mapping[str, str] | None = field(default=None, hash=False)
    derived: Sequence[str] = ()
    allow_warnings: Sequence[str] = ()
    xfail: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        owner = f"script {self.name!r}"
        declared.check_name("script", self.name)
        declared.check_xfail(owner, self.xfail)
        object.__setattr__(self, "allow_warnings", declared.patterns(owner, self.allow_warnings))
        object.__setattr__(self, "derived", declared.texts(f"{owner}: derived", self.derived))
        if not isinstance(self.env, Mapping | None):
            raise BadInput(f"{owner}: env must be a dict of names to values, not {self.env!r}")
        if not self.words:
            raise BadInput(f"the command is empty. Write {FORMS}")
        if self.resume is not None and not split(self.resume):
            raise BadInput('the resume arguments are empty. Write "--resume {checkpoint}", or "auto"')
        _check_placeholders("the command", [*self.words, *self.environ.values()], "out")
        _check_placeholders(
            "the resume arguments", self.resume_words, "out", "checkpoint", "folder", "number", "number+1"
        )

    @property
    def words(self) -> list[str]:
        """The command from its program on."""
        return _after_assignments(_words_of(self.command))[1]

    @property
    def environ(self) -> dict[str, str]:
        """`env`, and the assignments that the command begins with."""
        given = {str(name): str(value) for name, value in (self.env or {}).items()}
        return given | _after_assignments(_words_of(self.command))[0]

    @property
    def resume_words(self) -> list[str]:
        return [] if self.resume in (None, AUTO) else split(self.resume or "")


class TargetKind(enum.StrEnum):
    """What a command's target is."""

    FILE = enum.auto()
    MODULE = enum.auto()
    CODE = enum.auto()
    PROGRAM = enum.auto()
    """One that is not Python, such as a shell. The Python processes that it starts are played in turn."""


class Starter(enum.StrEnum):
    """What starts a command's ranks, and so decides what they are told."""

    LAUNCHER = enum.auto()
    SRUN = enum.auto()
    LIGHTNING = enum.auto()
    SPAWN = enum.auto()
    LOOP = enum.auto()
    """A shell or a script that runs a Python command for each rank."""

    @property
    def is_the_script(self) -> bool:
        """Whether the user's own code tells each rank its place."""
        return self in (Starter.SPAWN, Starter.LOOP)


@dataclass(frozen=True)
class Command:
    """What a launcher would start on each rank, from the folder `project`.

    `ranks` is None for a lone process, which may still start others. `asked` is how many the launcher was
    told to start, on `nodes` that share a disk. `rank_argument` is the option that passes the local rank.
    """

    project: Path
    target: str
    arguments: Sequence[str]
    kind: TargetKind = TargetKind.FILE
    ranks: int | None = None
    asked: int | None = None
    nodes: int = 1
    environ: Mapping[str, str] = field(default_factory=dict)
    rank_argument: str = ""
    starter: Starter = Starter.LAUNCHER
    calls: Sequence[str] = ()
    """For each rank that multiprocessing starts, the file that has its pickled call."""
    each: Sequence["Command"] = ()
    """For each rank that a loop starts, its own command."""
    own_ranks_at: str = ""
    """The line at which the script starts its ranks one by one, once it is known to do so."""
    folder: str = ""
    """Where it is started, if another process of the command has chosen that."""
    input: str = ""
    """The path of its standard input, if it has any."""
    log: str = ""
    """The file that gets the output of each of its runs."""
    most_ranks: int = 1
    gpus: int = 0
    """How many real GPUs the machine has."""
    sees_every_gpu: bool = False
    """Whether a lone process counts the GPUs in order to start a rank on each."""

    @property
    def is_module(self) -> bool:
        return self.kind is TargetKind.MODULE

    @property
    def visible_gpus(self) -> int | None:
        return count_visible(self.environ)


@dataclass(frozen=True)
class ScriptJob:
    """One test of a script. `imports` are worth making before its ranks are forked.

    The tests that were planned together have one `batch`, and share the runs that they have in common.
    """

    job: Job
    script: Script
    command: Command
    batch: str
    imports: tuple[str, ...] = ()


@dataclass(frozen=True)
class Resume:
    """A restart's `words` are added to the command, or take the place of its last `replaced` ones."""

    words: Sequence[str] = ()
    replaced: int | None = None
    environ: Mapping[str, str] = field(default_factory=dict)


def restart_of(script: Script, command: Command) -> Resume:
    words, (environ, resume) = script.words, _after_assignments(script.resume_words)
    if resume[:1] != words[:1]:
        return Resume(script.resume_words)
    own = sum(itertools.takewhile(bool, map(operator.eq, reversed(words), reversed(command.arguments))))
    if resume[: len(head := words[: len(words) - own])] != head:
        raise BadInput(f"a whole command for the restart has to begin with {shlex.join(head)}")
    return Resume(resume[len(head) :], own, environ)


def named_after(command: str) -> str:
    """A name for a command that came without one: that of its file or module."""
    words = command.split() if _shell_syntax(command) else _after_assignments(split(command))[1]
    if words[:2] in (["bash", "-c"], ["sh", "-c"]):
        words = " ".join(words[2:]).split()
    files = [Path(word).name for word in words if word.endswith((".py", ".sh", ".sbatch", ".slurm"))]
    modules = [word for word in words[1:] if re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", word)]
    after = [word for flag, word in itertools.pairwise(words) if flag in ("-m", "--module")]
    programs = [Path(word).name for word in words[:1] if re.fullmatch(r"[\w./-]*\w", word)]
    return next(iter([*files, *(word for word in reversed(after) if word in modules), *programs]), ROUTE)


def count_visible(environ: Mapping[str, str]) -> int | None:
    """How many GPUs `CUDA_VISIBLE_DEVICES` names, if it is set. As for CUDA, the list ends at a bad entry."""
    if (listed := environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return len(list(itertools.takewhile(re.compile(r"\s*(\d|GPU-|MIG-)").match, listed.split(","))))


def split(command: str | Sequence[str]) -> list[str]:
    """The words that a shell would make of one simple command."""
    if not isinstance(command, str):
        if not isinstance(command, Sequence):
            raise BadInput(f"a command must be text or a list of words, not {command!r}")
        return [str(word) for word in command]
    if syntax := _shell_syntax(command):
        raise BadInput(f"{command!r} is a list of arguments, so it cannot contain {syntax!r}")
    pieces = [_expanded(piece) for piece in _PIECE.findall(command) if piece != "\\\n"]
    try:
        return shlex.split("".join(pieces))
    except ValueError as error:
        raise BadInput(f"cannot read {command!r}: {str(error).lower()}") from None


def names_an_epoch(words: Sequence[str]) -> bool:
    """As `--start-epoch {number}` does."""
    return bool(re.search(r"epoch[\w-]*[ =]\{number", " ".join(words), re.IGNORECASE))


def names_a_checkpoint(resume: Sequence[str]) -> bool:
    return any(name in word for word in resume for name in ("{checkpoint}", "{number}", "{number+1}"))


def fill_in(word: str, values: Mapping[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda match: match[1] or str(values[match[2]]), word)


def _words_of(command: str | Sequence[str]) -> list[str]:
    return ["bash", "-c", command] if isinstance(command, str) and _shell_syntax(command) else split(command)


def _shell_syntax(text: str) -> str:
    """The first thing in the text that only a shell can do, such as a pipe."""
    for piece in _PIECE.findall(text):
        pattern = r"\$\(|`" if piece.startswith('"') else r"\$\(|[`|&;<>]+"
        if not piece.startswith(("'", "\\")) and (match := re.search(pattern, piece)):
            return match[0]
    return ""


def _expanded(piece: str) -> str:
    if piece.startswith(("'", "\\")):
        return piece
    is_quoted = piece.startswith('"')

    def value(match: re.Match[str]) -> str:
        if (name := match[1] or match[2]) not in os.environ:
            raise BadInput(f"the command uses ${name}, which is not set. Export it, or write its value")
        return re.sub(r"""["\\]""" if is_quoted else r"""['"\\]""", r"\\\g<0>", os.environ[name])

    return _VARIABLE.sub(value, piece)


def _after_assignments(words: list[str]) -> tuple[dict[str, str], list[str]]:
    words, environ = words[1:] if words[:1] == ["env"] else words, {}
    while words and (match := _ASSIGNMENT.fullmatch(words[0])):
        environ[match[1]], words = match[2], words[1:]
    return environ, words


def _check_placeholders(where: str, words: Sequence[str], *known: str) -> None:
    for match in (match for word in words for match in _PLACEHOLDER.finditer(word)):
        if match[2] and match[2] not in known:
            raise BadInput(
                f"unknown placeholder {match[0]} in {where}. The command takes {{out}}, a new folder, and "
                f"the resume arguments also take {{checkpoint}}, {{folder}}, {{number}} and {{number+1}}. "
                f"For the text itself, write {{{match[0]}}}"
            )
