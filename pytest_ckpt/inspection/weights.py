"""A checkpoint's sets of tensors, each put together from its shards, and which of them are a model's."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from pytest_ckpt.formats import Contents, Folder, zero
from pytest_ckpt.formats.training import optimizers
from pytest_ckpt.state.tensors import LazyTensor

STANDARD = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model)(\..+)?\.(safetensors|bin)"
)
"""The names that `from_pretrained` looks for. The second group is a variant."""

READ_BY_A_RESUME = re.compile(
    r"(?<![^/])((optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint)(_\d+)?"
    r"(\.(pt|pth|bin|pkl)|/.*)|trainer_state\.json|training_args\.bin|latest)$"
)
"""What Trainer, Accelerate and DeepSpeed open when they resume, and `from_pretrained` never does."""

INNER_FOLDER = re.compile(r"global_step\d+|pytorch_model(_fsdp_\d+)?|optimizer(_\d+)?|checkpoint")
RANK_FILE = re.compile(r"(.*(?:rng_state_|random_states_|rank[-_]?))(\d+)((?:-of-(\d+))?(?:\.\w+))")
MOMENT = re.compile(r"\.(exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer|square_avg)$")

_SECTION = re.compile(
    r"(.*[-_])?((?P<optimizer>opt|optim|optimizer)|scheduler|sched|scaler|rng|random|sampler|callback|loop"
    r"|training_args|hyper|hparam|step|epoch|loss|metric|best|score)s?([-_\d].*)?",
    re.I,
)
_DEEPEST_PREFIX = 4


@dataclass(frozen=True)
class TensorSet:
    """One file's contents, or those of all the shards that stand for the file `name`.

    A file that `is_part` holds a tensor on behalf of another file.
    """

    name: str
    contents: Contents
    is_part: bool = False

    @cached_property
    def file(self) -> PurePath:
        return PurePath(self.name)

    @property
    def is_zero(self) -> bool:
        return bool(zero.MODEL_FILE.fullmatch(self.file.name))

    @property
    def home(self) -> PurePath:
        """The folder whose checkpoint this is in. DCP and ZeRO files often lie one below it."""
        is_distributed = self.file.name == ".metadata" or self.name.endswith("_states.pt")
        folder = self.file.parent
        return folder.parent if is_distributed and INNER_FOLDER.fullmatch(folder.name) else folder

    @cached_property
    def optimizers(self) -> list[str]:
        return optimizers(self.contents)

    @property
    def has_optimizer(self) -> bool:
        """One of torch's, or tensors in a section that is called so."""
        sections = {key.partition(".")[0] for key in self.contents.tensors if key not in self.weights}
        return bool(self.optimizers) or any(
            (match := _SECTION.fullmatch(name)) and match["optimizer"] for name in sections
        )

    def is_training_state(self, key: str) -> bool:
        """Whether a key lies in an optimizer, or in a section such as `app.scheduler`, and not in a model."""
        if any(key.startswith((f"{prefix}state.", f"{prefix}param_groups.")) for prefix in self.optimizers):
            return True
        parts = key.removeprefix("app.").split(".")
        is_section = parts[-1] not in ("weight", "bias") and _SECTION.fullmatch(parts[0])
        return bool(is_section) and not STANDARD.fullmatch(self.file.name)

    @cached_property
    def weights(self) -> dict[str, LazyTensor]:
        return {
            key: tensor for key, tensor in self.contents.tensors.items() if not self.is_training_state(key)
        }

    @cached_property
    def is_model(self) -> bool:
        """Whether it holds a model's weights, perhaps beside the state of training.

        The state of a generator or a sampler is tensors too, but of whole numbers.
        """
        rank = zero.MODEL_FILE.fullmatch(self.file.name)
        if self.is_part or (rank and int(rank[1] or 0)) or READ_BY_A_RESUME.search(self.name):
            return False
        return any(
            not re.fullmatch(r"u?int\d+|bool", tensor.dtype)
            or key.endswith("weight")
            or STANDARD.fullmatch(self.file.name)
            for key, tensor in self.weights.items()
        )


def weights_in(folder: Folder) -> list[TensorSet]:
    """The preferred come first: standard names before others and variants, and safetensors before pickles."""
    shards: dict[str, list[Contents]] = {}
    parts = set[str]()
    for name, contents in folder.contents.items():
        shards.setdefault(folder.whole_of(name), []).append(contents)
        parts.update(str(PurePath(name).parent / part) for part in contents.parts)
    return sorted(
        (TensorSet(name, _merged(found), name in parts) for name, found in shards.items()), key=_preference
    )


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
