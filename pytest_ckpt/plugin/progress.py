"""Say what a long wait is for, past pytest's capture."""

import contextlib
import time

import pytest

_PATIENCE = 1.0
_EVERY = 10.0  # Seconds between lines in a log, where one cannot be rewritten.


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

    def close(self) -> None:
        if self._is_live and self._shown_at is not None:
            say(self._config, "", rewrite=True)
