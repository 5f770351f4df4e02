"""The package as users get it, outside this checkout."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_built_wheel_runs_the_main_job_and_is_typed(run, pytester, monkeypatch, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir"]
    subprocess.run([*pip, f"--target={tmp_path}", ROOT], check=True)
    assert (tmp_path / "pytest_ckpt" / "py.typed").exists()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    pytester.makepyfile(
        f"""
        def test_where(ckpt_run):
            (file,) = ckpt_run(lambda: __import__("pytest_ckpt").__file__).values
            assert file.startswith({str(tmp_path)!r})
        """
    )
    run("--ckpt-roundtrip", "--ckpt-model=vit", "--ckpt-report=report.html", cold=True).assert_outcomes(
        passed=8
    )
