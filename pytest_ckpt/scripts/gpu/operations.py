"""The torch function mode that hands each tensor's place on to its results, and answers from it.

A dispatch mode would also see what native code makes, but it costs several times as much on each operation.
Gradients therefore take their place from their parameter, when they are first asked for.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.scripts.events import HOST
from pytest_ckpt.scripts.gpu import generators, memory, moves
from pytest_ckpt.scripts.gpu.places import (
    CPU,
    UNKNOWN,
    Place,
    device_at,
    is_gpu,
    is_pretending,
    mark,
    place_of,
    resolve,
    storage_of,
    tensors_in,
    wait_for_gpu,
)
from pytest_ckpt.scripts.own_work import is_own_work, own_work

_THREAD = patch("threading:Thread._bootstrap_inner", "A mode holds only in the thread that entered it.")
_BACKWARD = patch(
    "torch.autograd:_engine_run_backward",
    "The backward pass runs inside an operation, where the mode is off, and calls hooks and modules.",
)
_DEFAULT_DEVICE = patch(
    "torch.utils._device:DeviceContext.__torch_function__", "It would hand a real operation the device cuda."
)
_WRAPPER = patch(
    "torch:Tensor._make_wrapper_subclass", "No mode sees this call, and autograd would look for a real GPU."
)
_RECOMPUTED = patch(
    "torch.utils.checkpoint:_CheckpointFrame.__init__",
    "It compares the device that it saw inside an operation with the one that it sees outside.",
)
_TRACING = patch(
    "torch._subclasses.meta_utils:MetaTensorDescriber.describe_tensor",
    "A trace, as by `torch.export`, would make fake tensors for a real GPU.",
)
_OFFLOADING = patch(
    "torch.autograd.graph:save_on_cpu.__init__", "Its hook runs inside an operation, and would really pin."
)
_GROUPING = patch(
    "torch._C:_group_tensors_by_device_and_dtype", "Optimizers group their tensors by the real device."
)

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

# Operations that refuse tensors in two places, beside those that torch tags as pointwise.
_STRICT = {
    *("linear", "matmul", "mm", "bmm", "addmm", "einsum", "conv1d", "conv2d", "conv3d", "embedding"),
    *("layer_norm", "batch_norm", "group_norm", "scaled_dot_product_attention", "cat", "stack", "gather"),
    *("cross_entropy", "nll_loss", "mse_loss", "equal", "allclose"),
}
# Functions written in Python that draw random numbers, beside the operations that torch tags so.
_RANDOM = {
    *("dropout1d", "dropout2d", "dropout3d", "gumbel_softmax", "multi_head_attention_forward"),
    *("kaiming_uniform_", "fractional_max_pool2d", "fractional_max_pool3d"),
}
# What these make of training state is training state. What any other makes of it is an activation.
_COPYING = {
    *("clone", "contiguous", "__deepcopy__", "cat", "stack", "pad", "zeros_like", "float"),
    *("half", "bfloat16", "double", "all_gather_into_tensor"),
}
# These need a value on the host, and so wait for all that the GPU was asked to do.
_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__repr__", "__format__"),
    *("nonzero", "unique", "masked_select", "equal", "allclose", "__setitem__", "tensor"),
}
_CONVERTERS = (torch.tensor, torch.as_tensor, torch.asarray)
_PLAIN = (Tensor, torch.nn.Parameter)


class _NoKernel(CannotRun, NotImplementedError):
    """A real GPU may have the kernel that the CPU lacks, so this is a skip unless the script catches it."""


class _Pretence(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _handler(func)(func, args, kwargs or {})


def install() -> None:
    mode = _Pretence()

    def in_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_own_work() or is_pretending():
            return function(*args, **kwargs)
        with mode:
            return function(*args, **kwargs)

    _THREAD.around(in_mode)
    _BACKWARD.around(in_mode)
    _DEFAULT_DEVICE.around(_unless_cuda)
    _WRAPPER.replace(lambda make: staticmethod(functools.partial(_wrapper_on_cpu, make)))
    _GROUPING.around(_group_by_place)
    _RECOMPUTED.around(_compare_real_devices)
    _OFFLOADING.with_arguments(lambda given: given.update(pin_memory=False))
    _TRACING.replace(own_work())
    mode.__enter__()


@functools.cache
def _handler(func: Any) -> Handler:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name == "__get__":
        return _PROPERTIES.get(getattr(func.__self__, "__name__", ""), _as_it_is)
    if func is torch.device:
        return _new_device
    if name in _METHODS:
        return _METHODS[name]
    packet: Any = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
    if name.startswith("_foreach_"):
        return _for_each
    return _Operation(
        is_strict=name in _STRICT or torch.Tag.pointwise in tags,
        is_random=name in _RANDOM or torch.Tag.nondeterministic_seeded in tags,
        constructs=func in _device_constructors(),
        copies=name in _COPYING,
        waits=name in _WAITING,
    ).run


@dataclass(frozen=True, slots=True)
class _Operation:
    """Any operation whose results are where its `device` says, or else where its tensors are."""

    is_strict: bool = False
    is_random: bool = False
    constructs: bool = False
    copies: bool = False
    waits: bool = False

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        storages = [storage_of(tensor) for tensor in tensors]
        places = {getattr(storage, "place", None) for storage in storages}
        if len(places) == 1:
            (place,) = places
        else:
            if self.is_strict:
                _refuse_mixed(tensors)
            place = _place_of_results(tensors, places)
        device, converts = kwargs.get("device"), self.constructs and func in _CONVERTERS and args
        if device is None and self.constructs:
            device = _default_device()
            if not (converts and isinstance(args[0], Tensor)):
                place = HOST
        if device is not None:
            kwargs["device"], place = resolve(device)
        if self.waits and (is_gpu(place) or any(map(is_gpu, places))):
            wait_for_gpu()
        if is_pinned := kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False

        if place == HOST and len(places) == 1 and torch.is_autocast_enabled("cuda"):
            func = functools.partial(_without_autocast, func)

        try:
            result = generators.draw(place, func, args, kwargs) if self.is_random else func(*args, **kwargs)
        except NotImplementedError as error:
            if is_gpu(place) and all(type(tensor) in _PLAIN and tensor.is_cpu for tensor in tensors):
                lacks = str(error).partition(". ")[0]
                raise _NoKernel(f"the pretend GPU has only the CPU's kernels: {lacks}") from error
            raise

        if converts:
            return moves.converted(args[0], result, place)
        for tensor in tensors_in(result if isinstance(result, tuple) else (result,)):
            storage = storage_of(tensor)
            if storage is None or storage in storages or hasattr(storage, "place"):
                continue
            mark(storage, place)
            if is_pinned:
                storage.is_pinned_for_gpu = True
            if self.copies and tensors and all(map(memory.is_state, tensors)):
                memory.count(storage)
                memory.pass_on(*storages)
        return result


def _without_autocast(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """CUDA's autocast leaves the host's tensors alone, and the CPU's stands in for it."""
    with torch._C._DisableAutocast():
        return func(*args, **kwargs)


