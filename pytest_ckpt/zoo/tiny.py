"""The public `tiny_model`."""

from collections.abc import Mapping
from typing import Any

import torch

from pytest_ckpt.core.errors import choose
from pytest_ckpt.core.job import DTYPES
from pytest_ckpt.state.fill import fill
from pytest_ckpt.zoo.build import build_tiny


def tiny_model(
    architecture: str,
    *,
    tied: bool | None = None,
    dtype: torch.dtype | str | None = None,
    config: Mapping[str, Any] | None = None,
) -> Any:
    """A tiny transformers model in eval mode, filled with seeded values. Nothing is downloaded.

    Args:
        architecture: A model type such as `"llama"`, or a class name such as `"LlamaForCausalLM"`.
        tied: Whether the embeddings are tied. A form that the architecture cannot take is a `ValueError`.
        dtype: The dtype to build in.
        config: Settings that override the shrunk config's.
    """
    if isinstance(dtype, str):
        dtype = getattr(torch, choose("dtype", dtype, DTYPES))
    assert not isinstance(dtype, str)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = build_tiny(architecture, tied=tied, dtype=dtype, config=config)
    fill(model, seed=0)
    return model.eval()
