"""In which processes. A new topology is one `Topology` and one entry here."""

from pytest_ckpt.topologies.fsdp import FSDP1, FSDP2, FSDP2_TP, HSDP, TP
from pytest_ckpt.topologies.topology import DDP, SINGLE
from pytest_ckpt.topologies.zero import ZERO2, ZERO3

TOPOLOGIES = {
    topology.name: topology for topology in (SINGLE, DDP, FSDP1, FSDP2, TP, HSDP, FSDP2_TP, ZERO2, ZERO3)
}

# What a route runs on unless it lists others.
BASIC = ("single", "ddp", "fsdp1", "fsdp2")
