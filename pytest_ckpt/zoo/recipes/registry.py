"""The table of recipes, by model type."""

from collections.abc import Callable
from typing import Any

from pytest_ckpt.zoo.samples import Samples

Inputs = dict[str, Any]
Recipe = Callable[[Samples], Inputs]

RECIPES: dict[str, Recipe] = {}


def recipe(types: str) -> Callable[[Recipe], Recipe]:
    """Enters a function for the model types in `types`. What a class does not take is left out."""

    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(types.split(), function))
        return function

    return register
