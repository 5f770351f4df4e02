"""DeepSpeed's ZeRO checkpoints.

Each rank's optimizer file has its part of the float32 weights, flat. Up to stage 2 one model file has the
whole weights as well. At stage 3 each rank has a model file with empty placeholders: the first is given the
whole tensors in their place, and the others none.
"""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pytest_ckpt.formats import pickles, torch_save
from pytest_ckpt.formats.contents import Contents, Invalid
from pytest_ckpt.formats.readers import Joined, Reader, check_shape
from pytest_ckpt.state.tensors import LazyTensor

MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_T = TypeVar("_T")


def read(file: Path) -> Contents | None:
    name = MODEL_FILE.fullmatch(file.name)
    if not name or (own := torch_save.read(file)) is None:
        return None
    if not any(key.startswith("param_shapes.") for key in own.others):  # DeepSpeed without ZeRO.
        return own
    is_partitioned = name[1] is not None
    whole = {
        key: each
        for key, each in own.tensors.items()
        if not key.startswith("frozen_param_fragments.") and (each.numel or not is_partitioned)
    }
    if is_partitioned and int(name[1]):
        return replace(own, tensors=whole)
    try:
        ranks = range(own.values["dp_world_size"])
        optimizers = [
            _beside(file, f"zero_pp_rank_{rank}_mp_rank_{name[2]}_optim_states.pt") for rank in ranks
        ]
        if own.values.get("mp_world_size", 1) > 1 or any(file.parent.glob("*expert*_model_states.pt")):
            return replace(own, tensors=whole, is_opaque=True)
        if not is_partitioned:
            return replace(own, tensors=whole, masters=_under_all_names(own, _stage_2(own, optimizers)))
        models = [
            own,
            *(_beside(file, f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in ranks[1:]),
        ]
        masters = _under_all_names(own, _stage_3(own, models, optimizers))
        dtypes = {key: each.dtype for key, each in own.tensors.items()}
        for key, master in masters.items():
            assert isinstance(master.read, Joined)
            whole[key] = replace(master.read, dtype=dtypes.get(key, master.dtype)).lazy()
    except pickles.DAMAGE as error:
        raise Invalid(f"does not fit the ZeRO files beside it: {error}") from None
    return replace(own, tensors=whole, masters=masters)


def _beside(file: Path, name: str) -> Contents:
    """The names of optimizer files start with `bf16_` where the model is in bfloat16."""
    other = next(filter(Path.is_file, (file.with_name(name), file.with_name(f"bf16_{name}"))), None)
    if other is None:
        raise Invalid(f"needs {name}, which is missing")
    try:
        contents = torch_save.read(other)
    except Invalid:
        contents = None
    if contents is None:
        raise Invalid(f"needs {other.name}, which is damaged")
    return contents


def _stage_2(own: Contents, optimizers: list[Contents]) -> dict[str, Joined]:
    """A group's parameters are laid end to end, and that is split among the ranks."""
    found, offsets = {}, dict[str, int]()
    paddings = _below(optimizers[0].values, "optimizer_state_dict.param_alignment_paddings.")
    gaps = {group: iter(each) for group, each in paddings.items()}
    flats = [_flats(each, "single_partition_of_fp32_groups") for each in optimizers]
    for key, shape in _below(own.values, "param_shapes.").items():
        group, _, name = key.partition(".")
        start = offsets.setdefault(group, 0)
        offsets[group] += math.prod(shape) + next(gaps.get(group, iter(())), 0)
        found[name] = _joined(shape, _runs([each[int(group)] for each in flats], start, math.prod(shape)))
    return found


def _stage_3(own: Contents, models: list[Contents], optimizers: list[Contents]) -> dict[str, Joined]:
    """Each parameter is padded and split among the ranks, and a rank's parts are laid end to end."""
    found, start = {}, 0
    flats = [_flats(each, "fp32_flat_groups") for each in optimizers]
    for key, shape in _below(own.values, "param_shapes.").items():
        share = -(-math.prod(shape) // len(flats))
        found[key.partition(".")[2]] = _joined(
            shape, [run for each in flats for run in _runs(each, start, share)]
        )
        start += share
    for name, shape in _below(own.values, "frozen_param_shapes.").items():
        parts = [_flat(each.tensors[f"frozen_param_fragments.{name}"]) for each in models]
        found[name] = _joined(shape, _runs(parts, 0, math.prod(shape)))
    return found


def _under_all_names(own: Contents, found: dict[str, Joined]) -> dict[str, LazyTensor]:
    tied = {
        alias: found[name] for alias, name in _below(own.values, "shared_params.").items() if name in found
    }
    return {f"module.{name}": each.lazy() for name, each in (found | tied).items()}


def _below(entries: dict[str, _T], prefix: str) -> dict[str, _T]:
    return {key.removeprefix(prefix): each for key, each in entries.items() if key.startswith(prefix)}


def _flats(optimizer: Contents, key: str) -> list[Reader]:
    return [_flat(each) for each in _below(optimizer.tensors, f"optimizer_state_dict.{key}.").values()]


def _flat(tensor: LazyTensor) -> Reader:
    if not isinstance(tensor.read, Reader) or len(tensor.shape) != 1:
        raise ValueError("a partition is not a flat tensor")
    return tensor.read


def _runs(flats: list[Reader], start: int, count: int) -> list[tuple[Reader, range]]:
    """Where `count` elements lie, from `start` on, in flat tensors that are laid end to end."""
    runs = []
    for flat in flats:
        if run := range(flat.shape[0])[max(start, 0) : max(start + count, 0)]:
            runs.append((flat, run))
        start -= flat.shape[0]
    if sum(len(run) for _, run in runs) < count:
        raise ValueError("they hold fewer elements than its parameters have")
    return runs


def _joined(shape: Any, runs: list[tuple[Reader, range]]) -> Joined:
    check_shape(shape, sum(len(run) for _, run in runs))
    return Joined(runs[0][0].dtype if runs else "float32", list(shape), runs)
