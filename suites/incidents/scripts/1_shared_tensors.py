"""Fine-tune Gemma 2 inside a plain module."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments


class Captioner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.text_model = AutoModelForCausalLM.from_pretrained("base", attn_implementation="eager")

    def forward(self, input_ids, labels):
        return self.text_model(input_ids=input_ids, labels=labels, use_cache=False)


data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 500, (16, 6))]
args = TrainingArguments(sys.argv[1], max_steps=2, save_steps=1, per_device_train_batch_size=2)
Trainer(model=Captioner(), args=args, train_dataset=data).train()
