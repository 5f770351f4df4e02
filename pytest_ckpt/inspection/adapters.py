"""Hold a PEFT adapter's tensors against `adapter_config.json`. The base model is not at hand."""

import re
from collections.abc import Iterator
from typing import Any

from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.formats import Folder
from pytest_ckpt.formats.text import load_json
from pytest_ckpt.inspection.weights import TensorSet, weights_in

_FACTOR = re.compile(r"(.*\.lora_(?:embedding_)?)([AB])(\.weight|)")
_NOT_FOUND_BY_PEFT = re.compile(r"^(base_model\.model\.){2}|\.lora_[AB]\.[^.]+\.weight$")
_MISNAMED = (
    "It is the model's own state dict, or peft wrapped the model twice. peft would not load the tensor.",
    "Wrap the model once, and save it with model.save_pretrained(path).",
)


def adapters_fit_their_configs(folder: Folder) -> Iterator[Finding | Note]:
    for weights in weights_in(folder):
        name = str(weights.home / "adapter_config.json")
        if weights.file.name.startswith("adapter_model.") and name not in folder.invalid:
            if name in folder.files:
                yield from _judge(weights, load_json(folder.path / name), name)
            elif len(folder.files) > 1:
                yield Finding(
                    "file-invalid", [name], f"{name} is missing, so peft cannot load {weights.name}"
                )


def _judge(weights: TensorSet, config: dict[str, Any], config_name: str) -> Iterator[Finding | Note]:
    tensors = weights.contents.tensors
    base = config.get("base_model_name_or_path") or "which is not named"
    yield Note(f"not checked: whether {weights.name} fits its base model, {base}")
    if misnamed := [key for key in tensors if _NOT_FOUND_BY_PEFT.search(key)]:
        message = f"{misnamed[0]} in {weights.name} is not a name that peft saves{more(len(misnamed) - 1)}"
        yield Finding("tensor-unexpected", misnamed, message, *_MISNAMED)
    if config.get("peft_type") != "LORA":
        return
    factors = [match for match in map(_FACTOR.fullmatch, tensors) if match]
    partners = (f"{each[1]}{'B' if each[2] == 'A' else 'A'}{each[3]}" for each in factors)
    if missing := [key for key in partners if key not in tensors]:
        message = f"{missing[0]} is not in {weights.name}, though its other factor is{more(len(missing) - 1)}"
        yield Finding("tensor-missing", missing, message)
    # A pattern gives modules ranks of their own, and the experts of one parameter share a tensor.
    rank = config.get("r")
    if isinstance(rank, int) and not config.get("rank_pattern") and not config.get("target_parameters"):
        shapes = {each[0]: tensors[each[0]].shape for each in factors if each[2] == "A"}
        if wrong := [
            key
            for key, shape in shapes.items()
            if len(shape) < 2 or (shape[0] != rank and "experts" not in key)
        ]:
            message = (
                f"{wrong[0]} is {shapes[wrong[0]]}, but {config_name} says r={rank}{more(len(wrong) - 1)}"
            )
            yield Finding("shape-changed", wrong, message)
