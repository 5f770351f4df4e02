"""Trainer, with whatever its command line and its launcher say."""

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(0)
sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (64, 4))]
trainer = Trainer(model, args, train_dataset=data)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model(f"{args.output_dir}/final")
