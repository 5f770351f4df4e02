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
case $BASH_COMMAND in conda\\ * | mamba\\ *) unset -f conda mamba;; trap*RETURN) set +o functrace;; esac
case $PWD/ in
    {scratch}/*) ;;
    {real}/*) __left=${{OLDPWD-}}; builtin cd {view}"${{PWD#{real}}}"; OLDPWD=$__left;;
esac"""
_START = """\
: "${{CONDA_PREFIX:={prefix}}}" "${{CONDA_DEFAULT_ENV:=base}}"
set -o functrace
trap {before_each} DEBUG
"""
# The command runs in pytest's environment, whichever other it asks for.
_MANAGER = """\
runs=
while [ $# -gt 0 ]; do
    case $runs:$1 in
        *:-C | *:--directory | *:--cwd) cd "$2" || exit; shift;;
        *:--env-file) set -a; . "$(realpath "$2")"; set +a; shift;;
        *:-[npe] | *:--name | *:--prefix | *:--environment | *:--python | *:--project | *:--package) shift;;
        *:--with | *:--with-requirements | *:--extra | *:--group) shift;;
        yes:-m | yes:--module) shift; exec python -m "$@";;
        *:-*) ;;
        yes:*.py) exec python "$@";;
        yes:*) exec "$@";;
        :run) runs=yes;;
        :venv | :sync) [ -e .venv/bin/activate ] || {{ mkdir -p .venv/bin; : >.venv/bin/activate; }}; exit;;
        *) case $* in "info --base" | "env info "*) echo {base};; esac; exit;;
    esac
    shift
done"""
_MANAGERS = ("conda", "mamba", "micromamba", "module", "ml", "uv", "poetry", "pipenv", "pdm", "pixi")
_PAUSE, _LATE_START = 0.1, 10.0  # Seconds.
PLAYING = "playing"
"""The conductor keeps a file of this name beside its socket while a caller waits for its answer."""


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


def run_program(program: str, arguments: Sequence[str], attach: Path) -> None:
    """Wait for Python in the background too, as after `nohup python train.py &`, but not for a `tail -f`."""
    # A shell also runs a file that may not be executed, or lacks its first line.
    shell = [] if shutil.which(program) else ["bash"]
    words = [*shell, program, *map(os.path.expanduser, arguments)]
    process = subprocess.Popen(words, process_group=0)  # It may end with `kill 0`.
    if (status := process.wait()) == 127:
        raise NoProgram(f"{program} did not find a program")
    if status:
        raise subprocess.CalledProcessError(status, program)
    end = time.monotonic() + _LATE_START
    while time.monotonic() < end and any(_lives_in(process.pid, pid) for pid in psutil.pids()):
        time.sleep(_PAUSE)
        if (attach / PLAYING).exists():
            end = time.monotonic() + _LATE_START


def _lives_in(group: int, pid: int) -> bool:
    with suppress(psutil.Error, OSError):
        return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
