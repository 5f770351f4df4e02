"""In which processes. A new topology is one file and one entry here."""

from pytest_ckpt.topologies.ddp import DDP
from pytest_ckpt.topologies.fsdp1 import FSDP1
from pytest_ckpt.topologies.fsdp2 import FSDP2
from pytest_ckpt.topologies.single import SINGLE

TOPOLOGIES = {topology.name: topology for topology in (SINGLE, DDP, FSDP1, FSDP2)}
