"""What the plugin needs of transformers' configs, models and parallel plans, across versions."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
import transformers
from packaging.version import Version
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PretrainedConfig

from pytest_ckpt.core.errors import CannotRun

# The setting that holds, by layer index, the settings in which a layer departs from the others.
PER_LAYER = "per_layer_config"

VERSION = Version(transformers.__version__)

DTYPE_ARGUMENT = "dtype" if VERSION.release >= (4, 56) else "torch_dtype"

_CONFIG_KERNELS = ("_attn_implementation_internal", "_experts_implementation_internal")
# Up to 4.47, a model copies the choice into its modules, and picks an attention class by it.
_MODULE_KERNELS = ("_attn_implementation", "attn_implementation", "_use_sdpa")

Kernels = dict[str, dict[str, Any]]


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


def kernels(model: nn.Module) -> Kernels:
    """Each module's choice of attention and expert kernels."""
    found: Kernels = {}
    for name, module in model.named_modules():
        config = getattr(vars(module).get("config"), "__dict__", {})
        chosen = {key: config[key] for key in _CONFIG_KERNELS if key in config}
        chosen |= {key: vars(module)[key] for key in _MODULE_KERNELS if key in vars(module)}
        if type(module).__name__.endswith("Attention"):
            chosen["class"] = type(module).__name__
        if chosen:
            found[name] = chosen
    return found


def use_kernels(model: nn.Module, chosen: Kernels) -> None:
    for name, module in model.named_modules():
        for key, value in chosen.get(name, {}).items():
            if key in _MODULE_KERNELS:
                vars(module)[key] = value
            elif key in _CONFIG_KERNELS and hasattr(vars(module).get("config"), "__dict__"):
                vars(module.config)[key] = value
            elif key == "class" and value.replace("Sdpa", "") == type(module).__name__.replace("Sdpa", ""):
                twin = getattr(sys.modules.get(type(module).__module__), value, type(module))
                module.__class__ = twin


def _declared(model: nn.Module, attribute: str) -> Iterator[tuple[str, str]]:
    for prefix, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel):
            yield from (
                (f"{prefix}." if prefix else "", each) for each in getattr(module, attribute, None) or ()
            )


def unsaved_names(model: nn.Module) -> set[str]:
    """The tensors that the model declares it does not save."""
    return {prefix + name for prefix, name in _declared(model, "_keys_to_ignore_on_save")}


def is_kept_in_float32(model: nn.Module, name: str, dtype: str) -> bool:
    """Whether `from_pretrained` upcasts this tensor of a model in `dtype` on purpose."""
    attributes = ["_keep_in_fp32_modules_strict", *(["_keep_in_fp32_modules"] if dtype == "float16" else [])]
    parts = (part for attribute in attributes for _, part in _declared(model, attribute))
    return any(re.search(part.replace("*", ".*"), name) for part in parts)


def renamed_on_save(model: nn.Module) -> set[str]:
    """The tensors that transformers 5 saves under older names, those tied to them, and those names."""
    if not isinstance(model, transformers.PreTrainedModel):
        return set()
    from transformers.core_model_loading import revert_weight_conversion

    state = {name: each for name, each in model.state_dict(keep_vars=True).items() if torch.is_tensor(each)}
    saved = revert_weight_conversion(model, {name: each.detach().to("meta") for name, each in state.items()})
    kept = {id(each): name for name, each in reversed(state.items())}  # Of a tie, the first name is saved.
    return {name for name, each in state.items() if kept[id(each)] not in saved}.union(set(saved) - {*state})


def forget_warnings() -> None:
    """`warning_once` is a cache, which a fork inherits and a build fills."""
    transformers.utils.logging.warning_once.cache_clear()


def construct_again(model: nn.Module) -> None:
    """Run `type(model)(config)` for what it says. In a plain module, do so for each such model inside."""
    if not isinstance(model, transformers.PreTrainedModel):
        for child in model.children():
            construct_again(child)
        return
    from accelerate import init_empty_weights

    # The cheapest place first. A constructor that reads a tensor's values needs a later one.
    for place in (torch.device("meta"), init_empty_weights(), torch.device("cpu")):
        with contextlib.suppress(Exception), place:
            type(model)(model.config)
            return


