"""Count the training state that each GPU and the host hold.

Training state is the weights, the gradients, the optimizer's state, what was loaded from a file, and any
copy of those. Batches and activations are left out, since their share differs between a tiny model and the
real one.
"""

import itertools
import math
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from pytest_ckpt.recording.file_log import users_line
from pytest_ckpt.scripts.events import HOST, Footprint, Peak
from pytest_ckpt.scripts.gpu.places import Storage, is_gpu, mark, place_at, place_of, storage_of, tensors_in
from pytest_ckpt.scripts.own_work import is_own_work, own_work
from pytest_ckpt.state.tensors import local

_WIDTHS = (4, 2, 8, 1)  # The bytes of an element, which a copy may have changed.


@dataclass(eq=False)
class _Block:
    """A storage that holds training state. It `is_trained` once a model or an optimizer has owned it."""

    number: int
    place: int
    size: int
    line: str
    is_loaded: bool
    is_trained: bool = False
    is_passed_on: bool = False
    """Whether it was written, copied or freed by the time of a save, as a new target network is not."""


Peaks = dict[int, tuple[int, list[_Block]]]
"""By GPU, the size of its peak and the blocks in it that are new."""


class _Ledger:
    """The live blocks, and for each GPU those that it held at its peak since `begin`."""

    def __init__(self) -> None:
        self.blocks: dict[int, _Block] = {}
        self.sizes: Counter[int] = Counter()
        self.most: Counter[int] = Counter()
        self._numbers = itertools.count()
        self.begin()

    def begin(self) -> None:
        self._first = next(self._numbers)
        self._highest = self.sizes.copy()
        self._rising: set[int] = set()
        self._peaks: Peaks = {}
        self.until_the_save: Peaks = {}

    def notice_save(self) -> None:
        """What comes after the last write, such as a model for sampling, is no part of the save."""
        self.until_the_save = self.peaks()

    def add(self, storage: Storage, size: int, is_loaded: bool) -> None:
        place = HOST if (marked := place_at(storage)) is None else marked
        block = storage.block = _Block(next(self._numbers), place, size, users_line(), is_loaded)
        self.blocks[block.number] = block
        self.sizes[place] += size
        self.most[place] = max(self.most[place], self.sizes[place])
        if place != HOST and self.sizes[place] > self._highest[place]:
            self._highest[place] = self.sizes[place]
            self._rising.add(place)
        weakref.finalize(storage, self._remove, block).atexit = False

    def peaks(self) -> Peaks:
        for place in list(self._rising):
            self._note_peak(place)
        return dict(self._peaks)

    def _remove(self, block: _Block) -> None:
        if block.place in self._rising:
            self._note_peak(block.place)
        block.is_passed_on |= not self.until_the_save
        del self.blocks[block.number]
        self.sizes[block.place] -= block.size

    def _note_peak(self, place: int) -> None:
        self._rising.discard(place)
        blocks = list(self.blocks.values())
        new = [block for block in blocks if block.place == place and block.number > self._first]
        self._peaks[place] = self._highest[place], new


ledger = _Ledger()


def is_state(tensor: Tensor) -> bool:
    """Whole numbers from a file are data, as a cached corpus is."""
    is_counted = hasattr(storage_of(tensor), "block")
    return isinstance(tensor, nn.Parameter) or (is_counted and tensor.is_floating_point())


def count(
    storage: Storage, *, like: Storage = None, is_loaded: bool = False, is_mapped: bool = False
) -> None:
    """Count the storage as training state until it is freed. A copy is loaded if the one `like` it is."""
    if storage is not None and not hasattr(storage, "block") and storage.device.type == "cpu":
        is_loaded = is_loaded or (hasattr(like, "block") and like.block.is_loaded)
        ledger.add(storage, 0 if is_mapped else storage.nbytes(), is_loaded)


def pass_on(*storages: Storage) -> None:
    for storage in (each for each in storages if hasattr(each, "block")):
        storage.block.is_passed_on = True


