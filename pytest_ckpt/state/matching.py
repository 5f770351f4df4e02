"""Find a model's tensors in a file: by name under any prefix, and by value where they were renamed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy
import torch

from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor, dense, digest
from pytest_ckpt.state.wrappers import clean_name

FLOATS = ("float64", "float32", "bfloat16", "float16")
_ADAPTER = re.compile(r"\.(?:lora_\w+|modules_to_save)\.(?!weight$|bias$)(\w+)|\bpeft_config\.([^.]+)")
_MOST_SPELLINGS, _FIRST_LOOK = 64, 64


class Values:
    """Says whether a saved tensor has the values that any of some models has, as they are or after a cast."""

    def __init__(self, models: Sequence[State]) -> None:
        self.models = models
        self._digests: dict[tuple[str, str, str], set[str]] = {}

    def holds(self, name: str, saved: LazyTensor) -> bool:
        # Mixed precision may gather in a narrow dtype, and save in a wide one.
        casts = ("", "bfloat16", "float16") if saved.dtype == "float32" else ("",)
        return any(saved.digest in self.digests(name, saved.dtype, through) for through in casts)

    def names_of(self, saved: LazyTensor) -> Iterator[str]:
        """Those under which the models have this value."""
        return (name for name in self._by_shape[tuple(saved.shape)] if self.holds(name, saved))

    def has(self, saved: LazyTensor) -> bool:
        """The digests are known already, while a cast has to read each tensor of that shape."""
        as_it_is = any(
            saved.digest in self.digests(n, saved.dtype) for n in self._by_shape[tuple(saved.shape)]
        )
        return as_it_is or next(self.names_of(saved), None) is not None

    @cached_property
    def _by_shape(self) -> dict[tuple[int, ...], dict[str, None]]:
        names = defaultdict[tuple[int, ...], dict[str, None]](dict)
        for model in self.models:
            for name, tensor in model.tensors.items():
                names[tuple(tensor.shape)][name] = None
        return names

    def digests(self, name: str, dtype: str, through: str = "") -> set[str]:
        if (key := (name, dtype, through)) not in self._digests:
            tensors = [model.tensors[name] for model in self.models if name in model.tensors]
            try:
                self._digests[key] = {_cast(tensor, dtype, through) for tensor in tensors}
            except FileNotFoundError:  # A long run keeps the values only of the steps at which it saves.
                self._digests[key] = set()
        return self._digests[key]


def _cast(tensor: LazyTensor, dtype: str, through: str) -> str:
    if (tensor.dtype == dtype and not through) or tensor.dtype not in FLOATS or dtype not in FLOATS:
        return tensor.digest
    return digest(dense(tensor.read()).to(getattr(torch, through or dtype)).to(getattr(torch, dtype)))


@dataclass
class ModelCopy:
    """The tensors under one `prefix` of a file, by the model's names, with their `keys` in the file.

    They stand for the model's tensors under `part`, or for those of one `adapter`. The `unmatched` tensors
    under that prefix, by key, match no name.
    """

    file: str
    prefix: str = ""
    part: str = ""
    adapter: str = ""
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    unmatched: dict[str, LazyTensor] = field(default_factory=dict)


def match_names(file: str, saved: Mapping[str, LazyTensor], values: Values) -> list[ModelCopy]:
    """Every copy of the first of the `values`' models in a file, the one that explains the most first.

    One of them has no prefix, even if that is empty, so each key of the file is in exactly one.
    """
    model, cleaned = values.models[0], {key: clean_name(key) for key in saved}
    if all(key in model.tensors for key in cleaned.values()):
        keys = {name: key for key, name in cleaned.items()}
        return [ModelCopy(file, tensors={name: saved[key] for name, key in keys.items()}, keys=keys)]
    pairs = _pairs(cleaned, model)

    def merit(spelling: tuple[str, str, str]) -> tuple[int, int, bool, int]:
        matched, (_, part, adapter) = pairs[spelling].items(), spelling
        alike = [(key, name) for key, name in matched if saved[key].shape == model.tensors[name].shape]
        equal = sum(_is_equal(saved[key], values, name) for key, name in alike)
        return (
            len(matched) + len(alike),
            equal,
            is_named_after(file, adapter or part),
            -len("".join(spelling)),
        )

    copies, taken = list[ModelCopy](), set[str]()
    most = Counter({spelling: len(matched) for spelling, matched in pairs.items()}).most_common(
        _MOST_SPELLINGS
    )
    for prefix, part, adapter in sorted((spelling for spelling, _ in most), key=merit, reverse=True):
        matched = pairs[prefix, part, adapter]
        is_inside_another = any(copy.prefix and prefix.startswith(copy.prefix) for copy in copies)
        # One name alone may be chance, unless it is the whole of a name or has its value.
        is_telling = len(matched) > 1 or not part or merit((prefix, part, adapter))[1] > 0
        if taken.isdisjoint(matched) and not is_inside_another and is_telling:
            taken.update(matched)
            keys = {name: key for key, name in matched.items()}
            copies.append(
                ModelCopy(file, prefix, part, adapter, {n: saved[key] for n, key in keys.items()}, keys)
            )
    copies = copies if any(not copy.prefix for copy in copies) else [*copies, ModelCopy(file)]
    for key in (key for key in saved if key not in taken):
        around = (copy for copy in copies if cleaned[key].startswith(copy.prefix))
        max(around, key=lambda copy: len(copy.prefix)).unmatched[key] = saved[key]
    return copies


def is_named_after(file: str, module: str) -> bool:
    """Among spellings that the values cannot tell apart, a file or folder with the module's name decides."""
    return module.rstrip(".").rpartition(".")[2] in filter(None, re.split(r"[/.]", file))


