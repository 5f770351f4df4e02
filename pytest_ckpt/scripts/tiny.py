"""Have `from_pretrained` give a tiny model of the same config, with no weights fetched.

The tiny weights go through the library's own loader, so that a sharded or cast load is the real one.
"""

import copy
import functools
import inspect
import json
import math
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PretrainedConfig

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.compat.transformers import silence, stored_settings, without_zero3
from pytest_ckpt.recording.variables import is_users_class
from pytest_ckpt.scripts.events import Shrunk
from pytest_ckpt.scripts.sandbox import Sandbox
from pytest_ckpt.scripts.seeded import OF_THE_FILES, OF_THE_HUB, by_position, seeded_folder, without_weights
from pytest_ckpt.scripts.spec import Kept
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.zoo.shrink import shrink
from pytest_ckpt.zoo.sizes import DEPTH, POSITIONS, VOCABULARY, WIDTH, leaves, limit_of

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
_DTYPES = ("dtype", "torch_dtype")
_CARRIED_OVER = ("architectures", *_DTYPES, "_name_or_path", "_attn_implementation_internal")
_OF_THE_LOADER = re.compile(
    r"(torch_)?dtype|device_map|max_memory|low_cpu_mem_usage|(load_in|offload|tp|bnb|use_flash)_\w+"
    r"|(quantization|generation)_config|attn_implementation|ignore_mismatched_sizes|output_loading_info"
)
_OF_A_PIPELINE = re.compile(r"(text|image)_encoder(_\d)?")
_MOST_EMBEDDED = 200_000_000  # The values of an embedding, or of all layers, that keep their size.


def shrink_pretrained(sandbox: Sandbox, kept: Kept, note: Note, emit: Callable[[object], None]) -> None:
    """For the rest of this process. What the script has saved itself loads as it is."""
    depth = 0

    def is_own(source: Any, file: str, options: dict[str, Any]) -> bool:
        return source is None or sandbox.is_new(Path(source, options.get("subfolder") or "", file))

    def tiny(real: PretrainedConfig, source: Any, options: dict[str, Any]) -> PretrainedConfig:
        """An encoder of a diffusers pipeline has to give what the denoiser takes."""
        is_a_part = _OF_A_PIPELINE.fullmatch(Path(source, options.get("subfolder") or "").name)
        small = _tiny(real, kept | Kept.WIDTH if is_a_part else kept)
        emit(Shrunk(_widths(small) != _widths(real), is_smaller=small is not real))
        return small

    def config(load: Callable[..., Any], cls: Any, source: Any, /, *args: Any, **options: Any) -> Any:
        nonlocal depth
        depth += 1  # One config may be read by way of another.
        try:
            loaded = load(cls, source, *args, **options)
        finally:
            depth -= 1
        if depth or is_own(source, "config.json", options) or sandbox.is_new(Path(source)):
            return loaded
        if isinstance(loaded, tuple):
            return tiny(loaded[0], source, options), *loaded[1:]
        return tiny(loaded, source, options)

    def model(load: Callable[..., Any], cls: Any, source: Any, /, *args: Any, **options: Any) -> Any:
        if is_own(source, "config.json", options):
            return load(cls, source, *args, **options)
        if is_own(source, "adapter_config.json", options):
            base = json.loads(Path(source, "adapter_config.json").read_text())["base_model_name_or_path"]
            adapted = cls.from_pretrained(base, *args, **options)
            adapted.load_adapter(os.fspath(source))
            return adapted
        hub = {name: options.pop(name) for name in OF_THE_HUB if name in options}
        options = {name: value for name, value in options.items() if name not in OF_THE_FILES}
        if isinstance(given := options.pop("config", None), PretrainedConfig):
            small = tiny(given, source, hub)
        else:
            # A config would take these for its own settings, and the loader would not get them.
            dtypes = {name: options.pop(name) for name in _DTYPES if name in options}
            small, options = cls.config_class.from_pretrained(
                given or source, return_unused_kwargs=True, **hub, **options
            )
            options = {
                name: value for name, value in options.items() if name not in (*OF_THE_HUB, "name_or_path")
            } | dtypes
        folder = _checkpoint(cls, small, args, _of_the_constructor(cls, options), sandbox.records / "tiny")
        loaded = load(cls, str(folder), *args, config=small, **options)
        built = loaded[0] if isinstance(loaded, tuple) else loaded
        built.name_or_path = built.config.name_or_path = os.fspath(source)  # The tokenizer is found by it.
        if built.can_generate() and not options.get("generation_config"):
            with suppress(OSError):  # Many a model has no such file.
                built.generation_config = GenerationConfig.from_pretrained(source, **hub)
        where = os.path.join(source, hub.get("subfolder") or "").rstrip("/")
        size = "seeded" if Kept.OTHERS in kept and _may_stay_whole(small) else "tiny"
        note(f"{where} was replaced by a {size} {cls.__name__} of its config (see --ckpt-real-weights)")
        return loaded

    for row in _CONFIGS:
        row.around(by_position(config))
    _MODEL.around(by_position(model))
    _DOWNLOAD.replace(lambda download: functools.partial(_leave_weights_on_the_hub, download))
    _LENGTH.around(functools.partial(_generate_little, note))


