"""`save_pretrained` and `from_pretrained`, as transformers and diffusers have them."""

from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest

import transformers

from pytest_ckpt.compat.transformers_models import DTYPE_ARGUMENT, other_formats
from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.routes.state import whole_state
from pytest_ckpt.state.wrappers import unwrap


def save_pretrained(model: Any, path: Path, ctx: Context, shards: int = 1, **options: Any) -> None:
    state = whole_state(model, ctx)
    if ctx.rank != 0:
        return
    if shards > 1:
        distinct = {tensor.data_ptr(): tensor.nbytes for tensor in state.values()}
        options["max_shard_size"] = max(sum(distinct.values()) // shards, 1)
    inner: Any = unwrap(model)
    if ctx.sharding:
        if isinstance(inner, transformers.PreTrainedModel):
            options["state_dict"] = state
        else:  # diffusers takes no state dict, and asks the model for one.
            inner.state_dict = lambda: state
    try:
        inner.save_pretrained(path, **options)
    finally:
        vars(inner).pop("state_dict", None)


def save_in_shards(model: Any, path: Path, ctx: Context) -> None:
    save_pretrained(model, path, ctx, shards=3)
    if ctx.rank == 0 and not any(path.glob("*.index.json")):
        raise SkipTest("the model's tensors do not split into several shards")


def load_pretrained(fresh: Any, path: Path) -> Any:
    inner = unwrap(fresh)
    # `fully_shard` gives a model a class of its own making.
    cls: Any = next(each for each in type(inner).__mro__ if not each.__name__.startswith("FSDP"))
    if isinstance(inner, transformers.PreTrainedModel):
        return cls.from_pretrained(path, **{DTYPE_ARGUMENT: "auto"})  # transformers 4 defaults to float32.
    is_diffusers = any(each.__module__.startswith("diffusers.") for each in cls.__mro__)
    return cls.from_pretrained(path, torch_dtype=inner.dtype) if is_diffusers else cls.from_pretrained(path)


def refuse_adapters(model: Any) -> Any:
    if hasattr(model, "peft_config"):
        raise SkipTest("save_pretrained writes only this model's adapter, which the peft route tests")
    return model


_NEEDS = ("save_pretrained", "from_pretrained")

PRETRAINED = Route(
    "pretrained",
    save_pretrained,
    load_pretrained,
    prepare=refuse_adapters,
    needs=_NEEDS,
    earlier=[save_in_shards, *(partial(save_pretrained, **options) for options in other_formats())],
    resave=True,
)
PRETRAINED_SHARDED = Route(
    "pretrained-sharded",
    save_in_shards,
    load_pretrained,
    prepare=refuse_adapters,
    needs=_NEEDS,
    earlier=[partial(save_pretrained, shards=7), save_pretrained],
    resave=True,
)
