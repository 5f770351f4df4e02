"""A checkpoint's sets of tensors, each put together from its shards, and which of them are a model's."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePath

import torch

from pytest_ckpt.formats import Contents, Folder, zero
from pytest_ckpt.formats.training import optimizers
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor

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
MOMENT = re.compile(r"[./](exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer|square_avg)$")

_SECTION = re.compile(
    r"(.*[-_])?((?P<optimizer>opt|optim|optimizer)|scheduler|sched|scaler|rng|random|sampler|callback|loop"
    r"|training_args|hyper|hparam|step|epoch|loss|metric|best|score)s?([-_\d].*)?",
    re.I,
)
_NAMES_TO_MATCH = 100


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
        is_distributed = self.name.endswith((".metadata", "_states.pt"))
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
    """The prefixes, such as `state_dict.` and none, without which both sides name their tensors alike."""
    shared = set(ours) & set(theirs)
    if len(shared) == min(len(ours), len(theirs)):
        return "", ""
    # These import FSDP and transformers, which takes longer than reading gigabytes.
    from pytest_ckpt.state.matching import Values, match_names
    from pytest_ckpt.state.state import State

    # A file may hold several copies of a model, so the side with more names is taken for the file.
    is_swapped = len(theirs) > len(ours)
    file, model = (_only_names(keys) for keys in ((theirs, ours) if is_swapped else (ours, theirs)))
    copies = [
        copy for copy in match_names("", file, Values([State(model)])) if not copy.adapter and copy.keys
    ]
    if not copies:
        return "", ""
    best = max(copies, key=lambda copy: (len(copy.keys), "ema" not in copy.prefix))
    # The matcher looks past a wrapper's prefix, which the file's keys still have.
    name, key = next(iter(best.keys.items()))
    ending = name.removeprefix(best.part)
    prefix = key.removesuffix(ending) if key.endswith(ending) else best.prefix
    found = (best.part, prefix) if is_swapped else (prefix, best.part)
    # A layer that matches another by chance is no reason to strip a prefix, nor is its number one.
    is_whole = any(
        all(key.startswith(prefix) for key in keys)
        for keys, prefix in zip((ours, theirs), found, strict=True)
    )
    is_layer = any(word.isdigit() for prefix in found for word in prefix.split("."))
    return found if (is_whole or not shared) and not is_layer else ("", "")


def _only_names(keys: Collection[str]) -> dict[str, LazyTensor]:
    """The first few layers show the prefixes, and the matcher's time grows with the square of the names."""
    first = sorted(keys, key=lambda key: max(map(int, re.findall(r"\d+", key)), default=0))[:_NAMES_TO_MATCH]
    return dict.fromkeys(first, LazyTensor("", [], partial(torch.empty, 0), HOLLOW))
