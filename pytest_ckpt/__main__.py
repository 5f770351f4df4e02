"""The commands `run`, `inspect` and `diff` of `python -m pytest_ckpt`."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from typing import NoReturn

from pytest_ckpt.reports.inspection import add_commands


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit 0 if all is sound or equal, 1 with findings, and 2 on bad input."""
    parser = argparse.ArgumentParser(
        "python -m pytest_ckpt",
        description="Test a training command, or judge checkpoints on disk. inspect and diff only read, and "
        "run no code from a file.",
        epilog=main.__doc__,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="test the checkpoints of a training command",
        usage="%(prog)s [--resume ARGUMENTS] [OPTIONS] -- COMMAND...",
        description="Do what pytest --ckpt-script does, with none of the project's pytest settings and no "
        "other plugin. OPTIONS are the --ckpt- options of pytest --help.",
        allow_abbrev=False,
    )
    run.add_argument("--resume", metavar="ARGUMENTS", help="what a restart from {checkpoint} adds, or auto")
    add_commands(commands)
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["run"]:
        _run(run, words[1:])
    options = parser.parse_args(words)
    return int(options.run(options))


def _run(parser: argparse.ArgumentParser, words: list[str]) -> NoReturn:
    end = words.index("--") if "--" in words else len(words)
    given, command = words[:end], words[end + 1 :]
    if "--resume" in given[:-1]:  # Its value begins with a dash more often than not.
        at = given.index("--resume")
        given[at : at + 2] = [f"--resume={given[at + 1]}"]
    options, others = parser.parse_known_args(given)
    if not command:
        parser.error("give the command after --, as in: run -- python train.py")
    # A single word with a space in it is a whole command line, which may have a pipe.
    script = command[0] if len(command) == 1 and " " in command[0] else shlex.join(command)
    others += [f"--ckpt-script={script}", *[f"--ckpt-resume={options.resume}"] * (options.resume is not None)]
    os.environ.pop("PYTEST_ADDOPTS", None)
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS="pytest_ckpt.plugin")
    alone = ["-c", os.devnull, f"--rootdir={os.getcwd()}", "--noconftest", "-p", "no:cacheprovider"]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "pytest", *alone, *others])


if __name__ == "__main__":
    sys.exit(main())
