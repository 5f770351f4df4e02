"""The ways in which a request ends without a verdict."""

import difflib
from collections.abc import Iterable


class BadInput(ValueError):
    """The user asked for something that cannot be. The message names the cause."""


class CannotRun(Exception):
    """A test cannot be judged here. It becomes a skip, and the message is its reason."""


def canonical(name: str) -> str:
    """The spelling under which names are matched: letter case and `-` or `_` do not count."""
    return name.strip().lower().replace("_", "-")


def unknown(kind: str, name: str, known: Iterable[str]) -> BadInput:
    """The error for a name that is not among `known`, with its close matches."""
    by_spelling = {canonical(each): each for each in known}
    message = f"unknown {kind} {name!r}."
    if close := difflib.get_close_matches(canonical(name), by_spelling, n=3):
        message += f" Did you mean {' or '.join(repr(by_spelling[each]) for each in close)}?"
    if 0 < len(by_spelling) <= 25:
        message += f" Choose from: {', '.join(by_spelling.values())}."
    return BadInput(message)


def choose(kind: str, name: str, known: Iterable[str]) -> str:
    """The member of `known` that `name` stands for."""
    names = list(known)
    if name in names:
        return name
    for each in names:
        if canonical(each) == canonical(name):
            return each
    raise unknown(kind, name, names)
