"""What `torch.cuda` and `torch.accelerator` answer."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Self

import torch

from pytest_ckpt.compat.patches import Patch, patch
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.scripts.gpu.memory import ledger
from pytest_ckpt.scripts.gpu.places import process, resolve, thread, wait_for_gpu
from pytest_ckpt.scripts.own_work import is_own_work

_MEMORY = 80 << 30
_PROPERTIES = SimpleNamespace(
    name="pretend GPU",
    gcnArchName="pretend GPU",
    uuid="0",
    **dict.fromkeys(("pci_domain_id", "pci_bus_id", "pci_device_id"), 0),
    major=8,
    minor=0,
    total_memory=_MEMORY,
    is_integrated=0,
    is_multi_gpu_board=0,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=1 << 16,
    warp_size=32,
    L2_cache_size=40 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=163 << 10,
    shared_memory_per_multiprocessor=164 << 10,
    clock_rate=1_410_000,
    memory_clock_rate=1_593_000,
    memory_bus_width=5120,
)
_streams: dict[int, "Stream"] = {}


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._at = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._at = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        """One stream waits for another, and the host for none."""

    def synchronize(self) -> None:
        wait_for_gpu()

    def query(self) -> bool:
        wait_for_gpu()
        return True

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._at - self._at)


class Stream(torch.Stream):
    """Every operation is done when it returns, so there is nothing to put in order."""

    cuda_stream = priority = 0
    synchronize, query = Event.synchronize, Event.query
    wait_event = wait_stream = Event.wait  # type: ignore[assignment]

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return super().__new__(cls, device="cpu")

    def __init__(self, device: Any = None, *_: Any, **__: Any) -> None:
        self._gpu = _index(device)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda", self._gpu)

    def record_event(self, event: Any = None) -> Any:
        return event or Event()

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _index(device: Any = None) -> int:
    place = thread.gpu if device is None else resolve(getattr(device, "idx", device))[1]
    return thread.gpu if place is None else place


def _initialize() -> None:
    process.is_initialized |= not is_own_work()


def _exchange_device(gpu: int) -> int:
    """Make the GPU this thread's current one, and return the one that was."""
    if gpu < 0:
        return -1
    before, thread.gpu = thread.gpu, gpu
    return before


def _set_device(device: Any) -> None:
    _initialize()
    _exchange_device(torch.cuda._get_device_index(device))


def _stream(device: Any = None) -> Stream:
    return _streams.setdefault(gpu := _index(device), Stream(gpu))


def _reset_peak(device: Any = None) -> None:
    ledger.most[_index(device)] = ledger.sizes[_index(device)]


def _memory_stats(device: Any = None) -> dict[str, Any]:
    size = {"current": ledger.sizes[_index(device)], "peak": ledger.most[_index(device)]}
    kinds = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
    counts = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
    sizes = dict.fromkeys(kinds, size) | dict.fromkeys(counts, dict.fromkeys(size, 0))
    return {kind: {"all": each} for kind, each in sizes.items()} | {"num_alloc_retries": 0, "num_ooms": 0}


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


class _TensorType(type):
    """A class such as `torch.cuda.FloatTensor`."""

    def __call__(cls, *args: Any, size: Any = (), device: Any = None) -> Any:
        return getattr(torch, cls.__name__)(*args, *size).cuda(device)

    @property
    def dtype(cls) -> Any:
        return getattr(torch, cls.__name__).dtype

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, getattr(torch, cls.__name__)) and bool(value.is_cuda)


def _refuse_graphs(*_: Any, **__: Any) -> None:
    raise CannotRun("the pretend GPU cannot capture CUDA graphs; turn them off for the test")


