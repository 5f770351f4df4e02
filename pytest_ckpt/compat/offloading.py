"""Offloading to the CPU copies, as it does from a GPU.

On CPU, torch hands back the very tensor. A sound save that offloads would then hold memory that FSDP frees or
that training changes, and one that wrongly keeps what it offloaded would stay up to date.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed import _state_dict_utils as dcp_utils
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.distributed.fsdp import _flat_param, _optim_utils, _state_dict_utils
from torch.overrides import TorchFunctionMode


class CopyingOffload(TorchFunctionMode):
    """While it is entered, this thread's `.cpu()` and `.to("cpu")` copy.

    `.to(device)` does not: it may as well mean the device that the model trains on.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        targets = (*args[1:2], kwargs.get("device")) if func is Tensor.to else ()
        offloads = func is Tensor.cpu or any(isinstance(each, str) and each == "cpu" for each in targets)
        return _copied(result) if offloads and result is args[0] else result


def copy_when_offloading() -> None:
    """Adapt torch's own offloading, for the rest of this process."""
    Tensor.pin_memory = lambda self, *_: self.clone()  # type: ignore[method-assign]
    _replace(dcp_utils, "_iterate_state_dict", _iterate_state_dict)
    _replace(_flat_param.FlatParamHandle, "flat_param_to", _flat_param_to)
    _replace(_state_dict_utils, "_common_unshard_post_state_dict_hook", _post_state_dict_hook)
    _replace(_optim_utils, "_unflatten_orig_param_states", _unflatten_orig_param_states)
    _replace(ShardedTensor, "cpu", _sharded_to_cpu)


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(
        owner, name, functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
    )


def _copied(value: Any) -> Any:
    return value.cpu() if isinstance(value, ShardedTensor) else value.clone()


def _iterate_state_dict(original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """`StateDictOptions(cpu_offload=True)`. The original calls this one for each value that it holds."""
    result = original(value, *args, **kwargs)
    offloads = kwargs.get("cpu_offload") and kwargs.get("companion_obj") is None
    return _copied(result) if offloads and isinstance(result, Tensor) else result


def _flat_param_to(original: Any, handle: Any, *args: Any, **kwargs: Any) -> None:
    """`summon_full_params(offload_to_cpu=True)` frees the gathered parameter once it has moved it."""
    original(handle, *args, **{**kwargs, "copy": True})


def _post_state_dict_hook(original: Any, module: Any, fsdp: Any, state: Any, prefix: str, *args: Any) -> Any:
    """FSDP1's `offload_to_cpu=True`, for the buffers. It copies the parameters in any case."""
    state = original(module, fsdp, state, prefix, *args)
    if fsdp._state_dict_config.offload_to_cpu:
        names = {prefix + _state_dict_utils.clean_tensor_name(name) for name in fsdp._buffer_names}
        state.update({name: state[name].clone() for name in names & state.keys()})
    return state


def _unflatten_orig_param_states(original: Any, *args: Any) -> None:
    """FSDP1's optimizer state, which it clones unless its last argument is to offload."""
    original(*args[:-1], False)


def _sharded_to_cpu(original: Any, sharded: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    """FSDP1's local state dict, whose shards are the live ones."""
    shards = [
        Shard(each.tensor.detach().clone().requires_grad_(each.tensor.requires_grad), each.metadata)
        for each in sharded.local_shards()
    ]
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, sharded.metadata(), process_group=sharded._process_group
    )
