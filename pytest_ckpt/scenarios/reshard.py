"""Save on some ranks, and load on fewer, on more and on one."""

from dataclasses import replace

from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.placement import place
from pytest_ckpt.core.route import Route
from pytest_ckpt.scenarios.steps.saving import build_and_save
from pytest_ckpt.scenarios.steps.trips import complete, saved_by
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.topologies.topology import Topology


def run(trial: Trial) -> None:
    trip, saved_on = saved_by(trial, trial.launch(build_and_save)), trial.job.placement.world_size
    # A group of one, for a load that expects its model to be wrapped.
    is_always_wrapped = trial.route.spec.sharded_load is True
    loaded_on = []
    for size in sorted({1, max(saved_on - 1, 1), saved_on + 1}):
        try:
            on = place(
                trial.job.placement.device,
                trial.machine.gpus,
                size,
                distributed=size > 1 or is_always_wrapped,
            )
        except CannotRun as reason:
            trial.note(f"not loaded on {size} ranks: {reason}")
            continue
        if (
            complete(trial, replace(trip, label=f"saved on {saved_on} ranks, loaded on {size}"), on).load
            is None
        ):
            return
        loaded_on.append(str(size))
    trial.note(f"saved on {saved_on} ranks, loaded on {' and '.join(loaded_on)}")


def unsuited(route: Route, topology: Topology) -> str | None:
    if not topology.distributed:
        return "reshard needs a topology with several ranks"
    return (
        None
        if route.sharded_load
        else f"route {route.name} loads in one process; reshard needs sharded_load=True"
    )


RESHARD = Scenario("reshard", run, unsuited, extra_ranks=1)
