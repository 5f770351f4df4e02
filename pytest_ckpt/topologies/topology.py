"""What a topology is."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from pytest_ckpt.core.route import Context
from pytest_ckpt.state.containers import Bundle


@dataclass(frozen=True)
class Topology:
    """`sharding` names the wrapper that it shards by. `refuses` says why a model cannot be wrapped.

    `dimensions` names those of its mesh, and `extra` the optional package that it needs.
    """

    name: str
    wrap: Callable[[nn.Module, Context], nn.Module]
    dimensions: tuple[str, ...] = ()
    sharding: str | None = None
    refuses: Callable[[nn.Module], str | None] = lambda model: None
    extra: str | None = None

    @property
    def distributed(self) -> bool:
        return bool(self.dimensions)

    @property
    def row(self) -> int:
        """How many ranks the second dimension has, if there is one. The first takes the rest."""
        return 2 if len(self.dimensions) > 1 else 1

    def obstacle(self, model: nn.Module) -> str | None:
        """Why nothing of the model can be wrapped. A bundle's modules are wrapped one by one."""
        if not isinstance(model, Bundle):
            return self.refuses(model)
        reasons = [self.obstacle(module) for module in model.children()]
        return reasons[0] if all(reasons) else None

    def mesh(self, device: str, world_size: int) -> DeviceMesh | None:
        row = min(self.row, world_size)
        shape = (world_size // row, row)[: len(self.dimensions)]
        return init_device_mesh(device, shape, mesh_dim_names=self.dimensions) if shape else None
