"""DeepSpeed's engine. ZeRO-2 cuts the optimizer's state across the ranks, and ZeRO-3 the parameters too."""

from typing import Any

import torch
from torch import nn

from pytest_ckpt.compat.deepspeed_cpu import BUCKET
from pytest_ckpt.core.declared import Context
from pytest_ckpt.topologies.topology import Topology

STAGES = {"ZeRO-2": 2, "ZeRO-3": 3}


def zero_config(model: nn.Module, ctx: Context) -> dict[str, Any]:
    """The engine's settings for this topology, in the model's own dtype."""
    dtype = next(model.parameters()).dtype
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16},
        "zero_optimization": {
            "stage": STAGES[str(ctx.sharding)],
            "reduce_bucket_size": BUCKET,
            "allgather_bucket_size": BUCKET,
            # By default a tiny model's parameters would all stay whole, which hides what a large one does.
            "stage3_param_persistence_threshold": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }


def idle_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """ZeRO keeps the weights of a checkpoint with the optimizer's state, so it always needs one."""
    return torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])


def start_engine(model: nn.Module, ctx: Context) -> nn.Module:
    import deepspeed

    engine: nn.Module = deepspeed.initialize(
        model=model,
        optimizer=ctx.optimizer or idle_optimizer(model),
        lr_scheduler=ctx.scheduler,
        config=zero_config(model, ctx),
    )[0]
    return engine


def _refuses(model: nn.Module) -> str | None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return "ZeRO has nothing to shard in a model with nothing to train"
    dtypes = {parameter.dtype for parameter in model.parameters()}
    if len(dtypes) > 1 or not dtypes < {torch.float32, torch.bfloat16, torch.float16}:
        found = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
        return f"DeepSpeed holds all parameters in one of float32, bfloat16 and float16, not in {found}"
    return None


ZERO2, ZERO3 = (
    Topology(
        f"zero{stage}",
        start_engine,
        sharding=name,
        dimensions=("shard",),
        refuses=_refuses,
        extra="deepspeed",
    )
    for name, stage in STAGES.items()
)
