"""Judge the tensors by themselves: their names, their sizes, and every byte."""

import re
from collections.abc import Iterator

import torch

from pytest_ckpt.core.phrasing import more
from pytest_ckpt.core.result import Caution, Finding
from pytest_ckpt.formats import Folder, Invalid
from pytest_ckpt.formats.dcp import Chunked
from pytest_ckpt.formats.readers import blocks
from pytest_ckpt.formats.torch_save import verify_checksums
from pytest_ckpt.inspection import progress
from pytest_ckpt.inspection.layout import consolidation, invalid_files
from pytest_ckpt.inspection.weights import MOMENT, STANDARD, TensorSet, weights_in
from pytest_ckpt.state.tensors import HOLLOW, LazyTensor

_WRAPPED = (
    "The state dict came from the wrapped model, so the plain model finds none of these names.",
    "Save get_model_state_dict(model), from torch.distributed.checkpoint.state_dict, which strips wrappers.",
)
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_CONTAINERS = ("state_dict.", "model_state_dict.", "model.", "")
_NEVER_INFINITE = re.compile(r"(weight|running_mean|running_var)$")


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


def tensors_are_plain(folder: Folder) -> Iterator[Finding | Caution]:
    """No name has a wrapper's prefix. A file that holds the optimizer too is for the wrapped model."""
    for found in (found for found in weights_in(folder) if found.is_model):
        if wrapped := {key: prefix for key in found.weights if (prefix := wrapper_in(found, key))}:
            key, prefix = next(iter(wrapped.items()))
            message = f"{key} in {found.name} has the wrapper's prefix {prefix}{more(len(wrapped) - 1)}"
            finding = Finding("tensor-unexpected", list(wrapped), message, *_WRAPPED)
            yield Caution(finding) if found.has_optimizer else finding


def tensors_have_values(folder: Folder) -> Iterator[Finding]:
    """No tensor is a placeholder for values that were elsewhere."""
    sets = weights_in(folder)
    for found in (found for found in sets if found.is_model):
        if hollow := [key for key, tensor in found.weights.items() if tensor.known_digest == HOLLOW]:
            message = f"{hollow[0]} in {found.name} has no values{more(len(hollow) - 1)}"
            yield Finding("tensor-missing", hollow, message, "It was saved from the meta device.")
        if empty := [
            key for key, tensor in found.weights.items() if tensor.shape == [0] and key.endswith("weight")
        ]:
            message = f"{empty[0]} in {found.name} has no elements{more(len(empty) - 1)}"
            cause = "ZeRO-3 and FSDP leave this where state is not gathered."
            commands = (consolidation(other) for other in sets if other.home == found.home)
            fix = next(
                (f"Run `{command}` in the checkpoint's folder." for command in commands if command), ""
            )
            yield Finding("shape-changed", empty, message, cause, fix)


def values_are_finite(folder: Folder) -> Iterator[Finding]:
    """Read every weight and every moment of an optimizer, and verify every checksum."""
    to_read = [
        (found, key, tensor)
        for found in weights_in(folder)
        for key, tensor in found.contents.tensors.items()
        if (MOMENT.search(key) or (key in found.weights and not _is_score(found, key)))
        and tensor.known_digest != HOLLOW
    ]
    faults, lines = dict[str, Invalid](), dict[str, str]()
    progress.expect(f"reading {folder.path.name}", (tensor for _, _, tensor in to_read))
    for weights, key, tensor in to_read:
        try:
            if weights.name not in faults and (text := _not_finite(key, tensor)):
                lines.setdefault(key, f"{key} in {weights.name}: {text}")
        except Invalid as error:
            faults[weights.name] = error
    for name, contents in folder.contents.items():
        try:
            if contents.has_checksums:
                verify_checksums(folder.path / name)
            for reader in (
                tensor.read for tensor in contents.tensors.values() if isinstance(tensor.read, Chunked)
            ):
                for _, record in reader.chunks:
                    record.verify()
        except Invalid as error:
            faults[name] = error
    yield from invalid_files(faults)
    if lines:
        yield Finding("not-finite", list(lines), next(iter(lines.values())) + more(len(lines) - 1))


def _is_score(found: TensorSet, key: str) -> bool:
    """One number that stands beside a state dict, or in a file without one, is not a weight."""
    if found.weights[key].numel != 1:
        return False
    is_nested = bool(found.contents.others) or any(
        name.startswith(_CONTAINERS[:-1]) for name in found.weights
    )
    return not found.is_model or ("." not in key and is_nested and not STANDARD.fullmatch(found.file.name))


def _not_finite(key: str, tensor: LazyTensor) -> str:
    nans = infinite = positive = 0
    first = None
    for box, block in blocks(tensor):
        progress.advance(block.numel())
        if not (block.is_floating_point() or block.is_complex()) or "float4" in tensor.dtype:
            continue
        block = (
            block.to(torch.promote_types(torch.float32, block.dtype))
            if "float8" not in tensor.dtype
            else block.float()
        )
        if block.sum().isfinite() or not (wrong := ~block.isfinite()).any():
            continue
        nans += int(block.isnan().sum())
        infinite += int((block.isinf() & ~block.isnan()).sum())
        positive += int(block.real.isposinf().sum())
        if first is None:
            where = torch.unravel_index(wrong.reshape(-1).byte().argmax(), block.shape or (1,))
            first = [part.start + int(at) for part, at in zip(box, where, strict=False)]
    if infinite and not nans and _may_be_meant(key, tensor, infinite, positive):
        return ""
    counts = " and ".join(
        f"{count} {what}" for count, what in ((nans, "NaN"), (infinite, "infinite")) if count
    )
    return counts and f"{counts} of {tensor.numel} elements, the first at {first}"


def _may_be_meant(key: str, tensor: LazyTensor, infinite: int, positive: int) -> bool:
    """Minus infinity is the logarithm of zero, as in a mask. Plus infinity is a bound.

    A bound fills its tensor, as a best score or an observer's minimum does, or it ends a sorted list.
    """
    if _NEVER_INFINITE.search(key) or MOMENT.search(key) or (positive and key.endswith("bias")):
        return False
    if not positive or positive == infinite == tensor.numel:
        return True
    if len(tensor.shape) != 1 or "complex" in tensor.dtype:
        return False
    values = tensor.read().double()
    return bool((values[1:] >= values[:-1]).all())
