"""Make Accelerate and Trainer shard on CPU, where they otherwise fall back to DDP without a word."""

import dataclasses
import os
from typing import Any

from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import PartialState
from accelerate.utils import parse_flag_from_env

from pytest_ckpt.compat.patches import patch

HAS_FSDP2 = any(field.name == "fsdp_version" for field in dataclasses.fields(FullyShardedDataParallelPlugin))

_GROUP = patch(
    "accelerate.state:PartialState.__init__",
    "Without `cpu=True`, Accelerate overlooks a gloo group, and every rank believes that it is rank 0.",
)
_FSDP = patch("accelerate.state:AcceleratorState.__init__", "It shards on every kind of device but the CPU.")
_SYNC = patch(
    "accelerate:FullyShardedDataParallelPlugin.__post_init__",
    "It refuses `sync_module_states` and `cpu_ram_efficient_loading` on CPU.",
)
_PRECISION = patch(
    "transformers.training_args:TrainingArguments.__post_init__",
    "It refuses `bf16=True` unless it is told to use the CPU, and `tf32=True` even then.",
)


def adapt_accelerate_to_cpu() -> None:
    """For the rest of this process. No adjustment changes a value or a file."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Otherwise "cpu:0", which FSDP1 takes for another device.
    _GROUP.around(_join_the_group)
    _FSDP.around(_upgrade_to_fsdp)
    _SYNC.around(_accept_sync_module_states)


def adapt_trainer_to_cpu() -> None:
    """For the rest of this process. Importing Trainer takes seconds, so that waits until it is used."""
    _PRECISION.around(_accept_bf16)


def _join_the_group(construct: Any, state: Any, cpu: bool = False, **kwargs: Any) -> None:
    construct(state, True, **kwargs | {"backend": None})


def _upgrade_to_fsdp(construct: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    construct(state, *args, **kwargs)
    plugin = kwargs.get("fsdp_plugin")
    if plugin is not None and state.distributed_type == DistributedType.MULTI_CPU:
        state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        state.fsdp_plugin = plugin
        if state._mixed_precision != "no":
            plugin.set_mixed_precision(state._mixed_precision)


def _accept_sync_module_states(validate: Any, plugin: Any) -> None:
    """The two settings are made after the plugin's check instead of before."""
    if int(getattr(plugin, "fsdp_version", 1) or os.environ.get("FSDP_VERSION", 1)) == 2:
        validate(plugin)
        return
    sync, efficient = (
        parse_flag_from_env(f"FSDP_{name.upper()}")
        if getattr(plugin, name) is None
        else getattr(plugin, name)
        for name in ("sync_module_states", "cpu_ram_efficient_loading")
    )
    plugin.sync_module_states = plugin.cpu_ram_efficient_loading = False
    validate(plugin)
    plugin.sync_module_states, plugin.cpu_ram_efficient_loading = bool(sync or efficient), bool(efficient)
    if efficient:
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "True"
    if plugin.sync_module_states:
        plugin.param_init_fn = lambda module: module.to_empty(device="cpu", recurse=False)


def _accept_bf16(validate: Any, arguments: Any) -> None:
    arguments.use_cpu, tf32, arguments.tf32 = True, arguments.tf32, None
    validate(arguments)
    arguments.tf32 = tf32
