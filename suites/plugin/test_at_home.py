"""Generated tests behave as any other in pytest."""

from xml.etree import ElementTree

import pytest

from suites.projects import CASES, ONE_TEST, outcomes, rerun_arguments

BESIDE = """
import torch

class {name}(torch.nn.Linear):
    pass
"""
NESTED = """
import sys, pathlib, torch
from pytest_ckpt import Case, Route
sys.path.append(str(pathlib.Path(__file__).parent))
from {name}_models import {name}

class Local({name}):
    pass

def pytest_ckpt_cases():
    width = 3
    return [Case("{name}", lambda: torch.nn.Sequential(Local(2, width), {name}(width, 1)))]

def pytest_ckpt_routes():
    save = lambda model, path: torch.save(model, path / "whole.pt") if type(model[0]) is Local else None
    load = lambda fresh, path: torch.load(path / "whole.pt", weights_only=False)
    return [Route("by-{name}", save, load, topologies=["single"])]
"""


@pytest.mark.parametrize("mode", ["prepend", "append", "importlib"])
@pytest.mark.sampled
def test_cases_and_routes_from_nested_conftests_work_and_rerun_by_id(run, pytester, mode):
    for name in ("first", "second"):
        pytester.makepyfile(
            **{
                f"tests/{name}/conftest": NESTED.format(name=name),
                f"tests/{name}/{name}_models": BESIDE.format(name=name),
            }
        )
    if mode == "append":  # pytest itself then needs packages, to tell two conftests apart.
        pytester.makepyfile(**{f"tests/{name}/__init__": "" for name in ("first", "second")})
    done = run(
        "--ckpt-roundtrip",
        "--ckpt-route=by-first,by-second",
        f"--import-mode={mode}",
        *(["-n", "2"] if mode == "importlib" else []),
    )
    assert outcomes(done, "case", "route") == {
        "first/by-first": "passed",
        "first/by-second": "failed",
        "second/by-first": "failed",
        "second/by-second": "passed",
    }
    if mode != "append":
        crossed = next(result for result in done.results if result["outcome"] == "failed")
        assert [result["nodeid"] for result in run(*rerun_arguments(crossed)).results] == [crossed["nodeid"]]


def test_a_built_in_test_reruns_by_its_id_alone(run):
    done = run("pytest-ckpt::ckpt[gpt2-untied/torch/single/roundtrip]")
    done.assert_outcomes(passed=1)


def test_last_failed_keeps_generated_tests_beside_ordinary_ones(run, pytester):
    pytester.makeconftest(CASES)
    pytester.makepyfile("def test_fails(): assert False\ndef test_passes(): pass")
    done = run(*ONE_TEST, "--junitxml=junit.xml", "--durations=0", "-vv")
    done.assert_outcomes(passed=2, failed=2)
    done.stdout.fnmatch_lines(["*s call     conftest.py::ckpt[[]sound/torch/single/roundtrip]"])
    failures = {
        case.get("name"): case.findtext("failure") for case in ElementTree.parse("junit.xml").iter("testcase")
    }
    assert "bits-changed" in failures["ckpt[lossy/torch/single/roundtrip]"]
    again = run(*ONE_TEST, "--lf")
    assert (again.parseoutcomes()["failed"], outcomes(again)) == (2, {"lossy": "failed"})


def test_selection_by_mark_keyword_and_id_with_testpaths(run, pytester):
    pytester.makeini("[pytest]\ntestpaths = tests")
    pytester.makepyfile(**{"tests/conftest": CASES, "tests/test_it": "def test_sound(): pass"})
    deselected = "tests/conftest.py::ckpt[sound/dcp"
    done = run(
        "--ckpt-roundtrip", "--ckpt-route=torch,dcp", "-m", "ckpt", "-k", "sound", "--deselect", deselected
    )
    done.assert_outcomes(passed=1, deselected=4)
    assert outcomes(done, "case", "route") == {"sound/torch": "passed"}


def test_exitfirst_with_a_path_argument(run, pytester):
    pytester.makeconftest(CASES)
    file = pytester.makepyfile("def test_it(): pass")
    done = run("--ckpt-roundtrip", "--ckpt-route=torch,safetensors", "-x", file)
    done.assert_outcomes(passed=3, failed=1)
    assert len(done.results) == 3


def test_hooks_are_ordered_and_wrapped_as_any_others_and_each_runs_once(run, pytester):
    pytester.makeconftest(CASES)
    (pytester.mkdir("sub") / "conftest.py").write_text(
        "import pytest, torch\n"
        "from pytest_ckpt import Case\n"
        "calls = []\n"
        "@pytest.hookimpl(wrapper=True)\n"
        "def pytest_ckpt_cases(config):\n"
        "    answers = yield\n"
        "    kept = [case for cases in answers for case in cases if case.name != 'lossy']\n"
        "    return [kept, [Case('added', lambda: torch.nn.Linear(1, 1))]]\n"
        "def pytest_ckpt_routes():\n"
        "    calls.append(1)\n"
        "    assert len(calls) == 1\n"
    )
    assert outcomes(run(*ONE_TEST)) == {"sound": "passed", "added": "passed"}
