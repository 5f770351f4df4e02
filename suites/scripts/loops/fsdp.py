"""A sound FSDP2 loop with distributed checkpoints, a pointer to the newest, and an export."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

out = Path(sys.argv[1])
mesh = init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]),))
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 15), nn.LayerNorm(15), nn.Linear(15, 2)).cuda()
fully_shard(model[0], mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
start = 0

if (out / "latest").exists():
    start = int((out / "latest").read_text())
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=out / str(start))
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

for step in range(start + 1, 6):
    batch = torch.randn(4, 8, device="cuda", generator=torch.Generator("cuda").manual_seed(10 * step + rank))
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 2 == 0:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=out / str(step))
        if rank == 0:
            (out / "next").write_text(str(step))
            os.replace(out / "next", out / "latest")

whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
if rank == 0:
    save_file(whole, out / "model.safetensors")
dist.destroy_process_group()
