"""A checkpoint's sets of tensors, each put together from its shards, and which of them are a model's."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import PurePath

from pytest_ckpt.formats import Contents, Folder, zero

STANDARD = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)(\..+)?\.(safetensors|bin)"
)
"""The names that `from_pretrained` looks for. The second group is a variant."""

_TRAINING = re.compile(
    r"(.*[-_])?(opt|optim|optimizer|scheduler|sched|scaler|rng|random|sampler|callback|loop|training_args|hyper"
    r"|hparam|step|epoch|loss|metric|custom_checkpoint)s?([-_\d].*)?",
    re.I,
)
_STEP = re.compile(r"(step|epoch|loss)s?[-_=]?[\d.]+", re.I)
_INNER_FOLDER = re.compile(r"global_step\d+|pytorch_model(_fsdp_\d+)?|checkpoint")
_DEEPEST_PREFIX = 4


@dataclass(frozen=True)
class TensorSet:
    """One file's contents, or those of all the shards that stand for the file `name`."""

    name: str
    contents: Contents

    @property
    def file(self) -> PurePath:
        return PurePath(self.name)

    @property
    def is_zero(self) -> bool:
        return bool(zero.MODEL_FILE.fullmatch(self.file.name))

    @property
    def home(self) -> PurePath:
        """The folder whose model this is. DCP and ZeRO files often lie one below it."""
        is_distributed = self.is_zero or self.file.name == ".metadata"
        folder = self.file.parent
        return folder.parent if is_distributed and _INNER_FOLDER.fullmatch(folder.name) else folder

    def is_training_state(self, key: str) -> bool:
        """Whether a key lies in a section such as `optimizer` or `app.scheduler`, and not in a model."""
        parts = key.removeprefix("app.").split(".")
        is_section = _TRAINING.fullmatch(parts[0]) and parts[-1] not in ("weight", "bias")
        return bool(is_section) and not STANDARD.fullmatch(self.file.name)

    @property
    def is_model(self) -> bool:
        """Whether it holds a model's weights, perhaps beside the state of training."""
        stem = self.file.parent.name if self.file.name == ".metadata" else self.file.name.partition(".")[0]
        if (match := zero.MODEL_FILE.fullmatch(self.file.name)) and int(match[1] or 0):
            return False
        is_optimizer = any(key.startswith("param_groups.") for key in self.contents.others)
        has_weights = any(not self.is_training_state(key) for key in self.contents.tensors)
        is_named_so = "model" not in stem and _TRAINING.fullmatch(_STEP.sub("", stem))
        return has_weights and not is_optimizer and not is_named_so


def weights_in(folder: Folder) -> list[TensorSet]:
    """The preferred come first: standard names before others and variants, and safetensors before pickles."""
    shards: dict[str, list[Contents]] = {}
    for name, contents in folder.contents.items():
        shards.setdefault(folder.whole_of(name), []).append(contents)
    return sorted((TensorSet(name, _merged(parts)) for name, parts in shards.items()), key=_preference)


def _merged(parts: list[Contents]) -> Contents:
    if len(parts) == 1:
        return parts[0]
    tensors = {key: each for part in parts for key, each in part.tensors.items()}
    return Contents(tensors, is_opaque=any(part.is_opaque for part in parts))


def _preference(weights: TensorSet) -> tuple[bool, bool, bool, str]:
    standard = STANDARD.fullmatch(weights.file.name)
    return not standard, bool(standard and standard[2]), weights.file.suffix != ".safetensors", weights.name


def models_by_home(every: list[TensorSet]) -> dict[PurePath, TensorSet]:
    """For each folder, the weights that a loader would take."""
    return {each.home: each for each in reversed(every) if each.is_model}


def common_prefixes(ours: Collection[str], theirs: Collection[str]) -> tuple[str, str]:
    """The prefixes, such as `state_dict.` and none, without which the most names are the same."""
    ends: dict[str, list[str]] = {}
    for key in theirs:
        for prefix, end in _splits(key):
            ends.setdefault(end, []).append(prefix)
    # An ending that very many keys have, such as `weight`, says nothing and would cost quadratic time.
    pairs = Counter(
        (prefix, other)
        for key in ours
        for prefix, end in _splits(key)
        if len(others := ends.get(end, ())) <= 16
        for other in others
    )
    pairs["", ""] = len(set(ours) & set(theirs))
    best = max(pairs, key=lambda pair: (pairs[pair], "ema" not in "".join(pair), -len("".join(pair))))
    # A layer that matches another by chance is no reason to strip a prefix.
    below = (
        sum(key.startswith(prefix) for key in keys) for keys, prefix in zip((ours, theirs), best, strict=True)
    )
    is_whole = any(count == len(keys) for count, keys in zip(below, (ours, theirs), strict=True))
    return (
        best
        if is_whole or (not pairs["", ""] and 2 * pairs[best] >= min(len(ours), len(theirs)))
        else ("", "")
    )


def _splits(key: str) -> Iterator[tuple[str, str]]:
    parts = key.split(".")
    for depth in range(min(len(parts), _DEEPEST_PREFIX + 1)):
        yield "".join(f"{part}." for part in parts[:depth]), ".".join(parts[depth:])
        if parts[depth].isdigit():  # A layer's number is part of its name.
            return
