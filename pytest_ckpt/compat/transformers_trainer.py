"""How to ask Trainer for FSDP, across versions."""

import os
from typing import Any

import transformers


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
