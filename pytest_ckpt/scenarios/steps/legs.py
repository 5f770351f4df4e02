"""One run of a chain of restarts, on its ranks."""

import shutil
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

from torch import nn

from pytest_ckpt.compat.cuda import deterministic_kernels
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import FileOperation, Note
from pytest_ckpt.recording.events import Reference
from pytest_ckpt.recording.listening import listening
from pytest_ckpt.scenarios.steps.loading import call_load, fresh_model, loading
from pytest_ckpt.scenarios.steps.model_cache import FRESH_SEED, SOURCE_SEED
from pytest_ckpt.scenarios.steps.saving import log_files, save
from pytest_ckpt.scenarios.steps.subject import UnderTest
from pytest_ckpt.scenarios.steps.training import FarEnough, Leg, RouteTraining, wrap_with_optimizer
from pytest_ckpt.scenarios.trial import Trial
from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.state.wrappers import unwrap
from pytest_ckpt.topologies.devices import move
from pytest_ckpt.workers.rank import Rank

Watch = Callable[[FileOperation], None] | None


def train_leg(
    trial: Trial, leg: Leg, source: Reference | None, rank: Rank, before_operation: Watch = None
) -> None:
    """A leg that resumes needs the `source`, for what the route leaves out."""
    subject = UnderTest(trial, rank)
    model = move(fresh_model(subject, source), subject.ctx.device) if source else subject.source(trains=True)
    built = subject.state_of(model)
    rank.emit(Reference(built, built, subject.left_out))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CannotRun("the model has nothing to train")
    rank.stage("forward")
    if (inputs := subject.inputs(model)) is None:
        if trial.topology.distributed:
            raise CannotRun("no inputs are known to train this model on several ranks; give Case(inputs=...)")
        rank.emit(Note("no inputs are known for this model, so it was trained without a forward pass"))
    run = RouteTraining(subject, leg, inputs, built.digests() | built.extra_states())
    seed_everything(FRESH_SEED if leg.start else SOURCE_SEED)
    with deterministic_kernels() if subject.ctx.device.type == "cuda" else nullcontext(), suppress(FarEnough):
        with run.watching(model), run.load:
            (_by_route if subject.route.train else _around_route)(subject, model, run, before_operation)
        if not leg.start and sorted(set(run.trained)) != list(range(run.steps)):
            rank.stage("train")
            raise ValueError(f"train must call ctx.training.loss for each of its {run.steps} steps")


def _by_route(subject: UnderTest, model: nn.Module, run: RouteTraining, before_operation: Watch) -> None:
    """Whatever the route does before its first step counts as its load."""
    if refusal := subject.trial.topology.refuses(model):
        raise CannotRun(refusal)
    log_files(subject, before_operation).follow_optimizers()
    if run.resuming:
        run.load.enter_context(loading(subject, model, [], logs=False))
    else:
        subject.rank.stage("begin")
        run.load.enter_context(listening(subject.rank.emit))
    with subject.offloading():
        replace(subject.ctx, training=run).call(
            subject.route.train, model, subject.on_own_node(subject.trial.checkpoint)
        )


def _around_route(subject: UnderTest, model: nn.Module, run: RouteTraining, before_operation: Watch) -> None:
    wrapped, path = wrap_with_optimizer(subject, model), subject.trial.checkpoint
    if run.resuming:
        with loading(subject, model, []):
            if unwrap(call_load(subject, wrapped, path)[0]) is not unwrap(wrapped.model):
                raise ValueError(
                    "in resume, load must fill and return `fresh`, whose parameters ctx.optimizer holds"
                )
        subject.rank.barrier()
        if run.leg.save_at and not run.leg.overwrites and subject.ctx.local_rank == 0:
            shutil.rmtree(own := subject.on_own_node(path))
            own.mkdir()
        subject.rank.barrier()
    wrapped.model.train()
    for step in range(run.leg.start, run.steps):
        run.take_step(wrapped.model, step)
        if step + 1 == run.leg.save_at:
            save(subject, wrapped, before_operation=before_operation)
            subject.rank.barrier()
