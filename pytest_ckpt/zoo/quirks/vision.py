"""Exceptions for image and video models."""

from pytest_ckpt.zoo.quirks.quirk import Quirk

QUIRKS: tuple[Quirk, ...] = (
    Quirk(
        "vit clip_vision_model",
        "Part of the core, where full-size patches would be most of the model.",
        {"patch_size": 4, "image_size": 16},
    ),
)
