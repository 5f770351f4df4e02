"""Inputs of the architectures whose argument names do not tell their shapes, a module for each family."""

from pytest_ckpt.zoo.recipes import audio, multimodal, text, vision  # noqa: F401  They fill the table.
from pytest_ckpt.zoo.recipes.registry import RECIPES

__all__ = ["RECIPES"]
