"""Watch the load that gives a case its real weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_ckpt.compat.dry_loading import as_saved
from pytest_ckpt.compat.transformers_models import is_kept_in_float32
from pytest_ckpt.core.events import LoaderKeys
from pytest_ckpt.recording.events import FirstLoad
from pytest_ckpt.recording.listening import Emit, listening_to_loaders
from pytest_ckpt.state.tensors import dtype_name


def watched_load(load: Callable[[], Any], folder: Path, is_cast_on_purpose: bool, emit: Emit) -> Any:
    """Emit a `FirstLoad`, even if the load raises."""
    heard: list[object] = []
    dtypes: dict[str, str] = {}
    try:
        with listening_to_loaders(heard.append):
            model = load()
        if not is_cast_on_purpose and not getattr(model.config, "quantization_config", None):
            dtypes = _dtypes_by_key(model)
        return model
    finally:
        emit(FirstLoad(folder, next(each for each in heard if isinstance(each, LoaderKeys)), dtypes))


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
