"""Long lists of names, in one line."""

from collections.abc import Sequence


def more(count: int) -> str:
    return f"  (+ {count} more)" if count > 0 else ""


def listed(names: Sequence[str], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
