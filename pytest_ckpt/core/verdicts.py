"""What a check can say. One that says none of these has passed."""

from dataclasses import dataclass

from pytest_ckpt.core.events import Note
from pytest_ckpt.core.result import CardRow, Finding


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
