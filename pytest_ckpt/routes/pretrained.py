"""A library's own save and load: `save_pretrained` and `from_pretrained`, and timm's form of them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest, mock

import torch
import transformers
from torch import nn

from pytest_ckpt.compat.transformers import DTYPE_ARGUMENT, other_formats
from pytest_ckpt.core.declared import Context, Route
from pytest_ckpt.routes.state_dicts import whole_state
from pytest_ckpt.state.containers import Bundle, as_module, is_bundle, map_modules, members, with_members
from pytest_ckpt.state.wrappers import class_of, clean_name, is_from, unwrap


def save_pretrained(model: Any, path: Path, ctx: Context, shards: int = 1, **options: Any) -> None:
    if getattr(model, "is_distributed_loading_by_transformers", False):  # It gathers by itself.
        model.save_pretrained(path, **options)
        return
    states: dict[nn.Module, dict[str, Any]] = {}

    def gather(module: nn.Module) -> nn.Module:
        states[unwrap(module)] = whole_state(module, ctx)
        return unwrap(module)

    bare = map_modules(model, gather)
    if ctx.rank != 0:
        return
    if shards > 1:
        distinct = {each.data_ptr(): each.nbytes for state in states.values() for each in state.values()}
        options["max_shard_size"] = max(sum(distinct.values()) // shards, 1)
    with ExitStack() as stack:
        for module, state in states.items() if ctx.sharding else ():
            stack.enter_context(_answering_with(state, module))
        _save(bare, path, options)


@contextmanager
def _answering_with(state: dict[str, Any], model: nn.Module) -> Iterator[None]:
    """Only a transformers model takes a state dict. Others ask themselves, or their layers, for one."""
    if isinstance(model, transformers.PreTrainedModel):
        with mock.patch.dict(vars(model), save_pretrained=partial(model.save_pretrained, state_dict=state)):
            yield
        return

    def below(prefix: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name.removeprefix(prefix): each for name, each in state.items() if name.startswith(prefix)}

    with ExitStack() as stack:
        for name, module in model.named_modules():
            answer = partial(below, clean_name(f"{name}.").lstrip("."))
            stack.enter_context(mock.patch.dict(vars(module), state_dict=answer))
        yield


def _save(value: Any, path: Path, options: Mapping[str, Any]) -> None:
    if _goes_part_by_part(value):
        for name, part in _parts(value).items():
            _save(part, path / name, options)
    elif _is_timms(value):
        from timm.models import save_for_hf

        save_for_hf(value, path)
    elif isinstance(value, nn.Module) or is_bundle(value):
        takes = inspect.signature(value.save_pretrained).parameters
        is_open = any(each.kind is each.VAR_KEYWORD for each in takes.values())
        if "create_model_card" in takes:  # It runs the model, which rank 0 cannot do alone if it is sharded.
            options = {**options, "create_model_card": False}
        value.save_pretrained(path, **{name: options[name] for name in options if is_open or name in takes})
    else:
        value.save_pretrained(path)


def save_in_shards(model: Any, path: Path, ctx: Context) -> None:
    save_pretrained(model, path, ctx, shards=3)
    if ctx.rank == 0 and not any(path.rglob("*.index.json")):
        raise SkipTest("the model's tensors do not split into several shards")


def save_diffusers_as_bin(model: Any, path: Path, ctx: Context) -> None:
    inner = unwrap(model) if isinstance(model, nn.Module) else model
    if not is_from("diffusers", inner):
        raise SkipTest("the second format is tried only for diffusers")
    save_pretrained(model, path, ctx, safe_serialization=False)


def load_pretrained(fresh: Any, path: Path) -> Any:
    if _goes_part_by_part(fresh):
        return with_members(
            fresh, {name: load_pretrained(part, path / name) for name, part in _parts(fresh).items()}
        )
    inner: Any = unwrap(fresh) if isinstance(fresh, nn.Module) else fresh
    cls = class_of(inner)
    if isinstance(inner, transformers.PreTrainedModel):
        return cls.from_pretrained(path, **{DTYPE_ARGUMENT: "auto"})  # transformers 4 defaults to float32.
    if is_from("sentence_transformers", inner):
        return cls(str(path), device="cpu", trust_remote_code=getattr(inner, "trust_remote_code", False))
    if _is_timms(inner):
        return _load_by_timm(inner, path)
    if is_from("transformers.pipelines", inner):
        return transformers.pipeline(inner.task, str(path), device="cpu", **{DTYPE_ARGUMENT: "auto"})
    if is_from("diffusers", inner) and is_bundle(inner):
        dtypes = {name: each.dtype for name, each in inner.components.items() if isinstance(each, nn.Module)}
        return cls.from_pretrained(path, torch_dtype={**dtypes, "default": inner.dtype})
    if is_from("diffusers", inner) and isinstance(inner, nn.Module):
        return cls.from_pretrained(path, torch_dtype=inner.dtype)
    return cls.from_pretrained(path)


def _is_timms(value: Any) -> bool:
    """timm cannot export what it builds with `features_only`, which has no `num_classes`."""
    return is_from("timm", value) and hasattr(value, "pretrained_cfg") and hasattr(value, "num_classes")


def _load_by_timm(fresh: nn.Module, path: Path) -> Any:
    """Its config has no dtype, so the load is told the model's, as a load by diffusers is."""
    import timm

    dtype = next(fresh.parameters()).dtype
    options = {} if dtype == torch.float32 else {"dtype": dtype}
    return timm.create_model(f"local-dir:{path}", pretrained=True, **options)


