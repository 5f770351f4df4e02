"""Make Accelerate and Trainer shard on CPU, where they otherwise fall back to DDP without a word."""

import dataclasses
import functools
import os
from typing import Any

from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import parse_flag_from_env

from pytest_ckpt.compat.cpython import when_imported

HAS_FSDP2 = any(field.name == "fsdp_version" for field in dataclasses.fields(FullyShardedDataParallelPlugin))


def adapt_accelerate_to_cpu() -> None:
    """For the rest of this process. No adjustment changes a value or a file."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Otherwise "cpu:0", which FSDP1 takes for another device.
    _join_the_group()
    _upgrade_to_fsdp()
    _accept_sync_module_states()


def adapt_trainer_to_cpu() -> None:
    """For the rest of this process. Importing Trainer takes seconds, so that waits until it is used."""
    when_imported("transformers.training_args", _accept_bf16)


def _join_the_group() -> None:
    """Without `cpu=True`, Accelerate overlooks a gloo group, and every rank believes that it is rank 0."""
    construct = PartialState.__init__

    @functools.wraps(construct)
    def construct_on_cpu(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        construct(self, True, **{**kwargs, "backend": None})

    PartialState.__init__ = construct_on_cpu


def _upgrade_to_fsdp() -> None:
    """What `AcceleratorState` does for every kind of device but the CPU."""
    construct = AcceleratorState.__init__

    @functools.wraps(construct)
    def construct_sharded(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        plugin = kwargs.get("fsdp_plugin")
        if plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            self.fsdp_plugin = plugin
            if self._mixed_precision != "no":
                plugin.set_mixed_precision(self._mixed_precision)

    AcceleratorState.__init__ = construct_sharded


def _accept_sync_module_states() -> None:
    """The plugin refuses these two settings on CPU. They are set after its check instead of before."""
    validate = FullyShardedDataParallelPlugin.__post_init__

    def validate_on_cpu(self: Any) -> None:
        if int(getattr(self, "fsdp_version", 1) or os.environ.get("FSDP_VERSION", 1)) == 2:
            validate(self)
            return
        sync, efficient = (
            parse_flag_from_env(f"FSDP_{name.upper()}")
            if getattr(self, name) is None
            else getattr(self, name)
            for name in ("sync_module_states", "cpu_ram_efficient_loading")
        )
        self.sync_module_states = self.cpu_ram_efficient_loading = False
        validate(self)
        self.sync_module_states, self.cpu_ram_efficient_loading = bool(sync or efficient), bool(efficient)
        if efficient:
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "True"
        if self.sync_module_states:
            self.param_init_fn = lambda module: module.to_empty(device="cpu", recurse=False)

    FullyShardedDataParallelPlugin.__post_init__ = validate_on_cpu


def _accept_bf16(module: Any) -> None:
    """`TrainingArguments` refuses `bf16=True` unless it is told to use the CPU, and `tf32=True` even then."""
    validate = module.TrainingArguments.__post_init__

    def validate_on_cpu(self: Any) -> None:
        self.use_cpu, tf32, self.tf32 = True, self.tf32, None
        validate(self)
        self.tf32 = tf32

    module.TrainingArguments.__post_init__ = validate_on_cpu
