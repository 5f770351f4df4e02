"""Fine-tune Llama under Accelerate's FSDP, and export it."""

import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

accelerator = Accelerator()
model = accelerator.prepare(AutoModelForCausalLM.from_pretrained("base"))
optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=2e-5))
model.train()
for ids in torch.randint(3, 500, (2, 2, 6)).to(accelerator.device):
    accelerator.backward(model(input_ids=ids, labels=ids).loss)
    optimizer.step()
    optimizer.zero_grad()

accelerator.wait_for_everyone()
state = accelerator.unwrap_model(model).state_dict()
accelerator.save(state, f"{sys.argv[1]}/model.safetensors", safe_serialization=True)
