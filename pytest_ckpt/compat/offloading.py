"""Offloading to the CPU copies, as it does from a GPU.

On CPU, torch hands back the very tensor. A sound save that offloads would then hold memory that FSDP frees or
that training changes, and one that wrongly keeps what it offloaded would stay up to date.
"""

from typing import Any

from torch import Tensor
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.distributed.fsdp._common_utils import clean_tensor_name
from torch.overrides import TorchFunctionMode

from pytest_ckpt.compat.patches import patch

_FSDP = "torch.distributed.fsdp"
_PIN = patch("torch:Tensor.pin_memory", "It needs a GPU.")
_OPTIONS = patch(
    "torch.distributed._state_dict_utils:_iterate_state_dict", "`StateDictOptions(cpu_offload=True)` copies."
)
_GATHERED = patch(
    f"{_FSDP}._flat_param:FlatParamHandle.flat_param_to",
    "`summon_full_params(offload_to_cpu=True)` frees the gathered parameter once it has moved it.",
)
_ALREADY_THERE = patch(
    f"{_FSDP}._flat_param:FlatParamHandle.to_cpu", "It does not offload what is on the CPU.", ">=2.14"
)
_BUFFERS = patch(
    f"{_FSDP}._state_dict_utils:_common_unshard_post_state_dict_hook",
    "With `offload_to_cpu=True`, FSDP1 copies the parameters in any case, but not the buffers.",
)
_OPTIMIZER = patch(
    f"{_FSDP}._optim_utils:_unflatten_orig_param_states",
    "FSDP1 clones the optimizer's state unless its last argument is to offload.",
)
_SHARDS = patch(
    "torch.distributed._shard.sharded_tensor:ShardedTensor.cpu", "A local state dict has the live shards."
)


class CopyingOffload(TorchFunctionMode):
    """While it is entered, this thread's `.cpu()` and `.to("cpu")` copy.

    `.to(device)` does not: it may as well mean the device that the model trains on.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        targets = (*args[1:2], kwargs.get("device")) if func is Tensor.to else ()
        offloads = func is Tensor.cpu or any(isinstance(to, str) and to == "cpu" for to in targets)
        return _copied(result) if offloads and result is args[0] else result


def copy_when_offloading() -> None:
    """Adapt torch's own offloading, for the rest of this process."""
    _PIN.around(lambda _, tensor, *__: tensor.clone())
    _OPTIONS.around(_iterate_state_dict)
    _GATHERED.around(lambda move, *args, **kwargs: move(*args, **kwargs | {"copy": True}))
    _ALREADY_THERE.around(lambda _, handle: handle._offload_to_cpu())
    _BUFFERS.around(_post_state_dict_hook)
    _OPTIMIZER.around(lambda unflatten, *args: unflatten(*args[:-1], False))
    _SHARDS.around(_sharded_to_cpu)


def _copied(value: Any) -> Any:
    return value.cpu() if isinstance(value, ShardedTensor) else value.clone()


def _iterate_state_dict(original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """The original calls this one for each value that it holds."""
    result = original(value, *args, **kwargs)
    offloads = kwargs.get("cpu_offload") and kwargs.get("companion_obj") is None
    return _copied(result) if offloads and isinstance(result, Tensor) else result


def _post_state_dict_hook(original: Any, module: Any, fsdp: Any, state: Any, prefix: str, *args: Any) -> Any:
    state = original(module, fsdp, state, prefix, *args)
    if fsdp._state_dict_config.offload_to_cpu:
        names = {prefix + clean_tensor_name(name) for name in fsdp._buffer_names}
        state.update({name: state[name].clone() for name in names & state.keys()})
    return state


def _sharded_to_cpu(original: Any, sharded: ShardedTensor, *args: Any, **kwargs: Any) -> ShardedTensor:
    shards = [
        Shard(shard.tensor.detach().clone().requires_grad_(shard.tensor.requires_grad), shard.metadata)
        for shard in sharded.local_shards()
    ]
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, sharded.metadata(), process_group=sharded._process_group
    )
