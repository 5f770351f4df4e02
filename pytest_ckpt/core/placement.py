"""GPUs or CPU, NCCL or gloo, and what a launcher tells each rank."""

from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.job import Placement


def place(device: str, gpus: int, world_size: int, *, distributed: bool, spare: int = 0) -> Placement:
    """`auto` takes GPUs only if each rank gets its own, with `spare` left over. `cuda` never falls back."""
    ranks = world_size if distributed else 1
    if device != "cpu" and gpus >= ranks + (spare if device == "auto" else 0):
        return Placement("cuda", "nccl" if distributed else None, ranks)
    if device == "cuda":
        raise CannotRun(f"--ckpt-device=cuda needs a GPU for each of {ranks} ranks, and there are {gpus}")
    return Placement("cpu", "gloo" if distributed else None, ranks)


def torchrun_environment(placement: Placement, rank: int, port: int) -> dict[str, str]:
    """What `torchrun` sets for a rank. Every node is this machine, so they meet on loopback."""
    variables = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), placement.world_size),
        "LOCAL_RANK": placement.local_rank_of(rank),
        "LOCAL_WORLD_SIZE": placement.ranks_per_node,
        "GROUP_RANK": placement.node_of(rank),
        "GROUP_WORLD_SIZE": placement.nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in variables.items()}


def slurm_environment(placement: Placement, rank: int) -> dict[str, str]:
    """What `srun` sets for a task, beside the variables of its job."""
    variables = {
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), placement.world_size),
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES"), placement.nodes),
        **dict.fromkeys(("NTASKS_PER_NODE", "TASKS_PER_NODE", "GPUS_ON_NODE"), placement.ranks_per_node),
        "PROCID": rank,
        "LOCALID": placement.local_rank_of(rank),
        "NODEID": placement.node_of(rank),
    }
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}
