"""One test as plain data, where its ranks run, and the settings of a whole run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ckpt.core.errors import CannotRun

DTYPES = ("float32", "bfloat16", "float16")
DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True)
class Settings:
    """The options, read and checked once. Paths are absolute."""

    models: tuple[str, ...] = ()
    routes: tuple[str, ...] = ()
    topologies: tuple[str, ...] = ()
    scenarios: tuple[str, ...] = ("roundtrip",)
    dtypes: tuple[str, ...] = ()
    allow_warnings: tuple[str, ...] = ()
    preload: tuple[str, ...] = ()
    reports: tuple[Path, ...] = ()
    real_weights: bool = False
    trust_remote_code: bool = False
    world_size: int = 2
    is_world_size_given: bool = False
    """If not, a mesh or the nodes may raise it to the least that fits them."""
    nodes: int = 1
    device: str = "auto"
    timeout: float = 120.0
    jobs: int | None = None
    native_stack: bool = False
    debug: bool = False
    keep: Path | None = None
    golden: Path | None = None
    golden_update: bool = False
    baseline: Path | None = None
    strict: bool = False
    xfail: tuple[str, ...] = ()
    derived: tuple[str, ...] = ()
    steps: int = 12
    unconfined: bool = False

    @property
    def expected(self) -> dict[str, str]:
        """`xfail` as a case, a route or a script declares it."""
        return {key: f"--ckpt-xfail={key}" for key in self.xfail}


@dataclass(frozen=True)
class Machine:
    """What the workers run on. `environment` names the versions of Python and the libraries.

    `gpu_memory` is what is free on the fullest GPU. `gpu_fault` says why the next GPU does not count.
    """

    environment: dict[str, str]
    gpus: int
    memory: int
    gpu_name: str = ""
    gpu_memory: int = 0
    gpu_fault: str = ""


@dataclass(frozen=True)
class Placement:
    """Where a test's ranks run. `backend` is None for a lone process. The `nodes` share no disk."""

    device: str = "cpu"
    backend: str | None = None
    world_size: int = 1
    nodes: int = 1

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nodes

    def node_of(self, rank: int) -> int:
        return rank // self.ranks_per_node

    def local_rank_of(self, rank: int) -> int:
        return rank % self.ranks_per_node


@dataclass(frozen=True)
class Job:
    """One case, route, topology and scenario. `skip` says why it cannot run, if it cannot.

    `caller` names the test, and which call in it, where the fixture made the job. `accepted` has the
    findings of the baseline: the names for each code. `beside` has the other scenarios of a script's run.
    """

    case: str
    route: str
    topology: str
    scenario: str
    dtype: str | None
    placement: Placement
    skip: str | None = None
    caller: str = ""
    accepted: Mapping[str, Collection[str]] = field(default_factory=dict, hash=False)
    beside: tuple[str, ...] = ()

    @property
    def parts(self) -> tuple[str, ...]:
        """A script has no topology until it has run."""
        return tuple(filter(None, (self.case, self.route, self.topology, self.scenario, self.dtype)))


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
        **dict.fromkeys(
            ("NTASKS_PER_NODE", "TASKS_PER_NODE", "STEP_TASKS_PER_NODE", "GPUS_ON_NODE"),
            placement.ranks_per_node,
        ),
        "STEP_GPUS": ",".join(map(str, range(placement.ranks_per_node))),
        "STEP_ID": 0,
        "PROCID": rank,
        "LOCALID": placement.local_rank_of(rank),
        "NODEID": placement.node_of(rank),
    }
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}
