"""A whole copy on every rank."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_ckpt.core.route import Context
from pytest_ckpt.topologies.topology import Topology


def replicate(model: nn.Module, ctx: Context) -> nn.Module:
    return DistributedDataParallel(model, find_unused_parameters=True)


def _nothing_to_train(model: nn.Module) -> str | None:
    trains = any(parameter.requires_grad for parameter in model.parameters())
    return None if trains else "DDP refuses a model with nothing to train"


DDP = Topology("ddp", replicate, ("replicate",), refuses=_nothing_to_train)
