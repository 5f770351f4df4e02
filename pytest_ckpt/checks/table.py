"""Every check. All of them run on every record, or say why they cannot."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from pytest_ckpt.checks import (
    companions,
    files,
    golden,
    interruption,
    nodes,
    order,
    outputs,
    parts,
    portability,
    processes,
    real_weights,
    resharding,
    saving,
    settings,
    tensors,
    training,
    warnings,
)
from pytest_ckpt.checks.record import Check, NotRun, Record, Remark
from pytest_ckpt.checks.scripts import endings, restarts
from pytest_ckpt.checks.scripts import files as script_files
from pytest_ckpt.checks.scripts.runs import ScriptRuns
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.result import Finding, root_cause_first

CHECKS: dict[str, Check] = {
    "processes": processes.processes_end_well,
    "writers": order.each_path_has_one_writer,
    "races": order.ranks_wait_for_each_other,
    "background": order.background_saves_finish,
    "source": saving.the_live_model_is_left_alone,
    "sharding": saving.the_model_is_sharded,
    "files": files.the_files_are_whole,
    "tokenizer and config": companions.tokenizers_and_configs_fit,
    "nodes": nodes.each_node_has_what_it_loads,
    "tensors": tensors.every_tensor_comes_back,
    "ties": tensors.ties_come_back,
    "settings": settings.settings_come_back,
    "parts": parts.parts_come_back,
    "observe": parts.observed_values_are_equal,
    "outputs": outputs.outputs_are_equal,
    "warnings": warnings.the_load_is_silent,
    "portability": portability.the_checkpoint_loads_elsewhere,
    "training": training.training_goes_on_alike,
    "optimizer": resharding.the_optimizer_is_carried,
    "interruption": interruption.a_cut_save_leaves_a_whole_checkpoint,
    "golden": golden.the_golden_can_be_read,
    "real weights": real_weights.the_first_load_is_faithful,
}
# The checks that take another form for a script, whose saves and loads are its own.
FOR_A_SCRIPT: dict[str, Callable[[ScriptRuns], Iterable[Remark]]] = {
    "processes": endings.the_runs_end_well,
    "sharding": endings.the_model_is_sharded,
    "files": script_files.the_files_are_whole,
    "nodes": nodes.each_node_can_restart,
    "tensors": script_files.each_file_is_the_live_model,
    "warnings": endings.the_restart_loads_every_key,
    "training": restarts.restarts_go_on_alike,
    "interruption": restarts.a_killed_save_can_be_restarted,
    **dict.fromkeys(
        ("ties", "settings", "outputs"), lambda _: [NotRun("a script's load shows only in training")]
    ),
}


@dataclass(frozen=True)
class Judgement:
    """`checks` has `passed`, `failed` or a reason for each. `skip` says why no finding is not yet a pass."""

    findings: list[Finding]
    checks: dict[str, str]
    notes: list[str]
    skip: str | None


def judge(record: Record) -> Judgement:
    remarks = {name: list(_run(name, record)) for name in CHECKS}
    every = [remark for each in remarks.values() for remark in each]
    notes = [each.text for each in (*record.events(Note), *every) if isinstance(each, Note)]
    skips = [launch.skipped for launch in record.launches]
    skips += [each.reason for each in every if isinstance(each, NotRun) and each.skips]
    return Judgement(
        root_cause_first(_merged(each for each in every if isinstance(each, Finding))),
        {name: _status(each) for name, each in remarks.items()},
        list(dict.fromkeys(notes)),
        next(filter(None, skips), None),
    )


def _run(name: str, record: Record) -> Iterable[Remark]:
    return (
        FOR_A_SCRIPT[name](record.script) if record.script and name in FOR_A_SCRIPT else CHECKS[name](record)
    )


def _status(remarks: list[Finding | Note | NotRun]) -> str:
    if any(isinstance(each, Finding) for each in remarks):
        return "failed"
    return next((each.reason for each in remarks if isinstance(each, NotRun)), "passed")


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each code that names things, in the words of the first."""
    merged: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = merged.setdefault(key := (finding.code, "" if finding.names else finding.message), finding)
        names, ranks = (
            list(dict.fromkeys(first.names + finding.names)),
            sorted({*first.ranks, *finding.ranks}),
        )
        merged[key] = replace(first, names=names, ranks=ranks)
    return list(merged.values())
