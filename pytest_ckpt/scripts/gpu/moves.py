"""The methods that move a tensor between the host and a GPU. Each move is a copy.

A copy to pinned memory with `non_blocking` is unfinished until the host next waits for the GPU. Its storage
then says in `arrives` how often the host had waited so far, and which line made the copy.
"""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.scripts.events import HOST
from pytest_ckpt.scripts.gpu import memory
from pytest_ckpt.scripts.gpu.places import (
    Place,
    is_gpu,
    mark,
    place_at,
    place_of,
    process,
    resolve,
    storage_of,
    wait_for_gpu,
)


def _moved(source: Tensor, result: Tensor, place: Place, non_blocking: bool = False) -> Tensor:
    """`result` is `source` after any cast, and is copied if it has to get to another place."""
    storage = storage_of(source)
    origin = place_at(storage)
    if result.is_sparse and place is not None:
        parts = {place_of(result._indices()), place_of(result._values())}
        return result.clone() if parts - {place, None} else result  # Those of a copy are in no known place.
    if storage is None or not result.is_cpu:
        return result
    if storage_of(result) is storage:
        if place == origin:
            return result
        if not (is_gpu(place) or is_gpu(origin)):
            mark(storage, None)  # One of the two is unknown, and may be a GPU.
            return result
        result = result.to(result.dtype, copy=True)
    mark(copy := storage_of(result), place)
    if memory.is_state(source):
        memory.count(copy, like=storage)
        memory.pass_on(storage)
    if place != origin and not non_blocking:
        wait_for_gpu()
    elif is_gpu(origin) and place == HOST:
        copy.is_pinned_for_gpu, copy.arrives = True, (process.waits, users_line())
    return result


def converted(source: Any, result: Tensor, place: Place) -> Tensor:
    """`as_tensor` and `asarray` share memory with their source. safetensors reads a file by the latter."""
    if isinstance(source, Tensor):
        return _moved(source, result, place)
    result = result.detach().clone().requires_grad_(result.requires_grad) if is_gpu(place) else result
    mark(storage := storage_of(result), place)
    if isinstance(source, torch.UntypedStorage):
        memory.count(storage, is_loaded=True, is_mapped=not is_gpu(place))
    return result


def _to(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    place = place_of(tensor)
    if kwargs.get("device") is not None:
        kwargs["device"], place = resolve(kwargs["device"])
    elif rest and isinstance(rest[0], Tensor):
        place = place_of(rest[0])
    elif rest and isinstance(rest[0], str | torch.device | int | numpy.integer):
        rest[0], place = resolve(rest[0])
    non_blocking = kwargs.get("non_blocking") or any(value is True for value in rest)
    return _moved(tensor, func(tensor, *rest, **kwargs), place, non_blocking)


def _cuda(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("self", "device", "non_blocking"), args, strict=False)) | kwargs
    tensor, device = given.pop("self"), given.pop("device", None)
    return _to(Tensor.to, (tensor, "cuda" if device is None else device), given)


def _cpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _moved(args[0], func(*args, **kwargs), HOST)


def _type(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`Tensor.type`, whose names and classes say the device as well, as in `torch.cuda.FloatTensor`."""
    tensor, kind = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    place = place_of(tensor)
    if kind is None:
        return func(tensor).replace("torch.", "torch.cuda.") if is_gpu(place) else func(tensor)
    if not isinstance(kind, torch.dtype):
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        kind = name.replace(".cuda", "")
        place = None if kind == name else place if is_gpu(place) else resolve("cuda")[1]
    return _moved(tensor, func(tensor, kind), place)


def _copy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 and isinstance(source := args[1], Tensor):
        target, origin = storage_of(args[0]), place_of(source)
        if memory.is_state(source):
            memory.count(target)
            memory.pass_on(storage_of(source))
        if is_gpu(origin) and not is_gpu(place_at(target)):
            non_blocking = any(args[2:]) or kwargs.get("non_blocking")
            if non_blocking and hasattr(target, "is_pinned_for_gpu"):
                target.arrives = process.waits, users_line()
            else:
                wait_for_gpu()
    return func(*args, **kwargs)


def _numpy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not is_gpu(place := place_of(args[0])):
        return func(*args, **kwargs)
    if kwargs.get("force"):
        return func(_moved(args[0], args[0], HOST), **kwargs)
    raise TypeError(
        f"can't convert cuda:{place} device type tensor to numpy. Use Tensor.cpu() to copy the tensor to "
        "host memory first."
    )


def _pin(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_gpu(place_of(tensor := args[0])):
        raise RuntimeError(
            f"cannot pin '{_type(Tensor.type, (tensor,), {})}' only dense CPU tensors can be pinned"
        )
    if hasattr(storage_of(tensor), "is_pinned_for_gpu"):
        return tensor
    pinned = _moved(tensor, tensor.clone(), HOST, non_blocking=True)
    if (storage := storage_of(pinned)) is not None:
        storage.is_pinned_for_gpu = True
    return pinned


METHODS: dict[str, Callable[..., Any]] = {
    "to": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type": _type,
    "type_as": _to,
    "copy_": _copy,
    "numpy": _numpy,
    "__array__": _numpy,
    "pin_memory": _pin,
    "is_pinned": lambda func, args, kwargs: hasattr(storage_of(args[0]), "is_pinned_for_gpu"),
}
