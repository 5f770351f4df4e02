"""Save on every rank, and judge the act of saving: who wrote what, and what it did to the live model."""

from collections.abc import Callable
from pathlib import Path

from pytest_ckpt.checks.load_warnings import tidy
from pytest_ckpt.compat.torch_fsdp import clean_name, fsdp_version
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.phrasing import more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.recording.file_log import Operation, logging_writes, many_writers, unseen_writes
from pytest_ckpt.recording.listening import listening
from pytest_ckpt.scenarios.steps.reference import recorded
from pytest_ckpt.scenarios.steps.subject import Subject, Wrapped, prove_sharding
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.tensors import digest, digests, transient_names
from pytest_ckpt.topologies.wrapped import gather, settle, unwrap
from pytest_ckpt.workers.launch import Launched
from pytest_ckpt.workers.rank import Rank


def build_and_save(trial: Trial, truth: Path, rank: Rank) -> None:
    subject = Subject(trial, rank)
    save(subject, subject.wrap(recorded(subject, subject.source, truth)))


def save(
    subject: Subject,
    wrapped: Wrapped,
    function: Callable[..., object] | None = None,
    before_operation: Callable[[Operation], None] | None = None,
) -> None:
    """Call the route's save, or `function`, on the trial's checkpoint folder."""
    rank = subject.rank
    was_sharded = fsdp_version(wrapped.model)
    before = _live_digests(wrapped)
    if subject.route.saves:
        rank.tell("left out", [name for name in before if not subject.ctx.call(subject.route.saves, name)])

    def log(operation: Operation) -> None:
        rank.tell("operation", operation)
        if before_operation:
            before_operation(operation)

    rank.stage("save")
    # The log stays on until the process ends, for a save that goes on in a thread.
    rank.until_exit.close()
    rank.until_exit.enter_context(logging_writes(log))
    with listening(lambda message: rank.tell("said", f"rank {rank.index}: {tidy(message)}")):
        subject.ctx.call(function or subject.route.save, wrapped.handle, subject.trial.checkpoint)
    rank.stage("saved")
    if fsdp_version(wrapped.model) == was_sharded:
        after = _live_digests(wrapped)
    else:  # A Trainer shards its model only when it trains, which a save function may make it do.
        rank.barrier()
        after = {name: digest(tensor) for name, tensor in gather(wrapped.model).items() if name in before}
    subject.tell_sharding(wrapped.model)
    if changed := [name for name in {**before, **after} if before.get(name) != after.get(name)]:
        rank.tell("source changed", changed)


def _live_digests(wrapped: Wrapped) -> dict[str, str]:
    model = unwrap(settle(wrapped.model))
    transient = transient_names(model)
    return {clean_name(name): value for name, value in digests(model).items() if name not in transient}


def operations(done: Launched) -> dict[int, list[Operation]]:
    return {rank.index: rank.told["operation"] for rank in done.ranks}


def judge_save(trial: Trial, done: Launched) -> list[Finding]:
    built = done.told("as built")
    if any(each != built[0] for each in built[:: max(len(built) // len(done.ranks), 1)]):
        raise CannotRun("with fill=False every rank must build the same weights, and build() does not")
    trial.observed.while_saving = list(dict.fromkeys(done.told("said")))[:20]
    trial.note(*unseen_writes(operations(done)))
    findings = [
        *done.findings,
        *many_writers(operations(done), trial.checkpoint),
        *prove_sharding(trial, done),
    ]
    if names := list(dict.fromkeys(name for names in done.told("source changed") for name in names)):
        message = f"{names[0]} in the live model differs after the save{more(len(names) - 1)}"
        cause = "The save casts, merges or edits the model in place, and training would go on from there."
        fix = "Work on a copy: copy.deepcopy(model), or a state dict of new tensors."
        ranks = [rank.index for rank in done.ranks if rank.told["source changed"]]
        findings.append(Finding("source-changed", names, message, cause, fix, ranks))
    return findings
