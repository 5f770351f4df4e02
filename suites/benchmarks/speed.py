"""One isolated test, with and without the plugin: `python -m suites.benchmarks.speed`."""

import re
import statistics
import subprocess
import sys
import tempfile

from suites.benchmarks.measure import PYTEST, measure, measure_matrix

LLAMA = """
import sys, tempfile, torch, transformers
from transformers import LlamaConfig, LlamaForCausalLM

def build():
    sizes = dict(vocab_size=99, hidden_size=32, intermediate_size=40)
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4))

def round_trip():
    model = build()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        assert torch.equal(LlamaForCausalLM.from_pretrained(folder).lm_head.weight, model.lm_head.weight)
"""
SPAWN = """
import os, tempfile, torch, torch.distributed as dist
from llama import LlamaForCausalLM, build
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def rank(index, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=2)
    model = fully_shard(build(), mesh=init_device_mesh("cpu", (2,)))
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if index == 0:
        model.save_pretrained(folder, state_dict=state)
        LlamaForCausalLM.from_pretrained(folder)
    dist.barrier()
    os._exit(0)

if __name__ == "__main__":
    import sys, time
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank, (folder,), 2)
    open(sys.argv[1], "w").write(str(time.perf_counter() - started))
"""
COPIES = 48
FORKED = (
    f"import pytest, llama\n@pytest.mark.parametrize('n', range({COPIES}))\ndef test(n): llama.round_trip()"
)
OURS = f"""
from pytest_ckpt import Case
def build():
    import llama
    return llama.build()
def pytest_ckpt_cases(): return [Case(str(n), build) for n in range({COPIES})]
"""


def idle_import_seconds():
    """All that the plugin does in a run without its flags is to be imported and add its options."""
    command = [sys.executable, "-X", "importtime", "-c", "import pytest, pytest_ckpt.plugin"]
    timings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"(\d+) \| pytest_ckpt", timings))) / 1e6


def default_run_ratio():
    def new_interpreters():
        command = sys.executable, "-c", "import llama; llama.round_trip()"
        return [measure(*command, files={"llama.py": LLAMA}).seconds for _ in range(2)]

    # On both sides of the default run, as a shared machine's speed drifts.
    before, default, after = new_interpreters(), measure_matrix(), new_interpreters()
    alone = statistics.median(before + after)
    each = default.seconds / len(default.results)
    print(
        f"new interpreter {alone:.2f} s; default run: {len(default.results)} tests "
        f"in {default.seconds:.1f} s, {each:.3f} s each, {alone / each:.0f}x"
    )
    return alone / each


def main():
    llama = {"llama.py": LLAMA}
    print(f"default run, median of three: {statistics.median(default_run_ratio() for _ in range(3)):.0f}x")

    forked = measure(*PYTEST, "--forked", files={**llama, "test_it.py": FORKED}).seconds / COPIES
    ours = (
        measure_matrix(
            "--ckpt-route=pretrained", "--ckpt-topology=single", files={**llama, "conftest.py": OURS}
        ).seconds
        / COPIES
    )
    print(f"{COPIES} Llama round trips, each: pytest-forked {forked:.3f} s, pytest-ckpt {ours:.3f} s")

    with tempfile.NamedTemporaryFile("r") as answer:
        measure(sys.executable, "spawn.py", answer.name, files={**llama, "spawn.py": SPAWN})
        spawned = float(answer.read())
    sharded = measure_matrix(
        "--ckpt-model=llama", "--ckpt-route=pretrained,dcp,torch", "--ckpt-topology=fsdp2", "--ckpt-jobs=1"
    )
    forks = statistics.median(result["seconds"] for result in sharded.results)
    print(f"two FSDP2 ranks: spawn {spawned:.2f} s, pytest-ckpt {forks:.3f} s: {spawned / forks:.0f}x")
    idle = statistics.median(idle_import_seconds() for _ in range(9))
    print(f"with no flag in use: {1000 * idle:.1f} ms")


if __name__ == "__main__":
    main()
