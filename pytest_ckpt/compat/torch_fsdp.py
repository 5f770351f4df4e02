"""What FSDP needs to run on CPU."""

import functools
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, _init_utils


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
