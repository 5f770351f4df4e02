"""Run code that was written for GPUs on the CPU. Each adjustment says so when it is first used."""

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from pytest_ckpt.compat.cpython import when_imported
from pytest_ckpt.compat.offloading import CopyingOffload
from pytest_ckpt.scripts.tiny import Note, around_from_pretrained
from pytest_ckpt.workers.pickling import is_library_file

_CPU = torch.device("cpu")
_HALF = (torch.bfloat16, torch.float16)
_KERNELS = torch.library.Library("aten", "IMPL")
_Generator = torch.Generator
_ADAPTED = '"cuda" meant the CPU'


class _Nothing(nullcontext[Any]):
    """A stream or an event, on a device that does each thing at once."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Callable[..., float]:
        return lambda *_, **__: 1.0


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


_PROPERTIES = SimpleNamespace(name="CPU", major=8, minor=0, total_memory=1 << 36, multi_processor_count=1)
# The CPU's generator does the work of the GPU's, so a script that saves only the latter is right.
_CUDA: dict[str, Callable[..., Any]] = {
    "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state": lambda new_state, *_, **__: torch.set_rng_state(new_state),
    "set_rng_state_all": lambda new_states: torch.set_rng_state(new_states[0]),
    "current_device": _constant(0),
    "is_bf16_supported": _constant(True),
    "get_device_name": _constant("CPU"),
    "get_device_capability": _constant((8, 0)),
    "get_device_properties": _constant(_PROPERTIES),
    "mem_get_info": _constant((_PROPERTIES.total_memory,) * 2),
    **dict.fromkeys(
        ("set_device", "synchronize", "reset_peak_memory_stats", "reset_max_memory_allocated"),
        _constant(None),
    ),
    **dict.fromkeys(("device", "stream", "current_stream", "Stream", "Event"), _Nothing),
}


def is_cuda(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).partition(":")[0] == "cuda"


def adapt_cuda_to_cpu(world_size: int, note: Note) -> None:
    """For the rest of this process."""

    def on_cpu(device: Any) -> Any:
        if not (is_cuda(device) or type(device) is int):
            return device
        note(_ADAPTED)
        return _CPU if isinstance(device, torch.device) else "cpu"

    _OnCpu(on_cpu).__enter__()
    for name, function in _CUDA.items():
        _for_the_script(name, function, note)
    _for_the_script("device_count", _constant(world_size), note)
    _satisfy_demands_for_a_gpu(note)
    _map_argument(torch, "load", 1, "map_location", on_cpu)
    _map_argument(safetensors.torch, "load_file", 1, "device", on_cpu)
    _map_argument(torch.autocast, "__init__", 1, "device_type", on_cpu)
    _map_argument(torch.amp.GradScaler, "__init__", 1, "device", on_cpu)
    _map_argument(DeviceMesh, "__init__", 1, "device_type", on_cpu)
    _map_argument(DistributedDataParallel, "__init__", 2, "device_ids", _constant(None))
    _map_argument(DistributedDataParallel, "__init__", 3, "output_device", _constant(None))
    _map_argument(dist, "barrier", 2, "device_ids", _constant(None))
    for owner in (dist, dist.device_mesh):
        _map_argument(owner, "init_device_mesh", 0, "device_type", on_cpu)
    torch.cuda.amp.GradScaler = functools.partial(torch.amp.GradScaler, "cuda")  # type: ignore[misc, assignment]
    torch.nn.SyncBatchNorm.forward = torch.nn.modules.batchnorm._BatchNorm.forward  # type: ignore[method-assign]
    _adapt_generators(on_cpu)
    if hasattr(torch.library, "get_kernel"):  # Since torch 2.9.
        _multiply_in_float32()
    around_from_pretrained(PreTrainedModel, functools.partial(_load_on_cpu, note))
    when_imported("transformers.training_args", functools.partial(_adapt_training_arguments, note))


class _OnCpu(CopyingOffload):
    """Only the script's own `.cpu()` copies, since a library may count on getting the very tensor."""

    def __init__(self, on_cpu: Callable[[Any], Any]) -> None:
        super().__init__()
        self._on_cpu = on_cpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        offloads = name == "cpu" or (name == "to" and isinstance(args[-1], str) and args[-1] == "cpu")
        if offloads and not is_library_file(sys._getframe(1).f_code.co_filename):
            return super().__torch_function__(func, types, args, kwargs)
        if kwargs and "device" in kwargs:
            kwargs["device"] = self._on_cpu(kwargs["device"])
        if kwargs and "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        if name == "to" and len(args) > 1:
            args = (args[0], self._on_cpu(args[1]), *args[2:])
        elif name == "_parse_to" and args:
            args = (self._on_cpu(args[0]), *args[1:])
        elif func is torch.device and args and not is_library_file(sys._getframe(1).f_code.co_filename):
            args = ("cpu",) if self._on_cpu(args[0]) is not args[0] else args
        elif name == "cuda":
            self._on_cpu("cuda")
            return args[0]
        return func(*args, **kwargs or {})


