"""Have diffusers' `from_pretrained` give a tiny denoiser or autoencoder, with no weights fetched.

Only what is inside a model shrinks. Its latents and its conditioning keep their shapes, so the parts of a
pipeline still fit each other and the script.
"""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.scripts.events import Shrunk
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.seeded import OF_THE_FILES, OF_THE_HUB, by_position, seeded_folder, without_weights
from pytest_ckpt.zoo.sizes import capped

_MODEL = patch(
    "diffusers.models.modeling_utils:ModelMixin.from_pretrained",
    "A pretrained model is replaced by a tiny one.",
)
_DOWNLOAD = patch(
    "diffusers.pipelines.pipeline_utils:snapshot_download", "A pipeline fetches its whole folder."
)

_CHANNELS = 8
_MOST_SEEDED = 400_000_000  # A larger model would fill the memory in float32, and its own files are mapped.
_OF_CONVOLUTIONS = {
    **dict.fromkeys(("block_out_channels", "conditioning_embedding_out_channels"), _CHANNELS),
    **dict.fromkeys(("norm_num_groups", "attn_norm_num_groups"), 4),
    **dict.fromkeys(("layers_per_block", "transformer_layers_per_block"), 1),
}
_OF_TRANSFORMERS = {"num_layers": 2, "num_single_layers": 1, "num_attention_heads": 1, "ffn_dim": 64}


def shrink_diffusers(sandbox: Sandbox, note: Callable[[str], None], emit: Callable[[object], None]) -> None:
    """For the rest of this process. What the script has saved itself loads as it is."""

    def model(load: Callable[..., Any], cls: Any, source: Any, /, **options: Any) -> Any:
        where = os.path.join(source, options.get("subfolder") or "").rstrip("/")
        if sandbox.is_new(Path(where, "config.json")):
            return load(cls, source, **options)
        hub = {name: options.pop(name) for name in OF_THE_HUB if name in options}
        small = tiny_settings(real := cls.load_config(source, **hub))
        with own_work(), torch.device("meta"):
            is_too_large = cls.from_config(small).num_parameters() > _MOST_SEEDED
        if is_too_large:
            return load(cls, source, **hub, **options)
        emit(Shrunk(is_narrower=small != real, is_smaller=small != real))
        folder = seeded_folder(
            sandbox.records / "tiny",
            json.dumps(small | {"_class_name": cls.__name__}),
            "diffusion_pytorch_model.safetensors",
            partial(cls.from_config, small),
        )
        loaded = load(cls, str(folder), **{name: options[name] for name in options.keys() - OF_THE_FILES})
        (loaded[0] if isinstance(loaded, tuple) else loaded).register_to_config(
            _name_or_path=os.fspath(source)
        )
        note(f"{where} was replaced by a tiny {cls.__name__} of its config (see --ckpt-real-weights)")
        return loaded

    _MODEL.around(by_position(model))
    _DOWNLOAD.around(lambda download, *args, **options: download(*args, **without_weights(options)))


def tiny_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a model that is built of neither convolutional blocks nor attention heads stay."""
    small = {name: value for name, value in settings.items() if name != "quantization_config"}
    if "down_block_types" in settings and "norm_num_groups" in settings:
        # In a UNet with cross-attention, `attention_head_dim` is the number of heads.
        head = 1 if "cross_attention_dim" in settings else _CHANNELS
        return _within(small, _OF_CONVOLUTIONS | {"attention_head_dim": head, "num_attention_heads": 1})
    heads, size = settings.get("num_attention_heads"), settings.get("attention_head_dim")
    if type(heads) is not int or type(size) is not int or "num_layers" not in settings:
        return small
    inner = ["caption_projection_dim", *["cross_attention_dim"] * bool(settings.get("caption_channels"))]
    return _within(small, _OF_TRANSFORMERS | dict.fromkeys(inner, size))


def _within(settings: Mapping[str, Any], limits: Mapping[str, int]) -> dict[str, Any]:
    return {
        name: capped(value, limits[name]) if name in limits else value for name, value in settings.items()
    }
