"""The command line options, each with an ini key of the same name."""

from collections import Counter
from typing import Any

import pytest

ISOLATED_CHILD = "ckpt-isolated-child"
"""The name of the plugin that marks a pytest run as the subprocess of one isolated test."""
FOR_REPORT = pytest.StashKey[dict[str, list[Any]]]()
"""On an item: the attributes `ckpt_results` and `ckpt_events` that its next report has to carry."""
CALLS = pytest.StashKey[Counter[object]]()
"""On an item: how often it has called `ckpt_roundtrip` in each way."""
CURRENT_ITEM = pytest.StashKey[pytest.Item]()
IMPORTED_FROM = pytest.StashKey[dict[str, str]]()
"""On the config: the working folder that each conftest and test file was imported in. "" is the next."""
ID_MARK = "::ckpt["

LISTS = {
    "model": (
        "NAME",
        "a model type or class, core, all, module:callable, a config.json, a folder or a Hub id",
    ),
    "route": ("NAME", "a built-in route (pretrained, dcp, trainer, ...), one of yours, or all"),
    "topology": ("NAME", "single, ddp, fsdp1, fsdp2, tp, hsdp, fsdp2-tp, zero2, zero3 or all"),
    "scenario": ("NAME", "roundtrip (default), overwrite, resume, reshard, interrupt, golden or all"),
    "dtype": ("NAME", "float32, bfloat16 or float16 (default: as built)"),
    "allow-warning": ("REGEX", "a load warning to accept"),
    "xfail": ("CODE[:PATTERN]", "a finding that is expected, or only its names that match"),
    "derived": ("PATTERN", "a script's files of weights that are computed on purpose"),
    "report": ("PATH", "write a .json, .md or .html report"),
    "preload": ("MODULE", "a module of yours that is slow to import and safe to fork, to import only once"),
}
VALUES = {
    "script": ("COMMAND", "test a training script by the command that you run; {out} is a new folder"),
    "resume": ("ARGUMENTS", "what to add to that command for a restart from {checkpoint}, or auto"),
    "steps": ("N", "a script's budget of optimizer steps (default: 12)"),
    "world-size": ("N", "ranks in a distributed test (default: 2, or the least that fits)"),
    "nodes": ("N", "split the ranks over this many machines that share no disk (default: 1)"),
    "device": ("NAME", "auto (default), cpu or cuda"),
    "timeout": ("SECONDS", "how long a worker may run before it counts as hung (default: 120)"),
    "jobs": ("N", "generated tests to run at once without xdist (default: by the number of cores)"),
    "keep": ("DIR", "keep each failure's checkpoint here, with a repro.py"),
    "baseline": ("REPORT", "an earlier JSON report, whose findings are expected"),
    "golden": ("DIR", "where golden checkpoints live"),
}
FLAGS = {
    "strict": "fail on cautions too",
    "unconfined": "allow subprocesses that the kernel cannot confine, and connections that are not HTTP",
    "real-weights": "use a folder's or Hub id's own size and weights",
    "trust-remote-code": "let a checkpoint's own code run",
    "native-stack": "add gdb's stack to a crash or hang",
    "debug": "print each test's events: what every rank did, in order",
}
# Flags that say what this one run does, and so have no ini key.
ACTIONS = {
    "roundtrip": "add the generated save and load tests to the run",
    "golden-update": "write golden checkpoints instead of checking them",
}
# Options that, on the command line, select a scenario if none is named.
IMPLIED_SCENARIOS = {"golden": "golden", "golden-update": "golden"}


def key(name: str) -> str:
    return f"ckpt_{name.replace('-', '_')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("ckpt", "checkpoint round trips")
    for name, text in (ACTIONS | FLAGS).items():
        group.addoption(f"--ckpt-{name}", action="store_true", help=text)
    for name, (metavar, text) in LISTS.items():
        group.addoption(f"--ckpt-{name}", action="append", metavar=metavar, help=f"{text}; repeatable")
        parser.addini(key(name), text, type="linelist")
    for name, (metavar, text) in VALUES.items():
        group.addoption(f"--ckpt-{name}", metavar=metavar, help=text)
        parser.addini(key(name), text)
    for name, text in FLAGS.items():
        parser.addini(key(name), text, type="bool")


def is_in_use(config: pytest.Config) -> bool:
    """Whether the run has to be planned or reported on. Fixtures and the mark need neither."""
    given = any(
        config.getoption(key(name)) not in (None, False) for name in (*ACTIONS, *FLAGS, *LISTS, *VALUES)
    )
    in_ini = any(raw_ini(config, key(name)) for name in ("report", "baseline"))
    return given or in_ini or any(ID_MARK in arg for arg in config.args)


def raw_ini(config: pytest.Config, name: str) -> Any:
    """An ini value, even where native TOML has typed it otherwise than it was declared: 3, or "core"."""
    try:
        return config.getini(name)
    except (TypeError, pytest.UsageError):
        from pytest_ckpt.plugin.private import toml_value

        return toml_value(config, name)
