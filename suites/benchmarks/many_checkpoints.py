"""`inspect` on 10,000 checkpoints against 1,000: `python -m suites.benchmarks.many_checkpoints`.

It is timed inside one process, on the processor's clock, so that starting Python does not flatter the ratio.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch

from pytest_ckpt.inspection.inspect import inspect_checkpoint, newest_checkpoint
from pytest_ckpt.reports.inspection import describe_inspection

LAYOUTS = {"files": "step_{}.pt", "folders": "checkpoint-{}/state.pt"}
MOST = 12


def write(run, pattern, steps):
    model = torch.nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    for step in steps:
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        (file := run / pattern.format(step)).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, file)


def seconds(run, count):
    started = time.process_time()
    describe_inspection(inspection := inspect_checkpoint(run))
    whole = time.process_time() - started
    if not (inspection.step == len(inspection.checkpoints) == count):
        sys.exit(f"{run}: {inspection!r}, at step {inspection.step}")
    started = time.process_time()
    if newest_checkpoint(run) != inspection.newest_whole:
        sys.exit(f"{run}: --newest names another checkpoint")
    return whole, time.process_time() - started


def main():
    ratios = []
    for label, pattern in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            times = []
            for count in (1_000, 10_000):
                write(run := Path(folder, f"run of {count}"), pattern, range(1, count + 1))
                times.append(seconds(run, count))
        for command, few, many in zip(("inspect", "inspect --newest"), *times, strict=True):
            print(f"{label}, {command}: {few:.1f} s and {many:.1f} s, {many / few:.1f} times", flush=True)
        ratios.append(times[1][0] / times[0][0])
    sys.exit(0 if max(ratios) <= MOST else f"inspect took more than {MOST} times as long")


if __name__ == "__main__":
    main()
