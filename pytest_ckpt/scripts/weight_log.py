"""The values of a script's live model after each step, against which its files are held."""

import math
import os
import shutil
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pytest_ckpt.compat.deepspeed_engine import gathers_on_save
from pytest_ckpt.compat.transformers_models import model_type
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import Built, Sharded
from pytest_ckpt.recording.training import OptimizerShare
from pytest_ckpt.scripts.events import CopyOfWeights, LibraryModel, Weights
from pytest_ckpt.scripts.trained import Trained
from pytest_ckpt.state.state import State, lazily, read_module
from pytest_ckpt.state.tensors import LazyTensor
from pytest_ckpt.state.wrappers import held_parameters, unwrap
from pytest_ckpt.workers.rank import Rank

_COPIES_ON_DISK = 12  # Three checkpoints with Adam's state, and the weights of three steps.
_MOST_STORED = 512 << 20  # Bytes of weights for each rank, beyond which only those near a save are kept.


def outline_of(model: nn.Module) -> State:
    """The model's ties and configs. Its tensors have only their names, since the files are judged apart."""
    state = read_module(model)
    names = dict.fromkeys(state.tensors, LazyTensor("", [], partial(torch.empty, 0), "not read"))
    settings = {name: value for name, value in state.settings.items() if name.startswith("config.")}
    return State(names, state.ties, settings, state.transient, sharded_by=state.sharded_by)


class WeightLog:
    """Stores the live model's values, and emits where they are."""

    def __init__(self, folder: Path, rank: Rank) -> None:
        self._folder, self._rank = folder, rank
        self._first: list[LazyTensor] = []
        self._kept: dict[int, list[State]] = {}
        self._copies: dict[str, State] = {}
        self._bytes = self._bytes_of_copies = 0

    def add(self, step: int, state: State, trained: Trained) -> None:
        if not state.tensors:
            return
        earlier = self._kept.setdefault(step, [])
        # The ranks' shares are put together in the order in which they come, so none may be left out.
        if not state.sharded_by and any(each.digests() == state.digests() for each in earlier):
            return
        if not self._first:
            self._require_room(state)
            self._describe(state, trained)
        known = [*self._first, *(tensor for each in earlier for tensor in each.tensors.values())]
        earlier.append(kept := state.stored(self._file(step), known))
        self._first = self._first or list(kept.tensors.values())
        self._rank.emit(Weights(step, kept, trained.trainable()))
        if step > 2 and step - 2 in self._kept:
            del self._kept[step - 2]
            if self._bytes > _MOST_STORED and not (self._folder / f"saved-{step - 2}").exists():
                self._file(step - 2).unlink()
            else:
                self._bytes += self._file(step - 2).stat().st_size

    def add_copies(
        self,
        step: int,
        copies: Mapping[str, nn.Module | dict[str, Tensor]],
        called: Collection[int],
        in_step: bool,
    ) -> None:
        """Each is stored when it has changed. Past the limit, only those at a save are."""
        for name, copy in copies.items():
            is_module = isinstance(copy, nn.Module)
            state = read_module(copy, holders=()) if isinstance(copy, nn.Module) else State(lazily(copy))
            last = self._copies.get(name, State())
            if state.sharded_by or state.digests() != last.digests():
                if in_step and self._bytes_of_copies > _MOST_STORED and not state.sharded_by:
                    continue
                file = self._folder / f"copies-{os.getpid()}"
                self._copies[name] = state.stored(file, [*self._first, *last.tensors.values()])
                self._bytes_of_copies = file.stat().st_size
            is_called = isinstance(copy, nn.Module) and any(id(module) in called for module in copy.modules())
            self._rank.emit(CopyOfWeights(step, name, self._copies[name], is_module, is_called, in_step))

    def add_library_model(self, step: int, trained: Trained) -> None:
        """A class of the user's own is not loaded, since that would run their code outside the sandbox."""
        modules = (module for model in trained.models for module in model.modules())
        for module in (module for module in modules if isinstance(module, PreTrainedModel)):
            cls = next(base for base in type(module).__mro__ if not base.__module__.startswith("torch."))
            if cls.__module__.startswith("transformers.models.") and not hasattr(module, "peft_config"):
                name = f"{cls.__module__}:{cls.__name__}"
                self._rank.emit(LibraryModel(step, name, module.config.model_type, outline_of(module)))
            return

    def add_optimizer(self, optimizer: Any, state: State, trained: Trained) -> None:
        file = self._folder / f"optimizer-{os.getpid()}"
        self._rank.emit(OptimizerShare.of(optimizer, trained.tensors(), state.regions, file))

    def notice_save(self, step: int) -> None:
        """One rank writes, and every rank has to keep its share."""
        (self._folder / f"saved-{step}").touch()

    def _require_room(self, state: State) -> None:
        """Before the first step, so that a run which cannot fit is refused and does not fill the disk."""
        size = sum(
            tensor.numel * tensor.read().itemsize
            for tensor in {id(t): t for t in state.tensors.values()}.values()
        )
        needed, free = _COPIES_ON_DISK * size, shutil.disk_usage(self._folder).free
        if needed > free:
            raise CannotRun(
                f"this model needs about {needed / 1e9:.1f} GB of scratch, and {free / 1e9:.1f} GB are "
                "free. Point TMPDIR at a larger disk, or pass options that make the model smaller"
            )

    def _file(self, step: int) -> Path:
        return self._folder / f"weights-{os.getpid()}-{step}"

    def _describe(self, state: State, trained: Trained) -> None:
        pieces = {id(each): (name, each) for name, each in state.tensors.items()}.values()
        names = trained.parameters()
        sizes = [
            math.prod(state.regions[name].shape) if name in state.regions else each.numel
            for name, each in pieces
            if name in names
        ]
        dtype = next((each.dtype for name, each in pieces if name in names), None)
        kind = model_type(unwrap(trained.models[0])) if trained.models else "tensors"
        self._rank.emit(Built(kind, sum(sizes), bool(state.ties.one_parameter), dtype))
        held = sum(map(held_parameters, trained.models))
        self._rank.emit(Sharded(state.sharded_by, held, all(map(gathers_on_save, trained.models))))