class Phases:
    """Emits what a rank holds at each step, and its peaks in the pauses before and between the steps.

    A pause ends when a module with parameters is next called to train. Its peak is emitted only after the
    next step, which shows what in it was the model and the optimizer, and by when a background save has
    begun.
    """

    def __init__(self, emit: Callable[[Footprint | Peak], None]) -> None:
        self._emit = emit
        self._is_paused = True
        self._peaks: Peaks = {}
        self._held: Footprint | None = None
        self._lengths: list[tuple[int, ...]] = []
        self._owners: weakref.WeakSet[nn.Module | Optimizer] = weakref.WeakSet()

    def install(self) -> "Phases":
        modules.register_module_parameter_registration_hook(self._on_parameter)
        modules.register_module_forward_pre_hook(self._before_call)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        return self

    def finish(self) -> None:
        if self._held:
            self._peaks = ledger.peaks() if self._is_paused else self._peaks
            self._emit_peaks()

    def _on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not is_own_work():
            count(storage_of(parameter))

    def _before_call(self, module: nn.Module, args: Any) -> None:
        if not self._is_paused or not torch.is_grad_enabled() or not _is_training_thread():
            return
        if next(module.parameters(), None) is not None:
            self._owners.add(module)
            self._peaks, self._is_paused = ledger.peaks(), False

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # `set_state_dict` steps the optimizer to make it a state, without any forward pass.
        if not _is_training_thread() or (self._is_paused and not self._held):
            return
        self._owners.add(optimizer)
        with own_work():
            held = self._take_stock()
        if self._is_paused:
            self._peaks = ledger.peaks()
        self._emit_peaks()
        if held != self._held and held.weights:
            self._emit(held)
        self._held, self._is_paused = held, True
        ledger.begin()

    def _take_stock(self) -> Footprint:
        parameters: dict[Tensor, None] = {}
        others: list[Any] = []
        for owner in self._owners:
            if isinstance(owner, nn.Module):
                parameters |= dict.fromkeys(owner.parameters())
                others += owner.buffers()
            else:
                parameters |= dict.fromkeys(tensors_in(group["params"] for group in owner.param_groups))
                others += (list(state.values()) for state in owner.state.values() if isinstance(state, dict))
        for parameter in parameters:
            if parameter.is_leaf and (grad := parameter.grad) is not None:
                if place_of(grad) is None and is_gpu(place := place_of(parameter)):
                    mark(storage_of(grad), place)
                others.append(grad)
        _own(tensors_in(others))
        weights: Counter[int] = Counter()
        for block in _own(parameters):
            weights[block.place] += block.size
        loose: dict[int, list[_Block]] = {}
        for block in list(ledger.blocks.values()):
            if block.is_loaded and block.size and not block.is_trained:
                loose.setdefault(block.place, []).append(block)
        self._lengths = [lengths for parameter in parameters for lengths in _lengths_of(parameter)]
        loaded = {
            place: (_size(each), self._weights_among(each), _line_of_most(each))
            for place, each in loose.items()
        }
        place = max(weights, key=weights.__getitem__, default=HOST)
        return Footprint(place, weights.total(), len(self._lengths), dict(+ledger.sizes), loaded)

    def _weights_among(self, blocks: list[_Block]) -> int:
        """For how many of the model's tensors there is a block that fits. A file may hold all in one."""
        flat = {width * sum(each) for each in zip(*self._lengths, strict=True) for width in _WIDTHS}
        if any(block.is_loaded and block.size in flat for block in blocks):
            return len(self._lengths)
        left = Counter(block.size for block in blocks)
        for lengths in self._lengths:
            sizes = (width * length for width in _WIDTHS for length in lengths)
            left.subtract(itertools.islice((size for size in sizes if left[size]), 1))
        return len(blocks) - left.total()

    def _emit_peaks(self) -> None:
        saved = ledger.until_the_save if self._held else self._peaks
        for place in self._peaks.keys() & saved.keys():
            # A save in the background may write after the pause.
            size, new = min(self._peaks[place], saved[place], key=lambda peak: peak[0])
            extra = [
                block for block in new if not block.is_trained and (block.is_passed_on or not self._held)
            ]
            is_loaded = 2 * _size([block for block in extra if block.is_loaded]) > _size(extra)
            tensors = self._weights_among(extra)
            self._emit(Peak(place, size, tensors, _line_of_most(extra), is_loaded, bool(self._held)))
        self._peaks = {}


def _is_training_thread() -> bool:
    return threading.current_thread() is threading.main_thread() and not is_own_work()


def _lengths_of(parameter: Any) -> list[tuple[int, ...]]:
    """Its count of elements: whole, as this rank's shard, and as gathered from padded shards.

    One of FSDP1's flat parameters stands for several.
    """
    if hasattr(parameter, "_numels"):
        pairs = zip(parameter._numels, parameter._shard_param_infos, strict=True)
        return [(whole, shard.numel_in_shard or 0, whole) for whole, shard in pairs]
    if nn.parameter.is_lazy(parameter):
        return []
    rows, *rest = parameter.shape or (1,)
    padding = -rows % parameter.device_mesh.size(-1) if hasattr(parameter, "device_mesh") else 0
    return [(parameter.numel(), local(parameter).numel(), (rows + padding) * math.prod(rest))]


def _own(tensors: Iterable[Tensor]) -> set[_Block]:
    blocks = set()
    for storage in map(storage_of, tensors):
        count(storage)
        if hasattr(storage, "block"):
            storage.block.is_trained = True
            blocks.add(storage.block)
    return blocks


def _size(blocks: list[_Block]) -> int:
    return sum(block.size for block in blocks)


def _line_of_most(blocks: list[_Block]) -> str:
    sizes: Counter[str] = Counter()
    for block in blocks:
        sizes[block.line] += block.size
    return max(sizes, key=sizes.__getitem__, default="")
