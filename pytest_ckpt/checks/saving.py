"""Judge the act of saving: what it did to the live model, and whether that was sharded."""

from collections.abc import Iterator

from pytest_ckpt.checks.record import Record
from pytest_ckpt.compat import bookkeeping
from pytest_ckpt.core.events import Built, Launch, Note, Sharded
from pytest_ckpt.core.phrasing import more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.core.verdicts import NotRun, Remark
from pytest_ckpt.recording.events import Saved
from pytest_ckpt.state.compare import Differences, compare
from pytest_ckpt.state.state import assemble

_EDITED = (
    "The save casts, merges or edits the model in place, and training would go on from there.",
    "Work on a copy: copy.deepcopy(model), or a state dict of new tensors.",
)
_WHOLE = (
    "The route's wrap does not shard, so nothing was learnt about this topology.",
    "Shard in wrap (by fully_shard, parallelize_module or a ZeRO stage; give Accelerator an fsdp_plugin, or "
    "Trainer fsdp=), or set Route(topologies=...).",
)


def edits(save: Launch) -> Iterator[tuple[int, Differences]]:
    """For each rank and each save that all ranks finished, how the live model differs after it."""
    for saves in zip(*(rank.of(Saved) for rank in save.ranks), strict=False):
        after = [each.after for each in saves]
        if saves[0].before.sharded_by != saves[0].after.sharded_by:  # A Trainer shards only when it trains.
            after = assemble(after)
        for rank, each in enumerate(saves):
            yield (
                rank,
                compare(
                    after[rank].without(after[rank].transient), each.before.without(each.before.transient)
                ),
            )


def the_live_model_is_left_alone(record: Record) -> Iterator[Remark]:
    found = [pair for trip in record.saves() if trip.save for pair in edits(trip.save)]
    if not found:
        yield NotRun("no call of a save function was seen to its end")
    for rank, differences in found:
        added = tuple(bookkeeping.ADDED_BY_A_SAVE)
        settings = [name for name in differences.settings if not name.startswith(added)]
        if names := [*differences.tensors, *settings, *(each.name for each in differences.parts)]:
            message = f"{names[0]} in the live model differs after the save{more(len(names) - 1)}"
            yield Finding("source-changed", names, message, *_EDITED, [rank])


def the_model_is_sharded(record: Record) -> Iterator[Remark]:
    """By totals, as FSDP1's shards are uneven and may be empty."""
    wanted, is_proved = record.setup.sharding, False
    for launch in record.launches if wanted else ():
        shares = [each for rank in launch.ranks if (each := rank.last(Sharded))]
        if len(shares) < max(len(launch.ranks), 2):
            continue
        library, whole, is_proved = shares[0].library, launch.events(Built)[0].parameters, True
        if library and sum(each.held for each in shares) < whole * len(shares):
            if library != wanted and record.setup.route_wraps:
                yield Note(f"the route's wrap shards by {library}, though the topology asks for {wanted}")
        elif record.setup.route_wraps:
            message = (
                f"the model was not sharded: each of {len(shares)} ranks holds all of its {whole} parameters"
            )
            yield Finding("not-sharded", [], message, *_WHOLE, list(range(len(shares))))
        else:
            yield NotRun(f"{wanted} left each rank with all of the model's {whole} parameters", skips=True)
    if not is_proved:
        yield NotRun("no wrapped model was seen" if wanted else "the topology does not shard")
