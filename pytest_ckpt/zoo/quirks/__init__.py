"""Exceptions to the general rules, a module for each family of architectures."""

import functools
from importlib.metadata import version

from packaging.specifiers import SpecifierSet

from pytest_ckpt.zoo.quirks import audio, multimodal, text, vision
from pytest_ckpt.zoo.quirks.quirk import Quirk, merged

QUIRKS: tuple[Quirk, ...] = (*text.QUIRKS, *vision.QUIRKS, *audio.QUIRKS, *multimodal.QUIRKS)


@functools.cache
def _applies(versions: str) -> bool:
    return not versions or SpecifierSet(versions).contains(version("transformers"), prereleases=True)


@functools.cache
def quirk_of(model_type: str) -> Quirk:
    """All the rows of a model type as one."""
    rows = [row for row in QUIRKS if model_type in row.types.split() and _applies(row.versions)]
    return Quirk(
        model_type,
        " ".join(row.reason for row in rows),
        sizes=functools.reduce(merged, (row.sizes for row in rows), {}),
        keep=tuple(name for row in rows for name in row.keep),
        start=functools.reduce(merged, (row.start for row in rows), {}),
        head=next((row.head for row in rows if row.head), None),
    )
