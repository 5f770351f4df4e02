"""DeepSpeed's ZeRO checkpoints.

Each rank's optimizer file has its part of the float32 weights, flat. Up to stage 2 one model file has the
whole weights as well. At stage 3 each rank has a model file with empty placeholders: the first is given the
whole tensors in their place, and the others none. The universal format has the same model files, and in place
of the optimizer files a folder for each parameter.
"""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pytest_ckpt.formats import pickles, torch_save
from pytest_ckpt.formats.readers import Contents, Damage, Invalid, Joined, Reader, check_shape, contiguous
from pytest_ckpt.state.tensors import LazyTensor

MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_SWAPPED_WEIGHTS = re.compile(r"[\d_]+\.tensor\.swp")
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
    own = replace(own, parts=_universal_parts(file))
    try:
        found = _masters(file, own, name[2], is_partitioned)
        if found is None:
            return replace(own, tensors=whole, is_opaque=True)
        masters = _under_all_names(own, found)
        if not is_partitioned:
            return replace(own, tensors=whole, masters=masters)
        dtypes = {key: each.dtype for key, each in own.tensors.items()}
        for key, master in masters.items():
            assert isinstance(master.read, Joined)
            whole[key] = replace(master.read, dtype=dtypes.get(key, master.dtype)).lazy()
    except pickles.DAMAGE as error:
        raise Invalid(f"does not fit the ZeRO files beside it: {error}") from None
    return replace(own, tensors=whole, masters=masters)


def _masters(file: Path, own: Contents, slice_name: str, is_partitioned: bool) -> dict[str, Joined] | None:
    """The float32 weights, or None if they are all there but cannot be put together here."""
    ranks = range(own.values["dp_world_size"])
    names = (
        [] if own.parts else [f"zero_pp_rank_{rank}_mp_rank_{slice_name}_optim_states.pt" for rank in ranks]
    )
    optimizers = [_beside(file, name) for name in names]
    if own.values.get("mp_world_size", 1) > 1 or any(file.parent.glob("*expert*_model_states.pt")):
        return None
    if not is_partitioned:
        return _universal(file, own) if own.parts else _stage_2(own, optimizers)
    models = [own, *(_beside(file, f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in ranks[1:])]
    if own.parts:
        return _universal(file, own) | _frozen(own, models)
    if any(not flat.shape[0] for optimizer in optimizers for flat in _flats(optimizer, "fp32_flat_groups")):
        _check_offloaded(file, own, optimizers)
        return None
    return _stage_3(own, optimizers) | _frozen(own, models)


def _universal_parts(file: Path) -> frozenset[str]:
    return frozenset(str(part.relative_to(file.parent)) for part in file.parent.glob("zero/**/*.pt"))


def _universal(file: Path, own: Contents) -> dict[str, Joined]:
    """Up to stage 2 a parameter's file has it under `param`. At stage 3 it is the flat tensor itself."""
    _beside(file, "zero/optimizer_state.pt")
    found = {}
    for key, shape in _below(own.values, "param_shapes.").items():
        name = key.partition(".")[2]
        tensors = _beside(file, f"zero/{name}/fp32.pt").tensors
        if not (stored := contiguous(tensors.get("param") or tensors[""])):
            raise ValueError(f"the values of {name} are not in one piece")
        flat = replace(stored, shape=[math.prod(stored.shape)], strides=[1])
        found[name] = _joined(shape, _runs([flat], 0, math.prod(shape)))
    return found


def _check_offloaded(file: Path, own: Contents, optimizers: list[Contents]) -> None:
    """With NVMe offload a group is empty in the optimizer's file, and lies raw in a swap file.

    That is named after ids that the checkpoint does not record, so only the sizes can be checked.
    """
    swapped = file.parent.glob("offloaded_tensors/**/*.tensor.swp")
    held = sum(swap.stat().st_size // 4 for swap in swapped if _SWAPPED_WEIGHTS.fullmatch(swap.name))
    held += sum(flat.shape[0] for optimizer in optimizers for flat in _flats(optimizer, "fp32_flat_groups"))
    if held < (needed := sum(map(math.prod, _below(own.values, "param_shapes.").values()))):
        reason = f"needs {needed} weights, but its ranks' files and offloaded_tensors/ have only {held}"
        raise Invalid(reason, Damage.LOST)


def _beside(file: Path, name: str) -> Contents:
    """The names of optimizer files start with `bf16_` where the model is in bfloat16."""
    other = next(filter(Path.is_file, (file.parent / name, file.parent / f"bf16_{name}")), None)
    if other is None:
        raise Invalid(f"needs {name}, which is missing", Damage.LOST)
    try:
        contents = torch_save.read(other)
    except Invalid:
        contents = None
    if contents is None:
        raise Invalid(f"needs {other.relative_to(file.parent)}, which is damaged")
    return contents


def _stage_2(own: Contents, optimizers: list[Contents]) -> dict[str, Joined]:
    """A group's parameters are laid end to end, and that is split among the ranks."""
    found, offsets = {}, dict[str, int]()
    paddings = _below(optimizers[0].values, "optimizer_state_dict.param_alignment_paddings.")
    gaps = {group: iter(each) for group, each in paddings.items()}
    flats = [_flats(optimizer, "single_partition_of_fp32_groups") for optimizer in optimizers]
    for key, shape in _below(own.values, "param_shapes.").items():
        group, _, name = key.partition(".")
        start = offsets.setdefault(group, 0)
        offsets[group] += math.prod(shape) + next(gaps.get(group, iter(())), 0)
        found[name] = _joined(shape, _runs([flat[int(group)] for flat in flats], start, math.prod(shape)))
    return found


def _stage_3(own: Contents, optimizers: list[Contents]) -> dict[str, Joined]:
    """Each parameter is padded and split among the ranks, and a rank's parts are laid end to end."""
    found, start = {}, 0
    flats = [_flats(optimizer, "fp32_flat_groups") for optimizer in optimizers]
    for key, shape in _below(own.values, "param_shapes.").items():
        share = -(-math.prod(shape) // len(flats))
        found[key.partition(".")[2]] = _joined(
            shape, [run for flat in flats for run in _runs(flat, start, share)]
        )
        start += share
    return found


def _frozen(own: Contents, models: list[Contents]) -> dict[str, Joined]:
    """At stage 3, each rank's model file has its part of the parameters that are not trained."""
    found = {}
    for name, shape in _below(own.values, "frozen_param_shapes.").items():
        parts = [_flat(model.tensors[f"frozen_param_fragments.{name}"]) for model in models]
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
