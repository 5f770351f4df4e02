"""Build a transformers or diffusers model on the meta device, and see how a checkpoint would fit it."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor

from pytest_ckpt.compat.hub import no_remote_code
from pytest_ckpt.compat.patches import patch
from pytest_ckpt.compat.transformers import VERSION
from pytest_ckpt.core.events import LoaderKeys

CONVERTS_WEIGHTS = VERSION.major >= 5
"""Whether a model's tensors may have other names and shapes in its files than in its state dict."""

_LEGACY_NAMES = {
    r"(?<![^.])gamma$": "weight",
    r"(?<![^.])beta$": "bias",
    r"weight_g$": "parametrizations.weight.original0",
    r"weight_v$": "parametrizations.weight.original1",
}


_OFFLINE = patch(
    "huggingface_hub.constants:HF_HUB_OFFLINE",
    "Some configs fetch a backbone or a kernel when they are built.",
)


@contextlib.contextmanager
def quietly_and_offline() -> Iterator[None]:
    """Whatever a config asks for inside the block, nothing is fetched and no code of its folder is run."""
    level, has_bars = logging.root.manager.disable, transformers.utils.logging.is_progress_bar_enabled()
    logging.disable(logging.ERROR)
    transformers.utils.logging.disable_progress_bar()
    try:
        with mock.patch.object(*_OFFLINE.locate(), True), no_remote_code(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.random.fork_rng([]):
                yield
    finally:
        logging.disable(level)
        if has_bars:
            transformers.utils.logging.enable_progress_bar()


def empty_model(cls: Any, config: Any) -> Any:
    if isinstance(config, dict):  # diffusers
        with init_empty_weights():
            return cls.from_config(config)
    config._attn_implementation = "eager"
    with torch.device("meta") if CONVERTS_WEIGHTS else init_empty_weights():
        model = cls(config)
    model.tie_weights()
    return model


def as_saved(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Part of a state dict, renamed and rearranged as `save_pretrained` would write it."""
    if not (CONVERTS_WEIGHTS and isinstance(model, transformers.PreTrainedModel)):
        return dict(state)
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, dict(state)))


def dry_load(model: Any, shapes: Mapping[str, list[int]]) -> LoaderKeys:
    """What `from_pretrained` would list of files with these shapes. Nothing is allocated."""
    state = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    if CONVERTS_WEIGHTS and isinstance(model, transformers.PreTrainedModel):
        with contextlib.suppress(RuntimeError):  # The parts of a fused tensor do not fit. Names show which.
            return _ask_the_loader(model, state)
    if hasattr(model, "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(state)
    return _match_names(model, state)


def _ask_the_loader(model: Any, state: dict[str, Tensor]) -> LoaderKeys:
    _, info = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict=state,
        device_map="meta",
        attn_implementation="eager",
        use_kernels=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    mismatched = {key: [list(saved), list(expected)] for key, saved, expected in info["mismatched_keys"]}
    return LoaderKeys(
        set(info["missing_keys"]), unexpected=set(info["unexpected_keys"]), mismatched=mismatched
    )


def _match_names(model: Any, state: dict[str, Tensor]) -> LoaderKeys:
    expected = as_saved(model, model.state_dict(keep_vars=True))
    base = f"{getattr(model, 'base_model_prefix', '')}."
    renames = {} if CONVERTS_WEIGHTS else getattr(model, "_checkpoint_conversion_mapping", {})

    def own_name(key: str) -> str:
        spellings = [key, *(re.sub(old, new, key) for old, new in (renames | _LEGACY_NAMES).items())]
        options = (
            name
            for spelling in spellings
            for name in (spelling, base + spelling, spelling.removeprefix(base))
        )
        return next((name for name in options if name in expected), key)

    def is_excused(name: str, *attributes: str) -> bool:
        patterns = (each for attribute in attributes for each in getattr(model, attribute, None) or ())
        return any(re.search(pattern, name) for pattern in patterns)

    found = {own_name(key): list(tensor.shape) for key, tensor in state.items()}
    filled = {id(expected[name]) for name in found if name in expected}
    missing = (name for name, tensor in expected.items() if id(tensor) not in filled)
    unexpected = (name for name in found if name not in expected)
    return LoaderKeys(
        {
            name
            for name in missing
            if not is_excused(name, "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save")
        },
        unexpected={
            name for name in unexpected if not is_excused(name, "_keys_to_ignore_on_load_unexpected")
        },
        mismatched={
            name: [shape, list(expected[name].shape)]
            for name, shape in found.items()
            if name in expected and shape != list(expected[name].shape)
        },
    )
