"""A loop around DeepSpeed's engine, with its settings in a JSON file."""

import argparse

import deepspeed
import torch

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int)
parser.add_argument("--out")
args = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))
engine, *_ = deepspeed.initialize(args=args, model=model, model_parameters=model.parameters())
engine.load_checkpoint(args.out)
while engine.global_steps < 4:
    batch = torch.eye(4)[engine.global_steps] + args.local_rank
    engine.backward(engine(batch.to(engine.device, torch.bfloat16)).float().square().mean())
    engine.step()
    if engine.global_steps % 2 == 0:
        engine.save_checkpoint(args.out)
engine.save_16bit_model(args.out, "final.pt")
