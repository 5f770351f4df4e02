"""One row of the table of exceptions to the general rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Quirk:
    """What the general rules get wrong about some model types, and why.

    `types` holds model types, separated by spaces. A row also applies where such a type is a sub-config
    of another. `start` is what the default config needs to describe a model at all, and is not applied
    to a user's config. `sizes` replaces the outcome of the general rules, with a nested mapping for a
    sub-config; `keep` names settings that they must leave alone. `head` names the class to build.
    `versions` narrows a row to some versions of transformers.
    """

    types: str
    reason: str
    sizes: Mapping[str, Any] = field(default_factory=dict)
    keep: tuple[str, ...] = ()
    start: Mapping[str, Any] = field(default_factory=dict)
    head: str | None = None
    versions: str = ""


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, at every depth."""
    result = dict(base)
    for name, value in changes.items():
        both = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        result[name] = merged(base[name], value) if both else value
    return result
