"""Which scripts a run tests: that of `--ckpt-script`, and those of the hooks."""

from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from pytest_ckpt.core.errors import BadInput, canonical
from pytest_ckpt.core.script import ROUTE, Script, named_after
from pytest_ckpt.plugin.items import PlannedScript
from pytest_ckpt.plugin.options import key, raw_ini
from pytest_ckpt.plugin.runtime import runtime_of
from pytest_ckpt.scripts import guard
from pytest_ckpt.scripts.launchers import check_command

_BY_DEFAULT = ("roundtrip", "resume")
_IF_IT_RESUMES = ("interrupt", "preempt", "disk-full")


class Scripts:
    def __init__(self, config: pytest.Config, *, by_id: bool) -> None:
        self._runtime = runtime_of(config)
        command, resume, scenarios = (_value(config, name) for name in ("script", "resume", "scenario"))
        if command is None and resume is not None:
            raise BadInput(
                '--ckpt-resume needs the command: --ckpt-script="python train.py --output_dir {out}"'
            )
        self._given = None if command is None else Script(named_after(command), command, resume=resume)
        if self._given and config.getoption(key("script")) is not None:
            check_command(self._given, [Path.cwd(), config.rootpath])
        self._scenarios = self._runtime.settings.scenarios if scenarios else ()
        routes = set(map(canonical, self._runtime.settings.routes))
        is_given = config.getoption(key("script")) is not None
        self._with_hooks = config.getoption("ckpt_roundtrip") or (by_id and not is_given)
        self._are_selected = is_given or not routes or bool(routes & {ROUTE, "all"})
        self.are_alone = routes == {ROUTE} if self._with_hooks else is_given
        """Whether the run generates tests of scripts, and no others."""

    def header(self) -> str:
        if not self._are_selected or not (self._given or self._runtime.declared.scripts()):
            return ""
        return guard.header(self._runtime.settings.unconfined)

    def will_restart(self) -> bool:
        """Whether a test will start a script again, which it does from the second server."""
        can_resume = any(script.resume is not None for script, _, _ in self._selected())
        return can_resume and set(self._scenarios) != {"roundtrip"}

    def _selected(self) -> list[tuple[Script, Path | None, list[tuple[str, Any]]]]:
        """Each script, with its conftest and the options that select it."""
        if not self._are_selected:
            return []
        declared = self._runtime.declared.scripts() if self._with_hooks else []
        scripts = [(each.value, each.conftest, [("roundtrip", True), ("route", ROUTE)]) for each in declared]
        if self._given:
            scripts.insert(
                0, (self._given, None, [("script", self._given.command), ("resume", self._given.resume)])
            )
        return scripts

    def plan(self) -> list[PlannedScript]:
        runtime, scripts, planned = self._runtime, self._selected(), []
        if self.are_alone and not scripts:
            raise BadInput(
                "--ckpt-route=script selects no test without --ckpt-script or a pytest_ckpt_scripts hook"
            )
        for name, count in Counter(script.name for script, _, _ in scripts).items():
            if count > 1:
                raise BadInput(
                    f"duplicate script name: two scripts are named {name!r}, and names must be unique"
                )
        for script, conftest, options in scripts:
            usual = _BY_DEFAULT if script.resume is None else _BY_DEFAULT + _IF_IT_RESUMES
            jobs = runtime.plan_script(script, conftest, self._scenarios or usual, runtime.settings)
            planned += [PlannedScript(job, [conftest] if conftest else [], options) for job in jobs]
        return planned


def _value(config: pytest.Config, name: str) -> str | None:
    given: str | None = config.getoption(key(name))
    return given if given is not None else raw_ini(config, key(name)) or None
