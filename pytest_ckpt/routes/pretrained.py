"""`save_pretrained` and `from_pretrained`, as transformers, diffusers and sentence-transformers have them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest, mock

import transformers
from torch import nn

from pytest_ckpt.compat.transformers_models import DTYPE_ARGUMENT, other_formats
from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.routes.state import whole_state
from pytest_ckpt.state.bundles import is_bundle, map_modules, members, with_members
from pytest_ckpt.state.wrappers import clean_name, unwrap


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
    if not any(each.__module__.startswith("diffusers.") for each in type(inner).__mro__):
        raise SkipTest("only diffusers still writes two formats")
    save_pretrained(model, path, ctx, safe_serialization=False)


def load_pretrained(fresh: Any, path: Path) -> Any:
    if _goes_part_by_part(fresh):
        return with_members(
            fresh, {name: load_pretrained(part, path / name) for name, part in _parts(fresh).items()}
        )
    inner: Any = unwrap(fresh) if isinstance(fresh, nn.Module) else fresh
    # `fully_shard` gives a model a class of its own making.
    cls: Any = next(each for each in type(inner).__mro__ if not each.__name__.startswith("FSDP"))
    if isinstance(inner, transformers.PreTrainedModel):
        return cls.from_pretrained(path, **{DTYPE_ARGUMENT: "auto"})  # transformers 4 defaults to float32.
    if _is_from("sentence_transformers", inner):
        return cls(str(path), device="cpu")
    if _is_from("transformers.pipelines", inner):
        return transformers.pipeline(inner.task, str(path), device="cpu", **{DTYPE_ARGUMENT: "auto"})
    if _is_from("diffusers", inner) and is_bundle(inner):
        dtypes = {name: each.dtype for name, each in inner.components.items() if isinstance(each, nn.Module)}
        return cls.from_pretrained(path, torch_dtype={**dtypes, "default": inner.dtype})
    if _is_from("diffusers", inner) and isinstance(inner, nn.Module):
        return cls.from_pretrained(path, torch_dtype=inner.dtype)
    return cls.from_pretrained(path)


def _is_from(package: str, value: Any) -> bool:
    return any(each.__module__.startswith(f"{package}.") for each in type(value).__mro__)


def _lacking(value: Any) -> list[str]:
    has_own_loader = _is_from("sentence_transformers", value) or _is_from("transformers.pipelines", value)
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


def refuse_adapters(model: Any) -> Any:
    if hasattr(model, "peft_config"):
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
    prepare=refuse_unsuited,
    earlier=[partial(save_pretrained, shards=7), save_pretrained],
    resave=True,
)
