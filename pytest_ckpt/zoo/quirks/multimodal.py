"""Exceptions for models that join several modalities."""

from pytest_ckpt.zoo.quirks.quirk import Quirk

QUIRKS: tuple[Quirk, ...] = (
    Quirk("llava", "An image takes one token for each patch.", {"image_seq_length": 16}),
)
