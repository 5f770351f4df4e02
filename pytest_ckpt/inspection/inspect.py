"""Say whether a checkpoint is sound, and which checkpoint of a run to resume from."""

import enum
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Caution, Finding, Remark, root_cause_first, unverified
from pytest_ckpt.formats import Folder, recorded_step
from pytest_ckpt.inspection import companions, diff, layout, resuming, values
from pytest_ckpt.inspection.discovery import discover
from pytest_ckpt.inspection.runs import Series, runs_of
from pytest_ckpt.inspection.weights import MOMENT, READ_BY_A_RESUME, STANDARD, TensorSet, weights_in


class Concern(enum.Enum):
    """What a check of files is about, which decides how it applies to a route's or a script's save."""

    WEIGHTS = enum.auto()
    """Whether they are whole. With the live model at hand, that is decided exactly and with its cause."""
    COMPANIONS = enum.auto()
    """Whether a library can use the weights with the config and the tokenizer beside them."""
    AGREEMENT = enum.auto()
    """Anything else that the files of one save have to agree on."""


@dataclass(frozen=True)
class FolderCheck:
    """A row of the table. After a finding of one that `stops_a_resume`, training cannot go on from there."""

    judge: Callable[[Folder], Iterable[Remark]]
    concern: Concern = Concern.AGREEMENT
    stops_a_resume: bool = True


CHECKS = (
    FolderCheck(layout.files_are_whole, Concern.WEIGHTS),
    FolderCheck(layout.weights_are_there, Concern.WEIGHTS),
    # The script that wrote a wrapper's prefix wraps its model again when it resumes.
    FolderCheck(values.tensors_are_plain, Concern.COMPANIONS, stops_a_resume=False),
    FolderCheck(values.tensors_have_values, Concern.WEIGHTS),
    FolderCheck(companions.tensors_fit_their_configs, Concern.COMPANIONS),
    FolderCheck(companions.adapters_fit_their_configs),
    FolderCheck(companions.tokenizers_have_vocabularies),
    FolderCheck(companions.tokenizers_fit, Concern.COMPANIONS),
    FolderCheck(resuming.steps_agree),
    FolderCheck(resuming.optimizers_fit),
    FolderCheck(values.no_page_is_zeroed, Concern.WEIGHTS),
    FolderCheck(values.values_are_finite, Concern.WEIGHTS),
    FolderCheck(diff.copies_agree, Concern.WEIGHTS),
)


