"""Built-in models that the server builds and fills once for all tests of a case. Each fork has a copy."""

from collections.abc import Callable, Collection

import torch
from torch import nn

from pytest_ckpt.state.fill import fill, seed_everything
from pytest_ckpt.state.state import read_module
from pytest_ckpt.zoo.builders import Tiny

SOURCE_SEED, FRESH_SEED = 1, 2

_cache: dict[tuple[object, str | None, int, frozenset[str]], nn.Module] = {}


def cache_models(build: Tiny, dtype: str | None) -> None:
    """Keep this case's two models, and those of no other case."""
    for key in [key for key in _cache if key[0] != build]:
        del _cache[key]
    avoid: frozenset[str] = frozenset()
    for seed in (SOURCE_SEED, FRESH_SEED):
        _cache[build, dtype, seed, avoid] = model = built(build, dtype, seed)
        fill(model, seed, avoid)
        # Reading it also fills Python's caches for the model's classes, which each fork would have to.
        avoid = frozenset(read_module(model).digests().values())


def take_filled(build: object, dtype: str | None, seed: int, avoid: Collection[str]) -> nn.Module | None:
    """The model that `built` and `fill` would give, if it is cached. It is handed out once."""
    return _cache.pop((build, dtype, seed, frozenset(avoid)), None) if isinstance(build, Tiny) else None


def built(build: Callable[[], nn.Module], dtype: str | None, seed: int) -> nn.Module:
    """What `build` returns from this seed and in this dtype."""
    seed_everything(seed)
    if dtype is None:
        return build()
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        return build()
    finally:
        torch.set_default_dtype(torch.float32)
