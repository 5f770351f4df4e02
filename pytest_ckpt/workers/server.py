"""The warm server: imports the libraries once, then forks a conductor for each request.

A conductor runs the function that the request names. It runs none of the user's code itself, but
launches ranks that do, and answers over a socket of its own. The server stays on one thread and never
initializes CUDA, which keeps each fork safe.
"""

import gc
import os
import pickle
import pkgutil
import signal
import socket
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.workers import launch, other_seed, process
from pytest_ckpt.workers.channel import Channel, Request
from pytest_ckpt.workers.preloading import get_ahead, preload
from pytest_ckpt.workers.scratch import remove_scratch


def main() -> None:
    control, scratch = socket.socket(fileno=int(sys.argv[1])), sys.argv[2]
    conductors: set[int] = set()

    def stop(*_: object) -> None:
        for pid in conductors:
            process.kill_group(pid)
        remove_scratch(Path(scratch))
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    process.die_with_parent(signal.SIGTERM)
    gc.disable()  # Importing makes millions of objects and no garbage.
    if process.can_fork():
        pkgutil.resolve_name(sys.argv[3])()
    ahead, preloaded = b"", list[str]()
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        if not descriptors:
            stop()
        _reap(conductors)
        with suppress(EOFError, ConnectionError), socket.socket(fileno=descriptors[0]) as client:
            modules, request = Channel(client).receive()
            preloaded += modules
            if process.can_fork():
                preload(modules)
                if request.ahead and request.ahead != ahead:
                    ahead = request.ahead
                    get_ahead([("", partial(_call, ahead))])
                gc.freeze()  # A collection in a fork would otherwise copy every page that holds an object.
                gc.collect()  # With all frozen this only empties the free lists, which each fork would do.
            conduct = partial(_conduct, descriptors, request, preloaded)
            conductors.add(process.start(conduct, keep=descriptors, close=[control.fileno()]))
        for lent in descriptors[1:]:
            os.close(lent)


def _call(pickled: bytes) -> Any:
    return pickle.loads(pickled)()


def _reap(conductors: set[int]) -> None:
    for pid in list(conductors):
        if os.waitpid(pid, os.WNOHANG)[0]:
            process.kill_group(pid)
            conductors.remove(pid)


def _conduct(descriptors: list[int], request: Request, preloaded: list[str]) -> None:
    descriptor, *lent = descriptors
    for control in lent:
        other_seed.serve(control, preloaded)
    os.setpgid(0, 0)
    client = Channel(socket.socket(fileno=descriptor))
    os.set_inheritable(descriptor, False)
    launch.serve(client)
    answer: tuple[str, Any]
    try:
        os.chdir(request.cwd)
        os.environ.clear()
        os.environ.update(request.environ)
        sys.path[:] = request.path
        answer = "value", _call(request.task)
    except BadInput as error:
        answer = "bad input", str(error)
    except Exception:
        answer = "error", traceback.format_exc()
    with suppress(ConnectionError):
        client.send((*answer, launch.imported_by_ranks()))
    process.kill_group(os.getpid())  # With whatever the ranks left running.
