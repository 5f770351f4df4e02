"""gloo plays NCCL. A group keeps the name that it was asked for, and refuses the CPU where NCCL would."""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.utils import _pytree

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.compat.torch_distributed import METHODS
from pytest_ckpt.scripts.events import HOST
from pytest_ckpt.scripts.gpu import memory
from pytest_ckpt.scripts.gpu.places import (
    CPU,
    is_pretending,
    place_of,
    storage_of,
    tensors_in,
    wait_for_gpu,
)
from pytest_ckpt.scripts.own_work import is_own_work

_NEW_GROUP = patch("torch.distributed.distributed_c10d:_new_process_group_helper", "There is no NCCL.")
_HAS_NCCL = [
    patch(f"{module}:is_nccl_available", "Libraries choose their backend by it.")
    for module in ("torch.distributed", "torch.distributed.distributed_c10d")
]
_TIMEOUT = patch(
    "torch.distributed.distributed_c10d:default_pg_nccl_timeout", "A build without NCCL has none, and warns."
)
_DEVICES = patch("torch.distributed:ProcessGroup._device_types", "`dcp.async_save` asks for a CPU backend.")
_MESH = patch(
    "torch.distributed.device_mesh:DeviceMesh.__getattribute__",
    "Inside an operation a DTensor's shards are on the CPU, so its mesh has to be there too.",
)
_BATCH_NORM = patch("torch.nn.modules._functions:SyncBatchNorm.apply", "Its kernels exist only for GPUs.")

_without_cpu: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def install() -> None:
    _NEW_GROUP.around(_new_group)
    _DEVICES.replace(lambda original: property(functools.partial(_device_types, original)))
    _TIMEOUT.replace(lambda timeout: timeout or dist.default_pg_timeout)
    _MESH.replace(lambda _: _of_the_mesh)
    _BATCH_NORM.replace(lambda _: staticmethod(_sync_batch_norm))
    for row in _HAS_NCCL:
        row.around(lambda _: True)
    for name, row in METHODS.items():
        row.around(_as_nccl(name))


def _as_nccl(method: str) -> Callable[..., Any]:
    if method == "barrier":
        return _barrier
    if "reduce_scatter" in method:
        return _scattering
    return _gathering if re.search("gather|scatter", method) else _collective


def _new_group(
    create: Any, size: int, rank: int, ranks: Any, backend: Any, /, *args: Any, **kwargs: Any
) -> Any:
    config = distributed_c10d.BackendConfig(backend)
    kwargs = {name: value for name, value in kwargs.items() if name not in ("backend_options", "device_id")}
    group, store = create(size, rank, ranks, dist.Backend("gloo"), *args, **kwargs)
    if isinstance(group, dist.ProcessGroup):
        world = distributed_c10d._world
        world.pg_map[group], world.pg_backend_config[group] = (backend, store), str(config)
        if "cpu" not in config.get_device_backend_map():
            _without_cpu.add(group)
    return group, store


def _device_types(original: Any, group: dist.ProcessGroup) -> Any:
    return [torch.device("cuda")] if group in _without_cpu and is_pretending() else original.__get__(group)


def _barrier(barrier: Any, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
    """Its options name the device on which it makes a tensor."""
    for options in (*args, *kwargs.values()):
        if isinstance(options, distributed_c10d.BarrierOptions):
            options.device, options.device_ids = CPU, []
    if "nccl" in distributed_c10d._world.pg_backend_config.get(group, ""):
        wait_for_gpu()
    return barrier(group, *args, **kwargs)


def _collective(run: Any, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [] if is_own_work() else tensors_in((*args, *kwargs.values()))
    if group in _without_cpu and HOST in map(place_of, tensors):
        raise RuntimeError("No backend type associated with device type cpu")
    if any(map(memory.is_state, tensors)):
        for tensor in tensors:
            memory.count(storage_of(tensor))
    options = next((each for each in args if hasattr(each, "reduceOp")), None)
    if options is None or (scale := _scale_that_gloo_lacks(options.reduceOp, group, tensors)) is None:
        return run(group, *args, **kwargs)
    options.reduceOp = dist.ReduceOp.SUM
    (work := run(group, *args, **kwargs)).wait()
    for result in tensors_in(args[:1]):
        scale(result)
    return work


def _scale_that_gloo_lacks(
    operation: Any, group: dist.ProcessGroup, tensors: Sequence[Tensor]
) -> Callable[[Tensor], object] | None:
    """What turns a sum into the result of a reduction that only NCCL has."""
    if operation == dist.ReduceOp.AVG and not all(tensor.is_floating_point() for tensor in tensors):
        return lambda total: total.div_(group.size(), rounding_mode="trunc")
    if operation == dist.ReduceOp.PREMUL_SUM:
        factor = operation.__getstate__()[1]
        return lambda total: total.mul_(factor)
    return None


def _scattering(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The work of gloo's `reduce_scatter` has no future, and writes its result anew at each wait."""

    def to_its_end(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        run(group, *args, **kwargs).wait()
        done = torch.futures.Future[list[Tensor]]()
        done.set_result(tensors_in(args[:1]))
        return torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]

    return _moving(to_its_end, *args, **kwargs)


def _gathering(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """gloo has no float8. Where nothing is summed, its bytes do as well."""
    args, kwargs = _pytree.tree_map_only(Tensor, _without_float8, (args, kwargs))
    return _moving(run, *args, **kwargs)


def _moving(run: Any, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
    """NCCL moves bytes. gloo copies tensors, whose shapes have to fit and which may have no gradient."""
    args, kwargs = _pytree.tree_map_only(Tensor, _without_gradient, (args, kwargs))
    if all(type(each) is Tensor and each.is_contiguous() for each in tensors_in(args[:2])):
        args = (*_pytree.tree_map_only(Tensor, lambda each: each.view(-1), args[:2]), *args[2:])
    return _collective(run, group, *args, **kwargs)


def _without_gradient(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _without_float8(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _of_the_mesh(mesh: Any, name: str) -> Any:
    value = object.__getattribute__(mesh, name)
    return "cpu" if name == "device_type" and value == "cuda" and not is_pretending() else value


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: Any) -> Tensor:
        context.group = group
        dist.all_reduce(total := tensor.clone(), group=group)
        return total

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        dist.all_reduce(total := grad.clone(memory_format=torch.contiguous_format), group=context.group)
        return total, None


def _sync_batch_norm(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    group: Any,
    world_size: int,
) -> Tensor:
    """Only the statistics are in float64, as a pass over the activations in it is slow."""
    values = batch.to(torch.promote_types(batch.dtype, torch.float32))
    others, own = [0, *range(2, batch.dim())], batch.numel() // batch.shape[1]
    spread, middle = (
        (each if own else each.nan_to_num()).double() for each in torch.var_mean(values, others, correction=0)
    )
    sums = own * torch.stack([middle, spread + middle.square(), torch.ones_like(middle)])
    total, squares, count = _SumOverRanks.apply(sums, group)
    mean = total / count
    variance = squares / count - mean.square()
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    scale, shift = (each.to(values.dtype).view(-1, *[1] * (batch.dim() - 2)) for each in (scale, shift))
    return torch.addcmul(shift, values, scale).to(batch.dtype)
