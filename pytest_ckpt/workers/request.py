"""What the client asks of the server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    """Call `module:function` in a process that looks like the caller's."""

    function: str
    args: bytes
    cwd: str
    environ: dict[str, str]
    path: list[str]