@dataclass(frozen=True)
class Inspection:
    """What `inspect_checkpoint` found. It is true if there are no findings.

    `notes` says what could not be checked, and `cautions` what is true but no damage. `usable` says whether
    the weights can be loaded, and `resumable` whether training can go on from `step`. Each is None where the
    files do not show it.

    For a run's folder, `checkpoints` has each checkpoint's own inspection, oldest first, and `findings` has
    all of theirs. `newest_whole` is the path to resume from, and `step` and `resumable` are that
    checkpoint's. A sweep has no one answer, so `runs` has that path for each run's folder.
    """

    path: str
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: int = 0
    tensors: int = 0
    checkpoints: list["Inspection"] = field(default_factory=list)
    newest_whole: str | None = None
    step: int | None = None
    resumable: bool | None = None
    usable: bool | None = None
    cautions: list[Finding] = field(default_factory=list)
    runs: dict[str, str | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        return (
            "; ".join(f"{found.code} {found.message}" for found in self.findings) or f"{self.path} is sound"
        )


def inspect_checkpoint(path: str | os.PathLike[str]) -> Inspection:
    """Judge a file, a checkpoint's folder, a run's or a sweep's. Only reads, and runs no code from a file.

    Raises ValueError if there is no checkpoint at the path.
    """
    with _reading(path := Path(path).expanduser()):
        own, members = discover(path)
        whole = _inspect(path, own.read())
        runs = {
            run.path: [_inspect_in(run, index) for index in range(len(run.members))]
            for run in runs_of(members)
        }
    unread = [
        Path(found.path).name for run in runs.values() for found in run if found.notes and not _is_read(found)
    ]
    runs = {folder: kept for folder, run in runs.items() if (kept := list(filter(_is_read, run)))}
    if not (runs or _is_read(whole)):
        what = "no file in it is" if path.is_dir() else "it is not"
        raise BadInput(f"{path}: {what} a checkpoint of a known format")
    if unread:
        whole.notes.append(f"not checked, as no weights could be read in them: {listed(unread)}")
    return _with_runs(whole, runs) if runs else whole


def newest_checkpoint(
    path: str | os.PathLike[str], passed_over: Callable[[Inspection], None] = lambda inspection: None
) -> str | None:
    """The path to resume from, or None. It reads newest first, and stops at the first that will do.

    `passed_over` is called with each newer one. Raises ValueError if the path holds several runs.
    """
    with _reading(path := Path(path).expanduser()):
        own, members = discover(path)
        runs = runs_of(members)
        if len(runs) > 1:
            runs = [run for run in runs if any(member.outline.has_weights for member in run.members)]
        if len(runs) > 1:
            raise BadInput(
                f"{path}: it holds several runs; name one of {listed([str(run.path) for run in runs])}"
            )
        for run in runs:
            for index in reversed(range(len(run.members))):
                if _will_do(inspection := _inspect_in(run, index)):
                    return inspection.path
                passed_over(inspection)
        inspection = _inspect(path, folder := own.read())
        if not (inspection.resumable if runs else _will_do(inspection)):
            passed_over(inspection)
            return None
    # A script that keeps all in one file resumes from that file, and others from the folder.
    names = [name for name, contents in folder.contents.items() if contents.tensors]
    is_one_file = len(names) == 1 and not names[0].endswith(".metadata") and not own.is_numbered
    return str(own.root / names[0] if is_one_file and not runs else own.path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"{error.filename or path}: {error.strerror}") from None


def _is_read(inspection: Inspection) -> bool:
    return bool(inspection.tensors or inspection.findings or inspection.resumable)


def _will_do(inspection: Inspection) -> bool:
    return inspection.resumable or (inspection.resumable is None and bool(inspection.usable))


def _with_runs(own: Inspection, runs: dict[Path, list[Inspection]]) -> Inspection:
    """A script often writes a config into the run's folder at once, and the weights only at the end."""
    unfinished = [finding for finding in own.findings if finding.code == "nothing-written"]
    checkpoints = [checkpoint for run in runs.values() for checkpoint in run]
    findings = [finding for finding in own.findings if finding not in unfinished] + [
        replace(finding, message=f"{Path(checkpoint.path).relative_to(own.path)}: {finding.message}")
        for checkpoint in checkpoints
        for finding in checkpoint.findings
    ]
    newest = {str(folder): _newest(run) for folder, run in runs.items()}
    stale = [caution for folder, run in runs.items() for caution in _stale_pointers(folder, run)]
    only = next(iter(newest.values())) if len(newest) == 1 else None
    return replace(
        own,
        findings=findings,
        cautions=[*own.cautions, *unfinished, *stale],
        usable=own.usable if own.tensors or only is None else only.usable,
        checkpoints=checkpoints,
        runs={folder: None if found is None else found.path for folder, found in newest.items()},
        newest_whole=None if only is None else only.path,
        step=None if only is None else only.step,
        resumable=(None if len(newest) > 1 else False) if only is None else only.resumable,
    )


def _stale_pointers(folder: Path, run: list[Inspection]) -> Iterator[Finding]:
    """A job that resumes from `last.ckpt`, or by DeepSpeed's `latest`, may not get the best checkpoint."""
    newest, tag = _newest(run), layout.latest_tag(folder)
    for checkpoint in run:
        name = Path(checkpoint.path).name
        is_pointed_to = name == tag or name.partition(".")[0] in ("last", "latest")
        if is_pointed_to and newest is not None and checkpoint.step and checkpoint.step < (newest.step or 0):
            pointer = f"latest names {name}, which" if name == tag else name
            message = f"{pointer} is of step {checkpoint.step}, but {newest.path} is of step {newest.step}"
            yield Finding("work-lost", [name], message)


def _newest(run: list[Inspection]) -> Inspection | None:
    """A run of nothing but exports cannot be resumed, and its newest sound one is named all the same."""
    if found := [checkpoint for checkpoint in run if _will_do(checkpoint)]:
        return found[-1]
    sound = [checkpoint for checkpoint in run if checkpoint and checkpoint.usable]
    return sound[-1] if sound else None


def _inspect_in(run: Series, index: int) -> Inspection:
    member = run.members[index]
    inspection = _inspect(member.path, folder := member.read())
    if (inspection or inspection.resumable) and (findings := run.findings(index, folder)):
        is_usable = inspection.usable and _spare_the_weights(findings, weights_in(folder))
        return replace(inspection, findings=inspection.findings + findings, resumable=False, usable=is_usable)
    if inspection.resumable is None and not any(contents.is_opaque for contents in folder.contents.values()):
        return replace(inspection, resumable=False if run.saves_optimizers else None)
    return inspection


def _inspect(path: Path, folder: Folder) -> Inspection:
    sets = weights_in(folder)
    checks = (*CHECKS, FolderCheck(_something_was_read), FolderCheck(layout.ways_to_consolidate))
    said = [(check, remark) for check in checks for remark in check.judge(folder)]
    remarks = [remark for _, remark in said]
    findings = root_cause_first(remark for remark in remarks if isinstance(remark, Finding))
    is_stopped = any(check.stops_a_resume and isinstance(remark, Finding) for check, remark in said)
    has_weights = any(found.is_model or found.is_zero for found in sets)
    is_unread = any(
        found.is_zero and found.contents.is_opaque and not found.contents.masters for found in sets
    )
    return Inspection(
        str(path),
        findings,
        list(dict.fromkeys(remark.text for remark in remarks if isinstance(remark, Note))),
        len(folder.files),
        sum(len(found.contents.tensors) for found in sets),
        step=recorded_step(folder),
        resumable=False if is_stopped or not has_weights else _has_what_a_resume_needs(sets),
        usable=has_weights and _spare_the_weights(findings, sets) and (None if is_unread else True),
        cautions=[remark.finding for remark in remarks if isinstance(remark, Caution)],
    )


def _something_was_read(folder: Folder) -> Iterator[Finding]:
    opaque = [found.name for found in weights_in(folder) if found.contents.is_opaque and not found.is_zero]
    if opaque and not any(contents.tensors for contents in folder.contents.values()):
        what = f"no tensor of {listed(opaque)} can be read without the code that wrote it"
        yield unverified(what, "Load it with that code, and save its state dict.", names=opaque)


def _has_what_a_resume_needs(sets: list[TensorSet]) -> bool | None:
    """Weights alone in a library's layout are an export. A script's own layout may need nothing more."""
    if any(found.has_optimizer for found in sets):
        return True
    is_export = any(
        STANDARD.fullmatch(found.file.name) or "pytorch-lightning_version" in found.contents.values
        for found in sets
    )
    return False if is_export else None


def _spare_the_weights(findings: list[Finding], sets: list[TensorSet]) -> bool:
    """Whether these concern only what a resume reads, and a load of the weights does not."""
    state = {found.name for found in sets if not (found.is_model or found.is_zero or found.is_part)}

    def is_state(name: str) -> bool:
        return name in state or bool(MOMENT.search(name) or READ_BY_A_RESUME.search(name))

    return all(finding.names and all(map(is_state, finding.names)) for finding in findings)
