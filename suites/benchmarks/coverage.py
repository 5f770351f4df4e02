"""Sweeps every model type with the plugin, and regenerates docs/coverage.md.

Run `python -m suites.benchmarks.coverage`. `--single` and `--fsdp2` take the JSON report of a sweep that
has been run already.
"""

import argparse
import csv
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_ckpt.compat.transformers import auto_tables
from pytest_ckpt.core.result import Result
from pytest_ckpt.zoo.catalog import model_types

COLUMNS = ["type", "forms", "parameters", "single", "outputs", "fsdp2", "findings, or why skipped"]
PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"

# A type has the first of these outcomes that any of its forms has.
VERDICTS = {
    "failed": "failed",
    "xfailed": "library fault",
    "passed": "passed",
    "xpassed": "passed",
    "skipped": "skipped",
}


@dataclass(frozen=True)
class Sweep:
    environment: dict[str, str]
    by_type: dict[str, list[Result]]

    @classmethod
    def read(cls, report: Path) -> "Sweep":
        data: dict[str, Any] = json.loads(report.read_text())
        by_type = defaultdict(list)
        for each in data["results"]:
            by_type[re.sub(r"-(un)?tied$", "", each["case"])].append(Result.from_dict(each))
        return cls(data["environment"], dict(by_type))

    def results(self) -> list[Result]:
        return [result for results in self.by_type.values() for result in results]

    def verdict(self, model_type: str) -> str:
        outcomes = {result.outcome for result in self.by_type.get(model_type, ())}
        return next((verdict for outcome, verdict in VERDICTS.items() if outcome in outcomes), "")

    def compared_outputs(self, model_type: str) -> bool:
        return any(result.outputs_compared for result in self.by_type[model_type])

    def figures(self) -> dict[str, str]:
        verdicts = Counter(map(self.verdict, self.by_type))
        sizes = [result.model["parameters"] for result in self.results() if result.model]
        counts = {
            "Model types": len(self.by_type),
            "Judged": len(self.by_type) - verdicts["skipped"],
            "Passed in every form": verdicts["passed"],
            "Expected to fail for a library fault": verdicts["library fault"],
            "Failed": verdicts["failed"],
            "Skipped": verdicts["skipped"],
            "Outputs compared too": sum(map(self.compared_outputs, self.by_type)),
            "Tests, one for each form": len(self.results()),
            "Parameters of the largest model": max(sizes, default=0),
        }
        return {label: f"{count:,}" for label, count in counts.items()}


def run_sweep(models: list[str], topology: str, folder: Path, extra: list[str]) -> Path:
    report = folder / f"{topology}.json"
    options = [f"--ckpt-model={','.join(models)}", f"--ckpt-topology={topology}", f"--ckpt-report={report}"]
    command = [sys.executable, "-m", "pytest", "-q", "--ckpt-roundtrip", "--ckpt-route=pretrained"]
    # A failing test belongs on the page; only a sweep that gave no verdicts stops the run.
    if (status := subprocess.run([*command, *options, *extra], cwd=folder).returncode) > 1:
        sys.exit(f"the sweep on {topology} ended with status {status}")
    return report


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def row(model_type: str, single: Sweep, fsdp2: Sweep) -> list[str]:
    results = single.by_type[model_type]
    models = [result.model for result in results if result.model]
    both = results + fsdp2.by_type.get(model_type, [])
    reasons = {each.reason.splitlines()[0] for each in both if each.outcome == "skipped" and each.reason}
    codes = {finding.code for result in both for finding in result.findings}
    return [
        model_type,
        ", ".join(sorted({"tied" if model["tied"] else "untied" for model in models})),
        str(max(model["parameters"] for model in models)) if models else "",
        single.verdict(model_type),
        "yes" if single.compared_outputs(model_type) else "no",
        fsdp2.verdict(model_type),
        ", ".join([*sorted(codes), *sorted(reasons)]),
    ]


def page(single: Sweep, fsdp2: Sweep) -> str:
    sharded = fsdp2.figures()
    figures = [[label, value, sharded[label]] for label, value in single.figures().items()]
    versions = ", ".join(f"{name} {single.environment[name]}" for name in ("transformers", "torch", "python"))
    devices = " and ".join(sorted({result.device for result in single.results() + fsdp2.results()}))
    return f"""\
# Architecture coverage

What `save_pretrained` and `from_pretrained` do to a tiny model of every transformers type that has an Auto
model class. `python -m suites.benchmarks.coverage` runs both sweeps and writes this page.

Measured with {versions}, on device {devices}, {os.cpu_count()} {platform.machine()} cores.

{table(["", "every type, `single`", "causal LMs, `fsdp2`"], figures)}

## Method

```sh
pytest --ckpt-roundtrip --ckpt-model=all --ckpt-route=pretrained --ckpt-topology=single
```

The second sweep is the same with `--ckpt-topology=fsdp2`, on the types that `AutoModelForCausalLM` lists.

- Each type is built from its default config, shrunk to at most 2M parameters, with the head that can tie
  where there is one. For an encoder-decoder or a multimodal type, that is the whole model and not its
  causal LM alone.
- A type runs tied and untied where both forms exist, and passes only if every form does.
- A type is judged if it passed, failed or met a [library fault](architecture-faults.md). It is skipped
  if it cannot be built, or if FSDP refuses it.
- Weights, buffers, ties, config and warnings are always compared. Outputs are compared where inputs can be
  inferred. Some multimodal models get text alone, so their outputs do not pass through the other encoders.

[coverage.csv](coverage.csv) has a row for each type.
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as -n 2, go to pytest.")
    parser.add_argument("--single", type=Path, help="report of every type on the single topology")
    parser.add_argument("--fsdp2", type=Path, help="report of the causal LMs on fsdp2")
    parser.add_argument("--page", type=Path, default=PAGE, help="where to write")
    options, extra = parser.parse_known_args()
    causal = sorted(auto_tables()["CAUSAL_LM"])
    with tempfile.TemporaryDirectory() as folder:
        single = Sweep.read(options.single or run_sweep(["all"], "single", Path(folder), extra))
        fsdp2 = Sweep.read(options.fsdp2 or run_sweep(causal, "fsdp2", Path(folder), extra))
    if missing := (set(model_types()) - set(single.by_type)) | (set(causal) - set(fsdp2.by_type)):
        sys.exit(f"the reports lack {len(missing)} types, among them {min(missing)}")
    options.page.write_text(page(single, fsdp2))
    with open(options.page.with_suffix(".csv"), "w", newline="") as file:
        rows = [row(model_type, single, fsdp2) for model_type in sorted(single.by_type)]
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])
    sys.exit(any(result.outcome == "failed" for result in single.results() + fsdp2.results()))


if __name__ == "__main__":
    main()
