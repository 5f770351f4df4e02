"""Which modules FSDP wraps one by one, and which models it cannot wrap."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from pytest_ckpt.compat.accelerate_fsdp import embeddings


def units(model: nn.Module) -> list[nn.Module]:
    """The layers. One that shares a parameter with the rest of the model stays in the root unit."""
    declared = {
        name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()
    }

    def layers(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_layer = type(child).__name__ in declared if declared else isinstance(parent, nn.ModuleList)
            if is_layer and type(child).forward is not nn.Module.forward:
                yield child
            else:
                yield from layers(child)

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [
        layer for layer in layers(model) if (own := uses(layer)) and all(everywhere[k] == own[k] for k in own)
    ]


def unit_classes(model: nn.Module) -> list[str]:
    """The same for Accelerate, which goes by class, and which shards the embeddings itself."""
    apart = set(embeddings(model))
    chosen = [unit for unit in units(model) if apart.isdisjoint(unit.modules())]
    others = {type(module) for module in set(model.modules()) - set(chosen)}
    return sorted({type(unit).__name__ for unit in chosen if type(unit) not in others})


def refusal(model: nn.Module) -> str | None:
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if parameter.dim() == 0:
            return f"FSDP refuses the scalar parameter {name}"
    return None if parameters else "FSDP has nothing to shard in a model without parameters"
