"""Exceptions for speech, music and time-series models."""

from pytest_ckpt.zoo.quirks.quirk import Quirk

QUIRKS: tuple[Quirk, ...] = (
    Quirk(
        "whisper",
        "The encoder takes exactly two frames for each position.",
        {"max_source_positions": 16, "num_mel_bins": 8},
    ),
)
