"""Beside other plugins, and on other machines."""

import json
from importlib.util import find_spec

import pytest

from pytest_ckpt.compat import cgroups
from suites.projects import CASES, ONE_TEST, outcomes

LIBRARY = """
import torch

def save(model, path):
    torch.save(model.state_dict(), path / "model.pt")

def load(fresh, path):
    fresh.load_state_dict(torch.load(path / "model.pt"))
    return fresh

def here():
    return 1

def isolated():
    return 2

def never():
    return 3
"""
COVERED = """
import pytest, torch, library
from pytest_ckpt import Route

def test_here():
    library.here()

@pytest.mark.ckpt_isolated
def test_isolated():
    library.isolated()

def test_route(ckpt_roundtrip):
    ckpt_roundtrip(torch.nn.Linear(2, 2), route=Route("mine", library.save, library.load))
"""


def needs(*modules):
    return pytest.mark.skipif(not all(map(find_spec, modules)), reason=f"needs {', '.join(modules)}")


@needs("pytest_cov")
@pytest.mark.parametrize("options", [(), ("-n", "1")], ids=["alone", "xdist"])
@pytest.mark.slow
def test_coverage_counts_isolated_tests_and_users_routes(run, pytester, options):
    pytester.makepyfile(library=LIBRARY, test_a=COVERED)
    run("--cov=library", "--cov-branch", "--cov-report=json", *options).assert_outcomes(passed=3)
    measured = json.loads((pytester.path / "coverage.json").read_text())["files"]["library.py"]
    assert measured["missing_lines"] == [len(LIBRARY.strip().splitlines())]
    assert list(pytester.path.glob(".coverage.*")) == []


@needs("pytest_timeout", "pytest_rerunfailures")
def test_a_timeout_fails_its_isolated_test_alone_and_a_rerun_leaves_one_result(run, pytester):
    pytester.makeconftest(CASES)
    pytester.makepyfile(
        """
        import pytest, time
        pytestmark = pytest.mark.ckpt_isolated

        @pytest.mark.timeout(1, method="signal")
        def test_signal():
            time.sleep(600)

        @pytest.mark.timeout(1, method="thread")
        def test_thread():
            time.sleep(600)
        """
    )
    done = run(*ONE_TEST, "--reruns=1", "--only-rerun=bits-changed")
    assert done.parseoutcomes() == {"passed": 1, "failed": 3, "rerun": 1}
    assert sorted(result["case"] for result in done.results) == ["lossy", "sound"]
    done.stdout.fnmatch_lines(["*_ test_signal _*", "*Timeout*", "*_ test_thread _*", "*Timeout*"])


@needs("pytest_randomly")
def test_an_isolated_test_has_the_printed_random_seed(run, pytester):
    pytester.makeconftest(CASES)
    pytester.makepyfile(
        """
        import pathlib, pytest

        @pytest.mark.ckpt_isolated
        def test_seed(pytestconfig):
            pathlib.Path("seed").write_text(str(pytestconfig.getoption("randomly_seed")))
        """
    )
    done = run(*ONE_TEST)
    done.assert_outcomes(passed=2, failed=1)
    assert f"Using --randomly-seed={(pytester.path / 'seed').read_text()}" in done.outlines


def test_filters_that_make_errors_apply_in_workers_and_others_hide_nothing(run, pytester):
    pytester.makepyfile(
        """
        import pytest, torch, warnings
        from pytest_ckpt import Route

        def save(model, path):
            warnings.warn("old", DeprecationWarning)
            torch.save(model.state_dict(), path / "model.pt")

        def load(fresh, path):
            warnings.warn("odd")
            fresh.load_state_dict(torch.load(path / "model.pt"))
            return fresh

        def codes(result):
            return [finding.code for finding in result.findings]

        def test_errors(ckpt_run, ckpt_roundtrip):
            assert codes(ckpt_run(warnings.warn, "odd", check=False)) == ["raised"]
            result = ckpt_roundtrip(torch.nn.Linear(2, 2), route=Route("mine", save, load), check=False)
            assert codes(result) == ["save-raised"]

        @pytest.mark.filterwarnings("ignore:old", "ignore:odd")
        def test_exempt(ckpt_roundtrip):
            result = ckpt_roundtrip(torch.nn.Linear(2, 2), route=Route("mine", save, load), check=False)
            assert codes(result) == ["load-warned"]
        """
    )
    run("-W", "error").assert_outcomes(passed=2)


@pytest.mark.slow
def test_workers_in_folders_of_their_own_give_one_report(run, pytester, tmp_path, monkeypatch):
    pytester.makeconftest(CASES)
    pytester.makeini("[pytest]")
    run(*ONE_TEST, "--ckpt-report=old.json")
    worker = tmp_path / "elsewhere"
    worker.mkdir()
    for name in ("conftest.py", "tox.ini"):
        (worker / name).write_text((pytester.path / name).read_text())
    done = run(*ONE_TEST, "--ckpt-baseline=old.json", "--dist=load", f"--tx=popen//chdir={worker}")
    assert outcomes(done) == {"sound": "passed", "lossy": "xfailed"}


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "1024", "job/step/memory.max": "max", "job/cpu.max": "150000 100000"}
            | {"job/step/cpu.max": "max 100000"},
        ),
        (
            "5:memory:/job/step\n3:cpu,cpuacct:/job/step",
            {"memory/job/memory.limit_in_bytes": "1024", "memory/job/step/memory.limit_in_bytes": "4096"}
            | {"cpu/job/cpu.cfs_quota_us": "150000", "cpu/job/cpu.cfs_period_us": "100000"}
            | {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_the_limit_of_a_control_group_above_our_own_counts(tmp_path, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (min(cgroups.memory_limits(tmp_path)), min(cgroups.core_limits(tmp_path))) == (1024, 2)
