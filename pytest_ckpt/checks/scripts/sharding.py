"""How a script has spread its model over its ranks."""

from collections.abc import Iterator

from pytest_ckpt.checks.scripts.runs import ScriptRuns
from pytest_ckpt.core.events import Built, Launch, Sharded
from pytest_ckpt.core.result import NotRun, Remark
from pytest_ckpt.scripts.events import (
    Weights,
)

_TOPOLOGIES = {
    "FSDP1": "fsdp1",
    "FSDP2": "fsdp2",
    "DTensor": "tp",
    "ZeRO-1": "zero1",
    "ZeRO-2": "zero2",
    "ZeRO-3": "zero3",
}


def topology_of(launch: Launch) -> str:
    """By what the ranks hold, and not by what the script asked for."""
    shares, built = launch.events(Sharded), launch.events(Built)
    if (
        shares
        and shares[0].library
        and sum(share.held for share in shares) < built[0].parameters * len(shares)
    ):
        if shares[0].library == "FSDP2" and (mesh := _mesh_of(launch)):
            return mesh
        return _TOPOLOGIES.get(shares[0].library, shares[0].library.lower())
    if not built:
        return "unknown"
    return "ddp" if len(launch.ranks) > 1 else "single"


def _mesh_of(launch: Launch) -> str | None:
    """FSDP2 alone cuts only the rows, and keeps each of them once."""
    regions = launch.events(Weights)[0].state.regions.values()
    if any(len(region.indexes) > 1 and len(region.indexes[1]) < region.shape[1] for region in regions):
        return "fsdp2-tp"
    held = sum(event.held for event in launch.events(Sharded))
    return "hsdp" if held >= 2 * launch.events(Built)[0].parameters else None


def the_model_is_sharded(runs: ScriptRuns) -> Iterator[Remark]:
    shares = runs.whole.launch.events(Sharded)
    if topology_of(runs.whole.launch) in ("single", "ddp", "unknown"):
        library = shares[0].library if shares else None
        yield NotRun(
            f"{library} left each rank with the whole model" if library else "the script does not shard"
        )
