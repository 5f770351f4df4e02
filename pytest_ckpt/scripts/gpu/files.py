"""Device tags in the files of `torch.save`, and what a save reads before the GPU has delivered it."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.scripts.events import HOST, UnfinishedCopy
from pytest_ckpt.scripts.gpu import memory
from pytest_ckpt.scripts.gpu.places import (
    Storage,
    is_gpu,
    mark,
    place_at,
    process,
    resolve,
    storage_of,
    wait_for_gpu,
)
from pytest_ckpt.scripts.own_work import is_own_work

_LOAD = patch("torch.serialization:_load", "A mapped file takes no memory of the process's own.")
_RESTORE = patch(
    "torch.serialization:_get_restore_location",
    "Each storage is read on the host, and a function as `map_location` passes over the registered packages.",
)
_MOVE = patch("torch.storage:_to", "No mode sees a storage move, as by `storage.cuda()` in `map_location`.")
_SAFETENSORS = patch(
    "safetensors.torch:_find_shared_tensors", "Every save calls this with its tensors before it reads them."
)

_SCRIPTED = patch("torch.jit:load", "It moves the weights in native code.")

_BEFORE_TORCHS_OWN = 0


class _Loading(threading.local):
    is_mapped = False


_loading = _Loading()


def install(emit: Callable[[UnfinishedCopy], None]) -> None:
    emit_once = functools.cache(emit)

    def saving(storage: Storage) -> None:
        memory.ledger.notice_save()
        memory.pass_on(storage)
        waits, line = getattr(storage, "arrives", (None, ""))
        if waits == process.waits:
            emit_once(UnfinishedCopy(line, users_line()))
        if is_gpu(place_at(storage)):
            wait_for_gpu()

    def tag(storage: Storage) -> str | None:
        if is_own_work() or storage.device.type != "cpu":
            return None
        saving(storage)
        return f"cuda:{place}" if is_gpu(place := place_at(storage)) else None

    def find_shared(find: Any, state_dict: dict[str, Any]) -> Any:
        for tensor in () if is_own_work() else state_dict.values():
            if isinstance(tensor, Tensor):
                saving(storage_of(tensor))
        return find(state_dict)

    torch.serialization.register_package(_BEFORE_TORCHS_OWN, tag, _restore)
    _SAFETENSORS.around(find_shared)
    _LOAD.around(_load)
    _RESTORE.around(lambda get, map_location: functools.partial(_read, get(map_location)))
    _MOVE.around(_move)
    _SCRIPTED.around(_load_scripted)


def _load_scripted(load: Any, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    module = load(f, "cpu", *args, **kwargs)
    return module if map_location is None else module.to(map_location)


def _load(load: Any, /, *args: Any, **kwargs: Any) -> Any:
    before, _loading.is_mapped = _loading.is_mapped, kwargs.get("overall_storage") is not None
    try:
        return load(*args, **kwargs)
    finally:
        _loading.is_mapped = before


def _read(restore: Any, storage: Storage, location: str) -> Storage:
    if not is_own_work():
        mark(storage, HOST)
        memory.count(storage, is_loaded=True, is_mapped=_loading.is_mapped)
    return restore(storage, location)


def _restore(storage: Storage, location: str) -> Storage:
    """Unlike torch's, this takes any GPU, since the real machine may have more than the test."""
    return storage.to(device=torch.device(location)) if location.startswith("cuda") else None


def _move(move: Any, storage: Storage, device: torch.device, non_blocking: bool = False) -> Storage:
    real, place = resolve(device)
    if is_own_work() or place == place_at(storage) or not (is_gpu(place) or is_gpu(place_at(storage))):
        return move(storage, real, non_blocking)
    mark(copy := move(storage, real).clone(), place)
    memory.count(copy, like=storage)
    memory.pass_on(storage)
    return copy
