"""What one pytest run holds: its settings, its warm server, and what hooks have declared."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

import pytest
from pluggy import HookImpl

from pytest_ckpt.core.declared import Case, Route
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.job import Job, Machine, Settings
from pytest_ckpt.core.result import Finding, Result
from pytest_ckpt.core.script import Script, ScriptJob
from pytest_ckpt.plan import limits
from pytest_ckpt.plugin import private
from pytest_ckpt.plugin.options import FOR_REPORT, IMPORTED_FROM
from pytest_ckpt.plugin.settings import read_settings
from pytest_ckpt.reports.baseline import Baseline
from pytest_ckpt.reports.text import describe, headline, printable, title
from pytest_ckpt.runner import remote
from pytest_ckpt.runner.keep import Keep
from pytest_ckpt.workers import pickling
from pytest_ckpt.workers.client import Call, R, Server, WorkerLost
from pytest_ckpt.workers.pickling import Shipped
from pytest_ckpt.zoo.builders import Tiny

_PATIENCE = 1.0
_EVERY = 10.0  # Seconds between lines in a log, where one cannot be rewritten.

T = TypeVar("T", Case, Route, Script)

_SERVER = pytest.StashKey[Server]()
_RUNTIME = pytest.StashKey["Runtime"]()
_MOST_PRELOADED = 40


def say(config: pytest.Config, text: str, *, rewrite: bool = False) -> None:
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    capture = config.pluginmanager.get_plugin("capturemanager")
    if terminal is None or hasattr(config, "workerinput"):
        return
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        if rewrite:
            terminal.write(f"\r{text}\x1b[K", flush=True)
        else:
            terminal.write_line(text)
            terminal.flush()


class ProgressLine:
    """One line that is rewritten on a terminal, and repeated now and then in a log."""

    def __init__(self, config: pytest.Config, text: str, patience: float = _PATIENCE) -> None:
        self._config, self._text, self._patience = config, text, patience
        self._started = time.monotonic()
        self._shown_at: float | None = None
        isatty = getattr(config.pluginmanager.get_plugin("terminalreporter"), "isatty", False)
        self._is_live = bool(isatty() if callable(isatty) else isatty)  # A method since pytest 9.

    def show(self, text: str | None) -> None:
        self._text = text or self._text
        now = time.monotonic()
        is_due = self._is_live or self._shown_at is None or now > self._shown_at + _EVERY
        if is_due and now > self._started + self._patience and self._config.get_verbosity() >= 0:
            self._shown_at = now
            say(self._config, f"ckpt: {self._text} ({now - self._started:.0f} s)", rewrite=self._is_live)

    @property
    def was_shown(self) -> bool:
        return self._shown_at is not None

    def close(self) -> None:
        if self._is_live and self.was_shown:
            say(self._config, "", rewrite=True)


@dataclass(frozen=True)
class Declared(Generic[T]):
    """`conftest` is None for what a plugin declares."""

    value: T
    conftest: Path | None


class _Refused(BadInput):
    """Its message already says which hook is at fault."""


class Declarations:
    """Conftests load all through collection, so ask again at any time. Each implementation runs once."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._returned: dict[HookImpl, list[Any]] = {}
        self._answers: dict[tuple[object, ...], list[Declared[Any]]] = {}

    def cases(self) -> list[Declared[Case]]:
        return self._ask("pytest_ckpt_cases", Case)

    def routes(self) -> list[Declared[Route]]:
        return self._ask("pytest_ckpt_routes", Route)

    def scripts(self) -> list[Declared[Script]]:
        return self._ask("pytest_ckpt_scripts", Script)

    def _ask(self, hook: str, kind: type[T]) -> list[Declared[T]]:
        known: list[HookImpl] = getattr(self._config.hook, hook).get_hookimpls()
        key: tuple[object, ...] = (hook, *known)
        if key not in self._answers:
            wrappers = [each for each in known if each.wrapper or each.hookwrapper]
            plain = [each for each in known if each not in wrappers]
            # pluggy does not say who returned what, so it gets each plain implementation through `_once`.
            caller = self._config.pluginmanager.subset_hook_caller(hook, [each.plugin for each in plain])
            once = [self._once(hook, each, kind) for each in plain]
            values = _checked(hook, kind, lambda: caller.call_extra(once, {"config": self._config}))
            origins = {value.name: each for each in plain for value in self._returned.get(each, ())}
            self._answers[key] = [
                Declared(value, _conftest_of(origins.get(value.name) or wrappers[-1])) for value in values
            ]
        return self._answers[key]

    def _once(self, hook: str, each: HookImpl, kind: type[T]) -> Callable[[], list[T]]:
        def call() -> list[T]:
            if each not in self._returned:
                arguments = [self._config][: len(each.argnames)]
                where = f"{hook} in {getattr(each.plugin, '__file__', each.plugin_name)}"
                self._returned[each] = _checked(where, kind, lambda: [each.function(*arguments)])
            return list(self._returned[each])

        return call


