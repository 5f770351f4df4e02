"""Hypothesis strategies for what a checkpoint has to survive.

A round trip takes longer than Hypothesis' default deadline, so use `@settings(deadline=None)`.
"""

from pytest_ckpt.strategies._configs import tiny_configs, tiny_models
from pytest_ckpt.strategies._tensors import dtypes, module_trees, tensors, tied_modules

__all__ = ["dtypes", "module_trees", "tensors", "tied_modules", "tiny_configs", "tiny_models"]
