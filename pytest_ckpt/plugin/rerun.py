"""The command that runs one test again, with every option that decided its outcome."""

import argparse
import os
import shlex
from collections.abc import Sequence

import pytest

from pytest_ckpt.core.job import Settings
from pytest_ckpt.plugin.options import key

_OURS = ("world-size", "device", "timeout", "golden", "golden-update", "trust-remote-code", "real-weights")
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
    values = [*selection, *(("allow-warning", pattern) for pattern in settings.allow_warnings)]
    for name in _OURS:
        value, default = (getattr(each, name.replace("-", "_")) for each in (settings, Settings))
        needs_a_model = name == "real-weights" and not {"model", "script"} & {
            *dict(selection),
            dict(selection).get("route"),
        }
        if (value != default or config.getoption(key(name))) and not needs_a_model:
            values.append((name, value))
    words = [f"--ckpt-{name}" + ("" if value is True else f"={value}") for name, value in values if value]
    file, mark, rest = item.nodeid.partition("::")  # An id counts from the root, and an argument does not.
    test = os.path.relpath(config.rootpath / file, config.invocation_params.dir) + mark + rest
    return shlex.join(["pytest", *words, *_pytests_own(config), test])


def _pytests_own(config: pytest.Config) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in _PYTESTS:
        parser.add_argument(*names.split(), dest=names.split()[0], action="append", default=[])
    typed = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, config.invocation_params.args)]
    given = vars(parser.parse_known_args(typed)[0])
    words = [word for name in given for value in dict.fromkeys(given[name]) for word in (name, value)]
    return words + ["--runxfail"] * config.option.runxfail
