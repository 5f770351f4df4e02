"""Hear what code warns of, and what the loaders list as missing or unexpected."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from pytest_ckpt.compat import transformers_models
from pytest_ckpt.workers.pickling import is_library_file

# Remarks on code rather than on a checkpoint.
_ON_CODE = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ImportWarning, ResourceWarning)


@dataclass
class Heard:
    """`unfilled` are keys that a `load_state_dict` did not find; other code may have filled them since."""

    messages: list[str] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)
    unfilled: set[str] = field(default_factory=set)
    unexpected: set[str] = field(default_factory=set)
    mismatched: set[str] = field(default_factory=set)


@contextmanager
def listening(relay: Callable[[str], None] | None = None) -> Iterator[Heard]:
    """Collect warnings and log records of WARNING and above, even from loggers that were turned down."""
    heard = Heard()
    transformers_models.forget_warnings()
    call_handlers, is_enabled_for = logging.Logger.callHandlers, logging.Logger.isEnabledFor

    def add(text: str, source: str) -> None:
        is_deprecation = is_library_file(source) and "deprecat" in text.lower()
        if not is_deprecation and text not in heard.messages:
            heard.messages.append(text)
            if relay:
                relay(text)

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in ("warnings", "_py_warnings"):
            frame = frame.f_back
        if not issubclass(category, _ON_CODE):
            add(f"{category.__name__}: {message}", frame.f_code.co_filename)

    def handle(self: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            try:
                add(record.getMessage(), record.pathname)
            except TypeError:  # Arguments that do not fit the format.
                add(str(record.msg), record.pathname)
        else:
            call_handlers(self, record)

    def is_enabled(self: logging.Logger, level: int) -> bool:
        return level >= logging.WARNING or is_enabled_for(self, level)

    with (
        warnings.catch_warnings(action="always"),
        _replaced(warnings, "showwarning", show),
        _replaced(logging.Logger, "callHandlers", handle),
        _replaced(logging.Logger, "isEnabledFor", is_enabled),
    ):
        yield heard


@contextmanager
def listening_to_loaders() -> Iterator[Heard]:
    """`listening`, and also the lists that `from_pretrained` and `load_state_dict` return."""
    load_state_dict = nn.Module.load_state_dict
    inside = 0
    used: set[str] = set()

    @contextmanager
    def around_from_pretrained() -> Iterator[dict[str, Any]]:
        nonlocal inside
        report: dict[str, Any] = {}
        inside += 1
        try:
            yield report
        finally:
            inside -= 1
        heard.missing.update(report.get("missing_keys", ()))
        heard.unexpected.update(report.get("unexpected_keys", ()))
        heard.mismatched.update(
            key if isinstance(key, str) else key[0] for key in report.get("mismatched_keys", ())
        )

    def load(self: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        keys = load_state_dict(self, state_dict, *args, **kwargs)
        if not inside:
            # A state dict may be offered to several modules in turn, or come in several parts.
            used.update(set(state_dict) - set(keys.unexpected_keys))
            heard.unfilled = (heard.unfilled | set(keys.missing_keys)) - used
            heard.unexpected = (heard.unexpected | set(keys.unexpected_keys)) - used
        return keys

    with (
        listening() as heard,
        transformers_models.reporting_loads(around_from_pretrained),
        _replaced(nn.Module, "load_state_dict", load),
    ):
        yield heard


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
