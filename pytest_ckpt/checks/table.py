"""Every check. All of them run on every record, or say why they cannot."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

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
from pytest_ckpt.checks.record import Check, Record
from pytest_ckpt.checks.scripts import disruptions, endings, exports, gpu, resizing, restarts
from pytest_ckpt.checks.scripts import files as script_files
from pytest_ckpt.checks.scripts.runs import ScriptRuns
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.result import CardRow, Finding, root_cause_first
from pytest_ckpt.core.verdicts import Caution, NotRun, Remark, Restored


def _either(of_a_route: Check, of_a_script: Callable[[ScriptRuns], Iterable[Remark]]) -> Check:
    """A check that takes another form for a script, whose saves and loads are its own."""
    return lambda record: of_a_script(record.script) if record.script else of_a_route(record)


def _of_routes(check: Check, reason: str = "a script's load shows only in training") -> Check:
    return _either(check, lambda _: [NotRun(reason)])


def _of_scripts(check: Callable[[ScriptRuns], Iterable[Remark]]) -> Check:
    return _either(lambda _: [NotRun("it is for scripts")], check)


CHECKS: dict[str, Check] = {
    "processes": _either(processes.processes_end_well, endings.the_runs_end_well),
    "writers": order.each_path_has_one_writer,
    "races": order.ranks_wait_for_each_other,
    "background": order.background_saves_finish,
    "source": _of_routes(saving.the_live_model_is_left_alone, "a script may change its model when it saves"),
    "sharding": _either(saving.the_model_is_sharded, endings.the_model_is_sharded),
    "files": _either(files.the_files_are_whole, script_files.the_files_are_whole),
    "tokenizer and config": _either(companions.tokenizers_and_configs_fit, exports.each_folder_fits_together),
    "nodes": _either(nodes.each_node_has_what_it_loads, nodes.each_node_can_restart),
    "tensors": _either(tensors.every_tensor_comes_back, script_files.each_file_is_the_live_model),
    "ties": _of_routes(tensors.ties_come_back),
    "settings": _of_routes(settings.settings_come_back),
    "parts": _of_routes(parts.parts_come_back),
    "observe": _of_routes(parts.observed_values_are_equal, "a script has no observe"),
    "outputs": _of_routes(outputs.outputs_are_equal),
    "warnings": _either(warnings.the_load_is_silent, endings.the_restart_loads_every_key),
    "portability": _of_routes(portability.the_checkpoint_loads_elsewhere, "a script restarts where it saved"),
    "training": _either(training.training_goes_on_alike, restarts.restarts_go_on_alike),
    "optimizer": _either(resharding.the_optimizer_is_carried, resizing.another_size_gets_the_same_state),
    "preemption": _of_scripts(disruptions.a_preempted_job_goes_on),
    "full disk": _of_scripts(disruptions.a_full_disk_loses_no_checkpoint),
    "rotation": _of_scripts(disruptions.finished_work_is_kept),
    "skipping": _of_scripts(disruptions.a_restart_skips_cheaply),
    "interruption": _either(
        interruption.a_cut_save_leaves_a_whole_checkpoint, disruptions.a_killed_save_can_be_restarted
    ),
    "memory": gpu.memory_does_not_grow,
    "GPU copies": gpu.copies_arrive_before_they_are_saved,
    "golden": golden.the_golden_can_be_read,
    "real weights": real_weights.the_first_load_is_faithful,
}


@dataclass(frozen=True)
class Judgement:
    """`checks` has `passed`, `failed` or a reason for each. `skip` says why no finding is not yet a pass."""

    findings: list[Finding]
    checks: dict[str, str]
    notes: list[str]
    skip: str | None
    cautions: list[Finding] = field(default_factory=list)
    card: list[CardRow] = field(default_factory=list)
    restored: dict[str, str] = field(default_factory=dict)

    def strictly(self) -> "Judgement":
        return replace(self, findings=root_cause_first([*self.findings, *self.cautions]), cautions=[])


def judge(record: Record) -> Judgement:
    remarks = {name: list(check(record)) for name, check in CHECKS.items()}
    every = [remark for each in remarks.values() for remark in each]
    notes = [each.text for each in (*record.events(Note), *every) if isinstance(each, Note)]
    skips = [launch.skipped for launch in record.launches]
    skips += [each.reason for each in every if isinstance(each, NotRun) and each.skips]
    return Judgement(
        root_cause_first(_merged(each for each in every if isinstance(each, Finding))),
        {name: _status(each) for name, each in remarks.items()},
        list(dict.fromkeys(notes)),
        next(filter(None, skips), None),
        root_cause_first(_merged(each.finding for each in every if isinstance(each, Caution))),
        list(dict.fromkeys(each for each in (*record.events(CardRow), *every) if isinstance(each, CardRow))),
        _restored([each for each in every if isinstance(each, Restored)]),
    )


def _restored(parts: list[Restored]) -> dict[str, str]:
    """A part is lost if any restart lost it."""
    lost = {each.part: each.status for each in parts if each.status == "lost"}
    return {str(each.part): lost.get(each.part, each.status) for each in parts}


def _status(remarks: list[Remark]) -> str:
    if any(isinstance(each, Finding) for each in remarks):
        return "failed"
    return next((each.reason for each in remarks if isinstance(each, NotRun)), "passed")


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each code that names things, in the words of the first."""
    merged: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        # Each lost part of a resume has a cause of its own.
        kind = finding.cause if finding.code in ("resume-diverged", "unverified") else ""
        first = merged.setdefault(key := (finding.code, kind if finding.names else finding.message), finding)
        names, ranks = (
            list(dict.fromkeys(first.names + finding.names)),
            sorted({*first.ranks, *finding.ranks}),
        )
        merged[key] = replace(first, names=names, ranks=ranks)
    return list(merged.values())
