"""What is inside FSDP's wrappers, and what FSDP needs to run on CPU."""

import contextlib
import functools
import re
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    FSDPModule,
    FullyShardedDataParallel,
    _flat_param,
    _init_utils,
    _optim_utils,
)

_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def clean_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def fsdp_version(model: nn.Module) -> int | None:
    """Which FSDP manages any part of the model, even when only the inside of its wrapper is given."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            return 2
        if isinstance(module, FullyShardedDataParallel) or hasattr(module, "_flat_param"):
            return 1
    return None


def adapt_torch_to_cpu() -> None:
    """Let FSDP code that was written for GPUs run on CPU. No adjustment changes a value."""
    # A CUDA build of torch answers "cuda" even with no GPU, and `fully_shard` builds its mesh there.
    torch._C._get_accelerator = lambda *_: torch.device("cpu")

    construct = FullyShardedDataParallel.__init__

    @functools.wraps(construct)
    def construct_on_cpu(*args: Any, **kwargs: Any) -> None:
        kwargs["device_id"] = torch.device("cpu")
        construct(*args, **kwargs)

    FullyShardedDataParallel.__init__ = construct_on_cpu  # type: ignore[method-assign]
    # `sync_module_states` refuses CPU tensors, though gloo broadcasts them well.
    _init_utils._check_module_states_for_sync_module_states = lambda module_states: None

    # Offloading takes `.cpu()` for a copy and frees the original. On CPU the two are one tensor.
    _flat_param.FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()  # type: ignore[assignment, return-value]
    unflatten = _optim_utils._unflatten_orig_param_states

    def unflatten_to_copies(*args: Any) -> None:
        unflatten(*args[:-1], False)  # type: ignore[call-arg]

    _optim_utils._unflatten_orig_param_states = unflatten_to_copies  # type: ignore[assignment]
