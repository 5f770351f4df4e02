"""Say whether a checkpoint is sound, or which of a run's checkpoints is the newest that is."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding, root_cause_first
from pytest_ckpt.core.verdicts import Remark
from pytest_ckpt.formats import Folder
from pytest_ckpt.inspection import adapters, configs, diff, layout, tokenizers, values
from pytest_ckpt.inspection.discovery import Member, discover
from pytest_ckpt.inspection.weights import weights_in

CHECKS: tuple[Callable[[Folder], Iterable[Remark]], ...] = (
    layout.files_are_whole,
    layout.weights_are_there,
    values.tensors_are_plain,
    configs.tensors_fit_their_configs,
    adapters.adapters_fit_their_configs,
    tokenizers.tokenizers_fit,
    values.values_are_finite,
    diff.copies_agree,
)


@dataclass(frozen=True)
class Inspection:
    """What `inspect_checkpoint` found. It is true if there are no findings.

    `notes` says what could not be checked. For a run's folder, `checkpoints` has each checkpoint's own
    inspection, oldest first, `findings` has all of theirs, and `newest_whole` is the path to resume from.
    """

    path: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: int = 0
    tensors: int = 0
    checkpoints: list["Inspection"] = field(default_factory=list)
    newest_whole: str | None = None

    def __bool__(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        return "; ".join(f"{each.code} {each.message}" for each in self.findings) or f"{self.path} is sound"


def inspect_checkpoint(path: str | os.PathLike[str], *, progress: bool = False) -> Inspection:
    """Judge a file, a checkpoint's folder or a run's folder. Only reads, and runs no code from a file.

    Raises ValueError if there is no checkpoint at the path.
    """
    path = Path(path).expanduser()
    try:
        own, members = discover(path)
        whole = _inspect(str(path), own.read())
        numbered = list(_inspect_in_order(path, members))
    except OSError as error:
        raise BadInput(f"{error.filename or path}: {error.strerror}") from None
    checkpoints = [each for each in numbered if each.tensors or each.findings]
    if not (whole.tensors or whole.findings or checkpoints or _is_opaque(own)):
        raise BadInput(
            f"{path}: {'no file in it is' if path.is_dir() else 'it is not'} a checkpoint of a known format"
        )
    if unread := [Path(each.path).name for each in numbered if each.notes and each not in checkpoints]:
        whole.notes.append(f"not checked, as no weights could be read in them: {listed(unread)}")
    inner = [_within(path, member, finding) for member in checkpoints for finding in member.findings]
    newest = next((each.path for each in reversed(checkpoints) if each), None)
    return replace(whole, findings=whole.findings + inner, checkpoints=checkpoints, newest_whole=newest)


def _is_opaque(member: Member) -> bool:
    return any(contents.is_opaque for contents in member.read().contents.values())


def _inspect_in_order(run: Path, members: list[Member]) -> Iterator[Inspection]:
    """Each is also held against the last whole one of its series."""
    earlier: dict[tuple[Path, str], tuple[str, Folder]] = {}
    for member in members:
        folder, series = member.read(), (Path(member.name).parent, re.sub(r"\d+", "", member.name))
        inspection = _inspect(str(run / member.name), folder)
        if inspection and series in earlier:
            name, model = earlier[series]
            inspection = replace(inspection, findings=layout.lost_since(model, folder, name))
        if inspection and inspection.tensors:
            earlier[series] = member.name, folder
        yield inspection


def _inspect(path: str, folder: Folder) -> Inspection:
    remarks = [remark for check in CHECKS for remark in check(folder)]
    findings = root_cause_first(each for each in remarks if isinstance(each, Finding))
    notes = list(dict.fromkeys(each.text for each in remarks if isinstance(each, Note)))
    return Inspection(
        path,
        findings,
        notes,
        len(folder.files),
        sum(len(each.contents.tensors) for each in weights_in(folder)),
    )


def _within(run: Path, member: Inspection, finding: Finding) -> Finding:
    return replace(finding, message=f"{Path(member.path).relative_to(run)}: {finding.message}")
