"""Folders of seeded weights, which a library's own loader reads in place of pretrained ones."""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pytest_ckpt.compat.patches import Around
from pytest_ckpt.compat.transformers import silence
from pytest_ckpt.core.declared import texts
from pytest_ckpt.scripts.own_work import own_work

OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
OF_THE_FILES = {"variant", "use_safetensors", "gguf_file", "from_tf", "from_flax", "_commit_hash"}
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.onnx*")


def by_position(around: Around) -> Around:
    """Around a `from_pretrained`, whose source may be given by its name."""

    def call(load: Any, cls: Any, /, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        return around(load, cls, pretrained_model_name_or_path, *args, **options)

    return call


def without_weights(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a `snapshot_download` that fetches only configs and tokenizers."""
    ignored = texts("ignore_patterns", options.get("ignore_patterns") or ())
    return {**options, "ignore_patterns": [*ignored, *_WEIGHTS]}


def seeded_folder(
    cache: Path, config: str, file: str, build: Callable[[], torch.nn.Module], kind: str = ""
) -> Path:
    """It has the `config`, and in `file` weights that every rank and every restart gets alike."""
    folder = cache / hashlib.sha256(f"{kind}{config}".encode()).hexdigest()[:16]
    with own_work():
        if not (folder / file).exists():
            tensors = _seeded(build)
            folder.mkdir(parents=True, exist_ok=True)
            (unfinished := folder / str(os.getpid())).write_text(
                config
            )  # Another rank may be reading by now.
            unfinished.rename(folder / "config.json")
            safetensors.torch.save_file(tensors, unfinished, {"format": "pt"})
            unfinished.rename(folder / file)
    return folder


def _seeded(build: Callable[[], torch.nn.Module]) -> dict[str, torch.Tensor]:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), silence():
        torch.default_generator.manual_seed(0)
        built = build()
        for parameter in built.parameters():
            # Norms and biases would otherwise be equal to each other, and to those of a new model. A layer
            # that begins at zero would keep every gradient from those before it.
            if parameter.is_floating_point() and (parameter.dim() == 1 or not parameter.any()):
                parameter.data += 0.02 * torch.randn_like(parameter)
    first = {
        id(tensor): (name, tensor) for name, tensor in reversed(built.state_dict(keep_vars=True).items())
    }
    return {name: tensor.detach().clone().contiguous() for name, tensor in first.values()}
