"""Refuse what does not fit the machine, before it is tried."""

from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.job import Machine, Settings

RANK_MEMORY = 400 << 20  # A rank with the libraries imported and a tiny model.
SCRIPT_RANK_MEMORY = 1 << 30
GPU_WORKER_MEMORY = 1 << 30  # A CUDA context, its libraries and a tiny model.
MODEL_COPIES = 2.5  # The most that one process holds of a model.


def check_world_size(world_size: int, machine: Machine) -> None:
    if world_size > (limit := max(machine.memory // RANK_MEMORY, 1)):
        raise BadInput(
            f"a world size of {world_size} does not fit in memory: at {RANK_MEMORY >> 20} MB a rank, "
            f"the limit for this machine's {machine.memory / 2**30:.1f} GB is {limit}"
        )


def check_nodes(settings: Settings) -> None:
    size, nodes = settings.world_size, settings.nodes
    if settings.is_world_size_given and size % nodes:
        raise BadInput(
            f"a world size of {size} does not divide among {nodes} nodes; use {nodes}, {2 * nodes}, "
            f"{3 * nodes} and so on"
        )


def check_device(device: str, machine: Machine) -> None:
    if device == "cuda" and not machine.gpus:
        found = f"cannot use the GPU: {machine.gpu_fault}" if machine.gpu_fault else "finds no GPU"
        raise BadInput(
            f"--ckpt-device=cuda, but torch {machine.environment['torch']} {found}. Use auto or cpu."
        )


def check_model_size(parameters: int, size: int, machine: Machine) -> None:
    if size > (limit := machine.memory / MODEL_COPIES):
        raise BadInput(
            f"the model is too large for this machine's memory: {parameters:,} parameters take "
            f"{size / 2**30:.1f} GB, and with {machine.memory / 2**30:.1f} GB the limit is "
            f"{limit / 2**30:.1f} GB. Without --ckpt-real-weights its config is shrunk."
        )
