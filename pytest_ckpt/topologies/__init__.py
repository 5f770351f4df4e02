"""In which processes. A new topology is one file and one entry here."""

from pytest_ckpt.topologies.ddp import DDP
from pytest_ckpt.topologies.fsdp1 import FSDP1
from pytest_ckpt.topologies.fsdp2 import FSDP2, HSDP
from pytest_ckpt.topologies.single import SINGLE
from pytest_ckpt.topologies.tensor_parallel import FSDP2_TP, TP
from pytest_ckpt.topologies.zero import ZERO2, ZERO3

TOPOLOGIES = {
    topology.name: topology for topology in (SINGLE, DDP, FSDP1, FSDP2, TP, HSDP, FSDP2_TP, ZERO2, ZERO3)
}

# What a route runs on unless it lists others.
BASIC = ("single", "ddp", "fsdp1", "fsdp2")
