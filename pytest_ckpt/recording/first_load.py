"""Watch the load that gives a case its real weights."""

import importlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_ckpt.compat.dry_loading import as_saved
from pytest_ckpt.compat.transformers_models import is_kept_in_float32
from pytest_ckpt.core.events import LoaderKeys
from pytest_ckpt.recording.events import FirstLoad
from pytest_ckpt.recording.listening import DIFFUSERS_LOAD, Emit, listening_to_loaders
from pytest_ckpt.state.containers import as_module
from pytest_ckpt.state.tensors import dtype_name
from pytest_ckpt.zoo.builders import Configured


def watched_load(load: Configured, is_cast_on_purpose: bool, emit: Emit) -> Any:
    """Emit a `FirstLoad`, even if the load raises."""
    heard: list[object] = []
    model = None
    if load.library == "diffusers":  # Its loader can be listened to only once it is imported.
        importlib.import_module(DIFFUSERS_LOAD.module)
    try:
        with listening_to_loaders(heard.append):
            return (model := load())
    finally:
        keys = next(each for each in heard if isinstance(each, LoaderKeys))
        adapter = Path(load.adapter).parent if load.adapter else None
        event = FirstLoad(Path(load.file).parent, keys, adapter=adapter)
        if model is not None and load.library != "transformers":
            event = replace(event, names=[*as_module(model).state_dict()])
        elif model is not None:
            event = _with_adapter(event, model) if adapter else replace(event, names=[*model.state_dict()])
            if not is_cast_on_purpose and not getattr(model.config, "quantization_config", None):
                event = replace(event, dtypes=_dtypes_by_key(model))
        emit(event)


def _with_adapter(load: FirstLoad, model: Any) -> FirstLoad:
    """An adapter has to bring all that peft would save of it. That may be a head which its base lacks."""
    import peft

    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    unfilled = {re.sub(r"(\.modules_to_save)?\.default\b", "", name) for name in load.keys.unfilled}
    brought = {name.removeprefix("base_model.model.") for name in expected}
    keys = replace(load.keys, missing=load.keys.missing - brought)
    return replace(load, keys=keys, not_in_adapter=sorted(expected & unfilled))


def _dtypes_by_key(model: Any) -> dict[str, str]:
    """Under each name that a file may have for a tensor, except those that the model declares it upcasts."""
    dtype, base = str(model.dtype).removeprefix("torch."), f"{model.base_model_prefix}."
    state = {
        name: tensor.to("meta")
        for name, tensor in model.state_dict().items()
        if hasattr(tensor, "dtype") and not is_kept_in_float32(model, name, dtype)
    }
    named = {name: dtype_name(tensor) for name, tensor in (state | as_saved(model, state)).items()}
    return {
        key: each for name, each in named.items() for key in (name.removeprefix(base), base + name)
    } | named
