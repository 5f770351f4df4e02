"""Report the order that each collective, send and receive gives, from the methods of `ProcessGroup`."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from pytest_ckpt.compat.patches import patch
from pytest_ckpt.core.events import Awaited, Signalled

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