def _checked(where: str, kind: type[T], ask: Callable[[], Iterable[Any]]) -> list[T]:
    """The values in the answers, each of which may be several values, one or None."""
    try:
        answers = [each if isinstance(each, Iterable) else [each] for each in ask() if each is not None]
        values = [value for answer in answers for value in answer]
    except _Refused:
        raise
    except BadInput as error:
        raise _Refused(f"{where}: {error}") from None
    except Exception as error:
        raise _Refused(f"{where} raised {type(error).__name__}: {error}") from None
    if wrong := [type(value).__name__ for value in values if not isinstance(value, kind)]:
        raise _Refused(f"{where} must return a list of {kind.__name__}, but gave a {wrong[0]}")
    return values


def _conftest_of(implementation: HookImpl) -> Path | None:
    file = Path(getattr(implementation.plugin, "__file__", None) or "")
    return file if file.name == "conftest.py" else None


def server_of(config: pytest.Config) -> Server:
    if _SERVER not in config.stash:
        config.stash[_SERVER] = Server(remote.WARM_UP)
        config.add_cleanup(config.stash[_SERVER].close)
    return config.stash[_SERVER]


def runtime_of(config: pytest.Config) -> "Runtime":
    if _RUNTIME not in config.stash:
        config.stash[_RUNTIME] = Runtime(config)
    return config.stash[_RUNTIME]


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except (BadInput, WorkerLost) as error:
        raise pytest.UsageError(str(error)) from None