def _for_the_script(name: str, stand_in: Callable[..., Any], note: Note) -> None:
    """Libraries still learn that there is no GPU, since they take other paths without one."""
    real = getattr(torch.cuda, name)

    def is_adapted() -> bool:
        if is_library_file(sys._getframe(2).f_code.co_filename):
            return False
        note(_ADAPTED)
        return True

    def either(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if is_adapted() else real)(*args, **kwargs)

    class Either(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return stand_in() if is_adapted() else super().__call__(*args, **kwargs)

    # A class has to remain one, for annotations and subclasses.
    setattr(
        torch.cuda,
        name,
        Either(name, (real,), {}) if isinstance(real, type) else functools.wraps(real)(either),
    )


def _satisfy_demands_for_a_gpu(note: Note) -> None:
    """A script that can do without a GPU is told that there is none. One that would stop is not."""

    @functools.wraps(torch.cuda.is_available)
    def is_available() -> bool:
        caller = sys._getframe(1)
        file = caller.f_code.co_filename
        if is_library_file(file) or caller.f_lineno not in _demanding_lines(file):
            return False
        note(_ADAPTED)
        return True

    torch.cuda.is_available = is_available


@functools.cache
def _demanding_lines(file: str) -> set[int]:
    """The lines of each `assert`, and of each condition under which the script raises or exits."""

    def stops(block: list[ast.stmt]) -> bool:
        ends = (ast.unparse(each).partition("(")[0] for each in block)
        return any(end.startswith("raise") or end in ("exit", "sys.exit", "parser.error") for end in ends)

    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    tests = [
        node.test
        for node in nodes
        if isinstance(node, ast.Assert)
        or (isinstance(node, ast.If) and (stops(node.body) or stops(node.orelse)))
    ]
    return {line for test in tests for line in range(test.lineno, (test.end_lineno or 0) + 1)}


def _map_argument(owner: Any, function: str, position: int, name: str, change: Callable[[Any], Any]) -> None:
    original = getattr(owner, function)

    @functools.wraps(original)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if name in kwargs:
            kwargs[name] = change(kwargs[name])
        elif len(args) > position:
            args = (*args[:position], change(args[position]), *args[position + 1 :])
        return original(*args, **kwargs)

    setattr(owner, function, mapped)


def _adapt_generators(on_cpu: Callable[[Any], Any]) -> None:
    class Making(type(_Generator)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return _Generator(on_cpu(device))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, _Generator)

    torch.Generator = Making("Generator", (), {})  # type: ignore[misc]


def _multiply_in_float32() -> None:
    """As a GPU does with half-precision matrices. Most CPUs take a hundred times as long otherwise."""

    def widened(name: str, kernel: Any, keys: Any, *args: Any, **options: Any) -> Any:
        if args[0].dtype not in _HALF or any(each.dtype != args[0].dtype for each in args):
            return kernel.call_boxed(keys, *args, **options)
        out = options.pop("out", None)
        product = getattr(torch, name)(*(each.float() for each in args), **options)
        return product.to(args[0].dtype) if out is None else out.resize_(product.shape).copy_(product)

    with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
        for name in ("mm", "bmm", "addmm", "baddbmm"):
            for overload in (name, f"{name}.out"):
                kernel = torch.library.get_kernel(f"aten::{overload}", "CPU")
                _KERNELS.impl(overload, functools.partial(widened, name, kernel), "CPU", with_keyset=True)


def _load_on_cpu(
    note: Note, load: Callable[..., Any], cls: Any, source: Any, /, *args: Any, **options: Any
) -> Any:
    if "flash" in str(options.get("attn_implementation")) or options.pop("use_flash_attention_2", False):
        options["attn_implementation"] = "sdpa"
        note("flash attention was replaced by sdpa")
    if "flash" in str(getattr(options.get("config"), "_attn_implementation", "")):
        options["config"]._attn_implementation = "sdpa"
        note("flash attention was replaced by sdpa")
    if type(options.get("quantization_config")).__name__ == "BitsAndBytesConfig":
        del options["quantization_config"]
        note("the model was not quantized by bitsandbytes")
    options.pop("device_map", None)
    return load(cls, source, *args, **options)


def _adapt_training_arguments(note: Note, module: Any) -> None:
    validate = module.TrainingArguments.__post_init__

    def validate_on_cpu(self: Any) -> None:
        optimizer = str(getattr(self.optim, "value", self.optim))
        if any(part in optimizer for part in ("paged", "bnb", "8bit", "apex")):
            note(f"the optimizer {optimizer} needs a GPU, and was replaced by adamw_torch")
            self.optim = "adamw_torch"
        if getattr(self, "use_liger_kernel", False):
            note("Liger's kernels need a GPU, and were not used")
            self.use_liger_kernel = False
        self.tf32 = self.ddp_backend = None
        validate(self)

    module.TrainingArguments.__post_init__ = validate_on_cpu
