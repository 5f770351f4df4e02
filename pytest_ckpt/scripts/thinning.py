"""Take only the first samples of each batch, where a whole one is too much for a CPU.

The loader keeps its length and its order, and the script its `batch_size`. So a restart that skips batches,
or samples by that size, skips the right ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import IterableDataset

from pytest_ckpt.compat.kernels import around_kernel
from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.events import Note
from pytest_ckpt.scripts.loaders import is_in_order
from pytest_ckpt.scripts.spec import Stop

_NEXT_DRAW = patch(
    "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index", "A heavy batch is thinned before it loads."
)
SAMPLES = 2  # Batch norm needs two, and mixup an even number.
_HEAVY = 1 << 25  # The values that a pass's modules put out. So many take a core about a third of a second.
_SLOW = 1 << 35  # The multiplications of a step. So many take a core nearly a second.
_EVALUATION = 16  # The passes without a gradient before the first step may cost so many times as much.
_MANY = 256  # Samples that need workers are slow to load, and those load several batches at once.


@dataclass(frozen=True)
class Thinned:
    """The run's batches are thinner than its command asks for."""

    size: int
    kept: int
    is_in_order: bool

    @property
    def what(self) -> str:
        return f"batches of {self.size} samples were thinned to {self.kept}"


def thin_batches(emit: Callable[[object], None], unit: int, in_order_too: bool) -> None:
    """For the rest of this process. With a `unit`, a batch keeps `SAMPLES` of every so many samples."""
    said = set[Thinned]()

    def draw(next_draw: Callable[[Any], Any], batches: Any) -> Any:
        indexes, in_order = next_draw(batches), is_in_order(batches._index_sampler)
        if not _can_be_thinned(batches, indexes) or (in_order and not in_order_too):
            return indexes
        kept = SAMPLES * max(len(indexes) // unit, 1) if unit else SAMPLES
        if not said:
            share = f"{SAMPLES} samples" + f" in {unit}" * bool(unit)
            emit(Note(f"batches were thinned to {share}, as whole ones are slow on a CPU"))
        if (thinned := Thinned(len(indexes), kept, in_order)) not in said:
            said.add(thinned)
            emit(thinned)
        return indexes[:kept]

    _NEXT_DRAW.around(draw)


class Scales:
    """Weighs the first of the `steps`, and has the run `give_up` as soon as that is too heavy."""

    def __init__(self, give_up: Callable[[Stop], None], steps: Callable[[], int]) -> None:
        self._give_up, self._steps, self._values, self._multiplications = give_up, steps, 0, 0
        self._may_thin, self._early_values, self._early_multiplications = False, 0, 0

    def weigh_batches(self) -> None:
        """A second step counts too if it has no batch of its own, as a GAN's does not."""
        _NEXT_DRAW.around(self._notice_draw)
        self._hook = register_module_forward_hook(self._weigh)
        around_kernel("_scaled_dot_product_flash_attention_for_cpu", self._weigh_attention)
        around_kernel("_softmax", self._weigh_softmax)

    def weigh_product(self, multiplications: int) -> bool:
        """It stays whole. An evaluation before the first pass with a gradient counts apart."""
        if self._steps():
            return False
        if self._multiplications or torch.is_grad_enabled():
            self._multiplications += multiplications
        else:
            self._early_multiplications += multiplications
        if self._multiplications > _SLOW or self._early_multiplications > _EVALUATION * _SLOW:
            self._give_up(Stop.TOO_HEAVY if self._may_thin else Stop.TOO_WIDE)
        return False

    def _notice_draw(self, next_draw: Callable[[Any], Any], batches: Any) -> Any:
        indexes = next_draw(batches)
        self._values = 0
        if self._steps():
            self._hook.remove()
        elif _can_be_thinned(batches, indexes):
            self._may_thin = True
            if batches._num_workers and len(indexes) > _MANY:
                self._give_up(Stop.TOO_HEAVY)
        return indexes

    def _weigh(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if self._steps() > 1:
            return self._hook.remove()
        is_real = isinstance(output, torch.Tensor) and not (output.is_meta or torch.compiler.is_compiling())
        if self._may_thin and is_real and not torch.jit.is_tracing():
            self._add(output.numel(), output.requires_grad)

    def _weigh_attention(self, attend: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """No module puts out its scores, of which a long input has far more than of anything else."""
        self._add_scores(args[0].shape[:-1].numel() * args[1].shape[-2])
        return attend(*args, **options)

    def _weigh_softmax(self, softmax: Callable[..., Any], scores: torch.Tensor, /, *args: Any) -> Any:
        self._add_scores(scores.numel())
        return softmax(scores, *args)

    def _add_scores(self, count: int) -> None:
        if self._may_thin and not self._steps():
            self._add(count, torch.is_grad_enabled())

    def _add(self, values: int, is_trained: bool) -> None:
        if is_trained:
            self._values += values
        elif not self._steps():
            self._early_values += values
        if self._values > _HEAVY or self._early_values > _EVALUATION * _HEAVY:
            self._give_up(Stop.TOO_HEAVY)


def _can_be_thinned(batches: Any, indexes: Any) -> bool:
    """A stream would go on with the samples that were left out."""
    is_batched = batches._auto_collation and not isinstance(batches._dataset, IterableDataset)
    return is_batched and isinstance(indexes, list | tuple) and len(indexes) > SAMPLES
