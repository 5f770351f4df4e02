"""Special tokens, moved into a vocabulary that has shrunk."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

TOKEN = re.compile(
    r"(token|pad|bos|eos|mask|unk|sep|start|end)_(id|ids|index)$|suppress_tokens$|^padding_idx$"
)
_VOCABULARY = re.compile(r"^(text_)?vocab(ulary)?_size$")


def leaves(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Every value with its name, out of sub-configs and lists too."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from leaves(value)
        else:
            for each in value if isinstance(value, list | tuple) else [value]:
                yield str(name), each


def special_tokens(settings: Mapping[str, Any]) -> set[int]:
    return {value for name, value in leaves(settings) if type(value) is int and TOKEN.search(name)}


def fit_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """Moves tokens beyond the vocabulary to its top. Equal ones stay equal, across sub-configs too."""
    sizes = [size for name, size in leaves(settings) if _VOCABULARY.search(name) and type(size) is int]
    if not sizes:
        return settings
    size = max(sizes)
    tokens = special_tokens(settings)
    free = [token for token in reversed(range(size)) if token not in tokens] or [size - 1]
    beyond = sorted((token for token in tokens if token >= size), reverse=True)
    moves = {token: free[at % len(free)] for at, token in enumerate(beyond)}

    def moved(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(str(key), each) for key, each in value.items()}
        if not TOKEN.search(name):
            return value
        if isinstance(value, list | tuple):
            return [moved(name, each) for each in value]
        return moves.get(value, value) if type(value) is int else value

    return {name: moved(name, value) for name, value in settings.items()}