class Runtime:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        with as_usage_error():
            self.settings = read_settings(config)
        self.declared = Declarations(config)
        self._preloaded: set[str] = set()

    @cached_property
    def server(self) -> Server:
        server = server_of(self.config)
        server.restart_if_outdated()
        server.variables = private.worker_variables(self.config)
        server.preload(self.settings.preload, trusted=True)
        return server

    @cached_property
    def machine(self) -> Machine:
        machine = self.ask("importing torch and transformers", partial(remote.survey, self.settings.device))
        limits.check_device(self.settings.device, machine)
        limits.check_world_size(self.settings.world_size, machine)
        return machine

    @cached_property
    def named_cases(self) -> list[Shipped[Case]]:
        """The cases of `--ckpt-model`, or the core."""
        task = partial(remote.resolve_models, self.settings, self.machine, self.server.scratch)
        return self.ask("sizing models", task)

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline.read(self.settings.baseline) if self.settings.baseline else Baseline({})

    def preload_models(self, cases: Sequence[Shipped[Case]]) -> None:
        """A few architectures are worth importing in the server. Hundreds would slow down every fork."""
        modules = {case.spec.build.module for case in cases if isinstance(case.spec.build, Tiny)}
        if len(modules) <= _MOST_PRELOADED:
            self._preloaded = modules
            self.server.preload(sorted(modules))

    def learnt(self, *, is_here: bool = True) -> dict[str, Any]:
        """What another process of this run need not find out again. Another machine has its own models."""
        names = ("baseline", "machine", "named_cases") if is_here else ("baseline",)
        return {name: vars(self)[name] for name in names if name in vars(self)}

    def learn(self, learnt: dict[str, Any]) -> None:
        vars(self).update(learnt)

    def ask(self, what: str, task: Callable[[], R]) -> R:
        with contextlib.closing(ProgressLine(self.config, what)) as progress:
            return self.server.submit(task).result(progress.show)

    def remember_conftests(self) -> None:
        """Before packing: of several modules named `conftest`, `sys.modules` has only the last."""
        pickling.imported_from.update(self.config.stash[IMPORTED_FROM])
        for plugin in self.config.pluginmanager.get_plugins():
            if isinstance(plugin, ModuleType):
                pickling.remember(plugin)

    def submit(
        self,
        item: pytest.Item,
        job: Job,
        case: Shipped[Case],
        route: Shipped[Route] | None,
        settings: Settings,
    ) -> Call[Result]:
        job = self.baseline.given_to(job, item.nodeid)
        keep = Keep.of(settings.keep, self.config.rootpath) if settings.keep else None
        task = partial(remote.execute, job, case, route, settings, self.machine, self.server.scratch, keep)
        build = case.spec.build
        ahead = None
        if isinstance(build, Tiny) and build.module in self._preloaded and not job.skip:
            ahead = partial(remote.cache_models, build, job.dtype)
        return self.server.submit(task, ahead, needs_other_seed=route is not None)

    def plan_script(
        self, script: Script, conftest: Path | None, scenarios: Sequence[str], settings: Settings
    ) -> list[ScriptJob]:
        """A script's paths count from the working folder, or else from its conftest or from the root."""
        folders = [Path.cwd(), *([conftest.parent] if conftest else []), self.config.rootpath]
        task = partial(remote.plan_script, settings, self.machine, script, folders, scenarios)
        return self.ask("reading the command", task)

    def submit_script(self, item: pytest.Item, planned: ScriptJob, settings: Settings) -> Call[Result]:
        planned = dataclasses.replace(planned, job=self.baseline.given_to(planned.job, item.nodeid))
        task = partial(remote.execute_script, planned, settings, self.server.scratch)
        ahead = partial(remote.import_ahead, planned.imports)
        return self.server.submit(task, ahead, needs_other_seed=planned.job.scenario != "roundtrip")

    def result(self, item: pytest.Item, job: Job, call: Call[Result], rerun: str) -> Result:
        try:
            result = call.result()
        except WorkerLost as error:
            cause = "Something killed the process that ran this test, perhaps the out-of-memory killer."
            lost = Finding(
                "crashed", [], str(error).strip(), cause, "Run the test again; the server restarts."
            )
            result = dataclasses.replace(Result.of(job, "failed"), findings=[lost])
        if result.outcome == "xfailed" and self.config.option.runxfail:
            result = dataclasses.replace(result, outcome="failed")
        if result.events:
            _carry(item, "ckpt_events", printable("\n  ".join([title(result), *result.events])))
        return dataclasses.replace(result, nodeid=item.nodeid, rerun=rerun)


def _carry(item: pytest.Item, attribute: str, value: object) -> None:
    item.stash.setdefault(FOR_REPORT, {}).setdefault(attribute, []).append(value)


def conclude(item: pytest.Item, result: Result, brief: str = "") -> None:
    """Put the result into the reports, and end the test as it says. `brief` stands for a failure's text."""
    __tracebackhide__ = True
    _carry(item, "ckpt_results", dataclasses.asdict(result))
    if result.outcome == "skipped":
        raise pytest.skip.Exception(result.reason, _use_item_location=True)
    if result.outcome == "xfailed":
        pytest.xfail(result.reason)
    if result.outcome == "failed":
        raise Failed(brief or result)
    if result.outcome == "xpassed":
        item.add_marker(pytest.mark.xfail(reason=result.reason, strict=False, raises=Failed))


class Failed(pytest.fail.Exception, AssertionError):  # type: ignore[name-defined]
    """Both a pytest failure without a traceback and an `AssertionError`, which Hypothesis shrinks."""

    __module__ = "builtins"  # As for pytest's own.

    def __init__(self, result: Result | str) -> None:
        super().__init__(result if isinstance(result, str) else describe(result), pytrace=False)  # type: ignore[call-arg]
        self.ckpt_headline = result if isinstance(result, str) else headline(result)