def _is_equal(saved: LazyTensor, values: Values, name: str) -> bool:
    try:
        return saved.digest in values.digests(name, saved.dtype)
    except OSError:  # The load has removed the file.
        return False


def _pairs(cleaned: Mapping[str, str], model: State) -> dict[tuple[str, str, str], dict[str, str]]:
    """The name for each key, under each prefix in the file, prefix in the model and adapter."""
    by_ending = defaultdict(list)
    for adapter, spellings in _spellings(model).items():
        for spelling, name in spellings.items():
            for part, ending in _splits(spelling):
                by_ending[ending].append((part, adapter, name))
    # An ending that many layers share, such as `weight`, says nothing unless it is the whole of a name.
    for ending, names in by_ending.items():
        if len(names) > _MOST_SPELLINGS:
            by_ending[ending] = [(part, adapter, name) for part, adapter, name in names if not part]
    pairs: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for key, text in cleaned.items():
        for prefix, ending in _splits(text):
            for part, adapter, name in by_ending.get(ending, ()):
                pairs[prefix, part, adapter][key] = name
    return pairs


def _spellings(model: State) -> dict[str, dict[str, str]]:
    """peft saves each adapter apart, without the part of a name that says which one it belongs to."""
    found = (_ADAPTER.search(name) for name in (*model.tensors, *model.settings))
    adapters = sorted({match[1] or match[2] for match in found if match})
    # Extra state is named as Python indexes it, and files are flattened with dots.
    spellings = {"": {re.sub(r"\['?([^]']*)'?\]", r".\1", name): name for name in model.tensors}}
    for adapter in adapters:
        parts = ((name, name.split(".")) for name in model.tensors)
        spellings[adapter] = {
            ".".join(word for word in words if word not in (adapter, "modules_to_save")): name
            for name, words in parts
        }
    return spellings


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a dotted name into a prefix, which may be empty, and an ending."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return ((name[:start], name[start:]) for start in starts)


def match_values(copy: ModelCopy, values: Values, alone: Iterable[str] = ()) -> None:
    """Move each unmatched tensor that has one of these values under that value's name.

    A tensor of one repeated value may match by chance, unless it is one of those that are saved `alone`.
    """
    known = values.models[0].tensors
    for key, saved in sorted(copy.unmatched.items(), key=lambda pair: (-pair[1].numel, pair[0])):
        names = (name for name in values.names_of(saved) if name not in copy.tensors and name in known)
        name = next(names, None)
        if name and (copy.tensors or name in alone or len(dense(saved.read()).unique()) > 1):
            copy.tensors[name], copy.keys[name] = copy.unmatched.pop(key), key


class Elements:
    """The numbers in some tensors, among which others are found however they were split, joined or turned."""

    def __init__(self, saved: Iterable[LazyTensor]) -> None:
        self._saved = [each for each in saved if each.dtype in FLOATS and each.numel]

    def has(self, live: LazyTensor) -> bool:
        if not self._saved:
            return False
        wanted = _numbers(dense(live.read()).to(getattr(torch, self._saved[0].dtype)))
        return self._has_all(wanted[:_FIRST_LOOK]) and self._has_all(numpy.sort(wanted))

    def _has_all(self, wanted: numpy.ndarray) -> bool:
        return numpy.array_equal(self._sorted.take(self._sorted.searchsorted(wanted), mode="clip"), wanted)

    @cached_property
    def _sorted(self) -> numpy.ndarray:
        return numpy.sort(numpy.concatenate([_numbers(dense(each.read())) for each in self._saved]))


def _numbers(tensor: torch.Tensor) -> numpy.ndarray:
    return tensor.flatten().double().numpy(force=True)


def is_rearranged(saved: Iterable[LazyTensor], live: Iterable[LazyTensor]) -> bool:
    """Whether every live value is among the saved ones."""
    return all(map(Elements(saved).has, live))
