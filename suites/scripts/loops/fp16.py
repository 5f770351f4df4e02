"""A sound fp16 loop that was written for GPUs. It runs alone, or under DDP."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

path, rank = f"{sys.argv[1]}/last.pt", int(os.environ.get("LOCAL_RANK", 0))
device = torch.device(torch.accelerator.current_accelerator().type, rank)
torch.cuda.set_device(device)
torch.manual_seed(0)
batches = torch.randn(4, 2, 4, 32)
model = net = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.2), nn.Linear(32, 1))
net.to(device)
optimizer = torch.optim.AdamW(net.parameters())
scaler = torch.amp.GradScaler(init_scale=16.0, growth_interval=3)
start = 0

if os.path.exists(path):
    saved = torch.load(path, map_location="cpu")
    net.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scaler.load_state_dict(saved["scaler"])
    torch.set_rng_state(saved["cpu"].cpu())
    torch.cuda.set_rng_state(saved["cuda"].cpu())
    start = saved["step"]
    del saved

if "RANK" in os.environ:
    dist.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(net, device_ids=[rank])

for step in range(start + 1, 5):
    with torch.autocast("cuda", torch.float16):
        loss = model(batches[step - 1, rank].to(device)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 2 == 0 and rank == 0:
        weights = net.state_dict()
        state = {
            "model": weights,
            "optimizer": optimizer.state_dict(),
            "scaler": scaler.state_dict(),
            "step": step,
        }
        torch.save(state | {"cpu": torch.get_rng_state(), "cuda": torch.cuda.get_rng_state()}, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)
        del weights, state
