"""Plan the generated tests and add them to the run."""

import os
import pickle
from collections import Counter
from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_ckpt.core.errors import BadInput, canonical, unknown
from pytest_ckpt.core.script import ROUTE, Script, named_after
from pytest_ckpt.plugin import private
from pytest_ckpt.plugin.items import ANCHOR, Matrix, Planned, PlannedScript
from pytest_ckpt.plugin.options import ID_MARK, key, raw_ini
from pytest_ckpt.plugin.runtime import as_usage_error, runtime_of
from pytest_ckpt.reports.text import header
from pytest_ckpt.runner import remote
from pytest_ckpt.scripts import guard
from pytest_ckpt.scripts.launchers import check_command
from pytest_ckpt.workers.pickling import ship

_BY_DEFAULT = ("roundtrip", "resume")
_IF_IT_RESUMES = ("interrupt", "preempt", "disk-full")

_SELECTING = ("model", "route", "topology", "scenario", "dtype", "real-weights", "golden-update")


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


def register(config: pytest.Config) -> None:
    config.pluginmanager.register(Collection(config), "ckpt-collection")


def parametrize_cases(metafunc: pytest.Metafunc) -> None:
    if any(
        "ckpt_case" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize") if mark.args
    ):
        return
    runtime, here = runtime_of(metafunc.config), metafunc.definition.path
    with as_usage_error():
        declared = runtime.declared.cases()
        cases = [
            each.value
            for each in declared
            if each.conftest is None or here.is_relative_to(each.conftest.parent)
        ]
        if runtime.settings.models or not cases:
            cases += [case.open() for case in runtime.named_cases]
    metafunc.parametrize("ckpt_case", cases, ids=[case.name for case in cases], indirect=True)


