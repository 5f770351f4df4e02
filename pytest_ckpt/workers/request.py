"""What the client asks of the server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """Call `module:function` in a process that looks like the caller's.

    `ahead` is a pickled name and arguments that the server itself calls first, unless it was the last one.
    """

    function: str
    args: bytes
    cwd: str
    environ: dict[str, str]
    path: list[str]
    ahead: bytes = b""
