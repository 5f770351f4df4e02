"""Tiny models, tied and untied."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from pytest_ckpt.compat.transformers import config_class, construct, silence
from pytest_ckpt.core.errors import BadInput, CannotRun, choose
from pytest_ckpt.core.job import DTYPES
from pytest_ckpt.state.fill import fill
from pytest_ckpt.zoo.catalog import model_class, resolve
from pytest_ckpt.zoo.quirks import merged, quirk_of
from pytest_ckpt.zoo.shrink import check_depth, shrink
from pytest_ckpt.zoo.sizes import limit_of

MOST_PARAMETERS = 2_000_000
_FORMS = {True: "tied", False: "untied"}


def build_tiny(
    architecture: str,
    *,
    tied: bool | None = None,
    dtype: torch.dtype | None = None,
    config: Mapping[str, Any] | None = None,
) -> nn.Module:
    """A tiny model of a model type or class name. `config` overrides settings after shrinking."""
    full, cls = _full_size(architecture)
    if not config:
        return build_shrunk(full, cls, tied=tied, dtype=dtype)
    check_depth(config)
    # The size is the caller's own choice here, and so is a setting that the library refuses.
    try:
        model = construct(
            cls, shrink(_restructured(full, config), tied, config), dtype or torch.get_default_dtype()
        )
    except Exception as error:
        _shrunk_on_meta(full, cls, tied)
        raise BadInput(f"{cls.__name__} cannot be built with {dict(config)}: {_reason(error)}") from error
    _require_form(model, tied)
    return model


def build_shrunk(
    config: PretrainedConfig, cls: type, *, tied: bool | None = None, dtype: torch.dtype | None = None
) -> nn.Module:
    """A tiny `cls` with the structure that `config` describes."""
    try:
        small, on_meta = _shrunk_on_meta(config, cls, tied)
    except CannotRun as error:
        if tied is None:
            raise
        _shrunk_on_meta(config, cls, None)  # Raises if the form is not to blame.
        raise BadInput(
            f"{cls.__name__} cannot be {_FORMS[tied]}: {_reason(error.__cause__ or error)}"
        ) from error
    _require_form(on_meta, tied)
    return construct(cls, small, dtype or torch.get_default_dtype())


def forms(architecture: str) -> list[bool]:
    """Which of tied (True) and untied (False) the architecture can really be."""
    return list(blueprints(architecture)[1])


def blueprints(architecture: str) -> tuple[type, dict[bool, PretrainedConfig]]:
    """The class and each form's tiny config, from which to build without shrinking and sizing again."""
    full, cls = _full_size(architecture)
    found = {}
    for tied in (True, False):
        with contextlib.suppress(CannotRun):  # Some refuse one of the forms.
            small, on_meta = _shrunk_on_meta(full, cls, tied)
            if is_tied(on_meta) == tied:
                found[tied] = small
    if not found:
        small, on_meta = _shrunk_on_meta(full, cls, None)
        found[is_tied(on_meta)] = small
    return cls, found


def is_tied(model: nn.Module) -> bool:
    """Whether the output embeddings, or for a model without them any parameter, have a second name."""
    named = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    head = None
    with contextlib.suppress(AttributeError, NotImplementedError):
        head = model.get_output_embeddings().weight  # type: ignore[operator]
    return named.count(id(head)) > 1 if isinstance(head, nn.Parameter) else len(set(named)) < len(named)


def _full_size(architecture: str) -> tuple[PretrainedConfig, type]:
    """The full-size config of an architecture, and the class to build."""
    model_type, class_name = resolve(architecture)
    cls = model_class(model_type, class_name)
    with _or_cannot_run(cls), silence():
        return config_class(model_type)(**copy.deepcopy(dict(quirk_of(model_type).start))), cls


def _restructured(full: PretrainedConfig, overrides: Mapping[str, Any]) -> PretrainedConfig:
    """The config with those overrides that are not sizes, so that it derives its lists from them."""
    switches = {
        name: value
        for name, value in overrides.items()
        if limit_of(name) is None and not name.endswith("_config")
    }
    try:
        with silence():
            return type(full)(**copy.deepcopy(merged(quirk_of(full.model_type).start, switches)))
    except Exception:  # They suit only the tiny sizes.
        return full


def _shrunk_on_meta(
    config: PretrainedConfig, cls: type, tied: bool | None
) -> tuple[PretrainedConfig, nn.Module]:
    """The tiny config, and its model on the meta device, where a size costs no memory."""
    with _or_cannot_run(cls), silence():
        small = shrink(config, tied, {})
        try:
            return small, _sized(cls, small, torch.device("meta"))
        except (NotImplementedError, RuntimeError) as error:
            if "meta" not in str(error):
                raise
        # The constructor reads a tensor's values. Emptying only the parameters sizes it, but loses ties.
        from accelerate import init_empty_weights

        _sized(cls, small, init_empty_weights())
        return small, _sized(cls, small, torch.device("cpu"))


def _sized(cls: type, config: PretrainedConfig, place: contextlib.AbstractContextManager[Any]) -> nn.Module:
    with torch.random.fork_rng(devices=[]), place:
        model = construct(cls, copy.deepcopy(config), torch.get_default_dtype())
    size = sum(parameter.numel() for parameter in model.parameters())
    if size > MOST_PARAMETERS:
        raise CannotRun(f"{cls.__name__} shrinks to {size:,} parameters, above {MOST_PARAMETERS:,}")
    return model


def _require_form(model: nn.Module, tied: bool | None) -> None:
    if tied is not None and is_tied(model) != tied:
        raise BadInput(
            f"{type(model).__name__} cannot be {_FORMS[tied]}: tie_word_embeddings={tied} has no effect"
        )


@contextlib.contextmanager
def _or_cannot_run(cls: type) -> Iterator[None]:
    try:
        yield
    except CannotRun:
        raise
    except Exception as error:
        raise CannotRun(f"{cls.__name__} cannot be built: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    text = " ".join(str(error).split())
    # transformers follows the name of a missing package with a paragraph on how to install it.
    return (
        text.split(" but it was not found")[0]
        if isinstance(error, ImportError)
        else f"{type(error).__name__}: {text}"
    )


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
