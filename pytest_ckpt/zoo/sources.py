"""Models that a user names: a config file, a checkpoint folder, a Hub id or an adapter."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub import utils as hub_errors
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from pytest_ckpt.compat.hub import RemoteCodeRefused, no_remote_code
from pytest_ckpt.compat.patches import patch
from pytest_ckpt.compat.transformers import DTYPE_ARGUMENT, auto_tables
from pytest_ckpt.core.errors import BadInput, unknown
from pytest_ckpt.zoo.catalog import model_class, resolve
from pytest_ckpt.zoo.libraries import PIPELINE_INDEX, READ_IT_FIRST, SENTENCE_MODULES, read_json
from pytest_ckpt.zoo.shrink import check_depth

ADAPTER_CONFIG = "adapter_config.json"
# Classes that configs on the Hub still name, and that transformers has since renamed.
_RENAMED = {"T5WithLMHeadModel": "T5ForConditionalGeneration"}
_CUSTOM_GENERATE = patch(
    "transformers.generation.utils:GenerationMixin.load_custom_generate",
    "transformers 4 runs a local folder's custom_generate/generate.py, whatever trust_remote_code is.",
    versions=">=4.52",
)

# peft's tasks, as transformers' Auto tables call them.
_TASKS = {
    "CAUSAL_LM": "CAUSAL_LM",
    "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
    "FEATURE_EXTRACTION": "",
}


def on_hub(source: str) -> tuple[str, str | None]:
    """The name and the revision in `org/name@revision`. A path that exists has no revision."""
    name, _, revision = source.partition("@")
    return (source, None) if Path(source).expanduser().exists() else (name, revision or None)


# In the order in which `from_pretrained` prefers them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
)


def config_file(source: str, *, whole: bool = False) -> Path:
    """The config of a file, a folder or a Hub id, which may be an adapter's. Nothing else is downloaded.

    With `whole`, a folder that holds a pipeline or a sentence model gives the list of its parts instead.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return path.absolute()
    if path.is_dir():
        for name in (ADAPTER_CONFIG, *((PIPELINE_INDEX, SENTENCE_MODULES) if whole else ()), "config.json"):
            if (path / name).is_file():
                return (path / name).absolute()
        raise BadInput(
            f"the folder has no config.json, {ADAPTER_CONFIG}, {PIPELINE_INDEX} or {SENTENCE_MODULES}"
        )
    name, revision = on_hub(source)
    if name.endswith(".json") or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise BadInput("there is no such file or folder")
    return hub_config_file(name, revision)


def hub_config_file(name: str, revision: str | None) -> Path:
    try:
        try:
            return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
        except hub_errors.EntryNotFoundError:
            return Path(huggingface_hub.hf_hub_download(name, ADAPTER_CONFIG, revision=revision))
    except hub_errors.RevisionNotFoundError:
        raise BadInput(f"the Hub model has no revision {revision!r}") from None
    except hub_errors.GatedRepoError:
        raise BadInput("the Hub model is gated: accept its terms, and log in or set HF_TOKEN") from None
    except hub_errors.RepositoryNotFoundError:
        raise BadInput("no such folder, and the Hub model was not found: it is missing or private") from None
    except Exception as error:
        reason = " ".join(str(error.__cause__ or error).split())[:300]
        raise BadInput(f"no such folder, and the Hub is unreachable or does not serve it: {reason}") from None


def read_config(file: str, code_from: str | None) -> tuple[Any, Any]:
    """The config, and the class that it names."""
    settings = read_json(Path(file))
    if not isinstance(settings, dict) or not isinstance(
        settings.get("model_type") or settings.get("auto_map"), str | dict
    ):
        raise BadInput(f"{file} is not a transformers config: it has no model_type")
    check_depth(settings)
    config_cls, model_cls = _classes(settings, code_from)
    with tempfile.TemporaryDirectory() as folder:  # Only the library's own reader knows its encodings.
        Path(folder, "config.json").write_text(json.dumps(settings))
        try:
            return config_cls.from_json_file(Path(folder, "config.json")), model_cls
        except RemoteCodeRefused:
            raise
        except Exception as error:
            raise BadInput(f"{config_cls.__name__} refuses {file}: {error}") from None


