"""Native stacks, from gdb attached to a rank that has crashed or hangs."""

import re
import shutil
import signal
import subprocess

# How faulthandler words each signal.
_HEADLINES = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Aborted": signal.SIGABRT,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}


def is_installed() -> bool:
    return shutil.which("gdb") is not None


def held_by(stacks: str) -> int | None:
    """The fatal signal in whose handler a rank is waiting, read from what faulthandler printed."""
    for headline, number in _HEADLINES.items():
        if f"Fatal Python error: {headline}" in stacks:
            return number
    return None


def stack(pid: int) -> str:
    settings = ["set debuginfod enabled off", "set auto-load off", "set print frame-arguments none"]
    command = ["gdb", "--batch", "--nx", *(f"-iex={each}" for each in settings)]
    try:
        done = subprocess.run(
            [*command, f"--pid={pid}", "-ex=thread apply all -ascending bt 24"],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )
    except subprocess.TimeoutExpired:
        return "gdb gave no stack within 120 s"
    frames = re.findall(r"^(?:#\d+ |Thread \d+).*", done.stdout, re.MULTILINE)
    return "\n".join(frames) or f"gdb gave no stack: {done.stderr.strip()[-300:]}"
