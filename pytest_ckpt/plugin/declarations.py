"""The cases and routes that hooks return, each with the conftest that it came from."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Generic

import pytest

from pytest_ckpt.core.case import Case
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.route import Route
from pytest_ckpt.workers.shipped import T


@dataclass(frozen=True)
class Declared(Generic[T]):
    """`conftest` is None for what a plugin declares."""

    value: T
    conftest: Path | None


class Declarations:
    """Conftests load all through collection, so ask again at any time. Each hook is called once."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._answers: dict[object, list[Declared[Any]]] = {}

    def cases(self) -> list[Declared[Case]]:
        return self._ask("pytest_ckpt_cases", Case)

    def routes(self) -> list[Declared[Route]]:
        return self._ask("pytest_ckpt_routes", Route)

    def _ask(self, hook: str, kind: type[T]) -> list[Declared[T]]:
        found = []
        for implementation in getattr(self._config.hook, hook).get_hookimpls():
            if implementation not in self._answers:
                self._answers[implementation] = self._call(hook, implementation, kind)
            found += self._answers[implementation]
        return found

    def _call(self, hook: str, implementation: Any, kind: type[T]) -> list[Declared[T]]:
        file = (
            Path(implementation.plugin.__file__ or "")
            if isinstance(implementation.plugin, ModuleType)
            else None
        )
        where = f"{hook} in {file or implementation.plugin_name}"
        try:
            answer = implementation.function(*[self._config][: len(implementation.argnames)])
            values = list(answer) if isinstance(answer, Iterable) else [] if answer is None else [answer]
        except BadInput as error:
            raise BadInput(f"{where}: {error}") from None
        except Exception as error:
            raise BadInput(f"{where} raised {type(error).__name__}: {error}") from None
        for value in values:
            if not isinstance(value, kind):
                raise BadInput(
                    f"{where} must return a list of {kind.__name__}, but gave a {type(value).__name__}"
                )
        return [Declared(value, file if file and file.name == "conftest.py" else None) for value in values]
