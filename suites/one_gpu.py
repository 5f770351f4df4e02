"""Run the NCCL tests on a machine with one GPU: `pytest --ckpt-preload=suites.one_gpu`.

NCCL refuses two ranks on one GPU of one host. Here each rank names a host of its own, and they talk over
loopback. The collectives and their kernels are the real ones; transfers from GPU to GPU are not.
"""

import dataclasses
import os

import torch

from pytest_ckpt.compat import torch_distributed
from pytest_ckpt.plan import machine

GPUS = 4
survey, join_group = machine.survey, torch_distributed.join_group


def survey_of_several(device):
    found = survey(device)
    return dataclasses.replace(found, gpus=GPUS if found.gpus else 0)


def join_as_a_host(rank, placement, store):
    if placement.device == "cpu":
        return join_group(rank, placement, store)
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_IB_DISABLE="1")
    set_device = torch.cuda.set_device
    torch.cuda.set_device = lambda _: set_device(0)
    join_group(rank, placement, store)
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


machine.survey, torch_distributed.join_group = survey_of_several, join_as_a_host