def _lacking(value: Any) -> list[str]:
    if _is_timms(value):
        return []
    has_own_loader = is_from("sentence_transformers", value) or is_from("transformers.pipelines", value)
    needs = ["save_pretrained", *([] if has_own_loader else ["from_pretrained"])]
    return [name for name in needs if not inspect.getattr_static(value, name, None)]


def _goes_part_by_part(value: Any) -> bool:
    """A bundle that cannot save and load itself gets a folder for each part."""
    return is_bundle(value) and bool(_lacking(value))


def _parts(bundle: Any) -> dict[str, Any]:
    """Every entry of a dict is a part. Of an object, the attributes are that could be saved."""
    return {
        name: each
        for name, each in members(bundle).items()
        if each is not None
        if isinstance(bundle, Mapping) or isinstance(each, nn.Module) or is_bundle(each) or not _lacking(each)
    }


def refuse_unsuited(model: Any) -> None:
    if _goes_part_by_part(model):
        for part in _parts(model).values():
            refuse_unsuited(part)
    elif lacking := _lacking(model):
        raise SkipTest(f"route pretrained needs {lacking[0]}, which {type(model).__name__} lacks")
    elif type(model).__name__ == "EMAModel":
        raise SkipTest("an EMAModel's from_pretrained needs more than a path, so give it a route of your own")
    elif isinstance(model, nn.Module) or is_bundle(model):
        map_modules(model, refuse_adapters)


def refuse_unshardable(model: Any) -> None:
    refuse_unsuited(model)
    if not any(map(_writes_shards, _outermost_modules(as_module(model)))):
        raise SkipTest(f"the save of a {type(model).__name__} takes no max_shard_size")


def _outermost_modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, Bundle):
        return [unwrap(model)]
    return [module for child in model.children() for module in _outermost_modules(child)]


def _writes_shards(module: nn.Module) -> bool:
    """A subclass may hand the argument on without naming it."""
    saves = (cls.save_pretrained for cls in type(module).__mro__ if hasattr(cls, "save_pretrained"))
    return any("max_shard_size" in inspect.signature(save).parameters for save in saves)


def refuse_adapters(model: Any) -> Any:
    """Any other library's `save_pretrained` writes the whole model, and so is held to all of it."""
    if hasattr(model, "peft_config") and (is_from("peft", model) or is_from("transformers", model)):
        raise SkipTest("save_pretrained writes only this model's adapter, which the peft route tests")
    return model


PRETRAINED = Route(
    "pretrained",
    save_pretrained,
    load_pretrained,
    prepare=refuse_unsuited,
    earlier=[partial(save_pretrained, **options) for options in ({"shards": 3}, *other_formats())],
    later=[save_diffusers_as_bin],
    resave=True,
)
PRETRAINED_SHARDED = Route(
    "pretrained-sharded",
    save_in_shards,
    load_pretrained,
    prepare=refuse_unshardable,
    earlier=[partial(save_pretrained, shards=7), save_pretrained],
    resave=True,
)
