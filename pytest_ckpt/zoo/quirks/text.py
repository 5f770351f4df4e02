"""Exceptions for language models."""

from pytest_ckpt.zoo.quirks.quirk import Quirk

QUIRKS: tuple[Quirk, ...] = ()
