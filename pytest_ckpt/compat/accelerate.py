"""Make Accelerate and Trainer shard on CPU, and know how Accelerate divides a model for FSDP."""

import dataclasses
import os
from contextlib import suppress
from typing import Any

import accelerate
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import PartialState
from accelerate.utils import parse_flag_from_env
from packaging.specifiers import SpecifierSet
from torch import nn

from pytest_ckpt.compat.patches import patch

HAS_FSDP2 = any(field.name == "fsdp_version" for field in dataclasses.fields(FullyShardedDataParallelPlugin))
FORGETS_THE_EPOCH = SpecifierSet(">=1.7,<1.15").contains(accelerate.__version__, prereleases=True)
"""Whether the loader that `skip_first_batches` returns has the first epoch's order."""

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


def embeddings(model: nn.Module) -> list[nn.Module]:
    """The input and output embeddings, which Accelerate shards apart from the rest."""
    found = []
    for name in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            found.append(getattr(model, name)())
    return [each for each in found if isinstance(each, nn.Module)]


def lacking_embeddings(model: nn.Module) -> list[str]:
    """Every parameter of a model that raises when it is asked for its input embeddings."""
    try:
        getattr(model, "get_input_embeddings", lambda: None)()
    except NotImplementedError:
        return [name for name, _ in model.named_parameters()]
    return []


def ties_across_groups(model: nn.Module) -> set[str]:
    """All names of the parameters that those embeddings share with any other module."""
    apart = {module for embedding in embeddings(model) for module in embedding.modules()}
    inside, outside = (
        {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
        for modules in (apart, set(model.modules()) - apart)
    )
    return {
        name for name, each in model.named_parameters(remove_duplicate=False) if id(each) in inside & outside
    }


def second_names(model: nn.Module) -> set[str]:
    """The tensors under the further names of a module that the model holds more than once."""
    every = dict(model.named_modules(remove_duplicate=False))
    further = set(every) - set(dict(model.named_modules()))
    return {f"{prefix}.{name}" for prefix in further for name in every[prefix].state_dict()}


def ties_by_pattern(model: nn.Module) -> list[str]:
    """The entries of `_tied_weights_keys` that are not whole names, as transformers 4 allows."""
    names = dict(model.named_parameters(remove_duplicate=False))
    return [key for key in getattr(model, "_tied_weights_keys", None) or () if key not in names]
