"""The command that runs one test again, with every option that decided its outcome."""

import argparse
import os
import shlex
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_ckpt.core.job import Settings
from pytest_ckpt.plugin import private
from pytest_ckpt.plugin.options import key

_OURS = (
    *("world-size", "nodes", "device", "timeout", "baseline"),
    *("golden", "golden-update", "trust-remote-code", "real-weights"),
    *("strict", "steps", "unconfined"),
)
_PYTESTS = (
    "-c --config-file",
    "-o --override-ini",
    "-p",
    "-W",
    "--rootdir",
    "--import-mode",
)


def rerun_line(item: pytest.Item, settings: Settings, selection: Sequence[tuple[str, object]]) -> str:
    """`selection` has the options that make the test, without their `--ckpt-`."""
    config = item.config
    lists = {"allow-warning": settings.allow_warnings, "xfail": settings.xfail, "derived": settings.derived}
    values = [*selection, *((name, value) for name, given in lists.items() for value in given)]
    for name in _OURS:
        value, default = (getattr(each, name.replace("-", "_")) for each in (settings, Settings))
        if value != default or config.getoption(key(name)):
            values.append((name, value))
    words = [f"--ckpt-{name}" + ("" if value is True else f"={value}") for name, value in values if value]
    file, mark, rest = item.nodeid.partition("::")  # An id counts from the root, and an argument does not.
    test = os.path.relpath(config.rootpath / file, config.invocation_params.dir) + mark + rest
    return shlex.join(["pytest", *words, *_pytests_own(config), test])


def _pytests_own(config: pytest.Config) -> list[str]:
    """What was typed of pytest's options, and of those that a conftest has added."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in [*map(str.split, _PYTESTS), *private.custom_options(config)]:
        is_flag = isinstance(config.getoption(names[0], None), bool)
        how: Any = (
            {"action": "append_const", "const": None} if is_flag else {"action": "append", "nargs": "?"}
        )
        parser.add_argument(*names, dest=names[0], default=[], **how)
    typed = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, config.invocation_params.args)]
    words: list[str] = []
    for name, values in vars(parser.parse_known_args(typed)[0]).items():
        for value in dict.fromkeys(values):
            words += [name] if value is None else [f"{name}={value}"] if name[1] == "-" else [name, value]
    return words + ["--runxfail"] * config.option.runxfail
