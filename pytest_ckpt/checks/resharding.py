"""An optimizer's state has to arrive whole on another number of ranks, or in another layout."""

from collections.abc import Iterator
from typing import Any

from pytest_ckpt.checks.record import Record
from pytest_ckpt.checks.resume import of_optimizer, same
from pytest_ckpt.core.events import Launch
from pytest_ckpt.core.phrasing import listed
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark
from pytest_ckpt.recording.events import OptimizerShare
from pytest_ckpt.recording.training import Fingerprint
from pytest_ckpt.state.state import assemble


def the_optimizer_is_carried(record: Record) -> Iterator[Remark]:
    trips = [trip for trip in record.trips if trip.load and trip.load.ok and trip.load.events(OptimizerShare)]
    if not trips:
        yield NotRun("no optimizer was loaded on other ranks")
    for trip in trips:
        assert trip.save
        assert trip.load
        saved = {name: value for values in _by_rank(trip.save) for name, value in values.items()}
        for rank, loaded in enumerate(_by_rank(trip.load)):
            held = {*trip.load.events(OptimizerShare)[rank].parameters}
            differing = {
                name: (loaded.get(name), was)
                for name, was in saved.items()
                if (name in loaded or name.rpartition(".")[0] in held) and not same(loaded.get(name), was)
            }
            if differing:
                names = [f"optimizer: {name}" for name in differing]
                message = f"the optimizer's state differs after the load: {listed(list(differing))}"
                yield trip.labelled(
                    Finding("resume-diverged", names, message, *of_optimizer(differing), [rank])
                )


def _by_rank(launch: Launch) -> list[dict[str, Any]]:
    """Whole tensors, and numbers in place of those with one element."""
    return [
        {
            name: Fingerprint.of(each) if each.shape else float(each.read())
            for name, each in state.tensors.items()
        }
        | state.settings
        for state in assemble([share.state for share in launch.events(OptimizerShare)])
    ]