class Collection:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._runtime = config, runtime_of(config)
        # pytest would look for these ids in their files, and not find them.
        self._ids = [arg for arg in config.args if ID_MARK in arg]
        config.args = [arg for arg in config.args if ID_MARK not in arg]
        with as_usage_error():
            self._scripts = Scripts(config, by_id=bool(self._ids))
        self._generates = bool(config.getoption("ckpt_roundtrip") or self._ids or self._scripts.are_alone)
        is_default = config.args_source is not pytest.Config.ArgsSource.ARGS
        if self._scripts.are_alone and is_default and not config.getoption("ckpt_roundtrip"):
            config.args = []  # The project's own tests were not asked for.
        self._announced = ""
        self._errors_of_workers: list[str] = []
        if hasattr(config, "workerinput"):
            self._runtime.learn(pickle.loads(config.workerinput["ckpt_learnt"]))

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        """Before the header is printed and xdist starts its workers, who then need not do this again."""
        for nodeid in self._ids:
            for index, file in enumerate(nodeid.partition(ID_MARK)[0].split("::")):
                path = (self._config.rootpath if index else self._config.invocation_params.dir) / file
                if path.is_file():
                    private.load_conftests(self._config, path.resolve().parent)
        with as_usage_error():
            self._runtime.baseline  # noqa: B018
            if self._generates or self._runtime.settings.device == "cuda":
                needs_second = self._runtime.declared.routes() or self._scripts.will_restart()
                if needs_second and not self._config.pluginmanager.has_plugin("dsession"):
                    self._runtime.server.second()  # It warms up beside the first.
                self._runtime.declared.scripts()
                self._runtime.machine  # noqa: B018
            if self._runtime.settings.models and (self._generates or self._config.getoption("ckpt_model")):
                self._runtime.named_cases  # noqa: B018
        return (yield)

    @pytest.hookimpl(wrapper=True, specname="pytest_report_header")
    def pytest_report_no_config_file(self) -> Generator[None, list[Any], list[Any]]:
        """The command `run` names the null device for one, which pytest would show as a relative path."""
        parts = yield
        if self._config.inipath != Path(os.devnull):
            return parts
        lists = ([part] if isinstance(part, str) else part for part in parts)
        return [[line for line in lines if not line.startswith("configfile:")] for lines in lists]

    def pytest_report_header(self) -> list[str]:
        if not self._generates:
            return []
        with as_usage_error():
            self._announced = "" if self._scripts.are_alone else self._describe_cases()
        lines = [
            *header(self._runtime.settings, self._runtime.machine),
            self._announced,
            self._scripts.header(),
        ]
        return list(filter(None, lines))

    def pytest_report_collectionfinish(self) -> list[str]:
        """Collection may have found more cases, in nested conftests."""
        return [now] if self._announced and (now := self._describe_cases()) != self._announced else []

    def _describe_cases(self) -> str:
        try:
            own = len(self._runtime.declared.cases())
        except BadInput:
            return self._announced  # Planning reports it.
        named = ", ".join(self._runtime.settings.models)
        if own and not named:
            return f"ckpt cases: {own} of your own, which replace the built-in ones (see --ckpt-model)"
        return f"ckpt cases: {named or 'core'}" + (f", and {own} of your own" if own else "")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        """First of all plugins, so that -k, -m, --deselect and --lf see the generated tests too."""
        try:
            with as_usage_error():
                if self._generates:
                    path = self._config.rootpath / ANCHOR
                    matrix = Matrix.from_parent(
                        session, name=ANCHOR, nodeid=ANCHOR, path=path, planned=self._plan()
                    )
                    items.extend(session.genitems(matrix))
                else:
                    self._require_a_use(items)
        except pytest.UsageError as error:
            if not hasattr(self._config, "workeroutput"):
                raise
            self._config.workeroutput["ckpt_error"] = str(error)  # xdist would take it for a crash.
            items.clear()
        return (yield)

    def _require_a_use(self, items: Sequence[pytest.Item]) -> None:
        given = [name for name in _SELECTING if self._config.getoption(key(name))]
        fixtures = {name for item in items for name in getattr(item, "fixturenames", ())}
        if given and not fixtures & {"ckpt_case", "ckpt_roundtrip"}:
            raise BadInput(f"--ckpt-{given[0]} selects no test without --ckpt-roundtrip")

    def _plan(self) -> list[Planned | PlannedScript]:
        planned = [*self._scripts.plan(), *([] if self._scripts.are_alone else self._plan_routes())]
        planned.sort(key=lambda each: tuple(each.conftests))  # pytest starts a line for each change of file.
        return self._select(planned) if self._ids else planned

    def _plan_routes(self) -> list[Planned | PlannedScript]:
        runtime = self._runtime
        runtime.remember_conftests()
        own, routes = runtime.declared.cases(), runtime.declared.routes()
        named = runtime.named_cases if runtime.settings.models or not own else []
        filters = private.warning_filters(self._config)
        runtime.preload_models(named)
        cases = [(ship(each.value, filters), each.conftest, False) for each in own] + [
            (each, None, True) for each in named
        ]
        shipped = [(ship(route.value, filters), route.conftest) for route in routes]
        subjects = [case for case, _, _ in cases], [route.spec for route, _ in shipped]
        where = runtime.settings, runtime.machine, runtime.server.scratch
        jobs = runtime.ask("planning", partial(remote.plan_tests, *where, *subjects))
        by_case = {case[0].spec.name: case for case in cases}
        by_route = {each[0].spec.name: each for each in shipped}
        planned: list[Planned | PlannedScript] = []
        for job in jobs:
            case, case_file, is_from_option = by_case[job.case]
            route, route_file = by_route.get(job.route, (None, None))
            planned.append(Planned(job, case, route, _deepest(case_file, route_file), is_from_option))
        return planned

    def _select(self, planned: list[Planned | PlannedScript]) -> list[Planned | PlannedScript]:
        by_name = {each.name: each for each in planned}
        names = dict.fromkeys(nodeid[nodeid.index(ID_MARK) + 2 :] for nodeid in self._ids)
        for name in names:
            if name not in by_name:
                raise BadInput(f"{unknown('test', name, by_name)} Give the options that made it, too.")
        return [by_name[name] for name in names]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        is_here = bool(spec.popen and not (spec.chdir or spec.python or spec.via or spec.env))
        node.workerinput["ckpt_learnt"] = pickle.dumps(self._runtime.learnt(is_here=is_here))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if error := getattr(node, "workeroutput", {}).get("ckpt_error"):
            self._errors_of_workers.append(error)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        result = yield
        if self._errors_of_workers:
            raise pytest.UsageError(self._errors_of_workers[0])
        return result


def _deepest(*conftests: Path | None) -> list[Path]:
    """Loading a conftest loads those above it, so an id need not name them."""
    files = list(dict.fromkeys(filter(None, conftests)))
    return [
        file
        for file in files
        if not any(other != file and other.is_relative_to(file.parent) for other in files)
    ]
