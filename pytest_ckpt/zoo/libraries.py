"""Models of timm, torchvision, diffusers and sentence-transformers: their inputs, and their folders."""

import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.formats import read_folder
from pytest_ckpt.state.wrappers import is_from
from pytest_ckpt.zoo.samples import LENGTH, Samples

PIPELINE_INDEX, SENTENCE_MODULES = "model_index.json", "modules.json"
READ_IT_FIRST = "Read that code, then pass --ckpt-trust-remote-code"
_TEXTS = ("the model that was saved", "hello world")
# The settings that name code, each with a pattern for the names that are not of the libraries.
_FOREIGN = {
    **dict.fromkeys(
        ("type", "types", "tokenizer_class", "activation_function", "activation_fn"),
        r"(?!sentence_transformers\.|torch\.nn\.)[^.]+\.",
    ),
    **dict.fromkeys(("attn_implementation", "experts_implementation"), r".*/"),  # A kernel on the Hub.
    "megatron_core": r"(?!megatron\.core$)",
}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def library_inputs(samples: Samples, takes: Collection[str]) -> dict[str, Any] | None:
    """Arguments for a model of one of these libraries, or None for any other. `takes` names them in order."""
    model, first = samples.model, next(iter(takes), "")
    if is_from("sentence_transformers", model) and hasattr(model, "save_pretrained"):
        return {first: _features(model)}
    if is_from("diffusers", model):
        return _denoising(samples, takes)
    if is_from("timm", model) and hasattr(model, "pretrained_cfg"):
        return {first: _timm_image(samples)}
    if is_from("torchvision.models", model):
        return _torchvision(samples, takes)
    return None


def _features(model: Any) -> dict[str, Any]:
    texts = [_TEXTS, _TEXTS[::-1]] if type(model).__name__ == "CrossEncoder" else list(_TEXTS)
    return dict((model.preprocess if hasattr(model, "preprocess") else model.tokenize)(texts))


def _timm_image(samples: Samples) -> torch.Tensor:
    """`pretrained_cfg` has the size of the published weights, whatever the model was built for."""
    model: Any = samples.model
    size = getattr(getattr(model, "patch_embed", None), "img_size", None)
    size = size if isinstance(size, tuple) else model.pretrained_cfg["input_size"][1:]
    channels = getattr(model, "in_chans", None) or _first_convolution(model).in_channels
    return samples.floats(samples.batch, channels, *size)


def _first_convolution(model: nn.Module) -> Any:
    for module in model.modules():
        if isinstance(module, _CONVOLUTIONS):
            return module
    raise LookupError("the model has no convolution")


def _torchvision(samples: Samples, takes: Collection[str]) -> dict[str, Any]:
    model, batch = samples.model, samples.batch
    stem = _first_convolution(model)
    side = getattr(model, "image_size", 299 if type(model).__name__ == "Inception3" else 224)
    if "targets" in takes:  # A detector takes a list of images, and in training what is to be found in each.
        target = {
            "boxes": torch.tensor([[8.0, 8.0, 40.0, 40.0]]),
            "labels": samples.ones(1),
            "masks": samples.ones(1, side, side, dtype=torch.uint8),
            "keypoints": samples.ones(1, 17, 3, dtype=torch.float32),
        }
        return {
            "images": list(samples.floats(batch, stem.in_channels, side, side)),
            "targets": [target] * batch,
        }
    frames = (16,) if isinstance(stem, nn.Conv3d) else ()
    names = ["image1", "image2"] if "image2" in takes else list(takes)[:1]  # Optical flow takes two.
    return {name: samples.floats(batch, stem.in_channels, *frames, side, side) for name in names}