def _classes(settings: dict[str, Any], code_from: str | None) -> tuple[Any, Any]:
    model_type = settings.get("model_type", "")
    named = next(iter(settings.get("architectures") or ()), "").removeprefix("FSDP")
    remote = settings.get("auto_map") or {}
    models = [target for auto, target in remote.items() if auto.startswith("AutoModel")]
    is_known = model_type in transformers.CONFIG_MAPPING
    if (models or "AutoConfig" in remote) and not (
        is_known and code_from is None and hasattr(transformers, named)
    ):
        if code_from is None:
            raise BadInput(f"it needs remote code. {READ_IT_FIRST}")
        target = next((model for model in models if model.endswith(f".{named}")), next(iter(models), None))
        model_cls: Any = _remote_class(target, code_from) if target else model_class(model_type)
        if "AutoConfig" not in remote:
            return transformers.CONFIG_MAPPING[model_type], model_cls
        model_cls.register_for_auto_class(
            next((auto for auto in remote if remote[auto] == target), "AutoModel")
        )
        return _remote_class(remote["AutoConfig"], code_from), model_cls
    if not is_known:
        raise unknown(
            f"model type (in transformers {transformers.__version__})",
            model_type,
            transformers.CONFIG_MAPPING.keys(),
        )
    if named and not _is_model_class(named := _RENAMED.get(named, named)):
        try:
            named = resolve(named)[1] or ""
        except BadInput as error:
            version = transformers.__version__
            raise BadInput(f"`architectures` names no class of transformers {version}: {error}") from None
    return transformers.CONFIG_MAPPING[model_type], model_class(model_type, named or None)


def _is_model_class(name: str) -> bool:
    found = getattr(transformers, name, None)
    return isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)


def _remote_class(target: str, source: str) -> Any:
    name, revision = on_hub(source)
    return get_class_from_dynamic_module(target, name, revision=revision)


def real_size(config: Any, cls: Any) -> tuple[int, int]:
    """The parameters and bytes of the model at its own size, counted without building it."""
    dtype = vars(config).get("dtype") or vars(config).get("torch_dtype") or torch.float32
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in cls(config).parameters())
    return count, count * dtype.itemsize


def fetch_weights(config: Path, source: str) -> None:
    """Make sure that weights lie beside the config.

    They are downloaded by name, since `from_pretrained` would ask the Hub to convert a pickled checkpoint.
    """

    def fetch(name: str) -> bool:
        with contextlib.suppress(hub_errors.EntryNotFoundError):
            return bool(huggingface_hub.hf_hub_download(source, name, revision=config.parent.name))
        return False

    if not Path(source).is_dir():
        try:
            fetch("generation_config.json")
            if (found := next(filter(fetch, _WEIGHT_FILES), "")).endswith(".json"):
                for shard in sorted(
                    set(json.loads(config.with_name(found).read_bytes())["weight_map"].values())
                ):
                    huggingface_hub.hf_hub_download(source, shard, revision=config.parent.name)
        except Exception as error:
            raise BadInput(f"its weights cannot be loaded: {error}") from None
    if not any({".safetensors", ".bin", ".pth"} & {*file.suffixes} for file in config.parent.iterdir()):
        raise BadInput(f"its weights cannot be loaded: it has none of {', '.join(_WEIGHT_FILES)}")


def load_real(config: Any, cls: Any, source: str) -> Any:
    default = torch.get_default_dtype()
    return cls.from_pretrained(
        source, config=config, **{DTYPE_ARGUMENT: "auto" if default == torch.float32 else default}
    )


