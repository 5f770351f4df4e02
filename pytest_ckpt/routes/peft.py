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
from transformers import PreTrainedModel

from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.routes.pretrained import load_pretrained, refuse_unsuited, save_pretrained
from pytest_ckpt.routes.state import whole_state
from pytest_ckpt.state.bundles import map_modules
from pytest_ckpt.state.wrappers import unwrap

# These ways to start a LoRA adapter take its first value out of the base, and do so again on every load.
_SPLIT_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def prepare_adapters(model: Any) -> Any:
    try:
        import peft
    except ImportError:
        raise SkipTest("the peft route needs the optional package peft") from None
    if isinstance(model, peft.PeftMixedModel):
        raise SkipTest("peft cannot save a PeftMixedModel")
    layers = [each for each in model.modules() if isinstance(each, peft.tuners.tuners_utils.BaseTunerLayer)]
    if not layers and not isinstance(model, peft.PeftModel):
        return _with_lora(model)
    if not isinstance(model, peft.PeftModel) and not _is_transformers_own(model):
        raise SkipTest("the peft route needs a PeftModel, or a transformers model with one adapter")
    if getattr(model, "peft_type", None) == "XLORA":  # Its experts stay in the folders that its config names.
        return model
    for layer in layers:
        if getattr(layer, "merged", False):  # Its files are the same, and it is loaded unmerged.
            layer.unmerge()
        for name in layer.adapter_layer_names:  # An adapter that is not active is frozen, and saved too.
            operator.attrgetter(name)(layer).requires_grad_(True)
    return model


def _is_transformers_own(model: Any) -> bool:
    """Whether the adapter came from transformers' `add_adapter`, and `save_pretrained` writes all of it."""
    return isinstance(model, PreTrainedModel) and len(getattr(model, "peft_config", ())) == 1


def _with_lora(model: nn.Module) -> Any:
    """LoRA on the first linear layers, and a trained copy of the last layer that is tied to nothing."""
    import peft

    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    layers = {
        name: module
        for name, module in model.named_modules()
        if name
        and not any(module.children())
        and {uses.count(id(each)) for each in module.parameters()} == {1}
    }
    # An `out_proj` is often read for its weight and never called, and peft refuses Mamba's.
    linear = [name for name, module in layers.items() if type(module).__name__ in ("Linear", "Conv1D")]
    targets = [name for name in linear if name != list(layers)[-1] and not name.endswith("out_proj")][:3]
    if not targets:
        raise SkipTest("the model has no linear layer to adapt")
    is_transposed = type(layers[targets[0]]).__name__ == "Conv1D"
    config = peft.LoraConfig(
        r=2, target_modules=targets, modules_to_save=list(layers)[-1:], fan_in_fan_out=is_transposed
    )
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def is_trained(name: str, tensor: Tensor) -> bool:
    """What training changes has to be saved, whether or not peft counts it as a part of the adapter."""
    return tensor.requires_grad or not {"modules_to_save", "prompt_encoder"}.isdisjoint(name.split("."))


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
    elif ctx.rank == 0:
        with _whole_prompt_encoder(inner, state, ctx):
            inner.save_pretrained(str(path), state_dict=state, save_embedding_layers=_trains_embedding(inner))


def _trains_embedding(model: Any) -> bool:
    """Whether the table beneath an adapted embedding is trained too. peft would ask the Hub instead."""
    tables = (getattr(each, "base_layer", None) for each in model.modules())
    return any(isinstance(each, nn.Embedding) and each.weight.requires_grad for each in tables)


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
    configs, active = dict(fresh.peft_config), fresh.active_adapters
    folders = {name: str(path if name == "default" else path / name) for name in configs}
    # By default peft keeps an adapter in float32, whatever the dtype of its base.
    upcasts = any(each.requires_grad and each.dtype == torch.float32 for each in fresh.parameters())
    base = _bare_base(fresh)
    starts = [str(getattr(config, "init_lora_weights", "")) for config in configs.values()]
    is_split = any(start.startswith(_SPLIT_THE_BASE) for start in starts)
    remainder = {each: each.detach().clone() for each in base.parameters()} if is_split else {}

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


def prepare(model: Any) -> Any:
    """In a dict of parts, those without adapters go the way of the `pretrained` route."""
    if isinstance(model, nn.Module):
        return prepare_adapters(model)
    if not isinstance(model, dict) or not any(map(_has_adapters, model.values())):
        raise SkipTest("the peft route needs a model, or a dict of parts of which one has an adapter")
    for part in filter(lambda each: each is not None, model.values()):
        (prepare_adapters if _has_adapters(part) else refuse_unsuited)(part)
    return model


def save(model: Any, path: Path, ctx: Context) -> None:
    if not isinstance(model, dict):
        return save_adapters(model, path, ctx)
    for name, part in model.items():
        if part is not None:
            (save_adapters if _has_adapters(part) else save_pretrained)(part, path / name, ctx)


def load(fresh: Any, path: Path) -> Any:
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
