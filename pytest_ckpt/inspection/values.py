"""Judge the tensors by themselves: their names, their sizes, and every byte."""

import re
from collections.abc import Iterator

import torch

from pytest_ckpt.core.events import Note
from pytest_ckpt.core.phrasing import more
from pytest_ckpt.core.result import Finding
from pytest_ckpt.formats import Folder, Invalid
from pytest_ckpt.formats.dcp import Chunked
from pytest_ckpt.formats.readers import blocks
from pytest_ckpt.formats.torch_save import verify_checksums
from pytest_ckpt.inspection import progress
from pytest_ckpt.inspection.layout import invalid_files
from pytest_ckpt.inspection.weights import TensorSet, weights_in
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor

_WRAPPED = (
    "The state dict came from the wrapped model, so the plain model finds none of these names.",
    "Save get_model_state_dict(model), from torch.distributed.checkpoint.state_dict, which strips wrappers.",
)
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_CONTAINERS = ("state_dict.", "model_state_dict.", "model.", "")
_MOMENT = re.compile(r"\.(exp_avg|exp_avg_sq|max_exp_avg_sq|momentum_buffer|square_avg)$")
# An attention mask holds minus infinity, and a quantization observer starts from both.
_MAY_BE_INFINITE = re.compile(r"(mask\w*|attn\.bias|attention\.bias|(min|max)_vals?)$")


def wrapper_in(weights: TensorSet, key: str) -> str | None:
    """What a wrapper has added to a key. `module.` may be a user's own name, unless every key has it."""
    if infix := _WRAPPER.search(key):
        return infix[0]
    for container in () if weights.is_zero else _CONTAINERS:
        if key.startswith(f"{container}module."):
            keys = (*weights.contents.tensors, *weights.contents.others)
            inside = (each.removeprefix(container) for each in keys if each.startswith(container))
            return "module." if all(each.startswith("module.") for each in inside) else None
    return None


def tensors_are_plain(folder: Folder) -> Iterator[Finding]:
    """No tensor has a wrapper's prefix, or is a placeholder for values that were elsewhere."""
    for weights in (each for each in weights_in(folder) if each.is_model):
        tensors = {
            key: each for key, each in weights.contents.tensors.items() if not weights.is_training_state(key)
        }
        if wrapped := {key: prefix for key in tensors if (prefix := wrapper_in(weights, key))}:
            key, prefix = next(iter(wrapped.items()))
            message = f"{key} in {weights.name} has the wrapper's prefix {prefix}{more(len(wrapped) - 1)}"
            yield Finding("tensor-unexpected", list(wrapped), message, *_WRAPPED)
        if hollow := [key for key, each in tensors.items() if each.known_digest == HOLLOW]:
            message = f"{hollow[0]} in {weights.name} has no values{more(len(hollow) - 1)}"
            yield Finding("tensor-missing", hollow, message, "It was saved from the meta device.")
        if empty := [key for key, each in tensors.items() if each.shape == [0] and key.endswith("weight")]:
            message = f"{empty[0]} in {weights.name} has no elements{more(len(empty) - 1)}"
            yield Finding(
                "shape-changed", empty, message, "ZeRO-3 and FSDP leave this where state is not gathered."
            )


def values_are_finite(folder: Folder, _: object = None) -> Iterator[Finding | Note]:
    """Read every weight, and every moment of an optimizer."""
    every = weights_in(folder)
    due = [
        (weights, key, tensor)
        for weights in every
        for is_model in [weights.is_model]
        for key, tensor in weights.contents.tensors.items()
        if (_MOMENT.search(key) or (is_model and not weights.is_training_state(key)))
        and tensor.known_digest != HOLLOW
    ]
    faults, lines = dict[str, str](), dict[str, str]()
    progress.expect(f"reading {folder.path.name}", (tensor for _, _, tensor in due))
    for weights, key, tensor in due:
        try:
            if weights.name not in faults and (text := _not_finite(key, tensor)):
                lines.setdefault(key, f"{key} in {weights.name}: {text}")
        except Invalid as error:
            faults[weights.name] = str(error)
    for name, contents in folder.contents.items():
        try:
            verify_checksums(folder.path / name)
            for reader in (each.read for each in contents.tensors.values() if isinstance(each.read, Chunked)):
                for _, record in reader.chunks:
                    record.verify()
        except Invalid as error:
            faults[name] = str(error)
    yield from invalid_files(faults)
    if lines:
        yield Finding("not-finite", list(lines), next(iter(lines.values())) + more(len(lines) - 1))


def _not_finite(key: str, tensor: LazyTensor) -> str:
    nans = infinite = 0
    first = None
    for box, block in blocks(tensor):
        progress.advance(block.numel())
        if not (block.is_floating_point() or block.is_complex()) or "float4" in tensor.dtype:
            continue
        block = block.float() if block.itemsize < 4 else block
        if block.sum().isfinite():
            continue
        wrong = block.isnan() if _MAY_BE_INFINITE.search(key) else ~block.isfinite()
        nans += int(block.isnan().sum())
        infinite += int((wrong & block.isinf()).sum())
        if first is None and wrong.any():
            where = torch.unravel_index(wrong.reshape(-1).byte().argmax(), block.shape or (1,))
            first = [part.start + int(at) for part, at in zip(box, where, strict=False)]
    counts = " and ".join(
        f"{count} {what}" for count, what in ((nans, "NaN"), (infinite, "infinite")) if count
    )
    return counts and f"{counts} of {tensor.numel} elements, the first at {first}"
