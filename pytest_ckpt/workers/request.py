"""What the client asks of the server."""

from dataclasses import dataclass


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
