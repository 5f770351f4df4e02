"""A LoRA adapter with `modules_to_save`, saved without its base."""

from pathlib import Path
from typing import Any
from unittest import SkipTest

from torch import nn

from pytest_ckpt.core.route import Context, Route
from pytest_ckpt.routes.state import whole_state
from pytest_ckpt.state.wrappers import unwrap


def add_adapter(model: nn.Module) -> Any:
    """LoRA on the first linear layers, and a trained copy of the last layer that is tied to nothing."""
    try:
        import peft
    except ImportError:
        raise SkipTest("the peft route needs the optional package peft") from None
    if isinstance(model, peft.PeftModel):
        return model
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


def is_adapters(name: str) -> bool:
    """peft keeps each of an adapter's tensors under the adapter's name."""
    return "default" in name.split(".")


def save_adapter(model: nn.Module, path: Path, ctx: Context) -> None:
    state = whole_state(model, ctx)
    inner: Any = unwrap(model)
    if ctx.rank == 0:
        inner.save_pretrained(str(path), state_dict=state, save_embedding_layers=False)


def load_adapter(fresh: Any, path: Path) -> Any:
    """Start from the bare base, so that the saved adapter config is tested too."""
    import peft

    for name, module in list(fresh.named_modules()):
        if isinstance(module, peft.utils.ModulesToSaveWrapper):  # `unload` would keep the trained copy.
            fresh.set_submodule(name, module.original_module)
    base = fresh.unload()
    vars(base).pop("peft_config", None)
    return peft.PeftModel.from_pretrained(base, str(path), autocast_adapter_dtype=False)


PEFT = Route("peft", save_adapter, load_adapter, prepare=add_adapter, saves=is_adapters, resave=True)
