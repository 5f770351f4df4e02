"""What the zoo needs of transformers' configs and Auto tables, across versions."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig

# The setting that holds, by layer index, the settings in which a layer departs from the others.
PER_LAYER = "per_layer_config"


@functools.cache
def auto_tables() -> dict[str, dict[str, tuple[str, ...]]]:
    """The class names of each model type, by task: `CAUSAL_LM`, `CTC`, ..., and `""` for the bare model."""
    from transformers.models.auto import modeling_auto

    tables = {}
    for name, table in vars(modeling_auto).items():
        if name.startswith("MODEL_") and name.endswith("_NAMES"):
            task = name.removesuffix("_NAMES").removesuffix("_MAPPING").removeprefix("MODEL")
            tables[task.removeprefix("_FOR_")] = {
                model_type: (classes,) if isinstance(classes, str) else tuple(classes)
                for model_type, classes in table.items()
            }
    return tables


def config_class(model_type: str) -> Any:
    return transformers.CONFIG_MAPPING[model_type]


def exported_class(model_type: str, name: str) -> type:
    """A model class by name. A few that the Auto tables list are missing from the top-level package."""
    if found := getattr(transformers, name, None):
        return found  # type: ignore[no-any-return]
    module = config_class(model_type).__module__.replace(".configuration_", ".modeling_")
    return getattr(__import__(module, fromlist=[name]), name)  # type: ignore[no-any-return]


def declared_settings(config: PretrainedConfig) -> Mapping[str, Any]:
    """The settings that a config's class names, with their defaults: fields in 5, arguments in 4."""
    declared: dict[str, Any] = {}
    for base in reversed(type(config).__mro__[:-1]):
        if "__dataclass_fields__" in vars(base):
            declared |= {field.name: field.default for field in dataclasses.fields(base)}
        if "__init__" in vars(base):
            for name, argument in list(inspect.signature(vars(base)["__init__"]).parameters.items())[1:]:
                if argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL):
                    declared[name] = argument.default
    return declared


def stored_settings(config: PretrainedConfig) -> dict[str, Any]:
    """The settings of a config, under the names that its constructor takes. Sub-configs stay objects."""
    settings = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    for name in ("out_features", "out_indices"):  # A backbone keeps these behind properties.
        if f"_{name}" in vars(config):
            settings[name] = vars(config)[f"_{name}"]
    if spec := vars(config).get("_heterogeneity_spec"):
        settings[PER_LAYER] = dict(spec.per_layer_overrides)
    return settings


def takes_mrope(config: PretrainedConfig) -> bool:
    """Whether the model splits its rotary frequencies among axes, by sections that the config may omit."""
    return "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ())


def construct(cls: Any, config: PretrainedConfig, dtype: torch.dtype) -> torch.nn.Module:
    """A model whose parameters are created in `dtype`, as `AutoModel.from_config` creates them."""
    keyword = "dtype" if "dtype" in vars(config) else "torch_dtype"
    # `_from_config` would choose the attention kernel anew.
    kernel = vars(config).get("_attn_implementation_internal")
    options = {keyword: dtype} | ({"attn_implementation": kernel} if kernel else {})
    default = torch.get_default_dtype()
    try:
        model: torch.nn.Module = cls._from_config(config, **options)
    finally:  # transformers 4 leaves the default changed when the constructor raises.
        torch.set_default_dtype(default)
    return model


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Hides what is said of configs and models that are only looked at, and never handed out."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
