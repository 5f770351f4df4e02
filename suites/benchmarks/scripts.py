"""Time the tests of scripts beside the scripts themselves.

python -m suites.benchmarks.scripts [trainer] [large] [saves]
"""

import sys

from suites.benchmarks.measure import PYTEST, measure

TRAINER = """
import sys, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
set_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (32, 8))]
args = TrainingArguments(sys.argv[1], max_steps=6, save_steps=2, report_to=[])
Trainer(model, args, train_dataset=data).train(resume_from_checkpoint=next(iter(sys.argv[2:]), None))
"""
LOOP = """
import os, sys, torch
out, width, steps, every = sys.argv[1], *map(int, sys.argv[2:5])
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
optimizer, start = torch.optim.AdamW(model.parameters()), 0
for path in sys.argv[5:]:
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
os.makedirs(out, exist_ok=True)
for step in range(start + 1, steps + 1):
    model(torch.full((8, width), step / steps)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % every == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"{out}/new")
        os.replace(f"{out}/new", f"{out}/step-{step}.pt")
"""
LARGE, ROUNDTRIP = (LOOP, "5000 4 2"), "--ckpt-scenario=roundtrip"


def alone(source, arguments=""):
    return measure(sys.executable, "train.py", "out", *arguments.split(), files={"train.py": source}).seconds


def under_test(source, arguments="", *options, every=None):
    options = f"--ckpt-script=python train.py {{out}} {arguments}", "--ckpt-resume={checkpoint}", *options
    return measure(*PYTEST, *options, files={"train.py": source}, every=every)


def scratch():
    """At its peak, beyond the two checkpoints that the script keeps. Nothing else may write to the disk."""
    used = [sample["disk"] for sample in under_test(*LARGE, ROUNDTRIP, every=0.2).samples]
    checkpoint = 3 * 4 * 4 * 5000**2
    print(f"scratch for 100M parameters: {(max(used) - used[0]) / checkpoint - 2:.1f} checkpoints more")


PAIRS = {
    "trainer": (
        "a tiny Trainer script's default run, against the script",
        lambda: (under_test(TRAINER).seconds, alone(TRAINER)),
    ),
    "large": (
        "roundtrip of 100M parameters, against the script",
        lambda: (under_test(*LARGE, ROUNDTRIP).seconds, alone(*LARGE)),
    ),
    "saves": (
        "the default run with 200 saves, against 20",
        lambda: (under_test(LOOP, "8 200 1").seconds, under_test(LOOP, "8 20 1").seconds),
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PAIRS:
        title, run = PAIRS[name]
        ours, other = run()
        print(f"{title}: {ours:.1f} s and {other:.1f} s, ratio {ours / other:.1f}", flush=True)
        if name == "large":
            scratch()
