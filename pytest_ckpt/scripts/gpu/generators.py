"""The generators of the pretend GPUs. As in CUDA, the state of each is a seed and an offset."""

import hashlib
import os
import struct
import threading
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.scripts.gpu.places import Place, is_gpu, place_of, resolve

_GENERATOR = patch("torch:Generator", "It cannot be made for cuda, or tell a state that is on a GPU.")
_DEFAULTS = patch("torch.cuda:default_generators", "`torch.cuda.random` gets, sets and seeds these.")
_OF_MESHES = [
    patch(
        f"torch.distributed.tensor.{module}:is_rng_supported_mesh",
        "It would take CUDA's kernels for granted.",
    )
    for module in ("_random", "_dispatch")
]
_SET_STATE = [
    patch(f"{module}:set_rng_state", "It would accept a state that was loaded onto a GPU.")
    for module in ("torch", "torch.random")
]

_STATE = struct.Struct("<QQ")
_Native = torch.Generator
_drawing = threading.RLock()
"""Held while an operation draws, since a GPU's draws borrow the CPU's default generator."""


class _AnyGenerator(type(_Native)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Native) if cls is Generator else super().__instancecheck__(value)


class Generator(_Native, metaclass=_AnyGenerator):
    __module__ = "torch"  # So that a file which holds one does not name the plugin.

    def __new__(cls, device: Any = "cpu") -> "Generator":
        real, place = resolve(device)
        return _Native.__new__(_OnGpu if is_gpu(place) else cls, real)  # type: ignore[call-arg]

    def __init__(self, device: Any = "cpu") -> None:
        self._device = device

    def set_state(self, state: Tensor) -> Any:
        return super().set_state(_on_host(state))


class _OnGpu(Generator):
    _offset = 0

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(self._device)

    def manual_seed(self, seed: int) -> Self:
        super().manual_seed(seed)
        self._offset = 0
        return self

    def seed(self) -> int:
        self._offset = 0
        return super().seed()

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Self:
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        state = _STATE.pack(self.initial_seed(), self._offset)
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> Self:
        if _on_host(state).numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        seed, offset = _STATE.unpack(bytes(state.tolist()))
        return self.manual_seed(seed).set_offset(offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), (self.initial_seed(), self._offset, self.get_state())

    def __setstate__(self, state: tuple[int, int | None, Tensor]) -> None:
        self.set_state(state[-1])


class _Defaults(dict[int, _OnGpu]):
    def __missing__(self, gpu: int) -> Generator:
        self[gpu] = _OnGpu(torch.device("cuda", gpu)).manual_seed(torch.initial_seed())
        return self[gpu]


_defaults = _Defaults()


def install() -> None:
    _GENERATOR.replace(lambda _: Generator)
    _DEFAULTS.replace(lambda _: _defaults)
    for row in _SET_STATE:
        row.around(lambda set_state, new_state: set_state(_on_host(new_state)))
    for row in _OF_MESHES:
        row.around(lambda *_: False)
    os.register_at_fork(after_in_child=_drawing._at_fork_reinit)  # type: ignore[attr-defined]


def draw(place: Place, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation that may draw random numbers at `place`, from the generator that it would use."""
    generator = kwargs.get("generator")
    if generator is None and is_gpu(place):
        generator = _defaults[place]
    with _drawing:
        if not isinstance(generator, _OnGpu):
            return func(*args, **kwargs)
        if "generator" in kwargs:
            kwargs["generator"] = None
        borrowed, state = torch.default_generator, _STATE.pack(generator.initial_seed(), generator._offset)
        if args and isinstance(args[0], DTensor):  # Each shard gets other numbers, and each replica the same.
            position = zip(args[0].device_mesh.get_coordinate() or (), args[0].placements, strict=False)
            state += repr([index for index, placement in position if not placement.is_replicate()]).encode()
        of_the_cpu = borrowed.get_state()
        before = borrowed.manual_seed(int.from_bytes(hashlib.sha256(state).digest()[:8])).get_state()
        try:
            return func(*args, **kwargs)
        finally:
            # Dropout draws nothing in evaluation. CUDA's offsets are multiples of four.
            generator._offset += 0 if borrowed.get_state().equal(before) else 4
            borrowed.set_state(of_the_cpu)


def _on_host(state: Tensor) -> Tensor:
    if not isinstance(state, Tensor) or state.dtype != torch.uint8 or is_gpu(place_of(state)):
        raise TypeError("RNG state must be a torch.ByteTensor")
    return state
