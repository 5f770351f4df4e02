"""Save, change the weights, and save to the same folder: the second model has to come back."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from pytest_ckpt.checks.record import RoundTrip
from pytest_ckpt.core.job import Placement
from pytest_ckpt.recording.events import Reference, Saved
from pytest_ckpt.scenarios.steps.loading import load
from pytest_ckpt.scenarios.steps.saving import save, with_reference
from pytest_ckpt.scenarios.steps.subject import UnderTest
from pytest_ckpt.scenarios.steps.trips import complete, saved_by
from pytest_ckpt.scenarios.trial import Scenario, Trial
from pytest_ckpt.state.fill import nudge
from pytest_ckpt.state.state import assemble
from pytest_ckpt.state.wrappers import reshard, unwrap
from pytest_ckpt.workers.rank import Rank

_WEIGHTS = re.compile(r"((?:.*/)?[^.]+)(|\..+)\.(?:safetensors|bin|pt)")  # A stem, and any variant.


@dataclass(frozen=True)
class Stamps:
    """Each file's inode, time and size, by which one that a later save did not touch is known."""

    files: dict[str, tuple[int, int, int]]


def run(trial: Trial) -> None:
    trip, route = _overwrite(trial, None, None), trial.route.spec
    if route.resave and trial.is_sound():
        saved = trial.launch(
            _save_over_source, trip.reference, on=Placement(trial.job.placement.device), saves=True
        )
        complete(
            trial,
            replace(
                saved_by(trial, saved),
                reference=trip.reference,
                label="saving a loaded model over its source",
            ),
        )
    layouts = [(index, None) for index in range(len(route.earlier))]
    for earlier, later in (
        [*layouts, *((None, index) for index in range(len(route.later)))] if trial.is_sound() else ()
    ):
        trial.empty_checkpoint()
        _overwrite(trial, earlier, later)


def _overwrite(trial: Trial, earlier: int | None, later: int | None) -> RoundTrip:
    """Either save is the route's own, or the one of its `earlier` or `later` with that index."""
    saved = trial.launch(_save_twice, earlier, later, saves=True)
    trip, changes_layout = saved_by(trial, saved), (earlier, later) != (None, None)
    if saved.skipped and later is not None:  # The model has no such layout.
        trial.record.experiments.append(trial.record.launches.pop())
        return trip
    if saved.ok:
        (first,), now = saved.events(Stamps), stamps(trial.checkpoint).files
        written = [name for name, stamp in now.items() if first.files.get(name) != stamp]
        variants = _other_variants(first.files, written) if changes_layout else []
        stale = [name for name in now if name not in written and name not in variants]
        old = assemble([rank.of(Saved)[0].before for rank in saved.ranks])[0]
        destroyed = [name for name in variants if name not in now]
        trip = replace(trip, stale=stale, destroyed=destroyed, earlier={"of the first save": old})
    if changes_layout:
        trip = replace(trip, label="over a save in another layout", changes_layout=True)
    return complete(trial, trip)


def _other_variants(first: Iterable[str], written: Iterable[str]) -> list[str]:
    """The weight files of the first save that have a stem of the second's, but none of its variants."""

    def parse(names: Iterable[str]) -> dict[str, tuple[str, str]]:
        matches = {name: _WEIGHTS.fullmatch(re.sub(r"-\d{5}-of-\d{5}", "", name)) for name in names}
        return {name: (match[1], match[2]) for name, match in matches.items() if match}

    second = set(parse(written).values())
    stems = {stem for stem, _ in second}
    return [
        name
        for name, (stem, variant) in parse(first).items()
        if stem in stems and (stem, variant) not in second
    ]


def stamps(folder: Path) -> Stamps:
    stats = {
        str(file.relative_to(folder)): file.stat() for file in sorted(folder.rglob("*")) if file.is_file()
    }
    return Stamps({name: (stat.st_ino, stat.st_mtime_ns, stat.st_size) for name, stat in stats.items()})


def changed_source(subject: UnderTest) -> nn.Module:
    model = subject.source()
    nudge(model, subject.fallbacks)
    return model


def _save_twice(trial: Trial, earlier: int | None, later: int | None, rank: Rank) -> None:
    """Both saves in one process, as in training, where a cached state dict goes stale."""
    subject = UnderTest(trial, rank)
    with_reference(subject, lambda: changed_source(subject))
    wrapped = subject.wrap(subject.source())
    save(subject, wrapped, None if earlier is None else subject.route.earlier[earlier])
    rank.barrier()
    if rank.index == 0:
        rank.emit(stamps(trial.checkpoint))
    nudge(unwrap(reshard(wrapped.model)), subject.fallbacks)
    rank.barrier()
    save(subject, wrapped, None if later is None else subject.route.later[later])


def _save_over_source(trial: Trial, reference: Reference, rank: Rank) -> None:
    subject = UnderTest(trial, rank)
    subject.on_disk += reference.expected.tensors.values()
    models, *_ = load(subject, trial.checkpoint, reference)
    save(subject, subject.wrap(models[0]))


OVERWRITE = Scenario("overwrite", run)
