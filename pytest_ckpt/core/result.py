"""What a check can say, and what a test has found. A check that says nothing has passed.

`Result` and `Finding` have the fields of the JSON report.
"""

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pytest_ckpt.core.events import Note
from pytest_ckpt.core.job import Job

# Every finding code with its meaning. A result lists its findings in this order, so a code stands
# above those that it tends to cause.
CODES = {
    "build-raised": "building or wrapping the model raised",
    "crashed": "a process died",
    "hung": "a process did not finish",
    "many-writers": "several ranks wrote one path",
    "race": "one rank reads, removes or renames what another may still be writing",
    "save-unfinished": "a background save holds live tensors, or it or a GPU's copy is never waited for",
    "save-raised": "the save raised",
    "raised": "other code raised",
    "unverified": "the test could not establish what it was asked to; the message says what would let it",
    "not-sharded": "a route's `wrap` left the model whole under a topology that shards",
    "nothing-written": "the save left no weights",
    "file-invalid": "a file is cut off, stale or at odds with its index",
    "not-finite": "a checkpoint holds NaN or infinite weights",
    "torn-checkpoint": "an interrupted save left neither the old model nor the new",
    "not-portable": "the checkpoint loads only where it was written",
    "work-lost": "a finished checkpoint was passed over or removed, or its steps were trained again",
    "golden-missing": "no golden checkpoint is stored for the test",
    "source-changed": "saving altered the live model",
    "tensor-missing": "a tensor did not come back",
    "tensor-unexpected": "a tensor came back that the model does not have",
    "shape-changed": "a tensor has another shape",
    "load-raised": "the load raised, or returned no model",
    "dtype-changed": "a tensor has another dtype",
    "bits-changed": "a tensor has other bytes",
    "tie-lost": "names that were one tensor are no longer",
    "tie-added": "names that were separate are one tensor",
    "config-changed": "a setting did not come back",
    "part-changed": "a tokenizer, a scheduler, another part or an observed value did not come back",
    "resume-diverged": "training went on differently after the load",
    "output-changed": "the loaded model computes something else",
    "load-warned": "the load warned",
    "memory-grew": "a save or a restart needs more GPU memory than training does",
    "slow-restart": "the restart loads and discards earlier batches",
}

ID_MARK = "::ckpt["
"""What the id of every generated test has in it."""

NOT_APPLICABLE = "does not apply"
"""What `Result.checks` says of a check that is only for routes, or only for scripts."""

Outcome = Literal["passed", "failed", "xfailed", "xpassed", "skipped"]


class _Absent(enum.Enum):
    ABSENT = "ABSENT"

    def __repr__(self) -> str:
        return "ABSENT"

    __str__ = __repr__


ABSENT = _Absent.ABSENT
"""In the answer of `ckpt_minimize`: remove this key."""


@dataclass(frozen=True)
class DiffMap:
    """Where one tensor differs, seen as a matrix of its first dimension by the rest.

    `rows` is that matrix reduced to at most 32 by 64 cells, one digit each: 0 where no element of the
    cell differs, and 1 to 9 for the share that does.
    """

    name: str
    shape: list[int]
    rows: list[str]


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong. The first line of `message` stands alone; stacks follow it."""

    code: str
    names: list[str] = field(default_factory=list)
    message: str = ""
    cause: str = ""
    fix: str = ""
    ranks: list[int] = field(default_factory=list)
    signal: str | None = None
    maps: list[DiffMap] = field(default_factory=list)

    @property
    def marks(self) -> list[str]:
        """What a baseline knows it by: its names, or else how a process ended, less paths and numbers."""
        if self.names or not self.code.endswith(("raised", "crashed")):
            return self.names or [""]
        return [
            self.signal
            or re.sub(r"^ranks? [\d, ]+:? |\S*/\S*|0x\w+|\d+", "", self.message.partition("\n")[0])
        ]

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "maps": [DiffMap(**each) for each in data.get("maps", ())]})


@dataclass(frozen=True)
class CardRow:
    """One line of a script's card, such as `learning rate`, `LOST`, `StepLR.last_epoch: 4 became 0`."""

    topic: str
    status: str
    detail: str = ""
    line: str = ""


@dataclass(frozen=True)
class Result:
    """The verdict on one case, route, topology and scenario.

    `model` holds `type`, `parameters` and `tied`, and is None where no model was built. `reason` says
    why a test was skipped or expected to fail, and is also among the `notes`. `while_saving` is what
    the save warned of, and `rerun` a shell command that runs this test alone. `checks` has each check by
    name, with "passed", "failed" or the reason why it did not run. `events` is filled by `--ckpt-debug`.
    `golden` is the folder of the stored checkpoint that the test used. `cautions` are true but do not fail
    the test. `restored` says of each part of a resumed run's state what became of it, and `card` has what a
    script's test proved.
    """

    nodeid: str
    case: str
    route: str
    topology: str
    scenario: str
    outcome: Outcome
    seconds: float = 0.0
    device: str = "cpu"
    backend: str | None = None
    world_size: int = 1
    dtype: str | None = None
    model: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    reason: str = ""
    outputs_compared: bool = False
    while_saving: list[str] = field(default_factory=list)
    rerun: str = ""
    checks: dict[str, str] = field(default_factory=dict)
    events: list[str] = field(default_factory=list)
    golden: str | None = None
    nodes: int = 1
    cautions: list[Finding] = field(default_factory=list)
    restored: dict[str, str] = field(default_factory=dict)
    card: list[CardRow] = field(default_factory=list)

    @classmethod
    def of(cls, job: Job, outcome: Outcome) -> Self:
        return cls(
            "",
            job.case,
            job.route,
            job.topology,
            job.scenario,
            outcome,
            dtype=job.dtype,
            **vars(job.placement),
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "findings": [Finding.from_dict(finding) for finding in data["findings"]],
            "cautions": [Finding.from_dict(caution) for caution in data.get("cautions", ())],
            "card": [CardRow(**row) for row in data.get("card", ())],
        }
        return cls(**data | nested)


@dataclass(frozen=True)
class RunResult:
    """What `ckpt_run` returns: each rank's value, None for one that returned none, and the findings."""

    values: list[Any]
    findings: list[Finding]


def root_cause_first(findings: Iterable[Finding]) -> list[Finding]:
    order = list(CODES)
    return sorted(findings, key=lambda finding: order.index(finding.code))


@dataclass(frozen=True)
class Caution:
    """Something true that costs memory, time or a manual step. It fails only under `--ckpt-strict`."""

    finding: Finding


@dataclass(frozen=True)
class NotRun:
    """Why a check does not apply. If it `skips`, a test without findings has proved too little to pass."""

    reason: str
    skips: bool = False


@dataclass(frozen=True)
class Restored:
    """One part of a resumed run's state: `restored`, `lost`, `unused`, or why it was not compared."""

    part: str
    status: str


Remark = Finding | Caution | NotRun | Note | CardRow | Restored


def unverified(what: str, would_settle: str, *, names: list[str] | None = None, cause: str = "") -> Finding:
    """The finding of a check that looked and could not tell."""
    return Finding("unverified", names or [], what, cause, would_settle)
