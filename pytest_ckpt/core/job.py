"""One test as plain data, and the settings of a whole run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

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
