"""What FSDP needs to run on CPU."""

import torch

from pytest_ckpt.compat.patches import patch

_ACCELERATOR = patch(
    "torch._C:_get_accelerator",
    "A CUDA build of torch answers cuda even with no GPU, and `fully_shard` builds its mesh there.",
)
_DEVICE = patch("torch.distributed.fsdp:FullyShardedDataParallel.__init__", "It looks for an accelerator.")
_SYNC = patch(
    "torch.distributed.fsdp._init_utils:_check_module_states_for_sync_module_states",
    "`sync_module_states` refuses CPU tensors, though gloo broadcasts them well.",
)


def adapt_torch_to_cpu() -> None:
    """Let FSDP code that was written for GPUs run on CPU. No adjustment changes a value."""
    cpu = torch.device("cpu")
    _ACCELERATOR.around(lambda *_: cpu)
    _DEVICE.around(lambda construct, *args, **kwargs: construct(*args, **kwargs | {"device_id": cpu}))
    _SYNC.around(lambda *_: None)
