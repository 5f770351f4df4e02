"""Where each tensor would be, and what each thread's current GPU is.

A place is the number of a GPU, `HOST`, or None where it is unknown. What native code has made is unknown,
since the mode does not see it. An unknown tensor claims to be on the CPU and mixes with any other, so that
no device error is ever false.
"""

import threading
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from pytest_ckpt.scripts.events import HOST

Place = int | None
Storage = Any
"""An `UntypedStorage`. torch keeps its attributes for as long as any tensor uses it."""

CPU = torch.device("cpu")
UNKNOWN = torch.device("cpu")
"""The device of a tensor whose place is unknown. It is told from the CPU by its identity."""


class _Thread(threading.local):
    gpu = 0


@dataclass
class _Process:
    is_initialized: bool = False
    waits: int = 0
    """How often the host has waited for the GPU, which ends every copy that was under way."""


thread, process = _Thread(), _Process()


def is_gpu(place: Place) -> TypeGuard[int]:
    return place is not None and place != HOST


def storage_of(tensor: Tensor) -> Storage:
    """The storage of the tensor, or of this rank's part of it. None if it has none, as a sparse one."""
    try:
        if type(tensor) is Tensor or type(tensor) is nn.Parameter:
            return tensor.untyped_storage()
        if isinstance(tensor, FakeTensor | FunctionalTensor):
            return None
        if hasattr(tensor, "__tensor_flatten__"):
            return storage_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
        if hasattr(tensor, "local_shards"):
            shards = [getattr(shard, "tensor", shard) for shard in tensor.local_shards()]
            return storage_of(shards[0]) if shards else None
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage()
    except RuntimeError:
        return None


def place_at(storage: Storage) -> Place:
    return getattr(storage, "place", None)


def place_of(tensor: Tensor) -> Place:
    return getattr(storage_of(tensor), "place", None)


def mark(storage: Storage, place: Place) -> None:
    if storage is not None:
        storage.place = place
        process.is_initialized |= is_gpu(place)


def resolve(device: Any) -> tuple[Any, Place]:
    """The device that torch is to use in place of the one that was asked for, and the place meant."""
    if isinstance(device, int | numpy.integer):
        return CPU, int(device)
    if device is UNKNOWN:
        return CPU, None
    device = torch.device(device)
    if device.type == "cuda":
        return CPU, thread.gpu if device.index is None else device.index
    return device, HOST if device.type == "cpu" else None


def device_at(place: Place) -> torch.device:
    return UNKNOWN if place is None else CPU if place == HOST else torch.device("cuda", place)


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) is list or type(value) is tuple:
            found += tensors_in(value)
    return found


def wait_for_gpu() -> None:
    process.waits += 1


_PROBE = torch.empty(1)
_PROBE.untyped_storage().place = 0  # type: ignore[attr-defined]


def is_pretending() -> bool:
    """False in the plugin's own work and inside an operation, where every tensor is on the CPU."""
    return _PROBE.is_cuda
