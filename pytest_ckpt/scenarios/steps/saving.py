"""Save on every rank, and record what that writes, says and does to the live model."""

from collections.abc import Callable

from pytest_ckpt.core.events import FileOperation
from pytest_ckpt.recording.events import Saved
from pytest_ckpt.recording.listening import listening
from pytest_ckpt.recording.watch import Watch
from pytest_ckpt.scenarios.steps.reference import with_reference
from pytest_ckpt.scenarios.steps.subject import UnderTest, Wrapped
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.workers.rank import Rank

BeforeOperation = Callable[[FileOperation], None]


def build_and_save(trial: Trial, rank: Rank) -> None:
    subject = UnderTest(trial, rank)
    save(subject, subject.wrap(with_reference(subject, subject.source)[0]))


def save(
    subject: UnderTest,
    wrapped: Wrapped,
    function: Callable[..., object] | None = None,
    before_operation: BeforeOperation | None = None,
) -> None:
    """Call the route's save, or `function`, on the trial's checkpoint folder."""
    rank, function = subject.rank, function or subject.route.save
    assert function
    before = subject.state_of(wrapped.model)
    rank.stage("save")
    watch = log_files(subject, before_operation)
    with listening(rank.emit), subject.offloading():
        returned = subject.ctx.call(function, wrapped.handle, subject.on_own_node(subject.trial.checkpoint))
        watch.after_save(returned, wrapped.model, subject.ctx.optimizer)
    rank.emit(Saved(before, subject.state_of(wrapped.model)))
    subject.emit_sharding(wrapped.model)
    rank.stage("saved")


def log_files(subject: UnderTest, before_operation: BeforeOperation | None = None) -> Watch:
    """The log stays on until the process ends, for a save that goes on in a thread."""

    def log(operation: FileOperation) -> None:
        if operation.path != str(subject.values):
            subject.rank.emit(operation)
            if before_operation:
                before_operation(operation)

    subject.watch = subject.watch or Watch(subject.rank, log)
    subject.watch.log = log
    return subject.watch
