"""Have the conductor play a Python process in place of running it.

A copy of this file is on the `PYTHONPATH` of a command's processes, so each interpreter imports it as it
starts. The conductor forks what the process stands for, and sends back its output and its status.
"""

from __future__ import annotations

import json
import os
import pathlib
import socket
import sys

FOLDER = "PYTEST_CKPT_ATTACH"
"""A variable that names a folder, which has the conductor's socket and the environment of the sandbox."""


def ask(**request: object) -> int | None:
    """The exit status of what the conductor has played, or None if it leaves the work to this process."""
    folder = os.environ[FOLDER]
    with open(os.path.join(folder, "environ.json"), encoding="utf-8") as file:
        usual = json.load(file)
    environ = {name: value for name, value in os.environ.items() if usual.get(name) != value}
    with socket.socket(socket.AF_UNIX) as conductor:
        conductor.connect(os.path.join(folder, "socket"))
        request.update(folder=os.getcwd(), environ=environ, pid=os.getpid())
        conductor.sendall(json.dumps(request).encode() + b"\n")
        answer = json.loads(conductor.makefile("rb").readline())
    if answer is None:
        return None
    print(answer["stdout"], end="", flush=True)
    print(answer["stderr"], end="", flush=True, file=sys.stderr)
    return int(answer["status"])


def _input() -> str:
    """A path by which another process can read what is piped to this one."""
    path = f"/proc/{os.getpid()}/fd/0"
    return path if os.path.isfile(path) or pathlib.Path(path).is_fifo() else ""


if __name__ == "sitecustomize" and FOLDER in os.environ:
    status = ask(words=["python", *sys.orig_argv[1:]], input=_input())
    if status is not None:
        os._exit(status)
