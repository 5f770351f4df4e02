"""Trainers as the reports had them, at tiny size."""

import tempfile

import transformers
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

from pytest_ckpt.compat.transformers import fsdp_arguments

TEXTS = [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6]}] * 32


def trainer_for(
    model, *, fsdp=None, state="FULL_STATE_DICT", cls=transformers.Trainer, callbacks=(), **settings
):
    """At a learning rate of 0 unless told otherwise, so that training leaves the weights as they are."""
    layers = [name for name in getattr(model, "_no_split_modules", None) or () if name.endswith("Layer")]
    usual = {
        "output_dir": tempfile.mkdtemp(),
        "learning_rate": 0,
        "max_steps": 2,
        "save_strategy": "no",
        "report_to": [],
    }
    sharding = fsdp_arguments(fsdp, state, layers) if fsdp else {}
    arguments = transformers.TrainingArguments(**usual | sharding | settings, per_device_train_batch_size=2)
    return cls(model=model, args=arguments, train_dataset=TEXTS, callbacks=list(callbacks))


def full_state(model):
    """FSDP1's own gather, which works on every version of Accelerate."""
    config = FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.FULL_STATE_DICT, config):
        return model.state_dict()
