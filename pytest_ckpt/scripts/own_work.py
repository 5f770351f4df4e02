"""Tell the plugin's own work inside a script's process from the script's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pytest_ckpt.workers.rank import OWN_ERROR

_thread = threading.local()


@contextmanager
def own_work() -> Iterator[None]:
    """What this thread does meanwhile is the plugin's, and is neither guarded nor logged.

    Neither the pretend GPU nor the script's default device applies, so a tensor is the CPU tensor that it
    really is. `torch.cuda` still answers as it does to the script. An error that leaves the block is marked,
    so that the script is not blamed for it.
    """
    before, _thread.is_own = is_own_work(), True
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        yield
    except Exception as error:
        vars(error)[OWN_ERROR] = True
        raise
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
        _thread.is_own = before


def is_own_work() -> bool:
    return bool(getattr(_thread, "is_own", False))
