"""Sweeps every kind of adapter through the `peft` route, and regenerates docs/adapter-coverage.md.

Run `python -m suites.benchmarks.adapters`. Options, such as `-n 2`, go to pytest.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from pytest_ckpt.core.result import Result
from suites import adapters
from suites.benchmarks.coverage import VERDICTS, table

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "adapter-coverage.md"
TOPOLOGIES = ("single", "fsdp2")

CONFTEST = """
from suites import adapters

def pytest_ckpt_cases():
    return [adapters.case(name) for name in adapters.KINDS | adapters.USES]
"""

Results = dict[str, dict[str, Result]]


def sweep(extra: list[str]) -> tuple[dict[str, str], Results]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "conftest.py").write_text(CONFTEST)
        options = [
            "--ckpt-route=peft",
            f"--ckpt-topology={','.join(TOPOLOGIES)}",
            "--ckpt-report=report.json",
        ]
        command = [sys.executable, "-m", "pytest", "-q", "--ckpt-roundtrip", *options, *extra]
        # A failing test belongs on the page; only a sweep that gave no verdicts stops the run.
        status = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode
        if status > 1:
            sys.exit(f"the sweep ended with status {status}")
        report = json.loads((folder / "report.json").read_text())
    results: Results = defaultdict(dict)
    for result in map(Result.from_dict, report["results"]):
        results[result.case][result.topology] = result
    return report["environment"], results


def row(name: str, results: dict[str, Result]) -> list[str]:
    remarks = {f"`{finding.code}`" for result in results.values() for finding in result.findings}
    remarks |= {result.reason.splitlines()[0] for result in results.values() if result.reason}
    verdicts = [VERDICTS[results[topology].outcome] for topology in TOPOLOGIES]
    compared = "yes" if results["single"].outputs_compared else "no"
    return [f"`{name}`", *verdicts, compared, ", ".join(sorted(remarks))]


def page(environment: dict[str, str], results: Results) -> str:
    columns = [f"`{topology}`" for topology in TOPOLOGIES]
    header = [*columns, "outputs compared", "findings, or why skipped"]
    counts = [
        Counter(VERDICTS[each[topology].outcome] for each in results.values()) for topology in TOPOLOGIES
    ]
    totals = [[name, *(str(each[name]) for each in counts)] for name in dict.fromkeys(VERDICTS.values())]
    versions = ", ".join(f"{name} {environment[name]}" for name in ("peft", "transformers", "torch"))
    return f"""\
# Adapter coverage

What the [`peft` route](other-models.md#adapters) does with each of peft's {len(adapters.KINDS)} kinds of
adapter, and with {len(adapters.USES)} ways to use one. `python -m suites.benchmarks.adapters` runs the sweep
and writes this page. `suites/adapters.py` builds each model, which is a tiny Llama unless the use
needs another.

Measured with {versions}, on device {results["lora"]["single"].device}.

{table(["", *columns], totals)}

## Kinds

{table(["kind", *header], [row(name, results[name]) for name in sorted(adapters.KINDS)])}

## Uses

{table(["use", *header], [row(name, results[name]) for name in sorted(adapters.USES)])}
"""


def main() -> None:
    environment, results = sweep(sys.argv[1:])
    if missing := set(adapters.KINDS | adapters.USES) - set(results):
        sys.exit(f"the report lacks {len(missing)} adapters, among them {min(missing)}")
    PAGE.write_text(page(environment, results))
    sys.exit(any(result.outcome == "failed" for each in results.values() for result in each.values()))


if __name__ == "__main__":
    main()
