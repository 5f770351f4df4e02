"""Checks of what users declare, so that a mistake is named where it was made."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pytest_ckpt.core.errors import BadInput, unknown
from pytest_ckpt.core.result import CODES


def check_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise BadInput(f"a {kind}'s name must be one line of text, not {name!r}")


def takes_ctx(function: Callable[..., Any]) -> bool:
    return takes(function, "ctx")


def takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def check_function(owner: str, function: Any, role: str, *parameters: str, ctx: bool = False) -> None:
    """Raise unless `function` can be called as `role(*parameters)`."""
    listed = ", ".join(parameters)
    form = f"{role}({listed})" + (f" or {role}({listed}, ctx)" if ctx else "")
    form += " or saves(name, tensor), with these names" * (form.startswith("saves(name) "))
    if not callable(function) or (hasattr(function, "state_dict") and not isinstance(function, type)):
        raise BadInput(f"{owner}: {role} must be a function, {form}, not a {type(function).__name__}")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return  # A builtin need not tell its signature.
    try:
        signature.bind(*parameters, **({"ctx": None} if ctx and takes_ctx(function) else {}))
    except TypeError:
        raise BadInput(f"{owner}: {role}{signature} has the wrong signature. Write {form}.") from None


def texts(what: str, value: Any) -> tuple[str, ...]:
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(each, str | re.Pattern) for each in found):
        raise BadInput(f"{what} must be a string or a list of strings, not {value!r}")
    return found


def patterns(owner: str, value: str | Iterable[str]) -> tuple[str, ...]:
    found = texts(owner, value)
    for pattern in found:
        try:
            compiled = re.compile(pattern)
        except re.error as error:
            raise BadInput(f"{owner}: {pattern!r} is not a regular expression: {error}") from None
        if not compiled.pattern.strip() or ("" in compiled.pattern.split("|") and compiled.search("")):
            raise BadInput(f"{owner}: {pattern!r} is empty, and so would accept everything")
    return found


def check_xfail(owner: str, xfail: Mapping[str, str]) -> None:
    if not isinstance(xfail, Mapping):
        raise BadInput(f"{owner}: xfail must be a dict of finding code to reason, not {xfail!r}")
    for key in xfail:
        code, colon, pattern = str(key).partition(":")
        patterns(f"{owner}: xfail", [pattern] if colon else [])
        if code not in CODES:
            raise BadInput(f"{owner}: {unknown('finding code', code, CODES)}")
