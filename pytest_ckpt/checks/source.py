"""Judge the live model that a route saves.

It has to be sharded as the topology says, and the save has to leave it alone. With real weights it is itself
a load, and has to be the model that the files hold.
"""

from collections.abc import Iterator
from pathlib import Path

from pytest_ckpt.checks.record import Record
from pytest_ckpt.compat import bookkeeping
from pytest_ckpt.core.events import Built, Launch, Note, Sharded
from pytest_ckpt.core.phrasing import listed, more
from pytest_ckpt.core.result import Finding, NotRun, Remark
from pytest_ckpt.formats import Folder, read_folder
from pytest_ckpt.inspection.companions import surplus_layers
from pytest_ckpt.inspection.layout import faults_of, invalid_files
from pytest_ckpt.inspection.values import values_are_finite
from pytest_ckpt.inspection.weights import STANDARD, weights_in
from pytest_ckpt.recording.events import FirstLoad, Saved
from pytest_ckpt.state.state import Differences, assemble, compare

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
        if names := [*differences.tensors, *settings, *(part.name for part in differences.parts)]:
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
        if library and sum(share.held for share in shares) < whole * len(shares):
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


def the_first_load_is_faithful(record: Record) -> Iterator[Remark]:
    if not (load := next(iter(record.events(FirstLoad)), None)):
        yield NotRun("the model does not come from real weights")
        return
    folders = [_read(each) for each in (load.folder, load.adapter) if each]
    for folder in folders:
        yield from invalid_files(faults_of(folder))
        yield from values_are_finite(folder)
    if load.adapter and not any(load.adapter.glob("adapter_model.*")):
        yield from invalid_files({"adapter_model.safetensors": f"is not in {load.adapter}"})
    if lost := list(load.not_in_adapter):
        message = f"{lost[0]} is not in {load.adapter}, so the first load made it up{more(len(lost) - 1)}"
        yield Finding("tensor-missing", lost, message)
    if missing := sorted(load.keys.missing):
        message = (
            f"{missing[0]} is not in {load.folder}, so the first load made it up{more(len(missing) - 1)}"
        )
        yield Finding("tensor-missing", missing, message)
    if resized := sorted(load.keys.mismatched):
        message = f"{resized[0]} has another shape in {load.folder} than its config gives it"
        yield Finding("shape-changed", resized, message + more(len(resized) - 1))
    dropped = sorted(load.keys.unexpected)
    if surplus := surplus_layers(dropped, load.names):
        message = f"{surplus[0]} is in {load.folder}, whose config has no such layer{more(len(surplus) - 1)}"
        yield Finding("tensor-unexpected", surplus, message)
    elif dropped:
        yield Note(f"the first load dropped {listed(dropped)}")
    yield from _casts(load, folders[0])


def _read(path: Path) -> Folder:
    return read_folder(path, (file.name for file in path.iterdir() if not file.is_dir()))


def _casts(load: FirstLoad, folder: Folder) -> Iterator[Finding]:
    for weights in [weights for weights in weights_in(folder) if STANDARD.fullmatch(weights.file.name)][:1]:
        saved = {
            key: tensor.dtype
            for key, tensor in weights.contents.tensors.items()
            if "float" in tensor.dtype or key.endswith(".weight")
        }
        if cast := [key for key, dtype in saved.items() if load.dtypes.get(key, dtype) != dtype]:
            change = f"{saved[cast[0]]} in {weights.name} was first loaded as {load.dtypes[cast[0]]}"
            cause = (
                "from_pretrained casts every weight to one dtype, which is the config's if that names one."
            )
            yield Finding("dtype-changed", cast, f"{cast[0]}: {change}{more(len(cast) - 1)}", cause)
