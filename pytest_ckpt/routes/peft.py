"""A model's adapters, saved without its base. A model that has none gets LoRA with `modules_to_save`."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import SkipTest, mock

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from transformers import PreTrainedModel

from pytest_ckpt.core.declared import Context, Route
from pytest_ckpt.routes.pretrained import load_pretrained, refuse_unsuited, save_pretrained
from pytest_ckpt.routes.state_dicts import whole_state
from pytest_ckpt.state.containers import as_module, map_modules
from pytest_ckpt.state.wrappers import is_from, unwrap

# These ways to start a LoRA adapter take its first value out of the base, and do so again on every load.
_SPLIT_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_LORA_FILE = "pytorch_lora_weights.safetensors"
_MOVED = "_ckpt_moved_by_training"  # Marks a buffer, since `saves` is shown tensors and not their layers.


def prepare_adapters(model: Any) -> Any:
    try:
        import peft
    except ImportError:
        raise SkipTest("the peft route needs the optional package peft") from None
    if isinstance(model, peft.PeftMixedModel):
        raise SkipTest("peft cannot save a PeftMixedModel")
    layers = [
        module for module in model.modules() if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer)
    ]
    if not layers and not isinstance(model, peft.PeftModel):
        return _mark_statistics(_with_lora(model))
    if not isinstance(model, peft.PeftModel) and not (
        _is_transformers_own(model) or _is_diffusers_own(model)
    ):
        raise SkipTest(
            "the peft route needs a PeftModel, a transformers model with one adapter, "
            "or a diffusers model with LoRA"
        )
    if getattr(model, "peft_type", None) == "XLORA":  # Its experts stay in the folders that its config names.
        return model
    for layer in layers:
        if getattr(layer, "merged", False):  # Its files are the same, and it is loaded unmerged.
            layer.unmerge()
        for name in layer.adapter_layer_names:  # An adapter that is not active is frozen, and saved too.
            operator.attrgetter(name)(layer).requires_grad_(True)
    return _mark_statistics(model)


def _mark_statistics(model: nn.Module) -> nn.Module:
    """Training moves a frozen batch norm's statistics too, unless the model keeps it in eval mode."""
    norms = _norms(model)
    if not norms:
        return model
    modes = {module: module.training for module in model.modules()}
    model.train()
    for name, norm in norms.items():
        if norm.training and not name.endswith(".original_module"):  # peft runs its copy in place of that.
            for statistic in (norm.running_mean, norm.running_var):
                setattr(statistic, _MOVED, True)
    for module, training in modes.items():
        module.training = training
    return model


def _norms(model: nn.Module) -> dict[str, _NormBase]:
    norms = ((name, module) for name, module in model.named_modules() if isinstance(module, _NormBase))
    return {name: norm for name, norm in norms if norm.track_running_stats}


def _is_transformers_own(model: Any) -> bool:
    """Whether the adapter came from transformers' `add_adapter`, and `save_pretrained` writes all of it."""
    return isinstance(model, PreTrainedModel) and len(getattr(model, "peft_config", ())) == 1


def _is_diffusers_own(model: Any) -> bool:
    """Whether the adapters came from diffusers' `add_adapter`, and are of the one kind that it can save."""
    configs = getattr(model, "peft_config", {}).values()
    return is_from("diffusers", model) and {config.peft_type for config in configs} == {"LORA"}


def _with_lora(model: nn.Module) -> Any:
    """LoRA on the first linear layers, and trained copies of the batch norms and of the last untied layer."""
    import peft

    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    layers = {
        name: module
        for name, module in model.named_modules()
        if name
        and not any(module.children())
        and {uses.count(id(parameter)) for parameter in module.parameters()} == {1}
    }
    # An `out_proj` is often read for its weight and never called, and peft refuses Mamba's.
    linear = [name for name, module in layers.items() if type(module).__name__ in ("Linear", "Conv1D")]
    convolutions = [
        name for name, module in layers.items() if type(module) is nn.Conv2d and module.groups == 1
    ]
    last = list(layers)[-1:]
    targets = [name for name in linear if name not in last and not name.endswith("out_proj")][:3]
    targets = targets or [name for name in convolutions if name not in last][:3]
    if not targets:
        raise SkipTest("the model has no linear or convolutional layer to adapt before its last layer")
    copied = list(dict.fromkeys([*_norms(model), *last]))
    is_transposed = type(layers[targets[0]]).__name__ == "Conv1D"
    config = peft.LoraConfig(
        r=2, target_modules=targets, modules_to_save=copied, fan_in_fan_out=is_transposed
    )
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def is_trained(name: str, tensor: Tensor) -> bool:
    """What training changes has to be saved, whether or not peft counts it as a part of the adapter."""
    is_the_adapters = not {"modules_to_save", "prompt_encoder"}.isdisjoint(name.split("."))
    return tensor.requires_grad or is_the_adapters or hasattr(tensor, _MOVED)


