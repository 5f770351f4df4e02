"""Pickled messages over a Unix socket pair, the only way in which our processes talk, and the requests."""

import pickle
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_LENGTH = struct.Struct("!Q")


class Channel:
    """One end of a connection.

    Unlike `multiprocessing.Connection` it never blocks on half a message, so a rank that dies or
    stalls in the middle of one cannot stall its supervisor.
    """

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._buffer = bytearray()

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Wait for the next message. Raises `EOFError` when the other end is gone."""
        while not self.has_message():
            self._read()
        return self._pop()

    def receive_ready(self) -> list[Any]:
        """Read once from a socket that is known to be readable, and return the whole messages."""
        self._read()
        messages = []
        while self.has_message():
            messages.append(self._pop())
        return messages

    def _read(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._buffer += data

    def _end(self) -> int:
        return _LENGTH.size + int(_LENGTH.unpack_from(self._buffer)[0])

    def has_message(self) -> bool:
        return len(self._buffer) >= _LENGTH.size and len(self._buffer) >= self._end()

    def _pop(self) -> Any:
        end = self._end()
        data = self._buffer[_LENGTH.size : end]
        del self._buffer[:end]
        return pickle.loads(data)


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
