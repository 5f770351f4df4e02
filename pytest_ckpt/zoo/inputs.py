"""Inputs for one forward pass, read off a model's signature and config."""

import inspect
from typing import Any

import torch
from torch import nn


def infer_inputs(model: nn.Module) -> dict[str, Any] | None:
    """Fixed keyword arguments on the CPU, or None where the model does not say what it takes."""
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    takes = inspect.signature(model.forward).parameters
    config: Any = getattr(model, "config", None)
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
    generator = torch.Generator().manual_seed(0)
    sizes = [each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)]
    vocabulary = min(50, getattr(config, "vocab_size", None) or (50 if config else min(sizes, default=0)))
    inputs: dict[str, Any] = {}
    for name in ("input_ids", "decoder_input_ids"):
        if name in takes and vocabulary:
            inputs[name] = torch.randint(min(3, vocabulary - 1), vocabulary, (2, 8), generator=generator)
    if "input_features" in takes:
        shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, generator=generator).to(dtype)
    if "pixel_values" in takes:
        vision = getattr(config, "vision_config", config)
        side = getattr(vision, "image_size", 224)
        inputs["pixel_values"] = torch.randn(2, 3, side, side, generator=generator).to(dtype)
        if hasattr(config, "image_token_index"):
            image = torch.full((2, (side // vision.patch_size) ** 2), config.image_token_index)
            if "image_seq_length" not in inspect.signature(type(config).__init__).parameters:
                image = image[:, :1]
            inputs["input_ids"] = torch.cat([image, inputs["input_ids"]], dim=1)
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs or None
