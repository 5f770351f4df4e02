"""One process, and no process group."""

from torch import nn

from pytest_ckpt.core.route import Context
from pytest_ckpt.topologies.topology import Topology


def leave_whole(model: nn.Module, ctx: Context) -> nn.Module:
    return model


SINGLE = Topology("single", leave_whole)
