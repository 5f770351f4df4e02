"""What a topology is."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from pytest_ckpt.core.route import Context


@dataclass(frozen=True)
class Topology:
    """`sharding` names the wrapper that it shards by. `refuses` says why a model cannot be wrapped."""

    name: str
    wrap: Callable[[nn.Module, Context], nn.Module]
    distributed: bool = True
    sharding: str | None = None
    refuses: Callable[[nn.Module], str | None] = lambda model: None
