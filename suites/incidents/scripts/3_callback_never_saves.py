"""Save from a callback, by an overridden `save_model`, under FSDP."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments


class OwnTrainer(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call=True)


class SaveEvery(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        interval = int(state.max_steps * 0.5)
        if interval and state.global_step % interval == 0:
            self.trainer.save_model(f"{args.output_dir}/step-{state.global_step}")


data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 500, (16, 6))]
args = TrainingArguments(sys.argv[1], max_steps=2, save_strategy="no", per_device_train_batch_size=2)
callback = SaveEvery()
model = AutoModelForCausalLM.from_pretrained("base")
trainer = OwnTrainer(model=model, args=args, train_dataset=data, callbacks=[callback])
callback.trainer = trainer
trainer.train()
