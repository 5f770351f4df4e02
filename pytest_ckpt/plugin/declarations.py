"""The cases and routes that hooks return, each with the conftest that it came from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import pytest
from pluggy import HookImpl

from pytest_ckpt.core.case import Case
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.route import Route
from pytest_ckpt.core.script import Script

T = TypeVar("T", Case, Route, Script)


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
