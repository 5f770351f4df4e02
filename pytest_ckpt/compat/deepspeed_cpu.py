"""Make DeepSpeed run without compiling anything: on a CPU or on a pretend GPU."""

import collections
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.state import PartialState

from pytest_ckpt.compat.patches import patch, when_imported
from pytest_ckpt.core.errors import CannotRun

BUCKET = 1 << 20
"""Elements in a communication buffer. DeepSpeed's default takes 2 GB on each rank."""

Note = Callable[[str], object]

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_BUCKETS = [
    patch(f"{_ENGINE}.zero_{kind}_bucket_size", "The default takes 2 GB on each rank.")
    for kind in ("reduce", "allgather")
]
_THRESHOLD = patch(
    f"{_ENGINE}.zero_param_persistence_threshold",
    "ZeRO-3 leaves small parameters whole. In a tiny model that is all of them, which hides mistakes.",
)
_DEVICE = patch(f"{_ENGINE}._set_distributed_vars", "Lightning names a GPU there.")
_FLOAT16 = patch(f"{_ENGINE}._do_sanity_check", "Its error for fp16 on a CPU would be blamed on the user.")
_FORCED_ADAM = patch(f"{_ENGINE}.zero_force_ds_cpu_optimizer", "It would refuse torch's Adam for offloading.")
_ADAMS = [
    patch(f"deepspeed.ops.adam:{name}.__new__", "It is a kernel that has to be compiled.")
    for name in ("FusedAdam", "DeepSpeedCPUAdam")
]
_COMPILER = patch("deepspeed.ops.op_builder.builder:OpBuilder.jit_load", "Compiling takes minutes.")
_KERNELS = patch("deepspeed:ops.__compatible_ops__", "Without its shared-memory kernel it uses gloo.")
_PROBE = patch(
    "deepspeed.ops:_probe_compatible_ops",
    "A look at the table of kernels would run the compiler for a second in every rank.",
    ">=0.20.4",
)
_PLUGIN = patch(
    "accelerate.state:AcceleratorState.__init__",
    "Told to use the CPU, Accelerate passes over a DeepSpeed plugin without a word.",
)
_UNWRAP = patch(
    "accelerate.utils.other:is_deepspeed_available",
    "Accelerate imports it to unwrap any model, though none can be its engine before it is imported.",
)


def adapt_deepspeed_to_cpu(note: Note) -> None:
    """For the rest of this process, and only once DeepSpeed is imported. `note` hears what changes values."""
    _compile_nothing("cpu", note)
    _DEVICE.around(lambda place, engine, args: place(engine, None))
    _FLOAT16.around(_refuse_float16)
    _PLUGIN.around(_construct_with_deepspeed)


def adapt_deepspeed_to_pretend_gpu(note: Note) -> None:
    _compile_nothing("cuda", note)
    _BUCKETS[0].around(_below_the_gradients)


def import_deepspeed_only_when_used() -> None:
    _UNWRAP.around(lambda _: "deepspeed" in sys.modules)


def _compile_nothing(device: str, note: Note) -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"  # For any other, importing it looks for a compiler.
    when_imported("deepspeed", lambda _: _choose_accelerator(device))
    _PROBE.around(lambda _: {})
    _KERNELS.replace(lambda _: collections.defaultdict(bool))
    _COMPILER.around(_refuse_to_compile)
    _THRESHOLD.around(_below_the_matrices)
    _FORCED_ADAM.around(lambda *_: False)
    for row in _BUCKETS:
        row.around(lambda size, engine: min(size(engine), BUCKET))
    for row in _ADAMS:
        row.replace(lambda _: staticmethod(functools.partial(_torchs_adam, note)))


def _choose_accelerator(device: str) -> None:
    """The server, which may have imported DeepSpeed, chose by the machine's real GPUs."""
    from deepspeed.accelerator import cpu_accelerator, cuda_accelerator, get_accelerator, set_accelerator

    if get_accelerator().device_name() != device:
        kinds = {"cpu": cpu_accelerator.CPU_Accelerator, "cuda": cuda_accelerator.CUDA_Accelerator}
        set_accelerator(kinds[device]())
    # Or it runs numactl to count CPUs.
    os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _refuse_float16(check: Any, engine: Any) -> None:
    if engine.fp16_enabled():
        raise CannotRun("DeepSpeed cannot run fp16 on a CPU; use bf16 or float32, or GPUs")
    check(engine)


def _refuse_to_compile(_: Any, builder: Any, verbose: bool = False) -> None:
    raise CannotRun(f"these settings need DeepSpeed's {builder.name} kernel, which it would have to compile")


def _below_the_matrices(threshold: Any, engine: Any) -> int:
    shapes = (getattr(parameter, "ds_shape", parameter.shape) for parameter in engine.module.parameters())
    return int(min([threshold(engine), *(math.prod(shape) - 1 for shape in shapes if len(shape) > 1)]))


def _below_the_gradients(size: Any, engine: Any) -> int:
    """ZeRO-3 raises if a gradient comes a second time while it is in the bucket, as a bi-encoder's does."""
    trained = (each for each in engine.module.parameters() if each.requires_grad)
    total = sum(getattr(each, "ds_numel", each.numel()) for each in trained)
    return int(
        min(size(engine), max(total // 4, 1)) if engine.zero_optimization_stage() == 3 else size(engine)
    )


def _torchs_adam(note: Note, cls: type, /, *args: Any, **options: Any) -> torch.optim.Optimizer:
    """The config, Accelerate or the user's code may construct DeepSpeed's own."""
    note(f"torch's Adam stood in for DeepSpeed's {cls.__name__}, which has to be compiled")
    parameters = args[0] if args else options.get("params", options.get("model_params"))
    is_decoupled = options.get("adam_w_mode", options.get("adamw_mode", True))
    settings = {"weight_decay": 0.0} | dict(zip(["lr"], args[1:], strict=False))
    settings |= {key: options[key] for key in ("lr", "betas", "eps", "weight_decay") if key in options}
    return (torch.optim.AdamW if is_decoupled else torch.optim.Adam)(parameters, **settings)  # type: ignore[arg-type]


def _construct_with_deepspeed(construct: Any, /, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("deepspeed_plugin") is not None:
        import deepspeed

        PartialState(cpu=True)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        PartialState._shared_state["distributed_type"] = DistributedType.DEEPSPEED
        os.environ.pop("ACCELERATE_USE_CPU", None)
        kwargs["cpu"] = False
    construct(*args, **kwargs)