def model_type(model: nn.Module) -> str:
    config = getattr(model, "config", None)
    declared = (
        config.get("model_type") if isinstance(config, Mapping) else getattr(config, "model_type", None)
    )
    return str(declared or type(model).__name__)


def other_formats() -> list[dict[str, Any]]:
    """Arguments that make `save_pretrained` write something other than safetensors."""
    return [{"safe_serialization": False}] if VERSION.major < 5 else []


def fsdp_arguments(version: int, state_dict_type: str, layers: list[str]) -> dict[str, Any]:
    """Keyword arguments for `TrainingArguments`. `layers` are the classes to wrap one by one."""
    config: dict[str, Any] = {"transformer_layer_cls_to_wrap": layers} if layers else {}
    if transformers.__version__.startswith("4."):
        os.environ.update(FSDP_VERSION=str(version), FSDP_STATE_DICT_TYPE=state_dict_type)
        return {"fsdp": "full_shard auto_wrap" if layers else "full_shard", "fsdp_config": config}
    config |= {"version": version, "state_dict_type": state_dict_type}
    return {"fsdp": True, "fsdp_config": config if layers else config | {"auto_wrap_policy": "NO_WRAP"}}


def allow_own_checkpoints() -> None:
    """transformers 4.44 loads its random state with a `torch.load` that a newer torch refuses."""
    if transformers.__version__.startswith("4.4"):
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"


def apply_own_plan(model: Any, mesh: DeviceMesh) -> None:
    """What `from_pretrained(distributed_config=...)` does, on the dimension `tp` of our mesh."""
    if not hasattr(model, "maybe_distribute_model"):
        raise CannotRun(
            f"transformers {transformers.__version__} applies its tensor-parallel plans only while it loads; "
            "upgrade it, or shard in the route's wrap with ctx.mesh"
        )
    from transformers.distributed import DistributedConfig
    from transformers.distributed.utils import TransformersDeviceMesh

    class Meshes(TransformersDeviceMesh):
        def get_mesh(self, dims: str | tuple[str, ...]) -> DeviceMesh:
            return mesh["tp"] if dims == "tp" else mesh

    size, config = mesh["tp"].size(), model.config.get_text_config()
    if (heads := getattr(config, "num_attention_heads", size)) % size:
        raise CannotRun(f"the model's {heads} attention heads do not divide among {size} ranks")
    ties = _untie(model)  # transformers cuts a model before it ties it.
    try:
        model.maybe_distribute_model(model, DistributedConfig(tp_size=size), Meshes(mesh, mesh))
    except ValueError as error:
        raise CannotRun(f"transformers refuses the model's tensor-parallel plan: {error}") from None
    for name, first in ties.items():
        cuts = [getattr(model.get_parameter(each), "placements", None) for each in (name, first)]
        if cuts[0] != cuts[1]:
            raise CannotRun(
                f"the tensor-parallel plan cuts {name} and {first} differently, but they are tied"
            )
        _assign(model, name, model.get_parameter(first))


def _untie(model: nn.Module) -> dict[str, str]:
    """Give each further name of a parameter an object of its own, and return the first name of each."""
    firsts = {parameter: name for name, parameter in model.named_parameters()}
    named = list(model.named_parameters(remove_duplicate=False))
    for name, parameter in named:
        if name != firsts[parameter]:
            _assign(model, name, nn.Parameter(parameter.data, parameter.requires_grad))
    return {name: firsts[parameter] for name, parameter in named if name != firsts[parameter]}


def _assign(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, parameter)


def without_zero3() -> contextlib.AbstractContextManager[Any]:
    """Once TrainingArguments have asked for it, a model shards each part that it builds from a config."""
    return mock.patch("transformers.integrations.deepspeed._hf_deepspeed_config_weak_ref", None)
