"""The coverage page counts types, not tests, and the page of faults is complete."""

import dataclasses
import json

from pytest_ckpt.core.result import Result
from pytest_ckpt.plan.faults import ARCHITECTURE_FAULTS
from suites.benchmarks.coverage import PAGE, Sweep


def test_a_type_passes_only_if_all_of_its_forms_do(tmp_path):
    outcomes = {
        "xlm-roberta-tied": "passed",
        "xlm-roberta-untied": "passed",
        "bart-tied": "passed",
        "bart-untied": "failed",
        "zaya-tied": "xfailed",
        "zaya-untied": "passed",
        "dinat": "skipped",
    }
    results = [
        dataclasses.asdict(Result("", case, "pretrained", "single", "roundtrip", outcome))
        for case, outcome in outcomes.items()
    ]
    report = tmp_path / "report.json"
    report.write_text(json.dumps({"environment": {}, "results": results}))
    sweep = Sweep.read(report)
    assert {name: sweep.verdict(name) for name in sweep.by_type} == {
        "xlm-roberta": "passed",
        "bart": "failed",
        "zaya": "library fault",
        "dinat": "skipped",
    }
    assert (sweep.figures()["Judged"], sweep.figures()["Passed in every form"]) == ("3", "1")


def test_the_docs_name_every_type_that_has_a_known_fault():
    page = PAGE.with_name("architecture-faults.md").read_text()
    assert [name for fault in ARCHITECTURE_FAULTS for name in fault.models if f"`{name}`" not in page] == []
