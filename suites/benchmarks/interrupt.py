"""Time `interrupt` on a Trainer script beside ckpt-chaos, over the same save.

    python -m suites.benchmarks.interrupt [PATH OF ckpt-chaos]

Both start cold. Ours runs before and after the other, so that a change in the machine's load cancels out.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from suites.benchmarks.measure import PYTEST

SCRIPT = """
import os
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

class SaveOnce(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == 2

set_seed(0)
os.makedirs(sys.argv[1], exist_ok=True)
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (32, 8))]
args = TrainingArguments(sys.argv[1], max_steps=4, save_strategy="no", report_to=[])
trainer = Trainer(model, args, train_dataset=data, callbacks=[SaveOnce])
trainer.train(resume_from_checkpoint=get_last_checkpoint(sys.argv[1]))
"""
COMMAND = [sys.executable, "train.py", "{out}"]


def timed(*command):
    """Both tools exit with 1, since Trainer cannot restart from an unfinished folder."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        started = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if done.returncode != 1:
            sys.exit(
                f"{command[0]} ended with {done.returncode}:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
            )
        report = Path(folder, "report.json")
        return seconds, json.loads(report.read_text())["results"][0] if report.exists() else done.stdout


def ours():
    options = [f"--ckpt-script={' '.join(COMMAND)}", "--ckpt-resume=auto", "--ckpt-scenario=interrupt"]
    seconds, result = timed(*PYTEST, *options, "--ckpt-timeout=600", "--ckpt-report=report.json")
    (finding,) = result["findings"]
    print(f"pytest-ckpt: {seconds:.1f} s. {finding['message'].splitlines()[0]}", flush=True)
    return seconds


def theirs(program):
    seconds, output = timed(program, "run", "--jobs", "2", "--timeout", "600", "--", *COMMAND)
    verdicts = [line for line in output.splitlines() if re.search("PASS|FAIL", line)]
    print(f"ckpt-chaos: {seconds:.1f} s", *verdicts[-3:], sep="\n  ", flush=True)
    return seconds


if __name__ == "__main__":
    before, other, after = ours(), theirs(sys.argv[1] if sys.argv[1:] else "ckpt-chaos"), ours()
    print(f"ratio: {other / statistics.mean([before, after]):.1f}")
