"""Look for flakes and leaks while every core is kept busy: `python -m suites.benchmarks.soak`.

With the argument `order`, it only repeats the races and background saves, under the machine's own load.
"""

import contextlib
import os
import subprocess
import sys

from suites.benchmarks.measure import PYTEST, ROOT, measure, measure_matrix

TESTS, REPEATS = 2000, 20
MANY = f"""
import torch
from pytest_ckpt import Case
def pytest_ckpt_cases(): return [Case(str(n), lambda: torch.nn.Linear(3, 5)) for n in range({TESTS // 4})]
"""
REPEATED = f"""
import sys, pytest
sys.path.insert(0, {str(ROOT)!r})
from suites.routes.wrong_saves import MISTAKES
from suites.subjects import llama

NAMES = ["every rank", "every rank, natively", "gathers on rank 0", "segfault", "segfault on exit"]

@pytest.mark.parametrize("name", NAMES)
def test(ckpt_roundtrip, name):
    mistake = MISTAKES[name]
    options = dict(route=mistake.wrong, topology=mistake.topology, check=False)
    results = [ckpt_roundtrip(llama, **options) for _ in range({REPEATS})]
    verdicts = {{(result.findings[0].code, *result.findings[0].ranks) for result in results}}
    assert verdicts == {{(mistake.code, *(mistake.ranks or (0, 1)))}}
"""
ORDER = f"""
import sys, pytest
sys.path.insert(0, {str(ROOT)!r})
from suites.routes.racing_saves import EXAMPLES
from suites.subjects import Net, codes

@pytest.mark.parametrize("name", EXAMPLES)
def test(ckpt_roundtrip, name):
    each = EXAMPLES[name]
    options = dict(route=each.route, topology=each.topology, check=False, **each.options)
    results = [ckpt_roundtrip(Net, **options) for _ in range({REPEATS})]
    verdicts = {{(result.outcome, *codes(result)[:1]) for result in results}}
    assert verdicts == {{("failed", each.code) if each.code else ("passed",)}}
"""


@contextlib.contextmanager
def busy_machine():
    spin = "import time\nend = time.time() + 3600\nwhile time.time() < end: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def repeat_order():
    measure(*PYTEST, files={"test_it.py": ORDER})
    print(f"races and background saves: the same verdict {REPEATS} times each", flush=True)


def main():
    if sys.argv[1:] == ["order"]:
        return repeat_order()
    with busy_machine():
        repeat_order()
        measure(*PYTEST, files={"test_it.py": REPEATED})
        print(f"races, hangs and crashes: the same verdict and ranks {REPEATS} times each", flush=True)
        options = "--ckpt-route=torch,dcp", "--ckpt-topology=single,fsdp2"
        run = measure_matrix(*options, files={"conftest.py": MANY}, every=1)
    passed = sum(result["outcome"] == "passed" for result in run.results)
    counts = [sample["descriptors"] for sample in run.samples]
    early, late = max(counts[: len(counts) // 2]), max(counts[len(counts) // 2 :])
    print(f"{passed} of {TESTS} passed in {run.seconds:.0f} s; {len(run.survivors)} processes left")
    print(f"most descriptors open in pytest and its server: {early} in the first half, {late} in the second")
    sys.exit(passed != TESTS or bool(run.survivors) or late > early + 32)


if __name__ == "__main__":
    main()
