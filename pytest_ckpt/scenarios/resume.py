"""Train, save and go on. A new process that loads the checkpoint has to go on in the same way."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import nn

from pytest_ckpt.checks.record import Training, Trip
from pytest_ckpt.checks.training import first_divergence, steps_of
from pytest_ckpt.compat.cuda import deterministic_kernels
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import Launch, Note
from pytest_ckpt.core.route import Route
from pytest_ckpt.recording.events import Loaded, Reference
from pytest_ckpt.recording.listening import listening
from pytest_ckpt.scenarios.steps.loading import call_load, fresh_model, loading
from pytest_ckpt.scenarios.steps.model_cache import FRESH_SEED, SOURCE_SEED
from pytest_ckpt.scenarios.steps.saving import log_files, save
from pytest_ckpt.scenarios.steps.subject import Subject
from pytest_ckpt.scenarios.steps.training import Run, new_optimizer
from pytest_ckpt.scenarios.steps.trips import with_files
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.state.kinds import local
from pytest_ckpt.state.state import State, assemble
from pytest_ckpt.state.wrappers import unwrap
from pytest_ckpt.topologies.devices import move
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.workers.rank import Rank

_ONE_RANDOM_STATE = (
    "every rank resumes with one rank's random state, which is right only while all ranks draw alike; "
    "to be safe, save each rank's own"
)


@dataclass(frozen=True)
class Weights:
    """This rank's share of the model that a step starts from."""

    step: int
    state: State


def run(trial: Trial, in_step: bool = False) -> None:
    record, whole = trial.record, trial.launch(_train, None, in_step)
    trip = Trip(save=whole, saved_to=trial.checkpoint, step=Run.save_at)
    if whole.ok:
        trip = with_files(trial, _with_weights(trip, whole))
    record.trips.append(trip)
    if not (trip.folder and trip.folder.files):
        return
    resumed = trial.launch(_train, trip.reference, in_step)
    record.trips[-1] = replace(trip, load=resumed)
    if not resumed.ok:
        return
    again = None
    if first_divergence(resumed, whole):
        trial.empty_checkpoint()
        if not in_step and _share_one_random_state(resumed, whole):
            del record.trips[-1], record.launches[-2:]
            trial.note(_ONE_RANDOM_STATE)
            return run(trial, in_step=True)
        # Had the runs agreed, that would have proved them deterministic. Now it has to be checked.
        again = trial.launch(_train, None, in_step)
    record.trainings.append(Training(whole, resumed, Run.save_at, again))


def _with_weights(trip: Trip, whole: Launch) -> Trip:
    def at(step: int) -> Sequence[State]:
        states = assemble([each.state for each in whole.events(Weights) if each.step == step])
        return [state.without(state.transient) for state in states]

    by_rank = at(Run.save_at)
    earlier = {f"from before step {step}": at(step)[0] for step in range(Run.save_at)}
    reference = replace(whole.events(Reference)[0], expected=by_rank[0])
    return replace(trip, reference=reference, by_rank=by_rank, earlier=earlier)


def _share_one_random_state(resumed: Launch, whole: Launch) -> bool:
    restored, saved = (
        {
            steps[Run.save_at].parts["random state"]["torch"]
            for steps in steps_of(each)
            if Run.save_at in steps
        }
        for each in (resumed, whole)
    )
    return len(restored) == 1 and restored < saved


def _train(trial: Trial, resumes: Reference | None, in_step: bool, rank: Rank) -> None:
    subject = Subject(trial, rank)
    model = move(fresh_model(subject, resumes), subject.ctx.device) if resumes else subject.source()
    built, trained = subject.state_of(model), list[int]()
    rank.emit(Reference(built, built, subject.left_out(built.tensors)))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CannotRun("the model has nothing to train")
    rank.stage("forward")
    inputs = subject.inputs(model)
    if inputs is None:
        if trial.topology.distributed:
            raise CannotRun("no inputs are known to train this model on several ranks; give Case(inputs=...)")
        rank.emit(Note("no inputs are known for this model, so it was trained without a forward pass"))

    def before_step(wrapped: nn.Module, step: int) -> None:
        start.close()
        state = subject.state_of(wrapped)
        rank.emit(Weights(step, state))
        if not trained:
            subject.emit_sharding(wrapped)
            if resumes and step == Run.save_at:
                rank.emit(Loaded(state.without(state.transient), built.digests()))
        trained.append(step)

    training = Run(subject, inputs, resumes is not None, in_step, before_step)
    seed_everything(FRESH_SEED if resumes else SOURCE_SEED)
    with (
        deterministic_kernels() if subject.ctx.device.type == "cuda" else nullcontext(),
        ExitStack() as start,
    ):
        (_train_by_route if subject.route.train else _train_around_route)(subject, model, training, start)
    if not resumes and sorted(set(trained)) != list(range(training.steps)):
        rank.stage("train")
        raise ValueError(f"train must call ctx.training.loss for each of its {training.steps} steps")


def _train_by_route(subject: Subject, model: nn.Module, training: Run, start: ExitStack) -> None:
    """Whatever the route does before its first step counts as its load. `start` is closed at that step."""
    assert subject.route.train
    if refusal := subject.trial.topology.refuses(model):
        raise CannotRun(refusal)
    if training.resuming:
        start.enter_context(loading(subject, model, []))
    else:
        subject.rank.stage("begin")
        start.enter_context(listening(subject.rank.emit))
        log_files(subject)
    with subject.offloading():
        replace(subject.ctx, training=training).call(subject.route.train, model, subject.trial.checkpoint)


def _train_around_route(subject: Subject, model: nn.Module, training: Run, start: ExitStack) -> None:
    optimizer, scheduler = new_optimizer(model)  # Before wrapping, for a wrap that prepares both.
    subject.ctx = replace(subject.ctx, optimizer=optimizer, scheduler=scheduler)
    wrapped = subject.wrap(model)
    optimizer.param_groups[0]["params"] = [each for each in wrapped.model.parameters() if each.requires_grad]
    if training.resuming:
        with loading(subject, model, []):
            if unwrap(call_load(subject, wrapped, subject.trial.checkpoint)[0]) is not unwrap(wrapped.model):
                raise ValueError(
                    "in resume, load must fill and return `fresh`, whose parameters ctx.optimizer holds"
                )
        subject.rank.barrier()
    wrapped.model.train()
    for step in range(training.save_at if training.resuming else 0, training.steps):
        training.loss(wrapped.model, step, optimizer, scheduler).backward()
        for parameter in optimizer.param_groups[0]["params"]:
            # DCP cannot load an optimizer in which only some parameters have state.
            if parameter.grad is None and local(parameter).numel():
                parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step + 1 == training.save_at and not training.resuming:
            save(subject, wrapped)
            subject.rank.barrier()


def unsuited(route: Route, topology: Topology) -> str | None:
    return (
        None
        if route.resumable
        else f"route {route.name} does not save training state; resume needs resumable=True"
    )


RESUME = Scenario("resume", run, unsuited)
