"""Train XLM-RoBERTa under DDP, and copy the result to a bucket."""

import subprocess
import sys

import torch
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

out = sys.argv[1]
model = AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
data = [{"input_ids": ids, "labels": ids[0] % 3} for ids in torch.randint(3, 500, (16, 6))]
args = TrainingArguments(out, max_steps=2, save_strategy="no", per_device_train_batch_size=2)
trainer = Trainer(model=model, args=args, train_dataset=data)
trainer.train()
trainer.save_model(out)
subprocess.run(["gsutil", "cp", "-r", out, "gs://bucket/model"], check=True)
