"""A ZeRO-3 round trip on two ranks, with and without the plugin: `python -m suites.benchmarks.zero`."""

import statistics
import sys
import tempfile

from suites.benchmarks.measure import measure, measure_matrix
from suites.benchmarks.speed import COPIES, LLAMA, OURS

# One pair of interpreters saves and loads. The plugin starts a second pair for the load.
SPAWN = """
import collections, os, sys, tempfile, time, torch

def rank(index, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE="2")
    import deepspeed, llama
    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=2)
    zero = {"stage": 3, "reduce_bucket_size": 1 << 20}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    for step in ("save_checkpoint", "load_checkpoint"):
        model = llama.build()
        optimizer = torch.optim.AdamW(model.parameters())
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        getattr(engine, step)(folder)
    os._exit(0)

if __name__ == "__main__":
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank, (folder,), 2)
    open(sys.argv[1], "w").write(str(time.perf_counter() - started))
"""


def spawned_seconds():
    with tempfile.NamedTemporaryFile("r") as answer:
        measure(sys.executable, "spawn.py", answer.name, files={"llama.py": LLAMA, "spawn.py": SPAWN})
        return float(answer.read())


def main():
    files = {"llama.py": LLAMA, "conftest.py": OURS.replace(str(COPIES), "8")}
    before = spawned_seconds()  # On both sides, as a shared machine's speed drifts.
    ours = measure_matrix("--ckpt-route=deepspeed", "--ckpt-topology=zero3", "--ckpt-jobs=1", files=files)
    spawned = min(before, spawned_seconds())
    warm = statistics.median(result["seconds"] for result in ours.results[2:])
    print(
        f"two ZeRO-3 ranks: spawn {spawned:.2f} s, pytest-ckpt {warm:.3f} s once warm: {spawned / warm:.1f}x"
    )


if __name__ == "__main__":
    main()