@contextlib.contextmanager
def own_code(*, is_trusted: bool) -> Iterator[None]:
    """Around what reads a config or builds from it. Unless it is trusted, no code of the folder runs."""

    def find_none(*_: Any, **__: Any) -> None:
        raise OSError("the folder's own generate function is not trusted")  # As for a folder that has none.

    if is_trusted:
        yield
        return
    try:
        with no_remote_code(), _CUSTOM_GENERATE.during(find_none):
            yield
    except RemoteCodeRefused as error:
        raise BadInput(f"{error}. {READ_IT_FIRST}") from None


def read_adapter(file: str) -> Any:
    try:
        import peft
    except ImportError:
        raise BadInput("it is an adapter, which needs the optional package peft") from None
    try:
        return peft.PeftConfig.from_pretrained(os.path.dirname(file))
    except Exception as error:
        raise BadInput(f"peft refuses {file}: {type(error).__name__}: {error}") from None


def base_of(file: str) -> tuple[str, Path]:
    """The base model's folder or Hub id, and its config."""
    adapter = read_adapter(file)
    if not (name := adapter.base_model_name_or_path):
        raise BadInput(f"{file} names no base model in base_model_name_or_path")
    try:
        if os.path.exists(name) or name.count("/") > 1 or name.startswith((".", "/", "~")):
            return name, config_file(name)
        source = f"{name}@{adapter.revision}" if adapter.revision else name
        return source, hub_config_file(name, adapter.revision)
    except BadInput as error:
        raise BadInput(f"its base model {name}: {error}") from None


def base_class(file: str, config: Any, named: Any) -> Any:
    """The class for the adapter's task, which may have another head than the base's config names."""
    adapter = read_adapter(file)
    classes = auto_tables().get(_TASKS.get(adapter.task_type, "none"), {}).get(config.model_type)
    name = classes[0] if classes else (adapter.auto_mapping or {}).get("base_model_class")
    return getattr(transformers, name or "", named)


def fit_labels(config: Any, file: str) -> None:
    """Only the head that a classifier's adapter brings says how many labels it has."""
    import peft

    if read_adapter(file).task_type in ("SEQ_CLS", "TOKEN_CLS"):
        for key, tensor in peft.load_peft_weights(os.path.dirname(file), device="cpu").items():
            if key.endswith((".score.weight", ".classifier.weight", ".classifier.out_proj.weight")):
                config.num_labels = len(tensor)


def _fit_vocabulary(base: Any, file: str) -> None:
    """An adapter that was trained with added tokens brings the whole table."""
    import peft

    saved = peft.load_peft_weights(os.path.dirname(file), device="cpu")
    for name, module in base.named_modules():
        keys = saved.keys() & {f"base_model.model.{name}.{rest}" for rest in ("weight", "base_layer.weight")}
        rows = max((len(saved[key]) for key in keys), default=0)
        if rows > getattr(module, "num_embeddings", rows) and module is base.get_input_embeddings():
            base.resize_token_embeddings(rows)
            return


def download_weights(source: str) -> None:
    if not os.path.exists(os.path.expanduser(source)):
        name, revision = on_hub(source)
        huggingface_hub.snapshot_download(name, revision=revision, allow_patterns="adapter_model.*")


def adapt(base: Any, file: str, *, real_weights: bool) -> Any:
    import peft

    if real_weights:
        _fit_vocabulary(base, file)
        return peft.PeftModel.from_pretrained(base, os.path.dirname(file), autocast_adapter_dtype=False)
    adapter = read_adapter(file)
    adapter.inference_mode = False
    # The tiny base has few layers, and no weights to derive the adapter's from.
    for name, value in (("layers_to_transform", None), ("layers_pattern", None), ("init_lora_weights", True)):
        if hasattr(adapter, name):
            setattr(adapter, name, value)
    return peft.get_peft_model(base, adapter, autocast_adapter_dtype=False)
