"""What the client asks of the server."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from pytest_ckpt.workers.channel import Channel


@dataclass(frozen=True)
class Request:
    """Call the pickled `task` in a process that looks like the caller's.

    `ahead` is a pickled call that the server itself makes first, unless it was the last one.
    """

    task: bytes
    cwd: str
    environ: dict[str, str]
    path: list[str]
    ahead: bytes = b""
    needs_other_seed: bool = False


def connect(
    control: socket.socket, preload: Sequence[str], request: Request, lent: Sequence[int] = ()
) -> Channel:
    """Send a request to the server behind `control`. Returns the channel on which its answer will come."""
    ours, theirs = socket.socketpair()
    channel = Channel(ours)
    with suppress(ConnectionError):  # The server has just died, as the channel will show.
        with theirs:
            socket.send_fds(control, [b"."], [theirs.fileno(), *lent])
        channel.send((preload, request))
    return channel
