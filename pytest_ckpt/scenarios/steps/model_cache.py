"""Built-in models that the server builds once for all tests of a case. Each fork has a copy of its own.

They are as `build` returned them: filling, and all that follows, happens in the ranks.
"""

from collections.abc import Callable

import torch
from torch import nn

from pytest_ckpt.state.fill import seed_everything
from pytest_ckpt.zoo.builders import Tiny

SOURCE_SEED, FRESH_SEED = 1, 2

_cache: dict[tuple[Tiny, str | None, int], nn.Module] = {}


def cache_models(build: Tiny, dtype: str | None) -> None:
    """Keep this case's two models, and those of no other case."""
    for key in [key for key in _cache if key[0] != build]:
        del _cache[key]
    for seed in (SOURCE_SEED, FRESH_SEED):
        _cache[build, dtype, seed] = built(build, dtype, seed)


def built(build: Callable[[], nn.Module], dtype: str | None, seed: int) -> nn.Module:
    """What `build` returns from this seed and in this dtype. A cached model is handed out once."""
    seed_everything(seed)
    if isinstance(build, Tiny) and (build, dtype, seed) in _cache:
        return _cache.pop((build, dtype, seed))
    if dtype is None:
        return build()
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        return build()
    finally:
        torch.set_default_dtype(torch.float32)
