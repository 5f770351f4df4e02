"""A PEFT adapter that a user names, on the base model that its config names."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from pytest_ckpt.compat.transformers_configs import auto_tables
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.zoo import sources

# peft's tasks, as transformers' Auto tables call them.
_TASKS = {
    "CAUSAL_LM": "CAUSAL_LM",
    "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
    "FEATURE_EXTRACTION": "",
}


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
            return name, sources.config_file(name)
        source = f"{name}@{adapter.revision}" if adapter.revision else name
        return source, sources.hub_config_file(name, adapter.revision)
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
        name, revision = sources.on_hub(source)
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