def _set_default_type(set_type: Callable[[Any], None], kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    set_type(name.replace(".cuda", ""))
    torch.set_default_device("cuda" if ".cuda" in name else None)


_NOTHING = _constant(None)
_RUNTIME = SimpleNamespace(
    cudaError=SimpleNamespace(success=0),
    **dict.fromkeys(
        ("cudaHostRegister", "cudaHostUnregister", "cudaProfilerStart", "cudaProfilerStop"), _constant(0)
    ),
)
_IN_BOTH: dict[str, Any] = {
    "current_stream": _stream,
    "set_stream": _NOTHING,
    "synchronize": lambda device=None: wait_for_gpu(),
}
_OF_MEMORY: dict[str, Any] = {
    "empty_cache": _NOTHING,
    "memory_stats_as_nested_dict": _memory_stats,
    "reset_peak_memory_stats": _reset_peak,
    "reset_accumulated_memory_stats": _NOTHING,
    "set_per_process_memory_fraction": _NOTHING,
    "get_allocator_backend": _constant("native"),
    "memory_summary": _constant(""),
    "memory_snapshot": lambda *_, **__: [],
    "mem_get_info": lambda device=None: (_MEMORY - ledger.sizes[_index(device)], _MEMORY),
}
_OF_RANDOM: dict[str, Any] = {
    "current_device": lambda: thread.gpu,
    "is_initialized": lambda: process.is_initialized,
    "_lazy_init": _initialize,
    "_lazy_call": lambda call, **_: call(),
}
_STAND_INS: dict[str, dict[str, Any]] = {
    "torch.cuda": {
        **_IN_BOTH,
        **_OF_MEMORY,
        **_OF_RANDOM,
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), _exchange_device),
        **dict.fromkeys(("_is_in_bad_fork", "is_current_stream_capturing"), _constant(False)),
        **dict.fromkeys(("utilization", "temperature", "power_draw", "clock_rate"), _constant(0)),
        **dict.fromkeys(("memory_usage", "device_memory_used", "get_sync_debug_mode"), _constant(0)),
        **dict.fromkeys(("ipc_collect", "set_sync_debug_mode"), _NOTHING),
        **{
            f"{kind}Tensor": _TensorType(f"{kind}Tensor", (), {"__module__": "torch.cuda"})
            for kind in (
                "Double",
                "Float",
                "Half",
                "BFloat16",
                "Long",
                "Int",
                "Short",
                "Char",
                "Byte",
                "Bool",
            )
        },
        "_initialized": True,
        "is_available": _constant(True),
        "set_device": _set_device,
        "get_device_properties": _constant(_PROPERTIES),
        "default_stream": _stream,
        "get_arch_list": _constant(["sm_80"]),
        "can_device_access_peer": _constant(True),
        "graph_pool_handle": _refuse_graphs,
        "cudart": _constant(_RUNTIME),
        "Stream": Stream,
        "Event": Event,
    },
    "torch.cuda.streams": {"Stream": Stream, "Event": Event},
    "torch.cuda.profiler": {"cudart": _constant(_RUNTIME), "check_error": _NOTHING},
    "torch.cuda.graphs": {"CUDAGraph.__new__": _refuse_graphs},
    "torch.cuda.memory": _OF_MEMORY | dict.fromkeys(("_record_memory_history", "_dump_snapshot"), _NOTHING),
    "torch.cuda.random": _OF_RANDOM,
    "torch.cuda.nccl": {"version": _constant((2, 27, 0))},
    "torch.backends.cudnn": {
        "is_available": _constant(True),
        "version": _constant(91000),
        "is_acceptable": _constant(False),
    },
    "torch.backends.cuda": dict.fromkeys(("preferred_linalg_library", "preferred_blas_library"), _NOTHING),
    "torch.cuda.nvtx": dict.fromkeys(
        ("range_push", "range_pop", "range_start", "range_end", "mark"), _NOTHING
    ),
    "torch.autograd.profiler": dict.fromkeys(("emit_nvtx.__enter__", "emit_nvtx.__exit__"), _NOTHING),
    "torch.accelerator": {
        **_IN_BOTH,
        "current_accelerator": _constant(torch.device("cuda")),
        "current_device_index": lambda: thread.gpu,
        "set_device_index": _set_device,
        "device_index": torch.cuda.device,
    },
    "torch._C": {"_get_accelerator": _constant(torch.device("cuda"))},
    "torch.version": {"cuda": torch.version.cuda or "12.8"},
    "torch": {"Stream": Stream, "Event": Event},
}
_REASON = "It would ask CUDA's driver."
_ROWS: dict[Patch, Any] = {
    patch(f"{module}:{name}", _REASON): stand_in
    for module, stand_ins in _STAND_INS.items()
    for name, stand_in in stand_ins.items()
} | {
    patch(f"torch._C:_accelerator_{name}", _REASON, versions): stand_in
    for name, versions, stand_in in (
        ("isAllocatorInitialized", ">=2.9", _constant(True)),
        ("emptyCache", ">=2.9", _NOTHING),
        ("getDeviceStats", ">=2.9", _memory_stats),
        ("resetPeakStats", ">=2.9", _reset_peak),
        ("getMemoryInfo", ">=2.10", _OF_MEMORY["mem_get_info"]),
    )
}
_COUNT = [patch(f"{module}:device_count", _REASON) for module in ("torch.cuda", "torch.cuda.random")]
_DEFAULT_TYPE = patch("torch:set_default_tensor_type", "It is the old way to set the default device.")
_ATTENTION = patch(
    "torch._C:_set_sdp_use_math", "The kernel that the script asks for may exist only on GPUs."
)


def install(count: int) -> None:
    for row, stand_in in (_ROWS | dict.fromkeys(_COUNT, _constant(count))).items():
        row.replace(_constant(stand_in))
    _DEFAULT_TYPE.around(_set_default_type)
    _ATTENTION.around(lambda allow, _: allow(True))
    torch.get_device_module.cache_clear()
    # Lightning and some scripts call these, and a CPU build has none of them.
    vars(torch._C).update(_cuda_clearCublasWorkspaces=_NOTHING, _cuda_setDevice=_exchange_device)
