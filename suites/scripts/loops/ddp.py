"""A sound DDP loop that was written for GPUs, with a folder for each checkpoint."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path)
parser.add_argument("--resume", type=Path)
args = parser.parse_args()

assert torch.cuda.is_available()
dist.init_process_group("nccl")
rank, local_rank = dist.get_rank(), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(local_rank % torch.cuda.device_count())
device = torch.device("cuda", local_rank)

torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 8), torch.randn(32, 2))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler, generator=torch.Generator())
net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 2)).to(device)
model = DistributedDataParallel(net, device_ids=[local_rank])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
torch.manual_seed(rank)
step = 0

if args.resume:
    state = torch.load(args.resume / "state.pt", map_location=f"cuda:{local_rank}")
    net.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.cuda.set_rng_state(torch.load(args.resume / f"random-{rank}.pt"))
    step = state["step"]


def save():
    folder = args.out / "unfinished"
    folder.mkdir(exist_ok=True)
    torch.save(torch.cuda.get_rng_state(), folder / f"random-{rank}.pt")
    if rank == 0:
        state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, folder / "state.pt")
    dist.barrier(device_ids=[local_rank])
    if rank == 0:
        folder.rename(args.out / f"step-{step}")


for epoch in range(step // 4, 2):
    sampler.set_epoch(epoch)
    for x, y in list(loader)[step % 4 :]:
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = nn.functional.mse_loss(model(x.cuda(non_blocking=True)), y.to(local_rank))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % 3 == 0:
            save()

torch.cuda.synchronize()
dist.destroy_process_group()
