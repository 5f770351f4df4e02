"""Run a command that is not Python, and keep its shells to the sandbox and to pytest's environment."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from pytest_ckpt.scripts.guard.rules import Rules
from pytest_ckpt.scripts.sandbox import Sandbox

# Bash runs this before each command. Unless it has something to mend it runs none, and so leaves `$_` alone.
_BEFORE_EACH = """\
case ${{PATH-}} in {programs}:*) ;; *) export PATH={programs}:${{PATH-}};; esac
case :${{PYTHONPATH-}}: in *:{attach}:*) ;; *) export PYTHONPATH={attach}${{PYTHONPATH:+:$PYTHONPATH}};; esac
case $PWD/ in {scratch}/*) ;; {real}/*) builtin cd {view}"${{PWD#{real}}}";; esac"""
_START = """\
: "${{CONDA_PREFIX:={prefix}}}"
set -o functrace
trap {before_each} DEBUG
"""
# The command runs in pytest's environment, whichever other it asks for.
_MANAGER = """\
case "$*" in "info --base") echo {base}; exit;; "run "*) shift;; *) exit;; esac
while :; do
    case $1 in
        -m | *.py) exec python "$@";;
        -[npe] | --name | --prefix | --with | --extra | --group | --python | --project) shift 2;;
        -*) shift;;
        *) exec "$@";;
    esac
done"""
_MANAGERS = ("conda", "mamba", "micromamba", "module", "ml", "uv", "poetry", "pipenv", "pdm", "pixi")
_PAUSE = 0.1


class NoProgram(OSError):
    """A shell has ended because it did not find a program."""


def environment_managers(folder: Path) -> dict[str, str]:
    """The text of each stand-in. `folder` plays conda's own, from which a shell file sources a script."""
    (folder / "etc" / "profile.d").mkdir(parents=True)
    (folder / "etc" / "profile.d" / "conda.sh").touch()
    return dict.fromkeys(_MANAGERS, _MANAGER.format(base=shlex.quote(str(folder)))) | {"activate": ""}


def keep_bash_to(sandbox: Sandbox, attach: Path) -> None:
    """An `activate` would hide the stand-ins, and a `cd` to the project's own path would leave its view."""
    real, view = sandbox.project_root()
    paths = {
        "programs": f"{attach / 'bin'}:{Rules.of(sandbox).folder / 'bin'}",
        "attach": attach,
        "scratch": sandbox.folder,
        "real": real,
        "view": view,
    }
    before_each = _BEFORE_EACH.format_map({name: shlex.quote(str(path)) for name, path in paths.items()})
    # Without its error output, `set -x` shows nothing of it.
    start = _START.format(prefix=sys.prefix, before_each=shlex.quote(f"{{ {before_each}; }} 2>/dev/null"))
    (file := attach / "start.bash").write_text(start, encoding="utf-8")
    os.environ["BASH_ENV"] = str(file)


def run_program(program: str, arguments: Sequence[str]) -> None:
    """Wait for what it has left in the background too, as after `nohup python train.py &`."""
    # A shell also runs a file that may not be executed, or lacks its first line.
    shell = [] if shutil.which(program) else ["bash"]
    words = [*shell, program, *map(os.path.expanduser, arguments)]
    process = subprocess.Popen(words, process_group=0)  # It may end with `kill 0`.
    if (status := process.wait()) == 127:
        raise NoProgram(f"{program} did not find a program")
    if status:
        raise subprocess.CalledProcessError(status, program)
    while any(_lives_in(process.pid, pid) for pid in psutil.pids()):
        time.sleep(_PAUSE)


def _lives_in(group: int, pid: int) -> bool:
    with suppress(psutil.Error, OSError):
        return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