def as_prompts(model: Any) -> Any:
    """Of a network that computes a prompt, peft saves only the prompt."""
    for name, encoder in getattr(model, "prompt_encoder", {}).items():
        networks = [child for child, _ in encoder.named_children() if child != "embedding"]
        if not networks:
            continue
        tokens = torch.arange(encoder.embedding.num_embeddings, device=model.device)
        encoder.embedding = nn.Embedding.from_pretrained(encoder.requires_grad_(False)(tokens[None])[0])
        model.peft_config[name].inference_mode = True
        for child in networks:
            if child == "delta_embedding":  # CPT builds it anew, as zeros.
                encoder.delta_embedding.weight.zero_()
            else:
                delattr(encoder, child)
    return model


def save_adapters(model: nn.Module, path: Path, ctx: Context) -> None:
    state = whole_state(model, ctx)
    inner: Any = unwrap(model)
    if ctx.rank == 0 and _is_transformers_own(inner):
        inner.save_pretrained(path, state_dict=state)
    elif ctx.rank == 0 and _is_diffusers_own(inner):
        with mock.patch.dict(vars(inner), state_dict=lambda: state):  # It takes none as an argument.
            for name in inner.peft_config:
                inner.save_lora_adapter(path / name, name)
    elif ctx.rank == 0:
        with _whole_prompt_encoder(inner, state, ctx):
            inner.save_pretrained(str(path), state_dict=state, save_embedding_layers=_trains_embedding(inner))


def _trains_embedding(model: Any) -> bool:
    """Whether the table beneath an adapted embedding is trained too. peft would ask the Hub instead."""
    tables = (getattr(module, "base_layer", None) for module in model.modules())
    return any(isinstance(table, nn.Embedding) and table.weight.requires_grad for table in tables)


@contextmanager
def _whole_prompt_encoder(model: Any, state: Mapping[str, Tensor], ctx: Context) -> Iterator[None]:
    """peft reads a prompt from the live model, which may be sharded, and not from the state that it gets."""
    with ExitStack() as stack:
        for prefix, module in model.named_modules():
            if prefix.startswith("prompt_encoder."):
                names = [name for name, _ in module.named_parameters(recurse=False)]
                whole = {name: state[f"{prefix}.{name}"].to(ctx.device) for name in names}
                stack.enter_context(mock.patch.dict(module._parameters, whole))
        yield


def load_adapters(fresh: Any, path: Path) -> Any:
    """Start from the bare base, so that the saved adapter configs are tested too."""
    import peft

    if _is_transformers_own(fresh):
        (name,) = fresh.peft_config
        fresh.delete_adapter(name)
        fresh.load_adapter(str(path), name)
        return fresh
    if _is_diffusers_own(fresh):
        names, active = list(fresh.peft_config), fresh.active_adapters()
        fresh.unload_lora()
        for name in names:
            fresh.load_lora_adapter(path / name, prefix=None, weight_name=_LORA_FILE, adapter_name=name)
        fresh.set_adapter(active)  # No file says which adapters are active.
        return fresh
    configs, active = dict(fresh.peft_config), fresh.active_adapters
    folders = {name: str(path if name == "default" else path / name) for name in configs}
    # By default peft keeps an adapter in float32, whatever the dtype of its base.
    upcasts = any(
        parameter.requires_grad and parameter.dtype == torch.float32 for parameter in fresh.parameters()
    )
    base = _bare_base(fresh)
    starts = [str(getattr(config, "init_lora_weights", "")) for config in configs.values()]
    is_split = any(start.startswith(_SPLIT_THE_BASE) for start in starts)
    remainder = {parameter: parameter.detach().clone() for parameter in base.parameters()} if is_split else {}

    first, *others = folders
    model = peft.PeftModel.from_pretrained(base, folders[first], first, autocast_adapter_dtype=upcasts)
    others = [name for name in others if name not in model.peft_config]
    for name in others:
        model.load_adapter(folders[name], name, autocast_adapter_dtype=upcasts)
    if others:  # No file says which adapters are active.
        model.set_adapter(active[0]) if len(active) == 1 else model.base_model.set_adapter(active)
    for parameter, value in remainder.items():
        parameter.data = value
    return model


