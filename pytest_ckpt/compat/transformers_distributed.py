"""How to ask transformers for Trainer's FSDP and for a model's tensor-parallel plan, across versions."""

import os
from typing import Any

import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from pytest_ckpt.core.errors import CannotRun


def fsdp_arguments(version: int, state_dict_type: str, layers: list[str]) -> dict[str, Any]:
    """Keyword arguments for `TrainingArguments`. `layers` are the classes to wrap one by one."""
    config: dict[str, Any] = {"transformer_layer_cls_to_wrap": layers} if layers else {}
    if transformers.__version__.startswith("4."):
        os.environ.update(FSDP_VERSION=str(version), FSDP_STATE_DICT_TYPE=state_dict_type)
        return {"fsdp": "full_shard auto_wrap" if layers else "full_shard", "fsdp_config": config}
    config |= {"version": version, "state_dict_type": state_dict_type}
    return {"fsdp": True, "fsdp_config": config if layers else config | {"auto_wrap_policy": "NO_WRAP"}}


def allow_own_checkpoints() -> None:
    """transformers 4.44 loads its random state with a `torch.load` that a newer torch refuses."""
    if transformers.__version__.startswith("4.4"):
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"


def apply_own_plan(model: Any, mesh: DeviceMesh) -> None:
    """What `from_pretrained(distributed_config=...)` does, on the dimension `tp` of our mesh."""
    if not hasattr(model, "maybe_distribute_model"):
        raise CannotRun(
            f"transformers {transformers.__version__} applies its tensor-parallel plans only while it loads; "
            "upgrade it, or shard in the route's wrap with ctx.mesh"
        )
    from transformers.distributed import DistributedConfig
    from transformers.distributed.utils import TransformersDeviceMesh

    class Meshes(TransformersDeviceMesh):
        def get_mesh(self, dims: str | tuple[str, ...]) -> DeviceMesh:
            return mesh["tp"] if dims == "tp" else mesh

    size, config = mesh["tp"].size(), model.config.get_text_config()
    if (heads := getattr(config, "num_attention_heads", size)) % size:
        raise CannotRun(f"the model's {heads} attention heads do not divide among {size} ranks")
    ties = _untie(model)  # transformers cuts a model before it ties it.
    try:
        model.maybe_distribute_model(model, DistributedConfig(tp_size=size), Meshes(mesh, mesh))
    except ValueError as error:
        raise CannotRun(f"transformers refuses the model's tensor-parallel plan: {error}") from None
    for name, first in ties.items():
        cuts = [getattr(model.get_parameter(each), "placements", None) for each in (name, first)]
        if cuts[0] != cuts[1]:
            raise CannotRun(
                f"the tensor-parallel plan cuts {name} and {first} differently, but they are tied"
            )
        _assign(model, name, model.get_parameter(first))


def _untie(model: nn.Module) -> dict[str, str]:
    """Give each further name of a parameter an object of its own, and return the first name of each."""
    firsts = {parameter: name for name, parameter in model.named_parameters()}
    named = list(model.named_parameters(remove_duplicate=False))
    for name, parameter in named:
        if name != firsts[parameter]:
            _assign(model, name, nn.Parameter(parameter.data, parameter.requires_grad))
    return {name: firsts[parameter] for name, parameter in named if name != firsts[parameter]}


def _assign(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, parameter)
