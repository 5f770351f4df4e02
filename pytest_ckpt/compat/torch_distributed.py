"""Join a process group, report its collectives and waits, and adapt it to a CPU and to simulated nodes."""

import functools
import io
import itertools
import json
import os
import pickle
import socket
import sys
import threading
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from pytest_ckpt.compat.cuda import show_the_nodes_gpus
from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.events import Awaited, Collective, Position, Signalled
from pytest_ckpt.core.job import Placement, torchrun_environment

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_WRAPPERS = ("/compat/torch_distributed.py", "/compat/patches.py", "/scripts/gpu/")
"""Our own code between a collective's caller and its wait."""

_stream: torch.cuda.Stream | None = None
_ACCELERATOR = patch(
    "torch._C:_get_accelerator",
    "A CUDA build of torch answers cuda even with no GPU, and `fully_shard` builds its mesh there.",
)
_DEVICE = patch("torch.distributed.fsdp:FullyShardedDataParallel.__init__", "It looks for an accelerator.")
_SYNC = patch(
    "torch.distributed.fsdp._init_utils:_check_module_states_for_sync_module_states",
    "`sync_module_states` refuses CPU tensors, though gloo broadcasts them well.",
)

_AMONG_ALL = (
    *("barrier", "monitored_barrier", "allreduce", "allgather", "_allgather_base", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)
_FROM_ROOT = ("broadcast", "scatter")
_TO_ROOT = ("gather", "reduce")

_WAIT = patch("torch.distributed:Work.wait", "A collective has ended for a rank when it has waited for it.")
# Some of these names are those of one version of torch. A method that is not listed only orders nothing.
METHODS = {
    name: patch(f"torch.distributed:ProcessGroup.{name}", "Every collective that Python starts passes here.")
    for name in (*_AMONG_ALL, *_FROM_ROOT, *_TO_ROOT, "send", "recv")
    if hasattr(dist.ProcessGroup, name)
}


def join_group(rank: int, placement: Placement, store: str) -> None:
    """Meet through a file, talk over loopback, and set what `torchrun` sets."""
    global _stream
    size = placement.world_size
    meeting = dist.FileStore(store, size)
    if rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            meeting.set("port", str(unused.getsockname()[1]))
    os.environ.update(
        torchrun_environment(placement, rank, int(meeting.get("port"))),
        GLOO_SOCKET_IFNAME=_LOOPBACK,
        NCCL_SOCKET_IFNAME=_LOOPBACK,
        TORCH_FR_BUFFER_SIZE="256",
    )
    backend = placement.backend
    if placement.device == "cuda":
        show_the_nodes_gpus(placement, rank)
        torch.cuda.set_device(placement.local_rank_of(rank))
        backend = "cuda:nccl,cpu:gloo"  # State that is offloaded to the CPU needs a backend too.
    # The supervisor's timeout decides what a hang is, not torch's.
    timeout = timedelta(days=1)
    dist.init_process_group(backend, store=meeting, rank=rank, world_size=size, timeout=timeout)
    if placement.device == "cuda":
        # NCCL connects in the first collective, where a rank that waits alone would leave no record.
        dist.all_reduce(torch.zeros(1, device="cuda"))
        _stream = torch.cuda.current_stream()
        _stream.synchronize()


@contextmanager
def pretended_mesh() -> Iterator[DeviceMesh]:
    """Two ranks whose collectives do nothing, and start no thread.

    DTensor caches by mesh, so this one has a name that no real one has.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    hook = sys.excepthook
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        yield init_device_mesh("cpu", (2,), mesh_dim_names=("pretended by pytest-ckpt",))
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def position() -> Position:
    """Where this rank's main thread stands. Called from another thread."""
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    files = [frame.f_code.co_filename for frame, _ in stack if frame.f_code.co_name != "__torch_function__"]
    files = [file for file in files if not any(wrapper in file for wrapper in _WRAPPERS)]
    in_torch = itertools.takewhile(lambda file: "/torch/" in file, files)
    # DDP waits for its gradients at the end of the backward pass.
    inside = any("/torch/distributed/" in file or "/torch/autograd/graph.py" in file for file in in_torch)
    if not (inside or _stream or files[0].endswith(("/threading.py", "/workers/rank.py"))):
        return Position(None, {})  # It is at work, and reading the recorder would slow it down.
    c10d = torch._C._distributed_c10d
    dumps = [getattr(c10d, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")]
    issued: dict[str, int] = {}
    pending = []
    for dump in filter(None, dumps):
        trace = json.loads(dump())
        for entry in trace.get("entries", ()):
            if entry["is_p2p"]:
                continue
            backend, _, name = entry["profiling_name"].partition(":")
            # Each backend of a group counts by itself.
            group, number = f"{backend} {entry['process_group'][0]}", entry["collective_seq_id"]
            issued[group] = max(number, issued.get(group, 0))
            # NCCL returns at once and holds up the GPU's queue, so the thread then waits anywhere.
            if not entry["retired"] and (inside or (backend == "nccl" and _stream and not _stream.query())):
                pending.append(Collective(name, group, number, _members(entry["process_group"][0])))
    return Position(pending[0] if pending else None, issued)


def _members(group: str) -> tuple[int, ...]:
    try:
        return tuple(dist.get_process_group_ranks(dist.distributed_c10d._resolve_process_group(group)))  # type: ignore[arg-type]
    except (RuntimeError, KeyError, ValueError):
        return ()


def adapt_torch_to_cpu() -> None:
    """Let FSDP code that was written for GPUs run on CPU. No adjustment changes a value."""
    cpu = torch.device("cpu")
    _ACCELERATOR.around(lambda *_: cpu)
    _DEVICE.around(lambda construct, *args, **kwargs: construct(*args, **kwargs | {"device_id": cpu}))
    _SYNC.around(lambda *_: None)


def receive_paths_as_own(own: str, names: Sequence[str]) -> None:
    """For the rest of this process. The `names` of the nodes' folders must all have one length.

    On a cluster every node has the same path, and its own disk behind it. Here the paths differ, so a
    library that broadcasts rank 0's, as Lightning does, would otherwise find a shared disk.
    """

    def unpickler(stream: io.BytesIO) -> pickle.Unpickler:
        data = stream.getvalue()
        for name in names:
            # The name alone, as a pickled Path keeps its parts apart.
            data = data.replace(name.encode(), own.encode())
        return pickle.Unpickler(io.BytesIO(data))

    distributed_c10d._unpickler = unpickler  # type: ignore[assignment]


@contextmanager
def reporting_collectives(
    emit: Callable[[Signalled | Awaited], None], after: Callable[[], None]
) -> Iterator[None]:
    """Call `after` whenever this rank has seen one of them to its end."""
    counts: Counter[Hashable] = Counter()
    pending: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()

    def reported(name: str, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        channel, sends, receives = _roles(name, group, [*args, *kwargs.values()])
        counts[channel] += 1
        key = (*channel, counts[channel])
        if sends:
            emit(Signalled(key))
        work = original(group, *args, **kwargs)
        if receives and work is None:
            emit(Awaited(key))
        elif receives:
            pending[work] = key
        if work is None:
            after()
        return work

    def reported_wait(original: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(work, *args, **kwargs)
        if key := pending.pop(work, None):
            emit(Awaited(key))
        after()
        return result

    with ExitStack() as stack:
        stack.enter_context(_WAIT.during(reported_wait))
        for name, row in METHODS.items():
            stack.enter_context(row.during(functools.partial(reported, name)))
        yield


def _roles(name: str, group: Any, arguments: list[Any]) -> tuple[tuple[Hashable, ...], bool, bool]:
    """What matching calls have in common, and whether this rank sends and receives in them."""
    members, me = tuple(dist.distributed_c10d._world.pg_group_ranks.get(group, ())), group.rank()
    if not members:  # One that was made by hand has no name by which its ranks' calls could be matched.
        return (), False, False
    if name in ("send", "recv"):
        _, peer, tag = arguments
        ends = (me, peer) if name == "send" else (peer, me)
        return (group.group_name, members, *ends, tag), name == "send", name == "recv"
    channel = group.group_name, members, name
    if name in _AMONG_ALL:
        return channel, True, True
    root = next((value.rootRank for value in arguments if hasattr(value, "rootRank")), None)
    if root is None:
        return channel, False, False
    return channel, (me == root) == (name in _FROM_ROOT), (me == root) == (name in _TO_ROOT)
