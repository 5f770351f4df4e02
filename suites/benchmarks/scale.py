"""Time and memory at ten times the default matrix: `python -m suites.benchmarks.scale`."""

from suites.benchmarks.measure import MB, measure_matrix

COPIES = """
import dataclasses
from pytest_ckpt.plugin.runtime import runtime_of

def pytest_ckpt_cases(config):
    core = [each.open() for each in runtime_of(config).named_cases]
    return [dataclasses.replace(case, name=f"{case.name}-{n}") for n in range(9) for case in core]
"""


def main():
    for files in ({}, {"conftest.py": COPIES}):
        run = measure_matrix("--ckpt-model=core", files=files, every=0.5)
        tests, lasting = len(run.results), max(sample["lasting"] for sample in run.samples)
        print(
            f"{tests} tests in {run.seconds:.0f} s, {run.seconds / tests:.3f} s each; "
            f"largest process {run.peak / MB:.0f} MB; pytest and its server together {lasting / MB:.0f} MB"
        )


if __name__ == "__main__":
    main()
