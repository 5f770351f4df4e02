"""The table of checks, and the judge that applies it to a record."""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from pytest_ckpt.checks import (
    elsewhere,
    files,
    folders,
    interruption,
    order,
    outputs,
    parts,
    processes,
    resizing,
    settings,
    source,
    tensors,
    training,
    warnings,
)
from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.scripts import disruptions, endings, gpu, restarts, sharding
from pytest_ckpt.checks.scripts import files as script_files
from pytest_ckpt.checks.scripts.runs import ScriptRuns
from pytest_ckpt.core.events import Note
from pytest_ckpt.core.result import (
    NOT_APPLICABLE,
    CardRow,
    Caution,
    Finding,
    NotRun,
    Remark,
    Restored,
    root_cause_first,
)


class Subject(enum.Flag):
    """What a record is of. A folder on disk has the rows of `inspection.inspect.CHECKS`; see `folders`."""

    ROUTE = enum.auto()
    SCRIPT = enum.auto()


@dataclass(frozen=True)
class Check:
    """A row of the table. Rows of one name are one promise, which each judges from its subject's evidence."""

    name: str
    judge: Callable[[Record], Iterable[Remark]]
    subjects: Subject = Subject.ROUTE | Subject.SCRIPT


def _of_routes(name: str, judge: Callable[[Record], Iterable[Remark]]) -> Check:
    return Check(name, judge, Subject.ROUTE)


def _of_scripts(name: str, judge: Callable[[ScriptRuns], Iterable[Remark]]) -> Check:
    return Check(name, lambda record: judge(record.script) if record.script else (), Subject.SCRIPT)


def _of_the_reference(name: str, judge: Callable[[ScriptRuns], Iterable[Remark]]) -> Check:
    """What cannot be verified in any scenario fails `resume`, and skips the disruptions beside it."""

    def once(runs: ScriptRuns) -> Iterator[Remark]:
        for remark in judge(runs):
            is_repeated = runs.leaves_resume_to_its_test and runs.tried_to_resume
            if is_repeated and isinstance(remark, Finding) and remark.code == "unverified":
                remark = NotRun("see the unverified restart", skips=True)
            yield remark

    return _of_scripts(name, once)


TABLE = (
    _of_routes("processes", processes.processes_end_well),
    _of_the_reference("processes", endings.the_runs_end_well),
    Check("writers", order.each_path_has_one_writer),
    Check("races", order.ranks_wait_for_each_other),
    Check("background", order.background_saves_finish),
    _of_routes("source", source.the_live_model_is_left_alone),
    _of_routes("sharding", source.the_model_is_sharded),
    _of_scripts("sharding", sharding.the_model_is_sharded),
    _of_routes("files", files.the_files_are_whole),
    _of_the_reference("files", script_files.the_files_are_whole),
    Check("tokenizer and config", folders.tokenizers_and_configs_fit),
    Check("agreement", folders.the_files_agree),
    _of_routes("nodes", elsewhere.each_node_has_what_it_loads),
    _of_scripts("nodes", elsewhere.each_node_can_restart),
    _of_routes("tensors", tensors.every_tensor_comes_back),
    _of_the_reference("tensors", script_files.each_file_is_the_live_model),
    Check("exports", processes.exports_can_be_loaded, Subject.SCRIPT),
    Check("ties", tensors.ties_come_back),
    Check("settings", settings.settings_come_back),
    _of_routes("parts", parts.parts_come_back),
    _of_routes("observe", parts.observed_values_are_equal),
    _of_routes("outputs", outputs.outputs_are_equal),
    _of_routes("warnings", warnings.the_load_is_silent),
    _of_scripts("warnings", endings.the_restart_loads_every_key),
    _of_routes("portability", elsewhere.the_checkpoint_loads_elsewhere),
    _of_routes("training", training.training_goes_on_alike),
    _of_the_reference("training", restarts.restarts_go_on_alike),
    Check("optimizer", resizing.another_size_gets_the_same_state),
    _of_routes("interruption", interruption.a_cut_save_leaves_a_whole_checkpoint),
    _of_scripts("interruption", disruptions.a_killed_save_can_be_restarted),
    _of_scripts("preemption", disruptions.a_preempted_job_goes_on),
    _of_scripts("full disk", disruptions.a_full_disk_loses_no_checkpoint),
    _of_scripts("rotation", disruptions.finished_work_is_kept),
    _of_scripts("skipping", disruptions.a_restart_skips_cheaply),
    Check("memory", gpu.memory_does_not_grow, Subject.SCRIPT),
    Check("GPU copies", gpu.copies_arrive_before_they_are_saved, Subject.SCRIPT),
    _of_routes("golden", elsewhere.the_golden_can_be_read),
    _of_routes("real weights", source.the_first_load_is_faithful),
)
CHECKS = tuple(dict.fromkeys(check.name for check in TABLE))


def remarks_of(name: str, record: Record) -> Iterator[Remark]:
    subject = Subject.SCRIPT if record.script else Subject.ROUTE
    rows = [check for check in TABLE if check.name == name and subject in check.subjects]
    if not rows:
        yield NotRun(NOT_APPLICABLE)
    for check in rows:
        yield from check.judge(record)


@dataclass(frozen=True)
class Judgement:
    """What the checks have made of one record.

    `checks` maps each check's name to `passed`, `failed` or the reason why it did not run. `skip` is set
    when nothing failed, but too little was checked to pass.
    """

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
    """Apply every check to the record of a route or a script. It starts no process and changes nothing.

    Findings of one code are merged, and those that may have caused the others come first.
    """
    remarks = {name: list(remarks_of(name, record)) for name in CHECKS}
    every = [remark for each in remarks.values() for remark in each]
    notes = [each.text for each in (*record.events(Note), *every) if isinstance(each, Note)]
    skips = [launch.skipped for launch in record.launches]
    skips += [remark.reason for remark in every if isinstance(remark, NotRun) and remark.skips]
    return Judgement(
        root_cause_first(_merged(remark for remark in every if isinstance(remark, Finding))),
        {name: _status(each) for name, each in remarks.items()},
        list(dict.fromkeys(notes)),
        next(filter(None, skips), None),
        root_cause_first(_merged(remark.finding for remark in every if isinstance(remark, Caution))),
        list(dict.fromkeys(each for each in (*record.events(CardRow), *every) if isinstance(each, CardRow))),
        _restored([remark for remark in every if isinstance(remark, Restored)]),
    )


def _restored(parts: list[Restored]) -> dict[str, str]:
    """A part is lost if any restart lost it."""
    lost = {part.part: part.status for part in parts if part.status == "lost"}
    return {str(part.part): lost.get(part.part, part.status) for part in parts}


def _status(remarks: list[Remark]) -> str:
    if any(isinstance(remark, Finding) for remark in remarks):
        return "failed"
    return next((remark.reason for remark in remarks if isinstance(remark, NotRun)), "passed")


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
