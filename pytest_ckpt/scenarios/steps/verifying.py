"""From a finished save to findings: audit the files, load them, and tell one story of the two."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ckpt.checks.audit import NOT_GATHERED, Audit
from pytest_ckpt.checks.drift import Drift
from pytest_ckpt.core.job import Placement
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.recording.file_log import Operation, writers_by_path
from pytest_ckpt.scenarios.steps.loading import Load, load_and_compare
from pytest_ckpt.scenarios.steps.reference import EXPECTED
from pytest_ckpt.scenarios.steps.saving import build_and_save, judge_save, operations
from pytest_ckpt.scenarios.steps.subject import prove_sharding
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.snapshot import Snapshot
from pytest_ckpt.workers.launch import Launched

_NOT_BACK = ("load-raised", "crashed", "hung", "tensor-missing", "shape-changed", "bits-changed")


def load_placement(trial: Trial) -> Placement:
    """One new process, or for a sharded load as many as saved."""
    saved_on = trial.job.placement
    return saved_on if trial.route.spec.sharded_load is True else Placement(saved_on.device)


def round_trip(trial: Trial, truth: Path) -> list[Finding]:
    return verify_save(trial, trial.launch(build_and_save, truth), truth)


def verify_save(trial: Trial, saved: Launched, truth: Path, on: Placement | None = None) -> list[Finding]:
    findings = judge_save(trial, saved)
    if saved.findings:
        return findings
    left_out = {name for names in saved.told("left out") for name in names}
    return findings + verify_folder(trial, truth, on=on, left_out=left_out, log=operations(saved))


def verify_folder(
    trial: Trial,
    truth: Path,
    *,
    on: Placement | None = None,
    left_out: Collection[str] = (),
    log: Mapping[int, Sequence[Operation]] | None = None,
    drift: Drift | None = None,
) -> list[Finding]:
    audit = Audit.of(trial.checkpoint, Snapshot.read(truth / EXPECTED))
    if not audit.files:
        return [nothing_written(trial, audit.files, log or {})]
    order = Load(trial.checkpoint, truth, audit.not_seen(left_out), audit.lacking(left_out), drift or Drift())
    done = trial.launch(load_and_compare, order, on=on or load_placement(trial))
    loaded = [*done.findings, *prove_sharding(trial, done), *_by_rank(done)]
    came_back = not any(finding.code in _NOT_BACK for finding in loaded)
    if audit.holds_no_weights() and not came_back:
        return [nothing_written(trial, audit.files, log or {}), *done.findings]

    is_sharded = trial.topology.fsdp is not None
    shapes = audit.shapes(came_back=came_back, sharded=is_sharded, writers=writers_by_path(log or {}))
    missing = []
    # The files have to speak for themselves if the load gave no model, or if it may have got weights that
    # were never filled right by building them anew.
    if done.findings or not trial.case.spec.fill:
        said = " ".join(finding.message for finding in done.findings)
        names = {*order.lacking, *(name for name in order.not_seen if f'"{name}"' in said)}
        missing = audit.missing(names)
    findings = _merge([*audit.structure(), *shapes, *missing, *loaded])
    if shapes and is_sharded:  # One cause explains them all.
        cause, fix = NOT_GATHERED
        return [replace(each, cause=cause, fix=fix) if each.code in _NOT_BACK else each for each in findings]
    return findings


def _by_rank(done: Launched) -> list[Finding]:
    return [replace(finding, ranks=[rank.index]) for rank in done.ranks for finding in rank.value or ()]


def _merge(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each code that names things, in the words of the first."""
    merged: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        key = finding.code, "" if finding.names else finding.message
        first = merged.setdefault(key, finding)
        names, ranks = (
            list(dict.fromkeys(first.names + finding.names)),
            sorted({*first.ranks, *finding.ranks}),
        )
        merged[key] = replace(first, names=names, ranks=ranks)
    return list(merged.values())


def nothing_written(trial: Trial, files: list[Path], log: Mapping[int, Sequence[Operation]]) -> Finding:
    held = [str(file.relative_to(trial.checkpoint)) for file in files]
    message = (
        f"the save wrote no weights, only {listed(held)}"
        if held
        else "the save wrote nothing into its folder"
    )
    written = (Path(each.path) for operations in log.values() for each in operations if each.verb == "write")
    if elsewhere := [
        str(path) for path in written if not path.is_relative_to(trial.checkpoint) and path.is_file()
    ]:
        cause, fix = f"It wrote to {listed(elsewhere)} instead.", "Write into the `path` that save is given."
    else:
        cause = (
            "The write was never reached: a rank guard that no rank passes, or a callback that never fires."
        )
        fix = "Check the conditions around the write, such as a step interval that rounds down to zero."
        if trial.topology.fsdp and trial.route.spec.wrap:
            cause += " Under SHARDED_STATE_DICT, Trainer.save_model writes nothing."
            fix += " Before save_model, call "
            fix += "trainer.accelerator.state.fsdp_plugin.set_state_dict_type('FULL_STATE_DICT')."
    return Finding("nothing-written", [], message, cause, fix, list(log))
