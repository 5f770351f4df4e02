"""Load a model without the kernels of bitsandbytes, and let the script find its layers all the same."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.recording.variables import is_users_file

_FLAGS = {"load_in_4bit": "Linear4bit", "load_in_8bit": "Linear8bitLt"}
_LAYERS = {
    name: patch(f"bitsandbytes.nn:{name}", "A script picks the targets of its adapter by this class.")
    for name in _FLAGS.values()
}
_would_be: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def install() -> None:
    for name, row in _LAYERS.items():
        row.replace(partial(_with_plain_instances, name))


def unquantized(load: Callable[..., Any], options: dict[str, Any], note: Callable[[str], None]) -> Any:
    """What `from_pretrained` gives with these options, less those of bitsandbytes."""
    config = options.get("quantization_config")
    is_asked = type(config).__name__ == "BitsAndBytesConfig"
    flags = [flag for flag in _FLAGS if options.pop(flag, False) or (is_asked and getattr(config, flag))]
    if not (flags or is_asked):
        return load(**options)
    options.pop("quantization_config", None)
    if options.get("device_map") is None:  # Quantizing would have put the model there.
        options["device_map"] = {"": torch.cuda.current_device()}
    note("the model was not quantized by bitsandbytes")
    loaded = load(**options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    layers = [each for each in model.base_model.modules() if isinstance(each, nn.Linear)]  # Without its head.
    _would_be.update({layer: _FLAGS[flag] for layer in layers for flag in flags})
    # PEFT does this only for a quantized model, and gradient checkpointing needs it.
    if model.main_input_name == "input_ids":
        model.enable_input_require_grads()
    return loaded


def _with_plain_instances(name: str, real: type) -> type:
    """Only the user's code is told so. A library would go on to read the quantized weights."""

    class Claiming(type):
        def __instancecheck__(cls, value: Any) -> bool:
            if cls is not stand_in:
                return super().__instancecheck__(value)
            is_plain = isinstance(value, nn.Linear) and _would_be.get(value) == name
            return is_users_file(sys._getframe(1).f_code.co_filename) if is_plain else isinstance(value, real)

    stand_in = Claiming(name, (real,), {"__module__": "bitsandbytes.nn"})
    return stand_in
