"""What a model computes on fixed inputs, in eval mode."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from pytest_ckpt.compat.cuda import deterministic_kernels
from pytest_ckpt.compat.transformers_models import use_kernels
from pytest_ckpt.core.result import Finding
from pytest_ckpt.state.bitwise import difference
from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.state.snapshot import ALIGNMENT, Entry, Snapshot, layout_of
from pytest_ckpt.state.tensors import dense, digest, dtype_name, named_tensors

# Whether a model returns its cache depends on `use_cache`, which is bookkeeping.
_CACHES = ("past_key_values", "cache_params", "mems", "state", "past_buckets_states")
_PASSES = 8  # Enough that a model which varies only now and then shows it.


def call(model: nn.Module, inputs: Any, device: torch.device) -> Any:
    """One forward pass, on copies: a model may change its inputs in place."""
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    inputs = _pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), inputs)
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            if key not in _CACHES or not dataclasses.is_dataclass(value):
                yield from leaves(each, f"{path}.{key}")
    elif isinstance(value, tuple | list):
        for index, each in enumerate(value):
            yield from leaves(each, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value):
        yield from leaves(
            {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, path
        )


def compute(model: nn.Module, inputs: Any, device: torch.device) -> dict[str, Tensor]:
    modes = [(module, module.training) for module in model.modules()]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.eval()
    for parameter in trained:  # `matmul` picks its kernel by this too, even under `no_grad`.
        parameter.requires_grad = False
    seed_everything(0)
    try:
        with torch.no_grad(), deterministic_kernels() if device.type == "cuda" else nullcontext():
            return dict(leaves(call(model, inputs, device)))
    finally:
        for module, training in modes:
            module.training = training
        for parameter in trained:
            parameter.requires_grad = True


def is_finite(outputs: Mapping[str, Tensor]) -> bool:
    return all(bool(dense(each).to(torch.complex128).isfinite().all()) for each in outputs.values())


def encode_inputs(value: Any, snapshot: Snapshot) -> Any:
    """The inputs as JSON data, with their tensors in the snapshot. Raises `TypeError` for other objects."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return {"tensor": vars(snapshot.store({"": value})[""])}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode_inputs(each, snapshot) for key, each in value.items()}}
    if type(value) in (list, tuple):
        return {type(value).__name__: [encode_inputs(each, snapshot) for each in value]}
    if value is None or type(value) in (str, int, float, bool):
        return {"plain": value}
    raise TypeError(type(value).__name__)


def decode_inputs(encoded: Any, snapshot: Snapshot) -> Any:
    ((kind, value),) = encoded.items()
    if kind == "tensor":
        return snapshot.value(Entry(**value))
    if kind == "dict":
        return {key: decode_inputs(each, snapshot) for key, each in value.items()}
    if kind == "plain":
        return value
    items = [decode_inputs(each, snapshot) for each in value]
    return items if kind == "list" else tuple(items)


def compare_outputs(
    model: nn.Module,
    truth: Snapshot,
    inputs: Any,
    device: torch.device,
    note: Callable[[str], None],
    build_source: Callable[[], nn.Module],
) -> list[Finding] | None:
    """Findings on a model whose tensors are right. None, with a note, where outputs cannot be judged.

    Outputs that vary from pass to pass are excused only if the source's do too. A load can bring that on,
    by leaving a tensor without values.
    """
    use_kernels(model, truth.kernels)
    _use_layouts(model, truth)
    try:
        outputs = compute(model, inputs, device)
    except Exception as error:
        message = (
            f"the loaded model raises on inputs that the saved one took: {type(error).__name__}: {error}"
        )
        return [_finding([], message)]
    found = _digests(outputs)
    expected = {name: entry.digest for name, entry in truth.outputs.items()}
    if found == expected:
        return []
    if found != _digests(compute(model, inputs, device)) and not _is_steady(build_source, inputs, device):
        note("outputs were not compared: two forward passes of one model differ")
        return None
    names = [name for name in {**expected, **found} if found.get(name) != expected.get(name)]
    tensor, entry = outputs.get(names[0]), truth.outputs.get(names[0])
    if tensor is None or entry is None:
        how = "is new" if entry is None else "is no longer returned"
    elif (dtype_name(tensor), list(tensor.shape)) != (entry.dtype, entry.shape):
        how = f"{entry.dtype} {entry.shape} became {dtype_name(tensor)} {list(tensor.shape)}"
    else:
        how = str(difference(names[0], tensor, truth.value(entry)))
    return [_finding(names, f"{names[0]}: {how}")]


def _digests(outputs: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: digest(tensor) for name, tensor in outputs.items()}


def _is_steady(build: Callable[[], nn.Module], inputs: Any, device: torch.device) -> bool:
    model = build()
    try:
        first = _digests(compute(model, inputs, device))
    except Exception:  # The inputs suit only what the route's `expect` makes of it.
        return False
    return all(_digests(compute(model, inputs, device)) == first for _ in range(_PASSES))


def _finding(names: list[str], message: str) -> Finding:
    cause = "The tensors came back, but something else that the forward pass reads did not."
    fix = (
        "Keep such state in the config, in a registered buffer, or in get_extra_state(). "
        "Layers in a plain list or dict are not saved: use nn.ModuleList or nn.ModuleDict."
    )
    return Finding("output-changed", names, message, cause, fix)


@torch.no_grad()
def _use_layouts(model: nn.Module, truth: Snapshot) -> None:
    """Strides and alignment pick the kernel, and so move the last bit. A mapped file has its own."""
    for name, tensor in named_tensors(model).items():
        layout = truth.tensors[name].layout if name in truth.tensors else []
        if not layout or layout == layout_of(tensor) or 0 in layout[:-1] or tensor.is_quantized:
            continue
        *strides, misalignment = layout
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        if tensor.numel() <= span:
            room = tensor.new_empty(span + ALIGNMENT)
            moved = room.as_strided(tensor.shape, strides, misalignment // tensor.itemsize)
            tensor.data = moved.copy_(tensor)