def _bare_base(model: Any) -> nn.Module:
    import peft

    for name, module in list(model.named_modules()):
        if isinstance(module, peft.utils.ModulesToSaveWrapper):  # `unload` may keep the trained copy.
            model.set_submodule(name, module.original_module)
    config = model.active_peft_config
    if config.is_adaption_prompt:
        model.base_model.disable_adapter_layers()
    base: nn.Module = (
        model.get_base_model() if config.is_prompt_learning or config.is_adaption_prompt else model.unload()
    )
    if ranges := getattr(config, "layer_replication", None):  # The load repeats the layers again.
        origins = [index for start, end in ranges for index in range(start, end)]
        places = [origins.index(index) if index in origins else 0 for index in range(max(origins) + 1)]
        peft.tuners.tuners_utils.replicate_layers(base, [(place, place + 1) for place in places])
    vars(base).pop("peft_config", None)
    return base


def _has_adapters(part: Any) -> bool:
    return isinstance(part, nn.Module) and hasattr(unwrap(part), "peft_config")


def has_adapters(built: Any) -> bool:
    """Whether a model, or any module of a bundle, came with adapters."""
    model = as_module(built)
    return _has_adapters(built) or (model is not built and any(map(_has_adapters, model.children())))


def _is_pipeline(value: Any) -> bool:
    return is_from("diffusers", value) and hasattr(value, "save_lora_weights")


def _adapted_components(pipeline: Any) -> dict[str, Any]:
    return {name: part for name, part in pipeline.components.items() if _has_adapters(part)}


def _prepare_pipeline(pipeline: Any) -> Any:
    """A LoRA file is for a pipeline whose other components are frozen."""
    for part in pipeline.components.values():
        if _has_adapters(part):
            prepare_adapters(part)
        elif isinstance(part, nn.Module):
            part.requires_grad_(False)
    return pipeline


def _save_pipeline(pipeline: Any, path: Path, ctx: Context) -> None:
    """One LoRA file for each adapter, which holds that adapter of every component."""
    import peft

    arguments: dict[str, dict[str, Any]] = {}
    for component, part in _adapted_components(pipeline).items():
        state, inner = whole_state(part, ctx), unwrap(part)
        for name, config in inner.peft_config.items() if ctx.rank == 0 else ():  # type: ignore[operator, union-attr]
            arguments.setdefault(name, {}).update(
                {
                    f"{component}_lora_layers": peft.get_peft_model_state_dict(inner, state, name),
                    f"{component}_lora_adapter_metadata": config.to_dict(),
                }
            )
    for name, layers in arguments.items():
        pipeline.save_lora_weights(path / name, **layers)


def _load_pipeline(fresh: Any, path: Path) -> Any:
    parts = _adapted_components(fresh).values()
    names = dict.fromkeys(name for part in parts for name in part.peft_config)
    active = [(part, part.active_adapters()) for part in parts]
    fresh.unload_lora_weights()
    for name in names:
        fresh.load_lora_weights(path / name, weight_name=_LORA_FILE, adapter_name=name)
    for part, chosen in active:
        part.set_adapter(chosen)
    return fresh


def prepare(model: Any) -> Any:
    """In a dict of parts, those without adapters go the way of the `pretrained` route."""
    if isinstance(model, nn.Module):
        return prepare_adapters(model)
    if not (has_adapters(model) and (isinstance(model, dict) or _is_pipeline(model))):
        raise SkipTest(
            "the peft route needs a model, or a dict or a diffusers pipeline with an adapter in it"
        )
    if _is_pipeline(model):
        return _prepare_pipeline(model)
    for part in filter(lambda each: each is not None, model.values()):
        (prepare_adapters if _has_adapters(part) else refuse_unsuited)(part)
    return model


def save(model: Any, path: Path, ctx: Context) -> None:
    if _is_pipeline(model):
        return _save_pipeline(model, path, ctx)
    if not isinstance(model, dict):
        return save_adapters(model, path, ctx)
    for name, part in model.items():
        if part is not None:
            (save_adapters if _has_adapters(part) else save_pretrained)(part, path / name, ctx)


def load(fresh: Any, path: Path) -> Any:
    if _is_pipeline(fresh):
        return _load_pipeline(fresh, path)
    if not isinstance(fresh, dict):
        return load_adapters(fresh, path)
    return {
        name: (load_adapters if _has_adapters(part) else load_pretrained)(part, path / name)
        for name, part in fresh.items()
        if part is not None
    }


PEFT = Route(
    "peft",
    save,
    load,
    prepare=prepare,
    saves=is_trained,
    expect=partial(map_modules, function=as_prompts),
    resave=True,
)
