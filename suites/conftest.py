import json
import os
import sys
from pathlib import Path

import pytest

HUB_CACHE = os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface")


@pytest.fixture
def kept_modules():
    """pytester forgets what a test imports, while transformers' lazy modules keep the classes from it."""
    kept = {}
    yield kept
    sys.modules.update(kept)


@pytest.fixture
def run(kept_modules, pytester, monkeypatch):
    """Run pytest in a new process and an empty folder. The result's `results` is its JSON report's."""
    monkeypatch.setenv("HF_HOME", HUB_CACHE)  # pytester moves the home folder.
    monkeypatch.setenv("COLUMNS", "150")

    def run(*arguments):
        report = pytester.path / "report.json"
        report.unlink(missing_ok=True)
        done = pytester.runpytest_subprocess(f"--ckpt-report={report}", *arguments, timeout=600)
        done.report = json.loads(report.read_text()) if report.exists() else None
        done.results = done.report and done.report["results"]
        done.text = "\n".join([*done.outlines, *done.errlines])
        return done

    yield run
    kept_modules.update(sys.modules)
