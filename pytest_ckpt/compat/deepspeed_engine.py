"""What a rank holds under DeepSpeed's engine. Nothing here imports DeepSpeed."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_PARTITIONS = WeakIdKeyDictionary()


def is_engine(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ()))


def zero_stage(module: Any) -> int:
    return int(module.zero_optimization_stage()) if is_engine(module) else 0


def gathers_on_save(model: nn.Module) -> bool:
    """False for a ZeRO-3 engine whose `save_16bit_model` would write nothing."""
    engine: Any = model
    return zero_stage(engine) < 3 or bool(engine.zero_gather_16bit_weights_on_model_save())


def placeholders(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters that ZeRO-3 has emptied. It fills them only while it computes."""
    return {name: each for name, each in module._parameters.items() if hasattr(each, "ds_tensor")}


def partition_of(placeholder: Any) -> tuple[nn.Parameter, int]:
    """This rank's stretch of the flattened parameter, and its start. Tied names get one object."""
    padded = placeholder.ds_tensor
    start = min(padded.numel() * placeholder.ds_process_group.rank(), placeholder.ds_numel)
    partition: nn.Parameter = _PARTITIONS.setdefault(placeholder, nn.Parameter(requires_grad=False))
    partition.data = padded.data[: placeholder.ds_numel - start]
    partition.requires_grad = placeholder.requires_grad
    return partition, start


def inside_zero(optimizer: Any) -> tuple[Any, list[Tensor]]:
    """The torch optimizer inside any wrappers, and the flat float32 partitions that ZeRO has it step."""
    flats: list[Tensor] = []
    for each in _wrappers(optimizer):
        optimizer = each
        flats += vars(each).get("fp32_partitioned_groups_flat", ())
        flats += vars(each).get("single_partition_of_fp32_groups", ())
    return optimizer, flats


def _wrappers(optimizer: Any) -> Iterator[Any]:
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "__dict__", {}).get("optimizer")