def _of_the_constructor(cls: Any, options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(cls.__init__).parameters
    takes_any = is_users_class(cls) and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {
        name: options[name]
        for name in sorted(options)
        if name in parameters or (takes_any and not _OF_THE_LOADER.fullmatch(name))
    }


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
        options = without_weights(options)
    return download(*args, **options)


def _tiny(config: PretrainedConfig, kept: Kept = Kept.NOTHING) -> PretrainedConfig:
    if Kept.OTHERS in kept and _may_stay_whole(config):
        return config
    with silence():
        small = shrink(config, None, _kept(config, kept))
    vars(small).update({name: vars(config)[name] for name in _CARRIED_OVER if name in vars(config)})
    return small


def _kept(config: PretrainedConfig, kept: Kept) -> dict[str, Any]:
    return {
        name: _kept(value, kept) if isinstance(value, PretrainedConfig) else value
        for name, value in stored_settings(config).items()
        if isinstance(value, PretrainedConfig)
        or limit_of(name) in (VOCABULARY, POSITIONS)
        or name in _OF_THE_DATA
        or (Kept.WIDTH in kept and limit_of(name) == WIDTH and _may_stay_wide(config))
        or (Kept.DEPTH in kept and re.search(DEPTH, name))
    }


def _widths(config: PretrainedConfig) -> dict[str, object]:
    return {name: value for name, value in leaves(config.to_dict()) if limit_of(name) == WIDTH}


def _may_stay_wide(config: PretrainedConfig) -> bool:
    embedded = (getattr(config, name, None) or 1 for name in ("vocab_size", "hidden_size"))
    return bool(math.prod(embedded) <= _MOST_EMBEDDED)


def _may_stay_whole(config: PretrainedConfig) -> bool:
    """A layer of a transformer has about twelve square matrices."""
    width, depth = (getattr(config, name, None) or math.inf for name in ("hidden_size", "num_hidden_layers"))
    return bool(_may_stay_wide(config) and 12 * depth * width**2 <= _MOST_EMBEDDED)


def _checkpoint(
    cls: Any, config: PretrainedConfig, args: tuple[Any, ...], options: dict[str, Any], cache: Path
) -> Path:
    """`args` and `options` are those of the model's own constructor."""
    plain = copy.deepcopy(config)
    plain._attn_implementation = "eager"
    build = functools.partial(cls, plain, *args, **options)
    kind = repr((cls.__name__, args, options))
    with without_zero3():
        return seeded_folder(cache, config.to_json_string(), "model.safetensors", build, kind)
