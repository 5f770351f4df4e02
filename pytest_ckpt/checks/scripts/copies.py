"""Find the live model in a script's files: by name under any prefix, and by value where it was renamed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from pytest_ckpt.checks.scripts.runs import Save, optimizer_prefixes
from pytest_ckpt.scripts.trained import owner_of
from pytest_ckpt.state.state import State
from pytest_ckpt.state.tensors import LazyTensor, dense, digest
from pytest_ckpt.state.wrappers import clean_name

_FLOATS = ("float64", "float32", "bfloat16", "float16")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}")
# peft saves each tensor without the part of its name that says which adapter it belongs to.
_ADAPTER = re.compile(
    r"(\.lora_\w+)\.\w+(?=\.weight$|\.bias$|$)(?<!\.weight)(?<!\.bias)|\.modules_to_save\.\w+"
)


class Values:
    """Says whether a saved tensor has the values that any of some models has, as they are or after a cast."""

    def __init__(self, models: Sequence[State]) -> None:
        self.models = models
        self._digests: dict[tuple[str, str, str], set[str]] = {}

    def holds(self, name: str, saved: LazyTensor) -> bool:
        return any(saved.digest in self.digests(name, saved.dtype, through) for through in self._casts(saved))

    def digests(self, name: str, dtype: str, through: str = "") -> set[str]:
        if (key := (name, dtype, through)) not in self._digests:
            tensors = [model.tensors[name] for model in self.models if name in model.tensors]
            try:
                self._digests[key] = {_cast(each, dtype, through) for each in tensors}
            except FileNotFoundError:  # A long run keeps the values only of the steps at which it saves.
                self._digests[key] = set()
        return self._digests[key]

    @staticmethod
    def _casts(saved: LazyTensor) -> tuple[str, ...]:
        """Mixed precision may gather in a narrow dtype, and save in a wide one."""
        return ("", "bfloat16", "float16") if saved.dtype == "float32" else ("",)


def _cast(tensor: LazyTensor, dtype: str, through: str) -> str:
    if (tensor.dtype == dtype and not through) or tensor.dtype not in _FLOATS or dtype not in _FLOATS:
        return tensor.digest
    return digest(dense(tensor.read()).to(getattr(torch, through or dtype)).to(getattr(torch, dtype)))


@dataclass
class ModelCopy:
    """The tensors under one prefix of a file, or of a set of shards, by the names of the live model.

    They stand for the model's tensors under `part`. The `strangers` among them match none.
    """

    file: str
    prefix: str = ""
    part: str = ""
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    strangers: dict[str, LazyTensor] = field(default_factory=dict)


def copies_in(save: Save, now: Values, untrained: Values) -> list[ModelCopy]:
    """`now` has the live model at the save."""
    sets: dict[str, tuple[str, dict[str, LazyTensor]]] = {}
    for file, contents in sorted(save.contents.items()):
        optimizers = tuple(
            f"{prefix}{part}"
            for prefix in optimizer_prefixes(contents)
            for part in ("state.", "param_groups")
        )
        tensors = {
            clean_name(key): each for key, each in contents.tensors.items() if not key.startswith(optimizers)
        }
        sets.setdefault(_SHARD_NUMBER.sub("", file), (file, {}))[1].update(tensors)
    found = [copy for file, tensors in sets.values() for copy in _by_name(file, tensors, now)]
    for copy in found:
        _by_value(copy, now)
        _by_value(copy, untrained)
    return [
        copy for copy in found if copy.tensors or any(key.endswith("_flat_param") for key in copy.strangers)
    ]


def _by_name(file: str, tensors: Mapping[str, LazyTensor], now: Values) -> list[ModelCopy]:
    """Pair a prefix in the file with a prefix in the model, the pair that explains the most first."""
    model = now.models[0]
    by_ending = defaultdict(list)
    for name in model.tensors:
        for spelling in {name, _ADAPTER.sub(lambda match: match[1] or "", name)}:
            by_ending[spelling.rpartition(".")[2]].append((name, spelling))
    pairs: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for key in tensors:
        for name, spelling in by_ending[key.rpartition(".")[2]]:
            for prefixes in _prefixes(key, spelling):
                pairs[prefixes][key] = name

    def merit(prefixes: tuple[str, str]) -> tuple[int, int, int]:
        matched = pairs[prefixes].items()
        alike = [(key, name) for key, name in matched if tensors[key].shape == model.tensors[name].shape]
        equal = sum(tensors[key].digest in now.digests(name, tensors[key].dtype) for key, name in alike)
        return len(matched) + len(alike), equal, -len("".join(prefixes))

    copies, taken = list[ModelCopy](), set[str]()
    most = Counter({prefixes: len(matched) for prefixes, matched in pairs.items()}).most_common(64)
    for prefix, part in sorted((prefixes for prefixes, _ in most), key=merit, reverse=True):
        matched = pairs[prefix, part]
        is_inside_another = any(each.prefix and prefix.startswith(each.prefix) for each in copies)
        # One name alone may be chance, unless it is the whole of a name.
        if taken.isdisjoint(matched) and not is_inside_another and (len(matched) > 1 or not part):
            taken.update(matched)
            copies.append(
                ModelCopy(file, prefix, part, {name: tensors[key] for key, name in matched.items()})
            )
    copies = copies if any(not each.prefix for each in copies) else [*copies, ModelCopy(file)]
    for key in tensors.keys() - taken:
        owner = max(
            (each for each in copies if key.startswith(each.prefix)), key=lambda each: len(each.prefix)
        )
        owner.strangers[key] = tensors[key]
    return copies


def _prefixes(key: str, name: str) -> Iterator[tuple[str, str]]:
    """What is left of both in front of each ending that they share."""
    keys, names = key.split("."), name.split(".")
    while keys and names and keys.pop() == names.pop():
        yield "".join(f"{each}." for each in keys), "".join(f"{each}." for each in names)


def _by_value(copy: ModelCopy, values: Values) -> None:
    for key, saved in sorted(copy.strangers.items(), key=lambda pair: (-pair[1].numel, pair[0])):
        names = (
            name
            for model in values.models[:1]
            for name, each in model.tensors.items()
            if each.shape == saved.shape
        )
        name = next((each for each in names if each not in copy.tensors and values.holds(each, saved)), None)
        # A tensor of one repeated value may match by chance, unless the optimizer has it on its own.
        if name and (copy.tensors or name == owner_of(name) or len(dense(saved.read()).unique()) > 1):
            copy.tensors[name] = copy.strangers.pop(key)


def is_rearranged(saved: Iterable[LazyTensor], live: Iterable[LazyTensor]) -> bool:
    """Whether every live value is among the saved ones, however they were split, joined or turned."""
    tensors = [dense(each.read()) for each in saved if each.dtype in _FLOATS]
    if not tensors:
        return False
    values = torch.cat([each.flatten().double() for each in tensors])
    return all(torch.isin(dense(each.read()).to(tensors[0].dtype).double(), values).all() for each in live)
