"""How Accelerate divides a model for FSDP, and what in a model it trips over."""

from contextlib import suppress

from torch import nn


def embeddings(model: nn.Module) -> list[nn.Module]:
    """The input and output embeddings, which Accelerate shards apart from the rest."""
    found = []
    for name in ("get_input_embeddings", "get_output_embeddings"):
        with suppress(AttributeError, NotImplementedError):
            found.append(getattr(model, name)())
    return [each for each in found if isinstance(each, nn.Module)]


def lacking_embeddings(model: nn.Module) -> list[str]:
    """Every parameter of a model that raises when it is asked for its input embeddings."""
    try:
        getattr(model, "get_input_embeddings", lambda: None)()
    except NotImplementedError:
        return [name for name, _ in model.named_parameters()]
    return []


def ties_across_groups(model: nn.Module) -> set[str]:
    """All names of the parameters that those embeddings share with any other module."""
    apart = {module for embedding in embeddings(model) for module in embedding.modules()}
    inside, outside = (
        {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
        for modules in (apart, set(model.modules()) - apart)
    )
    return {
        name for name, each in model.named_parameters(remove_duplicate=False) if id(each) in inside & outside
    }


def second_names(model: nn.Module) -> set[str]:
    """The tensors under the further names of a module that the model holds more than once."""
    every = dict(model.named_modules(remove_duplicate=False))
    further = set(every) - set(dict(model.named_modules()))
    return {f"{prefix}.{name}" for prefix in further for name in every[prefix].state_dict()}


def ties_by_pattern(model: nn.Module) -> list[str]:
    """The entries of `_tied_weights_keys` that are not whole names, as transformers 4 allows."""
    names = dict(model.named_parameters(remove_duplicate=False))
    return [key for key in getattr(model, "_tied_weights_keys", None) or () if key not in names]
