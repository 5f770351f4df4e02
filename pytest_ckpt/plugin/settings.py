"""Read and check the options once, and write them back as the command that runs one test again."""

import argparse
import math
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_ckpt.core.declared import check_xfail, patterns
from pytest_ckpt.core.errors import BadInput, canonical, choose
from pytest_ckpt.core.job import DEVICES, DTYPES, Settings
from pytest_ckpt.plan.limits import check_nodes
from pytest_ckpt.plugin import private
from pytest_ckpt.plugin.options import ACTIONS, IMPLIED_SCENARIOS, key, raw_ini

REPORT_SUFFIXES = (".json", ".md", ".html")
_BETWEEN_REPORTS = "(?i)(?:" + "|".join(rf"(?<=\{suffix})" for suffix in REPORT_SUFFIXES) + r")\s*,\s*"
Number = TypeVar("Number", int, float)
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


def read_settings(config: pytest.Config) -> Settings:
    options = _Options(config)
    implied = {scenario: None for name, scenario in IMPLIED_SCENARIOS.items() if config.getoption(key(name))}
    settings = Settings(
        models=tuple(options.located("model", name) for name in options.names("model")),
        routes=options.names("route"),
        topologies=options.names("topology"),
        scenarios=options.names("scenario") or tuple(implied) or Settings.scenarios,
        dtypes=tuple(dict.fromkeys(dtype_name(name) for name in options.names("dtype"))),
        allow_warnings=patterns(
            "--ckpt-allow-warning", [*options.given("allow-warning"), *options.ini("allow-warning")]
        ),
        preload=options.names("preload"),
        reports=options.paths("report", separator=_BETWEEN_REPORTS),
        real_weights=options.flag("real-weights"),
        trust_remote_code=options.flag("trust-remote-code"),
        world_size=options.number("world-size", int) or Settings.world_size,
        is_world_size_given=bool(options.values("world-size")),
        nodes=options.number("nodes", int) or 1,
        device=choose("device", (options.values("device") or ["auto"])[-1], DEVICES),
        timeout=options.number("timeout", float) or Settings.timeout,
        jobs=options.number("jobs", int),
        native_stack=options.flag("native-stack"),
        debug=options.flag("debug"),
        keep=next(iter(options.paths("keep")), None),
        golden=next(iter(options.paths("golden")), None),
        baseline=next(iter(options.paths("baseline")), None),
        golden_update=config.getoption("ckpt_golden_update"),
        strict=options.flag("strict"),
        xfail=(*options.given("xfail"), *options.ini("xfail")),
        derived=options.names("derived"),
        steps=options.number("steps", int) or Settings.steps,
        unconfined=options.flag("unconfined"),
    )
    check_xfail("--ckpt-xfail", dict.fromkeys(settings.xfail, ""))
    for name, scenario in IMPLIED_SCENARIOS.items():
        is_selected = {scenario, "all"} & set(map(canonical, settings.scenarios))
        if name in ACTIONS and config.getoption(key(name)) and not is_selected:
            raise BadInput(f"--ckpt-{name} selects no test without --ckpt-scenario={scenario}")
    check_nodes(settings)
    if not hasattr(config, "workerinput"):  # A worker on another machine writes no report.
        _check_paths(settings)
    return settings


def dtype_name(dtype: object) -> str:
    name = str(dtype).strip().lower().removeprefix("torch.")
    return choose("dtype", {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name), DTYPES)


def positive(what: str, value: Any, kind: Callable[[str], Number]) -> Number:
    try:
        number = kind(str(value))
    except ValueError:
        number = kind("0")
    if not 0 < number < math.inf:
        wanted = "a whole number of at least 1" if kind is int else "a number above 0"
        raise BadInput(f"{what} must be {wanted}, not {value}")
    return number


class _Options:
    """The command line wins over the ini file. A path counts from where it was written."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def given(self, name: str) -> list[str]:
        return _texts(self._config.getoption(key(name)))

    def ini(self, name: str) -> list[str]:
        return list(filter(None, _texts(raw_ini(self._config, key(name)))))

    def values(self, name: str) -> list[str]:
        return self.given(name) or self.ini(name)

    def flag(self, name: str) -> bool:
        try:
            return bool(self._config.getoption(key(name)) or self._config.getini(key(name)))
        except (TypeError, ValueError) as error:
            raise BadInput(f"{key(name)} must be true or false: {error}") from None

    def number(self, name: str, kind: Callable[[str], Number]) -> Number | None:
        values = self.values(name)
        return positive(f"--ckpt-{name} (the {name.replace('-', ' ')})", values[-1], kind) if values else None

    def names(self, name: str) -> tuple[str, ...]:
        values = self.values(name)
        # A path may hold a comma.
        parts = [
            each for value in values for each in ([value] if os.path.exists(value) else value.split(","))
        ]
        names = tuple(dict.fromkeys(filter(None, map(str.strip, parts))))
        if values and not names:
            raise BadInput(f"--ckpt-{name} is empty, and so selects no test")
        return names

    def paths(self, name: str, separator: str = r"\0") -> tuple[Path, ...]:
        parts = [part for value in self.values(name) for part in re.split(separator, value)]
        if "" in self.given(name):
            raise BadInput(f"--ckpt-{name} is empty")
        return tuple(self._base(name) / os.path.expanduser(part) for part in parts if part)

    def located(self, name: str, value: str) -> str:
        """A value that names a path, as seen from the working folder, which a conftest may have changed."""
        is_path = "/" in value or value.endswith(".json")
        path = self._base(name) / value
        return (
            str(path)
            if is_path and path.exists() and (not self.given(name) or self._base(name) != Path.cwd())
            else value
        )

    def _base(self, name: str) -> Path:
        inipath = self._config.inipath
        return self._config.invocation_params.dir if self.given(name) or inipath is None else inipath.parent


def _texts(value: Any) -> list[str]:
    return [] if value is None else [str(each) for each in (value if isinstance(value, list) else [value])]


def _check_paths(settings: Settings) -> None:
    for report in settings.reports:
        if report.suffix.lower() not in REPORT_SUFFIXES:
            raise BadInput(f"--ckpt-report={report}: the name must end in {', '.join(REPORT_SUFFIXES)}")
        if report.is_dir():
            raise BadInput(f"--ckpt-report={report} cannot be written: it is a folder")
        _check_writable(f"--ckpt-report={report}", report.parent)
    if settings.keep:
        _check_writable(f"--ckpt-keep={settings.keep}", settings.keep)
    if settings.golden_update:
        if settings.golden is None:
            raise BadInput("--ckpt-golden-update needs --ckpt-golden=DIR")
        _check_writable(f"--ckpt-golden={settings.golden}", settings.golden)


def _check_writable(option: str, folder: Path) -> None:
    """A missing folder is made later, so its nearest existing parent has to take a file."""
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise BadInput(f"{option} cannot be written: {existing}: {error.strerror}") from None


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
