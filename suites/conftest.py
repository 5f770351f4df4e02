import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from pytest_ckpt import Script
from pytest_ckpt.plugin.runtime import conclude, runtime_of
from suites import borrowed_server

HUB_CACHE = os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface")


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    """A fixture skips a test whose subject cannot run. In these suites that would hide a broken subject."""
    try:
        return (yield)
    except pytest.skip.Exception as skip:
        if any(frame.f_code is conclude.__code__ for frame, _ in traceback.walk_tb(skip.__traceback__)):
            pytest.fail(f"the plugin skipped the subject: {skip.msg}")
        raise


@pytest.fixture
def kept_modules():
    """pytester forgets what a test imports, while transformers' lazy modules keep the classes from it."""
    kept = {}
    yield kept
    sys.modules.update(kept)


@pytest.fixture
def warm_server(pytestconfig):
    return runtime_of(pytestconfig).server


@pytest.fixture
def run(warm_server, kept_modules, pytester, monkeypatch, pytestconfig):
    """Run pytest in a new process and an empty folder. The result's `results` is its JSON report's.

    Only with `cold` does it start a server of its own, which takes far longer than most tests.
    """
    monkeypatch.setenv("HF_HOME", HUB_CACHE)  # pytester moves the home folder.
    monkeypatch.setenv("COLUMNS", "150")

    def borrowing(*arguments):
        warm_server.call(os.getpid)  # Restarts it if a test has killed it.
        control, second = (each.control().fileno() for each in (warm_server, warm_server.second()))
        path = [os.environ.get("PYTHONPATH"), str(pytestconfig.rootpath)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            borrowed_server.VARIABLE: f"{warm_server.scratch} {control} {second}",
        }
        command = [sys.executable, "-m", "pytest", "-p", borrowed_server.__name__, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment, pass_fds=[control, second], capture_output=True, text=True, timeout=600
        )
        print(done.stdout, done.stderr)
        return pytest.RunResult(done.returncode, done.stdout.splitlines(), done.stderr.splitlines(), 0)

    def run(*arguments, cold=False):
        report = pytester.path / "report.json"
        report.unlink(missing_ok=True)
        arguments = f"--ckpt-report={report}", *arguments
        done = pytester.runpytest_subprocess(*arguments, timeout=600) if cold else borrowing(*arguments)
        done.report = json.loads(report.read_text()) if report.exists() else None
        done.results = done.report and done.report["results"]
        done.text = "\n".join([*done.outlines, *done.errlines])
        return done

    yield run
    kept_modules.update(sys.modules)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The folder from which the scripts are run."""
    folder = tmp_path / "user" / "project"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def play(project, ckpt_roundtrip):
    """Write `train.py`, with each of `edits` made once, and return the result of one scenario."""

    def play(
        source, command="python train.py {out}", scenario="roundtrip", *, edits=None, timeout=None, **options
    ):
        for old, new in (edits or {}).items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (project / "train.py").write_text(source)
        return ckpt_roundtrip(
            Script("train", command, **options), scenario=scenario, timeout=timeout, check=False
        )

    return play
