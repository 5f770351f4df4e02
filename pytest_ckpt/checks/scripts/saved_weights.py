"""Which of a script's files hold weights, and where their values can have come from."""

import mimetypes
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch

from pytest_ckpt.checks.scripts.runs import Run, Save, optimizer_prefixes
from pytest_ckpt.core.order import is_log
from pytest_ckpt.scripts.events import CopyOfWeights
from pytest_ckpt.scripts.trained import owner_of
from pytest_ckpt.state.matching import FLOATS, ModelCopy, Values, is_rearranged, match_names, match_values
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor, dense

_MEDIA = ("image/", "audio/", "video/")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}")


@cache
def live(run: Run, step: int) -> Values:
    return Values(run.models(step))


@cache
def _copies(run: Run, save: Save) -> list[ModelCopy]:
    """Every tensor of the save, less an optimizer's. A set of shards counts as one file."""
    now = live(run, save.step)
    if not (save.step and now.models):
        return []
    sets: dict[str, tuple[str, dict[str, LazyTensor]]] = {}
    for file, contents in sorted(save.contents.items()):
        prefixes = optimizer_prefixes(contents)
        optimizers = tuple(f"{prefix}{part}" for prefix in prefixes for part in ("state.", "param_groups"))
        tensors = {key: tensor for key, tensor in contents.tensors.items() if not key.startswith(optimizers)}
        sets.setdefault(_SHARD_NUMBER.sub("", file), (file, {}))[1].update(tensors)
    found = [copy for file, tensors in sets.values() for copy in match_names(file, tensors, now)]
    loose = [name for name in now.models[0].tensors if name == owner_of(name)]
    for copy in found:
        for values in filter(lambda values: values.models, (now, live(run, 0))):
            match_values(copy, values, loose)
    return found


def copies_of(run: Run, save: Save) -> list[ModelCopy]:
    """The copies of the model that a save holds, whether or not their values are right."""
    return [copy for copy in _copies(run, save) if copy.tensors or flat_parameters(copy)]


def flat_parameters(copy: ModelCopy) -> list[str]:
    return sorted(key for key in copy.unmatched if key.endswith("_flat_param"))


def lookalikes(run: Run, save: Save) -> list[ModelCopy]:
    """The files whose matrices all have shapes of the model's, under other names and with other values."""
    shapes = [tensor.shape for model in live(run, save.step).models[:1] for tensor in model.tensors.values()]
    matched = {copy.file for copy in copies_of(run, save)} | set(save.with_optimizer)
    found = []
    for copy in _copies(run, save):
        matrices = [tensor.shape for tensor in copy.unmatched.values() if len(tensor.shape) > 1]
        is_bare = list(copy.unmatched) == [""]  # One tensor by itself, such as a batch of samples.
        if (
            copy.file not in matched
            and matrices
            and not is_bare
            and all(shape in shapes for shape in matrices)
        ):
            found.append(copy)
    return found


def unread(run: Run, save: Save) -> list[str]:
    """The files of a save that no format can list, and that are large enough to hold the trained weights."""
    models = live(run, save.step).models if save.step else []
    tensors = models[0].tensors if models else {}
    least = sum(tensor.numel for name, tensor in tensors.items() if name in run.trainable)
    opaque = [name for name, contents in save.contents.items() if contents.is_opaque]
    files = [name for name in save.written if name in (*save.folder.unknown, *opaque) and not is_log(name)]
    files = [name for name in files if not (mimetypes.guess_type(name)[0] or "").startswith(_MEDIA)]
    return [name for name in files if least and getattr(save.snapshot[name], "size", 0) >= 2 * least]


def holds_weights(run: Run, save: Save) -> bool:
    return bool(copies_of(run, save) or unread(run, save) or lookalikes(run, save))


def is_live(run: Run, save: Save, copy: ModelCopy) -> bool:
    return all(live(run, save.step).holds(name, tensor) for name, tensor in copy.tensors.items())


@dataclass(frozen=True)
class Source:
    """A module that was live, or an average that training kept up, as it was after `step`."""

    name: str
    step: int
    values: Values
    is_module: bool = True
    is_called: bool = False

    def has_all(self, saved: Iterable[LazyTensor]) -> bool:
        """A library may split or join a module's tensors as it saves them."""
        rest = [tensor for tensor in saved if not self.values.has(tensor)]
        if not rest or not self.is_module or not all(tensor.dtype in FLOATS for tensor in rest):
            return not rest
        shapes = [tensor.shape for model in self.values.models for tensor in model.tensors.values()]
        with suppress(FileNotFoundError):
            are_reshaped = not any(tensor.shape in shapes for tensor in rest)
            return are_reshaped and is_rearranged(self.values.models[-1].tensors.values(), rest)
        return False

    def is_all_in(self, saved: Sequence[LazyTensor]) -> bool:
        """Whether the file has every matrix of one of its forms."""

        def is_whole(model: State) -> bool:
            held = {name for tensor in saved for name in Values([model]).names_of(tensor)}
            excused = held | model.transient | model.unsaved
            rest = [t for name, t in model.tensors.items() if len(t.shape) > 1 and name not in excused]
            return not rest or is_rearranged(saved, rest)

        return any(map(is_whole, self.values.models))


def sources(run: Run, save: Save) -> Iterator[Source]:
    """What a file of this save may rightly hold beside the trained model, the newest first."""
    for model in live(run, save.step).models[1:]:  # As after a merge, or with a weight norm removed.
        for owner in dict.fromkeys(map(owner_of, model.tensors)):
            others = [name for name in model.tensors if owner_of(name) != owner]
            yield Source("the model in another form", save.step, Values([model.without(others)]))
    events = [event for event in run.launch.events(CopyOfWeights) if 0 < event.step <= save.step]
    distinct = {(event.step, event.name): event for event in events}.values()
    for event in sorted(distinct, key=lambda event: (event.step, ":" in event.name), reverse=True):
        if event.is_module or _is_kept_up(run, event.name):
            name = event.name.rpartition(":")[2]
            yield Source(
                name, event.step, _copy(run, event.name, event.step), event.is_module, event.is_called
            )


@cache
def _copy(run: Run, name: str, step: int) -> Values:
    return Values(run.copies(name, step))


@cache
def _is_kept_up(run: Run, name: str) -> bool:
    events = [event for event in run.launch.ranks[0].of(CopyOfWeights) if event.name == name]
    return (
        any(event.in_step for event in events) and len({repr(event.state.digests()) for event in events}) > 1
    )


def is_an_average(run: Run, step: int, name: str, saved: LazyTensor) -> bool:
    """Whether each element lies between the least and the most that the model's has been, up to rounding."""
    history = []
    for number in range(step + 1):
        with suppress(FileNotFoundError, IndexError, KeyError):
            history.append(dense(live(run, number).models[0].tensors[name].read()).double())
    values = dense(saved.read())
    if not (history and values.is_floating_point() and values.shape == history[0].shape):
        return False
    low, high = torch.stack(history).aminmax(dim=0)
    slack = 2 * len(history) * torch.finfo(values.dtype).eps * torch.maximum(low.abs(), high.abs())
    return bool(((low - slack <= values) & (values <= high + slack)).all())
