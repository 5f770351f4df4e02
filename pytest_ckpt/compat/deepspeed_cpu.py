"""Make DeepSpeed run on CPU without compiling anything, alone and under Accelerate."""

import collections
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import other

from pytest_ckpt.compat.cpython import when_imported
from pytest_ckpt.core.errors import CannotRun

BUCKET = 1 << 20
"""Elements in a communication buffer. DeepSpeed's default takes 2 GB on each rank."""

Note = Callable[[str], object]


def adapt_deepspeed_to_cpu(note: Note) -> None:
    """For the rest of this process, and only once DeepSpeed is imported. `note` hears what changes values."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    when_imported("deepspeed", functools.partial(_adapt, note=note))
    _let_accelerate_use_it()


def import_deepspeed_only_when_used() -> None:
    """Accelerate imports it to unwrap any model, though none can be its engine before it is imported."""
    other.is_deepspeed_available = lambda: "deepspeed" in sys.modules


def _adapt(deepspeed: Any, note: Note) -> None:
    from deepspeed.accelerator import cpu_accelerator, get_accelerator, set_accelerator

    if get_accelerator().device_name() != "cpu":  # The server, which imported it, sees the GPUs.
        set_accelerator(cpu_accelerator.CPU_Accelerator())
    os.environ.setdefault("LOCAL_SIZE", os.environ["LOCAL_WORLD_SIZE"])  # Or it runs numactl to count CPUs.
    _compile_nothing(deepspeed)
    _use_torchs_adam(deepspeed, note)
    engine = deepspeed.DeepSpeedEngine
    _partition_every_matrix(engine)
    for name in ("zero_reduce_bucket_size", "zero_allgather_bucket_size"):
        setattr(engine, name, _capped(getattr(engine, name)))
    place = engine._set_distributed_vars
    engine._set_distributed_vars = lambda self, args: place(self, None)  # Lightning names a GPU there.
    check = engine._do_sanity_check

    def refuse_float16(self: Any) -> None:
        if self.fp16_enabled():
            raise CannotRun("DeepSpeed cannot run fp16 on a CPU; use bf16 or float32, or GPUs")
        check(self)

    engine._do_sanity_check = refuse_float16


def _capped(size: Callable[[Any], int]) -> Callable[[Any], int]:
    return lambda engine: min(size(engine), BUCKET)


def _partition_every_matrix(engine: Any) -> None:
    """ZeRO-3 leaves small parameters whole. In a tiny model that is all of them, which hides mistakes."""
    threshold = engine.zero_param_persistence_threshold

    def below_the_matrices(self: Any) -> int:
        shapes = (getattr(each, "ds_shape", each.shape) for each in self.module.parameters())
        return int(min([threshold(self), *(math.prod(shape) - 1 for shape in shapes if len(shape) > 1)]))

    engine.zero_param_persistence_threshold = below_the_matrices


def _compile_nothing(deepspeed: Any) -> None:
    from deepspeed.ops.op_builder.builder import OpBuilder

    def refuse(self: Any, verbose: bool = False) -> None:
        raise CannotRun(f"these settings need DeepSpeed's {self.name} kernel, which it would have to compile")

    # Without its shared-memory kernel, it communicates by gloo.
    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    OpBuilder.jit_load = refuse


def _use_torchs_adam(deepspeed: Any, note: Note) -> None:
    """DeepSpeed's own two are kernels. The config, Accelerate or the user's code may construct them."""

    def construct(cls: type, *args: Any, **options: Any) -> torch.optim.Optimizer:
        note(f"torch's Adam stood in for DeepSpeed's {cls.__name__}, which has to be compiled")
        parameters = args[0] if args else options.get("params", options.get("model_params"))
        is_decoupled = options.get("adam_w_mode", options.get("adamw_mode", True))
        settings = {"weight_decay": 0.0} | dict(zip(["lr"], args[1:], strict=False))
        settings |= {key: options[key] for key in ("lr", "betas", "eps", "weight_decay") if key in options}
        return (torch.optim.AdamW if is_decoupled else torch.optim.Adam)(parameters, **settings)  # type: ignore[arg-type]

    for kernel in (deepspeed.ops.adam.FusedAdam, deepspeed.ops.adam.DeepSpeedCPUAdam):
        kernel.__new__ = staticmethod(construct)
    deepspeed.DeepSpeedEngine.zero_force_ds_cpu_optimizer = lambda self: False


def _let_accelerate_use_it() -> None:
    """Told to use the CPU, Accelerate passes over a DeepSpeed plugin without a word."""
    construct = AcceleratorState.__init__

    @functools.wraps(construct)
    def construct_with_deepspeed(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("deepspeed_plugin") is not None:
            import deepspeed

            PartialState(cpu=True)
            deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
            PartialState._shared_state["distributed_type"] = DistributedType.DEEPSPEED
            os.environ.pop("ACCELERATE_USE_CPU", None)
            kwargs["cpu"] = False
        construct(self, *args, **kwargs)

    AcceleratorState.__init__ = construct_with_deepspeed