def _denoising(samples: Samples, takes: Collection[str]) -> dict[str, Any]:
    """For a UNet, a transformer or an autoencoder. They share the names of their arguments and settings."""
    batch, setting = samples.batch, samples.setting
    width = setting(
        *("joint_attention_dim", "caption_channels", "text_embed_dim", "text_dim"),
        *("encoder_hid_dim", "cross_attention_dim"),
    )
    latents = _latents(samples, takes)
    inputs: dict[str, Any] = {next(iter(takes)): latents, "timestep": 3 * samples.ones(batch)}
    if width:
        inputs["encoder_hidden_states"] = samples.floats(batch, LENGTH, _first(width))
    if pooled := setting("pooled_projection_dim"):
        inputs["pooled_projections"] = samples.floats(batch, pooled)
    if setting("guidance_embeds"):
        inputs["guidance"] = samples.ones(batch, dtype=samples.dtype)
    if setting("num_class_embeds") or (setting("num_embeds_ada_norm") and not width):
        inputs["class_labels"] = samples.ones(batch) - 1
    if setting("addition_embed_type") == "text_time":  # SDXL embeds six sizes beside the pooled text.
        text = setting("projection_class_embeddings_input_dim") - 6 * setting("addition_time_embed_dim")
        inputs["added_cond_kwargs"] = {
            "text_embeds": samples.floats(batch, text),
            "time_ids": samples.floats(batch, 6),
        }
    elif getattr(samples.model, "use_additional_conditions", False):
        inputs["added_cond_kwargs"] = {
            "resolution": samples.floats(batch, 2),
            "aspect_ratio": samples.floats(batch, 1),
        }
    if "controlnet_cond" in takes and (stages := setting("conditioning_embedding_out_channels")):
        side = latents.shape[-1] << (len(stages) - 1)
        inputs["controlnet_cond"] = samples.floats(batch, setting("conditioning_channels"), side, side)
    if "img_ids" in takes:
        positions = torch.arange(LENGTH)[:, None].repeat(1, len(setting("axes_dims_rope")))
        inputs |= {"img_ids": positions.to(samples.dtype), "txt_ids": positions.to(samples.dtype)}
    if "img_shapes" in takes:
        inputs["img_shapes"] = [[(1, 2, LENGTH // 2)]] * batch
    return inputs


def _latents(samples: Samples, takes: Collection[str]) -> torch.Tensor:
    """The smallest input that survives every stage, as a published model's own size would take minutes."""
    model, batch, setting = samples.model, samples.batch, samples.setting
    channels = setting("in_channels", default=3)
    if {"img_ids", "img_shapes"} & set(takes):  # These take their patches as a sequence.
        return samples.floats(batch, LENGTH, channels)
    stages = setting("block_out_channels", "encoder_block_out_channels", "dim_mult", default=())
    patch = setting("patch_size", default=1)
    side = max(8, 2 << len(stages)) * (patch if isinstance(patch, int) else math.lcm(*patch))
    if "sample_frames" in samples.config:  # CogVideoX has its frames in front of its channels.
        return samples.floats(batch, setting("patch_size_t", default=1), channels, side, side)
    if isinstance(_first_convolution(model), nn.Conv1d):
        return samples.floats(batch, channels, 2 * side)
    is_video = any(isinstance(module, nn.Conv3d) for module in model.modules())
    return samples.floats(batch, channels, *[1] * is_video, side, side)


def _first(value: Any) -> int:
    return int(value[0] if isinstance(value, list | tuple) else value)


def library_of(file: Path) -> str:
    """The library whose model a config, a pipeline's index or a list of sentence modules describes."""
    if file.name == SENTENCE_MODULES:
        return "sentence_transformers"
    settings = read_json(file)
    if not isinstance(settings, dict) or {"model_type", "auto_map"} & settings.keys():
        return "transformers"
    if "_class_name" in settings:
        return "diffusers"
    return "timm" if "architecture" in settings else "transformers"


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())  # Detects UTF-16 and a byte-order mark.
    except (ValueError, OSError) as error:
        raise BadInput(f"{file} is not valid JSON: {error}") from None


def is_bundle_index(file: Path) -> bool:
    return file.name in (PIPELINE_INDEX, SENTENCE_MODULES)


def stored_parameters(folder: Path) -> int:
    """How many values the parts' weights have. Several variants of one part count once."""
    sizes: dict[Path, dict[str, int]] = {}
    for name, contents in read_folder(folder).contents.items():
        sizes.setdefault(Path(name).parent, {}).update(
            {key: tensor.numel for key, tensor in contents.tensors.items()}
        )
    return sum(sum(part.values()) for part in sizes.values())


def build(library: str, file: Path, *, loads_weights: bool, trusts_code: bool) -> Any:
    """The model at its own size. A pipeline or a sentence model can only be loaded with its weights."""
    folder, trust = str(file.parent), {"trust_remote_code": True} if trusts_code else {}
    if library == "timm":
        import timm

        return timm.create_model(f"local-dir:{folder}", pretrained=loads_weights)
    if library == "sentence_transformers":
        import sentence_transformers

        about = file.with_name("config_sentence_transformers.json")
        named = read_json(about).get("model_type") if about.exists() else None
        return getattr(sentence_transformers, named or "SentenceTransformer")(folder, device="cpu", **trust)
    import diffusers

    if file.name == PIPELINE_INDEX:
        return diffusers.DiffusionPipeline.from_pretrained(folder, **trust)
    settings = read_json(file)
    cls: Any = getattr(diffusers, named := str(settings["_class_name"]).removeprefix("FSDP"), None)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise BadInput(f"diffusers {diffusers.__version__} has no model class {named}")
    loader: Any = cls
    return loader.from_pretrained(folder) if loads_weights else loader.from_config(settings)


def refuse_foreign_code(file: Path) -> None:
    """Refuse a config or an index that names a module which is no part of the libraries.

    They import such a module by its name, and would find it in the folder if that is on the path.
    """
    parts = sorted(file.parent.rglob("*config*.json")) if is_bundle_index(file) else []
    for settings in (file, *parts):
        listed = _components(settings) if settings.name == PIPELINE_INDEX else ()
        for named in (*listed, *_named_code(read_json(settings))):
            raise BadInput(f"it needs remote code, {named} in {settings.name}. {READ_IT_FIRST}")


def _components(index: Path) -> Iterator[str]:
    import diffusers

    for name, entry in read_json(index).items():
        if isinstance(entry, list) and entry and isinstance(module := entry[0], str):
            is_known = module in ("diffusers", "transformers") or hasattr(diffusers.pipelines, module)
            if not is_known or (index.parent / name / f"{module}.py").exists():
                yield module


def _named_code(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for entry in value:
            yield from _named_code(entry)
    for key, entry in value.items() if isinstance(value, dict) else ():
        if pattern := _FOREIGN.get(key.strip("_").removesuffix("_internal")):
            names = entry.values() if isinstance(entry, dict) else [entry]
            yield from (name for name in names if isinstance(name, str) and re.match(pattern, name))
        yield from _named_code(entry)
