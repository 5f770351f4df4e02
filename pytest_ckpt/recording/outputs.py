"""What a model computes on fixed inputs, in eval mode."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook
from torch.utils import _pytree

from pytest_ckpt.compat.cuda import deterministic_kernels
from pytest_ckpt.recording.events import Observed
from pytest_ckpt.state.containers import as_built, call_with
from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.state.parts import plain
from pytest_ckpt.state.state import State, lazily, store
from pytest_ckpt.state.tensors import ALIGNMENT, LazyTensor, dense, digest, layout_of
from pytest_ckpt.state.wrappers import clean_name, is_compiled, share_of

# Whether a model returns its cache depends on `use_cache`, which is bookkeeping.
_CACHES = ("past_key_values", "cache_params", "mems", "state", "past_buckets_states")


@dataclasses.dataclass(frozen=True)
class Trace:
    """The name and the outputs' digests of each layer in one forward pass, in the order in which they end."""

    calls: list[tuple[str, list[str]]] = dataclasses.field(repr=False)


def call(model: nn.Module, inputs: Any, device: torch.device) -> Any:
    """One forward pass, on copies: a model may change its inputs in place.

    Compiled code runs eagerly. Its kernels round in another way, and each process would compile them anew.
    """
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    inputs = _pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), inputs)
    with torch.compiler.set_stance("force_eager") if is_compiled(model) else nullcontext():
        return call_with(model, inputs)


def leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, DTensor):
        yield from leaves(value.full_tensor(), path)
    elif isinstance(value, AsyncCollectiveTensor):  # Its memory has the result only once it is waited for.
        yield path, value.clone()
    elif isinstance(value, Tensor):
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
    with _evaluating(model, device):
        return dict(leaves(call(model, inputs, device)))


def trace(model: nn.Module, inputs: Any, device: torch.device) -> Trace:
    """The hook is a global one, since a hook on a layer turns torch's fused attention off."""
    names = {module: clean_name(f"{name}.")[:-1] for name, module in model.named_modules()}
    calls: list[tuple[str, list[str]]] = []

    def record(module: nn.Module, args: Any, output: Any) -> None:
        if module in names:
            parts = (part for _, tensor in leaves(output) for part in _unnested(tensor))
            calls.append((names[module], [digest(part) for part in parts]))

    with register_module_forward_hook(record):
        compute(model, inputs, device)
    return Trace(calls)


def _unnested(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.unbind() if tensor.is_nested else (tensor,)


def observe(model: nn.Module, function: Callable[[Any], Any], device: torch.device) -> Observed:
    with _evaluating(model, device):
        data = plain(function(as_built(model)))
    return Observed(data if isinstance(data, dict) else {"": data})


@contextmanager
def _evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    trained = [
        parameter
        for parameter in model.parameters()
        if parameter.requires_grad and not parameter.is_inference()
    ]
    with suppress(NotImplementedError):  # An exported program keeps the mode that it was traced in.
        model.eval()
    for parameter in trained:  # `matmul` picks its kernel by this too, even under `no_grad`.
        parameter.requires_grad = False
    seed_everything(0)
    try:
        with torch.no_grad(), deterministic_kernels() if device.type == "cuda" else nullcontext():
            yield
    finally:
        for module, training in modes:
            module.training = training
        for parameter in trained:
            parameter.requires_grad = True


def is_finite(outputs: Mapping[str, Tensor]) -> bool:
    return all(bool(dense(output).to(torch.complex128).isfinite().all()) for output in outputs.values())


def one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def stored_inputs(value: Any, file: Path) -> Any:
    """The inputs as plain data, with their tensors in `file`. Raises `TypeError` for other objects."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return store(lazily({"": value}), file)[""]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: stored_inputs(each, file) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(stored_inputs(each, file) for each in value)
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise TypeError(type(value).__name__)


def read_inputs(stored: Any) -> Any:
    return _pytree.tree_map_only(LazyTensor, lambda tensor: tensor.read(), stored)


@torch.no_grad()
def use_layouts(model: nn.Module, source: State) -> None:
    """Strides and alignment pick the kernel, and so move the last bit. A mapped file has its own."""
    for name, (tensor, _) in share_of(model).items():
        layout = source.tensors[name].layout if name in source.tensors else ()
        if not layout or layout_of(tensor) in (layout, ()) or 0 in layout[:-1]:
            continue
        *strides, misalignment = layout
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        if tensor.numel() <= span:
            room = tensor.new_empty(span + ALIGNMENT)
            moved = room.as_strided(tensor.shape, strides, misalignment // tensor.itemsize)
            tensor.data = moved.copy_(tensor)
