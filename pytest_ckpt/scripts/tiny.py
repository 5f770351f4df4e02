"""Have `from_pretrained` give a tiny model of the same config, with no weights fetched.

The tiny weights go through the library's own loader, so that a sharded or cast load is the real one.
"""

import copy
import functools
import hashlib
import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers import GenerationConfig, PretrainedConfig

from pytest_ckpt.compat.patches import Around, patch
from pytest_ckpt.compat.transformers import silence, stored_settings
from pytest_ckpt.core.declared import texts
from pytest_ckpt.scripts.own_work import own_work
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.zoo.shrink import shrink
from pytest_ckpt.zoo.sizes import POSITIONS, VOCABULARY, limit_of

Note = Callable[[str], None]

_TINY = "A pretrained model is replaced by a tiny one of its config."
_CONFIGS = [
    patch(f"transformers:{name}.from_pretrained", _TINY) for name in ("AutoConfig", "PretrainedConfig")
]
_MODEL = patch("transformers:PreTrainedModel.from_pretrained", _TINY)
_DOWNLOAD = patch("huggingface_hub:snapshot_download", "A script may download its model's folder first.")
_LENGTH = patch(
    "transformers.generation.utils:GenerationMixin._prepare_generated_length",
    "An untrained model never ends its text.",
)
_NEW_TOKENS = 16

# What the script's data has to fit, beside its vocabulary and context length.
_OF_THE_DATA = (
    *("image_size", "input_size", "patch_size", "num_frames", "frames_per_clip"),
    *("mm_tokens_per_image", "image_seq_length", "num_query_tokens", "num_mel_bins", "speaker_embedding_dim"),
)
_CARRIED_OVER = ("architectures", "dtype", "torch_dtype", "_name_or_path", "_attn_implementation_internal")
_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.onnx*")
_OF_THE_FILES = ("variant", "use_safetensors", "gguf_file", "from_tf", "from_flax", "_commit_hash")


def shrink_pretrained(sandbox: Sandbox, note: Note) -> None:
    """For the rest of this process. What the script has saved itself loads as it is."""
    depth = 0

    def is_own(source: Any, file: str, options: dict[str, Any]) -> bool:
        return source is None or sandbox.is_new(Path(source, options.get("subfolder") or "", file))

    def config(load: Callable[..., Any], cls: Any, source: Any, /, *args: Any, **options: Any) -> Any:
        nonlocal depth
        depth += 1  # One config may be read by way of another.
        try:
            loaded = load(cls, source, *args, **options)
        finally:
            depth -= 1
        if depth or is_own(source, "config.json", options) or sandbox.is_new(Path(source)):
            return loaded
        return (_tiny(loaded[0]), *loaded[1:]) if isinstance(loaded, tuple) else _tiny(loaded)

    def model(load: Callable[..., Any], cls: Any, source: Any, /, *args: Any, **options: Any) -> Any:
        if is_own(source, "config.json", options):
            return load(cls, source, *args, **options)
        if is_own(source, "adapter_config.json", options):
            base = json.loads(Path(source, "adapter_config.json").read_text())["base_model_name_or_path"]
            adapted = cls.from_pretrained(base, *args, **options)
            adapted.load_adapter(os.fspath(source))
            return adapted
        hub = {name: options.pop(name) for name in _OF_THE_HUB if name in options}
        options = {name: value for name, value in options.items() if name not in _OF_THE_FILES}
        if isinstance(given := options.pop("config", None), PretrainedConfig):
            small = _tiny(given)
        else:
            small, options = cls.config_class.from_pretrained(
                given or source, return_unused_kwargs=True, **hub, **options
            )
            options = {
                name: value for name, value in options.items() if name not in (*_OF_THE_HUB, "name_or_path")
            }
        with own_work():
            folder = _checkpoint(cls, small, args, sandbox.records / "tiny")
        loaded = load(cls, str(folder), *args, config=small, **options)
        built = loaded[0] if isinstance(loaded, tuple) else loaded
        built.name_or_path = built.config.name_or_path = os.fspath(source)  # The tokenizer is found by it.
        if built.can_generate() and not options.get("generation_config"):
            with suppress(OSError):  # Many a model has no such file.
                built.generation_config = GenerationConfig.from_pretrained(source, **hub)
        where = os.path.join(source, hub.get("subfolder") or "").rstrip("/")
        note(f"{where} was replaced by a tiny {cls.__name__} of its config (see --ckpt-real-weights)")
        return loaded

    for row in _CONFIGS:
        row.around(_by_position(config))
    _MODEL.around(_by_position(model))
    _DOWNLOAD.replace(lambda download: functools.partial(_leave_weights_on_the_hub, download))
    _LENGTH.around(functools.partial(_generate_little, note))


def _generate_little(note: Note, prepare: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    config = prepare(*args, **options)
    prompt = inspect.signature(prepare).bind(*args, **options).arguments["input_ids_length"]
    if (config.max_length or 0) > (most := max(prompt + _NEW_TOKENS, config.min_length or 0)):
        config.max_length = most
        note(f"a generated text ended after {_NEW_TOKENS} tokens (see --ckpt-real-weights)")
    return config


def _leave_weights_on_the_hub(download: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    is_of_script = not is_library_file(sys._getframe(1).f_code.co_filename)
    if is_of_script and options.get("repo_type") in (None, "model"):
        ignored = texts("ignore_patterns", options.get("ignore_patterns") or ())
        options["ignore_patterns"] = [*ignored, *_WEIGHTS]
    return download(*args, **options)


def _by_position(around: Around) -> Around:
    def call(load: Any, cls: Any, /, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        return around(load, cls, pretrained_model_name_or_path, *args, **options)

    return call


def _tiny(config: PretrainedConfig) -> PretrainedConfig:
    with silence():
        small = shrink(config, None, _kept(config))
    vars(small).update({name: vars(config)[name] for name in _CARRIED_OVER if name in vars(config)})
    return small


def _kept(config: PretrainedConfig) -> dict[str, Any]:
    return {
        name: _kept(value) if isinstance(value, PretrainedConfig) else value
        for name, value in stored_settings(config).items()
        if isinstance(value, PretrainedConfig)
        or limit_of(name) in (VOCABULARY, POSITIONS)
        or name in _OF_THE_DATA
    }


def _checkpoint(cls: Any, config: PretrainedConfig, args: tuple[Any, ...], cache: Path) -> Path:
    """A folder with seeded weights, which every rank and every restart gets alike."""
    folder = cache / hashlib.sha256(f"{cls.__name__}{config.to_json_string()}".encode()).hexdigest()[:16]
    if not (folder / "model.safetensors").exists():
        plain = copy.deepcopy(config)
        plain._attn_implementation = "eager"
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), silence():
            torch.default_generator.manual_seed(0)
            built = cls(plain, *args)
            for parameter in built.parameters():
                # Norms and biases would otherwise be equal to each other, and to those of a new model.
                if parameter.dim() == 1 and parameter.is_floating_point():
                    parameter.data += 0.02 * torch.randn_like(parameter)
        first = {
            id(tensor): (name, tensor) for name, tensor in reversed(built.state_dict(keep_vars=True).items())
        }
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: tensor.detach().clone().contiguous() for name, tensor in first.values()}
        config.to_json_file(unfinished := folder / str(os.getpid()))  # Another rank may be reading by now.
        unfinished.rename(folder / "config.json")
        safetensors.torch.save_file(tensors, unfinished, {"format": "pt"})
        unfinished.rename(folder / "model.safetensors")
    return folder
