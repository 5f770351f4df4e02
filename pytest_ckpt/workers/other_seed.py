"""Launch ranks from a second server, whose hash seed differs.

Forks share their server's hash seed, and a real restart does not. So a load that depends on the order of a
set would pass here and fail there.
"""

import os
import pickle
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import closing

from pytest_ckpt.core.events import Launch
from pytest_ckpt.workers import launch
from pytest_ckpt.workers.channel import Channel, Request, connect

HASH_SEED = "1"

_server: tuple[socket.socket, Sequence[str]] | None = None


def serve(control: int, preloaded: Sequence[str]) -> None:
    """Give this conductor the second server's socket, and the modules that the first has imported."""
    global _server
    os.set_inheritable(control, False)
    _server = socket.socket(fileno=control), preloaded


def launch_there(call: Callable[[], Launch], ahead: Callable[[], object] | None = None) -> Launch:
    """Make the call in a conductor of the second server, which ends when this one does.

    That server first does `ahead` itself, so that it lasts for later calls.
    """
    assert _server, "the request did not ask for the second server"
    control, preloaded = _server
    environment = {**os.environ, "PYTHONHASHSEED": HASH_SEED}
    request = Request(
        pickle.dumps(call), os.getcwd(), environment, sys.path, pickle.dumps(ahead) if ahead else b""
    )
    channel: Channel = connect(control, preloaded, request)
    with closing(channel):
        try:
            while (answer := channel.receive())[0] == "progress":
                launch.report_progress(answer[1])
        except EOFError:
            raise ConnectionError("the server that runs the load has ended") from None
    kind, done, imported = answer
    if kind != "value":
        raise RuntimeError(done)
    launch.note_imports(imported)
    assert isinstance(done, Launch)
    return done
