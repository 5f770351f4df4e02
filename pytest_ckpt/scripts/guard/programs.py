"""The programs that a script may call but that never run: those that upload, and those of a scheduler.

Their stand-ins on the `PATH` run this file by itself, so it imports nothing of the package.
"""

import json
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

SCHEDULERS = (
    *("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sstat"),
    *("qdel", "qstat", "qsub", "bjobs", "bkill", "bsub", "condor_rm", "condor_submit", "kubectl"),
)
_NEVER_RUN = (*SCHEDULERS, "mail", "sendmail", "poweroff", "shutdown", "sftp", "ssh", "wandb")
_COPIERS = ("aws", "az", "azcopy", "gcloud", "gsutil", "rclone", "s3cmd", "s5cmd", "scp")
# Programs that run unless their arguments match. What these rules miss is stopped by the relay.
_SENDING = {
    "curl": r" (-[sSfLkv]*[TdF]|--(upload-file|data|form|json)|(-X|--request)[ =]?(POST|PUT|PATCH|DELETE))",
    "wget": r" --(post-|body-|method[ =](POST|PUT|PATCH|DELETE))",
    "git": r"^( -[Cc] \S+)*( lfs)? push ",
    "dvc": r"^ push ",
    "hf": r"^ (upload|repo|sync|auth)",
    "huggingface-cli": r"^ (upload|repo|login)",
    "rsync": r" [\w@.-]+:",
}
NAMES = (*_NEVER_RUN, *_COPIERS, *_SENDING)
_REMOTE = re.compile(r"[a-z][a-z0-9+]*://.+|(?:[\w.-]+@)?[\w.-]+:\S*")


def held_back(words: Sequence[str]) -> str | None:
    """Where a command would have sent something, or else the command itself. None if it may run."""
    program, arguments = os.path.basename(words[0]), words[1:]
    if program not in NAMES:
        return None
    if program in _SENDING and not re.search(_SENDING[program], f" {' '.join(arguments)} "):
        return None
    remote = [word for word in arguments if _REMOTE.fullmatch(word)]
    if program in _COPIERS and _only_fetches(arguments, remote):
        return None
    urls = [word.partition("?")[0] for word in remote if "://" in word]
    places = urls or (remote if program in (*_COPIERS, "rsync") else [])
    return places[-1] if places else shlex.join([program, *arguments[:2]])


def _only_fetches(arguments: Sequence[str], remote: Sequence[str]) -> bool:
    """Whether a copy goes from a bucket to this machine."""
    plain = [word for word in arguments if word == "-" or not word.startswith("-")]
    for verb, source, *rest in (plain[index:] for index in range(len(plain) - 1)):
        if verb in ("ls", "cat") or (verb in ("cp", "copy", "sync", "rsync") and rest):
            return list(remote) == [source] and "://" in source
    return False


def write_stand_ins(folder: str, log: str) -> None:
    """Scripts look for some programs to choose what to do, so those get one only if they are installed."""
    os.mkdir(folder)
    for name in NAMES:
        if name not in ("git", "dvc", "curl", "wget", "kubectl") or shutil.which(name):
            with open(path := os.path.join(folder, name), "w") as file:
                command = shlex.join([sys.executable, "-IS", __file__, log, path])
                file.write(f'#!/bin/sh\nexec {command} "$@"\n')
            os.chmod(path, 0o755)


def _stand_in(log: str, own: str, *arguments: str) -> None:
    folder, name = os.path.split(own)
    others = [entry for entry in os.get_exec_path() if entry != folder]
    place, real = held_back([name, *arguments]), shutil.which(name, path=os.pathsep.join(others))
    if place is None:
        if real is None:
            print(f"{name}: not found", file=sys.stderr)
            sys.exit(127)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(real, [real, *arguments])
    if name == "scontrol" and arguments[:1] == ("show",) and "".join(arguments[1:2]).startswith("hostname"):
        print("localhost")
        return
    with suppress(OSError), open(log, "a") as file:
        file.write(json.dumps(["hold", place, name, "", time.monotonic()]) + "\n")
    while "-" in arguments and sys.stdin.buffer.read(1 << 20):  # The writer would die of a broken pipe.
        pass


if __name__ == "__main__":
    _stand_in(*sys.argv[1:])
