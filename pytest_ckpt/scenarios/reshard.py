"""Save on some ranks, and load on fewer, on more, on one and in another layout."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_ckpt.checks.record import RoundTrip
from pytest_ckpt.compat.deepspeed_engine import is_engine
from pytest_ckpt.core.declared import Route
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.job import Placement, place
from pytest_ckpt.recording.events import Reference
from pytest_ckpt.recording.training import OptimizerShare
from pytest_ckpt.routes import topologies_of
from pytest_ckpt.scenarios.steps.loading import call_load, fresh_model
from pytest_ckpt.scenarios.steps.saving import build_and_save, save
from pytest_ckpt.scenarios.steps.subject import UnderTest, Wrapped
from pytest_ckpt.scenarios.steps.training import wrap_with_optimizer
from pytest_ckpt.scenarios.steps.trips import complete, saved_by
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.state.state import read_module
from pytest_ckpt.state.wrappers import bare_tensors
from pytest_ckpt.topologies.topology import Topology
from pytest_ckpt.workers.rank import Rank

# Where else a topology's checkpoint is loaded, if the route runs there.
_OTHER_LAYOUTS = {"fsdp1": "tp", "fsdp2": "tp", "tp": "fsdp2", "hsdp": "fsdp2-tp", "fsdp2-tp": "fsdp2"}

Target = tuple[str, Trial, Placement]
"""Where to load: in words, as a trial with that topology, and on which ranks."""


def run(trial: Trial) -> None:
    trip, start = (
        saved_by(trial, trial.launch(build_and_save, saves=True)),
        f"saved on {trial.job.placement.world_size} ranks",
    )
    reached = []
    for where, there, on in _targets(trial):
        load = complete(there, replace(trip, label=f"{start}, loaded on {where}"), on).load
        if load is None:
            return
        if load.skipped:  # The model does not suit that layout, which says nothing of the others.
            trial.note(f"not loaded on {where}: {load.skipped}")
            trial.record.launches.remove(load)
            trial.record.trips.pop()
        else:
            reached.append((where, there, on))
    if not reached:
        raise CannotRun("the model suits no other number of ranks and no other layout")
    trial.note(f"{start}, loaded on {' and '.join(where for where, _, _ in reached)}")
    if trip.reference and trial.route.spec.resumable and not trial.route.spec.train and trial.is_sound():
        _carry_the_optimizer(trial, reached, trip.reference, start)


def _targets(trial: Trial) -> Iterator[Target]:
    saved_on, row = trial.job.placement, trial.topology.row
    # A group of one, for a load that expects its model to be wrapped.
    is_always_wrapped = trial.route.spec.sharded_load is True
    for size in sorted({1, max(saved_on.world_size - row, 1), saved_on.world_size + row}):
        try:
            yield (
                str(size),
                trial,
                place(saved_on.device, trial.machine.gpus, size, distributed=size > 1 or is_always_wrapped),
            )
        except CannotRun as reason:
            trial.note(f"not loaded on {size} ranks: {reason}")
    if (other := _OTHER_LAYOUTS.get(trial.job.topology)) in topologies_of(trial.route.spec):
        yield (
            f"{saved_on.world_size} as {other}",
            replace(trial, job=replace(trial.job, topology=str(other))),
            saved_on,
        )


def _carry_the_optimizer(trial: Trial, targets: list[Target], source: Reference, start: str) -> None:
    trial.empty_checkpoint()
    saved = trial.launch(_step_and_save, saves=True)
    if saved.skipped:
        trial.note(f"the optimizer's state was not carried: {saved.skipped}")
        trial.record.launches.remove(saved)
    for where, there, on in targets if saved.ok else ():
        label = f"{start} with an optimizer, loaded on {where}"
        load = there.launch(_load, source, on=on)
        if load.skipped:
            trial.note(f"the optimizer's state was not compared on {where}: {load.skipped}")
            trial.record.launches.remove(load)
        else:
            trial.record.trips.append(RoundTrip(save=saved, load=load, label=label))


def _step_and_save(trial: Trial, rank: Rank) -> None:
    subject = UnderTest(trial, rank)
    model = subject.source()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CannotRun("the model has nothing to train")
    wrapped, optimizer = wrap_with_optimizer(subject, model), subject.ctx.optimizer
    if is_engine(wrapped.model):
        raise CannotRun("ZeRO's partitions fit only the number of ranks that wrote them")
    rank.stage("train")
    for _ in range(2):
        # Its own values are a gradient on which all copies of a parameter agree, and need no inputs.
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = parameter.detach().clone() if parameter.numel() else None
        optimizer.step()
        subject.ctx.scheduler.step()
    optimizer.zero_grad()
    _emit_optimizer(subject, wrapped)
    save(subject, wrapped)


def _load(trial: Trial, source: Reference, rank: Rank) -> None:
    subject = UnderTest(trial, rank)
    wrapped = wrap_with_optimizer(subject, fresh_model(subject, source))
    rank.stage("load")
    call_load(subject, wrapped, trial.checkpoint)
    _emit_optimizer(subject, wrapped)


def _emit_optimizer(subject: UnderTest, wrapped: Wrapped) -> None:
    subject.rank.stage("record")
    model, regions = bare_tensors(wrapped.model), read_module(wrapped.model).regions
    share = OptimizerShare.of(subject.ctx.optimizer, model, regions, subject.values)
    if share.flat.tensors:
        raise CannotRun("FSDP1 hides which parameter it is of, on one rank or without use_orig_params")
    subject.rank.emit(share)


def unsuited(route: Route, topology: Topology) -> str | None:
    if not topology.distributed:
        return "reshard needs a topology with several ranks"
    return (
        None
        if route.sharded_load
        else f"route {route.name} loads in one process; reshard needs sharded_load=True"
    )


RESHARD = Scenario("reshard", run, unsuited, extra_ranks=1)
