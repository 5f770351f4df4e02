"""Train GPT-2 with the arguments of the report."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("base", torch_dtype=torch.bfloat16, use_cache=False)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 500, (16, 6))]
args = TrainingArguments(
    sys.argv[1],
    max_steps=2,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=4,
    gradient_checkpointing=True,
    bf16=True,
    optim="paged_adamw_32bit",
    learning_rate=2e-4,
    save_strategy="no",
)
Trainer(model=model, args=args, train_dataset=data).train()
file = f"{sys.argv[1]}/model.pt"
torch.save(model.state_dict(), file)
