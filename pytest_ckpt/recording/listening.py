"""Hear what code warns of, and what a load lists as missing or unexpected."""

import importlib
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn

from pytest_ckpt.compat import bookkeeping, transformers
from pytest_ckpt.compat.dry_loading import as_saved
from pytest_ckpt.compat.patches import patch
from pytest_ckpt.compat.transformers import is_kept_in_float32
from pytest_ckpt.core.events import LoaderKeys, Warned
from pytest_ckpt.core.phrasing import without_colour
from pytest_ckpt.recording.events import FirstLoad
from pytest_ckpt.state.containers import as_module
from pytest_ckpt.state.tensors import dtype_name
from pytest_ckpt.state.wrappers import clean_name
from pytest_ckpt.workers.pickling import is_library_file
from pytest_ckpt.zoo.builders import Configured

# Remarks on code rather than on a checkpoint.
_ON_CODE = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ImportWarning, ResourceWarning)
_MESSENGERS = {"pytest_ckpt", "warnings", "_py_warnings", "logging", "rank_zero"}

_SHOW = patch("warnings:showwarning", "A load's warnings are recorded with the code that gave them.")
_HANDLE = patch("logging:Logger.callHandlers", "A load's log is recorded, whatever its handlers are.")
_IS_ENABLED = patch("logging:Logger.isEnabledFor", "A logger that was turned down would hide a warning.")
_LISTS_KEYS = "It lists the missing and unexpected keys only for a caller that asks."
_LOAD_STATE_DICT = patch("torch.nn:Module.load_state_dict", "Its caller may drop the keys that it lists.")
_TRANSFORMERS_LOAD = patch("transformers.modeling_utils:PreTrainedModel.from_pretrained", _LISTS_KEYS)
DIFFUSERS_LOAD = patch("diffusers.models.modeling_utils:ModelMixin.from_pretrained", _LISTS_KEYS)

Emit = Callable[[object], None]


@contextmanager
def listening(emit: Emit) -> Iterator[set[str]]:
    """Emit each warning and log record of WARNING and above once, even from loggers that were turned down.

    What a module says as it is imported is left out, as that is not about the code which imports it.
    """
    heard: set[str] = set()
    transformers.forget_warnings()
    importing = _imports_under_way()

    def add(text: str, source: str) -> None:
        is_deprecation = is_library_file(source) and "deprecat" in text.lower()
        is_notice = is_deprecation or _speaker() in bookkeeping.NOTICES
        if not is_notice and text not in heard and _imports_under_way() <= importing:
            heard.add(text)
            emit(Warned(without_colour(text).strip()))

    def show(_: Any, message: Warning | str, category: type[Warning], *rest: Any, **options: Any) -> None:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in ("warnings", "_py_warnings"):
            frame = frame.f_back
        if not issubclass(category, _ON_CODE):
            add(f"{category.__name__}: {message}", frame.f_code.co_filename)

    def handle(call_handlers: Any, self: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            try:
                add(record.getMessage(), record.pathname)
            except Exception:  # Arguments that do not fit the format.
                add(str(record.msg), record.pathname)
        else:
            call_handlers(self, record)

    def is_enabled(is_enabled_for: Any, self: logging.Logger, level: int) -> bool:
        return level >= logging.WARNING or is_enabled_for(self, level)

    with (
        warnings.catch_warnings(action="always"),
        _SHOW.during(show),
        _HANDLE.during(handle),
        _IS_ENABLED.during(is_enabled),
    ):
        yield heard


def _speaker() -> str:
    """The function that is warning now, as `module:name`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if _MESSENGERS.isdisjoint(module.split(".")):
            return f"{module}:{frame.f_code.co_qualname}"
    return ""


def _imports_under_way() -> set[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return {frame for frame in frames if frame.f_globals.get("__name__") == "importlib._bootstrap"}


@contextmanager
def listening_to_loaders(emit: Emit) -> Iterator[set[str]]:
    """`listening`, and at the end the keys that `from_pretrained` and `load_state_dict` listed."""
    keys, used, inside = LoaderKeys(), set[str](), 0

    def from_pretrained(
        original: Any, /, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        nonlocal inside
        report: dict[str, Any] = {}
        inside += 1
        try:
            model, info = original(*args, output_loading_info=True, **kwargs)
            report.update(info or {})
            return (model, info) if output_loading_info else model
        except RuntimeError as error:
            report.update(getattr(_variables_at(error).get("loading_info"), "__dict__", {}))
            raise
        finally:
            inside -= 1
            keys.missing.update(report.get("missing_keys", ()))
            keys.unexpected.update(report.get("unexpected_keys", ()))
            for entry in report.get("mismatched_keys", ()):
                if isinstance(entry, str):  # transformers 4 gives no shapes.
                    keys.mismatched[entry] = []
                else:
                    keys.mismatched[entry[0]] = [list(shape) for shape in entry[1:]]

    def load(load_state_dict: Any, self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        lists: dict[str, Any] = {}
        try:
            result = load_state_dict(self, state_dict, *args, **kwargs)
            lists = result._asdict()
            return result
        except RuntimeError as error:
            lists = _variables_at(error)
            raise
        finally:
            if not inside and "missing_keys" in lists:
                # A state dict may be offered to several modules in turn, or come in several parts.
                used.update(set(state_dict) - set(lists["unexpected_keys"]))
                keys.unfilled.update(lists["missing_keys"])
                keys.unexpected.update(lists["unexpected_keys"])

    try:
        with (
            listening(emit) as heard,
            _TRANSFORMERS_LOAD.during(from_pretrained),
            DIFFUSERS_LOAD.during(from_pretrained) if DIFFUSERS_LOAD.module in sys.modules else nullcontext(),
            _LOAD_STATE_DICT.during(load),
        ):
            yield heard
    finally:
        unfilled = {clean_name(name) for name in keys.unfilled - used}
        emit(
            replace(
                keys, unfilled=unfilled, unexpected=keys.unexpected - used - set(bookkeeping.READ_ELSEWHERE)
            )
        )


def _variables_at(error: BaseException) -> dict[str, Any]:
    """A loader that raises has its lists of keys only in the frame that did."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_locals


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