def _place_of_results(tensors: list[Tensor], places: set[Place]) -> Place:
    """The first tensor decides if it can, since the others may be sizes or lengths."""
    if tensors and (first := place_of(tensors[0])) is not None and _has_elements(tensors[0]):
        return first
    return max(filter(is_gpu, places), default=None)


def _has_elements(tensor: Tensor) -> bool:
    """One without dimensions may stand for a number, which is in no place."""
    return tensor.is_nested or min(tensor.size(), default=0) > 0


def _refuse_mixed(tensors: list[Tensor]) -> None:
    places = [
        place for tensor in tensors if (place := place_of(tensor)) is not None and _has_elements(tensor)
    ]
    if other := [place for place in places if place != places[0]]:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{device_at(places[0])} and {device_at(other[0])}!"
        )


def _default_device() -> torch.device | None:
    """torch keeps the mode of `set_default_device` at the bottom of the stack, where it runs after ours."""
    bottom = torch._C._get_function_stack_at(0) if torch._C._len_torch_function_stack() else None
    return bottom.device if isinstance(bottom, DeviceContext) else None


def _unless_cuda(
    add_device: Any, mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if mode.device.type == "cuda" and not is_pretending():
        return func(*args, **kwargs or {})
    return add_device(mode, func, types, args, kwargs)


def _as_it_is(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _for_each(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The tensors at one index of the lists belong together, and those at another may be elsewhere."""
    lists = [value for value in args if isinstance(value, list | tuple) and tensors_in(value[:1])]
    if len(lists) > 1 and func.__name__ != "_foreach_copy_":
        for tensors in zip(*lists, strict=False):
            if len(set(map(place_of, tensors))) > 1:
                _refuse_mixed(list(tensors))
    results = func(*args, **kwargs)
    if lists and not func.__name__.endswith("_"):
        for source, result in zip(lists[0], results or (), strict=False):
            mark(storage_of(result), place_of(source))
    return results


def _parse_to(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """How `Module.to` reads its arguments."""
    device = kwargs.get("device", args[0] if args else None)
    if isinstance(device, Tensor):
        return _device(Tensor.device.__get__, (device,), {}), *func(*args, **kwargs)[1:]
    if type(device) is int or isinstance(device, numpy.integer) or device is UNKNOWN:
        args, kwargs = (args, kwargs | {"device": CPU}) if "device" in kwargs else ((CPU, *args[1:]), kwargs)
        return device_at(resolve(device)[1]), *func(*args, **kwargs)[1:]
    return func(*args, **kwargs)


def _empty_like(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`to_empty` gives a model new memory. A GPU's is blank as a rule, while a fork's heap may hold NaN."""
    result = _Operation(copies=True).run(func, args, kwargs)
    if args and args[0].is_meta and is_gpu(place_of(result)):
        storage_of(result).fill_(0)
    return result


def _index(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An index may be on the host, wherever the tensor is."""
    result = func(*args, **kwargs)
    if not hasattr(storage := storage_of(result), "place"):
        mark(storage, place_of(args[0]))
    return result


def _packed(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The lengths of a packed sequence stay on the host."""
    data, lengths = func(*args, **kwargs)
    mark(storage_of(data), place_of(args[0]))
    return data, lengths


def _histogram(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Only a GPU counts integers, as mixtures of experts have it do."""
    result = func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    mark(storage_of(result), place_of(args[0]))
    return result


def _device(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = func(*args)
    return device_at(place_of(args[0])) if device == CPU else device


def _new_device(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) == 1 and (type(args[0]) is int or args[0] is UNKNOWN):
        return device_at(resolve(args[0])[1])
    return func(*args, **kwargs)


def _grad(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    grad = func(*args)
    if grad is not None and place_of(grad) is None and is_gpu(place := place_of(args[0])):
        mark(storage_of(grad), place)
    return grad


def _gpu_of(tensor: Tensor) -> int:
    return place if is_gpu(place := place_of(tensor)) and not tensor.is_meta else HOST


def _wrapper_on_cpu(make: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("device") is not None:
        kwargs["device"] = resolve(kwargs["device"])[0]
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    return make(*args, **kwargs)


def _compare_real_devices(construct: Any, frame: Any, /, *args: Any, **kwargs: Any) -> None:
    construct(frame, *args, **kwargs)
    if frame.metadata_fn is not None:
        frame.metadata_fn = own_work()(frame.metadata_fn)


def _group_by_place(group: Any, lists: list[list[Any]], with_indices: bool = False) -> Any:
    if not lists or not lists[0] or not is_pretending():
        return group(lists, with_indices)
    by_place: dict[Place, list[int]] = {}
    with torch._C.DisableTorchFunction():
        for index, tensor in enumerate(lists[0]):
            _refuse_mixed(tensors_in(tensors[index] for tensors in lists if tensors))
            by_place.setdefault(place if is_gpu(place := place_of(tensor)) else None, []).append(index)
    groups = {}
    for place, indices in by_place.items():
        chosen = [[tensors[index] for index in indices] if tensors else [] for tensors in lists]
        for (device, dtype), (grouped, positions) in group(chosen, with_indices).items():
            key = device_at(place) if device == CPU else device, dtype
            groups[key] = grouped, [indices[position] for position in positions]
    return groups


_PROPERTIES: dict[str, Handler] = {
    "device": _device,
    "is_cuda": lambda func, args, kwargs: _gpu_of(args[0]) != HOST,
    "is_cpu": lambda func, args, kwargs: func(*args) and _gpu_of(args[0]) == HOST,
    "grad": _grad,
    "_grad": _grad,
}
_METHODS: dict[str, Handler] = {
    **moves.METHODS,
    **dict.fromkeys(("size", "dim", "numel", "stride", "view", "transpose", "detach", "__set__"), _as_it_is),
    "_parse_to": _parse_to,
    "empty_like": _empty_like,
    "__getitem__": _index,
    "_pack_padded_sequence": _packed,
    "_pad_packed_sequence": _packed,
    "histc": _histogram,
    "get_device": lambda func, args, kwargs: _gpu_of(args[0]),
    "record_stream": lambda func, args, kwargs: None,
}
