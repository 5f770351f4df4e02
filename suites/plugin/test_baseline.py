"""What a run may excuse, and when it is not green."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_ckpt import Case, Finding, Result
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.job import Job, Placement
from pytest_ckpt.plan.verdict import decide
from pytest_ckpt.reports.baseline import Baseline
from pytest_ckpt.reports.files import write_report
from suites.projects import CASES, ONE_TEST, outcomes, rerun_arguments
from suites.subjects import Net

RELEASED = Path(__file__).with_name("report-schema-1.json")
LOSSES = """
import torch
from pytest_ckpt import Case

class Lossy(torch.nn.Linear):
    def __init__(self, lost):
        super().__init__(2, 3)
        self.lost = lost
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.update({name: state[name].bfloat16() for name in self.lost})

def pytest_ckpt_cases():
    return [Case(name, lambda lost=lost: Lossy(lost)) for name, lost in %r.items()]
"""


def test_a_baseline_accepts_what_it_has_fails_on_the_rest_and_lists_what_is_fixed(run, pytester):
    both = ["weight", "bias"]
    pytester.makeconftest(
        LOSSES % {"same": both, "worse": ["bias"], "better": both, "mended": both, "new": []}
    )
    run(*ONE_TEST, "--ckpt-report=old.md, old.json")
    pytester.makeconftest(
        LOSSES % {"same": both, "worse": both, "better": ["bias"], "mended": [], "new": both}
    )
    done = run(*ONE_TEST, "--ckpt-baseline=old.json")
    expected = {
        "same": "xfailed",
        "worse": "failed",
        "better": "xfailed",
        "mended": "passed",
        "new": "failed",
    }
    assert outcomes(done) == expected
    fixed = [line.partition("[")[2] for line in done.outlines if line.startswith("fixed since")]
    assert fixed == [
        "better/torch/single/roundtrip]: bits-changed weight",
        "mended/torch/single/roundtrip]: bits-changed bias, weight",
    ]
    assert "--ckpt-baseline" in done.results[1]["rerun"]


def test_a_baseline_that_matches_no_test_or_is_replaced_says_so(run, pytester):
    pytester.makeconftest(LOSSES % {"other": []})
    (pytester.path / "old.json").write_bytes(RELEASED.read_bytes())
    done = run(*ONE_TEST, "--ckpt-baseline=old.json", "--ckpt-report=old.json")
    done.stdout.fnmatch_lines(["the baseline has none of these tests*", "*that was the baseline*"])


def test_a_released_report_is_a_baseline(run, pytester):
    pytester.makeconftest(CASES)
    run(*ONE_TEST, f"--ckpt-baseline={RELEASED}").assert_outcomes(passed=1, xfailed=1)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{", "Expecting"),
        ("[]", "cannot be read"),
        pytest.param("[" * 100_000, "recursion", id="nested"),
        ('{"schema": 2, "results": []}', "newer"),
        ('{"schema": 1, "results": {}}', "not a list"),
        (json.dumps({"schema": 1, "results": [{"nodeid": "a"}]}), "lacks 'case'"),
    ],
)
def test_a_damaged_or_newer_baseline_is_refused(tmp_path, text, said):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(BadInput, match=said):
        Baseline.read(tmp_path / "old.json")


@pytest.mark.parametrize(
    ("names", "outcome"),
    [(["config.a"], "xfailed"), (["config.a", "config.b"], "xfailed"), (["config.a", "config.c"], "failed")],
)
def test_a_narrowed_xfail_excuses_only_the_names_that_match(names, outcome):
    xfail = Case("net", Net, xfail={r"config-changed:\.a$": "one", r"config-changed:\.b$": "two"}).xfail
    assert decide([Finding("config-changed", names)], xfail, [], built_in=False).outcome == outcome
    assert decide([Finding("bits-changed", names)], xfail, [], built_in=False).outcome == "failed"


@pytest.mark.parametrize(
    "options", [{"allow_warnings": ""}, {"allow_warnings": ["a|"]}, {"xfail": {"bits-changed:": "all"}}]
)
def test_an_empty_pattern_is_refused(options):
    with pytest.raises(BadInput, match="is empty"):
        Case("net", Net, **options)


def test_a_run_whose_generated_tests_all_skip_is_not_green(run, pytester):
    pytester.makeconftest(CASES)
    pytester.makepyfile("def test_other(): pass")
    done = run("--ckpt-roundtrip", "--ckpt-route=pretrained", "--ckpt-topology=single")
    assert (done.ret, "no checkpoint was checked" in done.text) == (pytest.ExitCode.NO_TESTS_COLLECTED, True)


def test_a_rerun_line_survives_a_comma_a_conftests_option_and_its_change_of_folder(run, pytester):
    (pytester.mkdir("data") / "width").write_text("3")
    pytester.makeconftest(
        """
        import os, torch
        from pytest_ckpt import Case, Route
        os.chdir("data")
        sizes = [int(open("width").read())]

        def pytest_addoption(parser):
            parser.addoption("--route-name")

        def pytest_ckpt_cases(config):
            return [Case("net", lambda: torch.nn.Linear(*sizes, 2), routes=config.getoption("route_name"))]

        def load(fresh, path):
            fresh.load_state_dict(torch.load(path / "model.pt"))
            return fresh

        def pytest_ckpt_routes(config):
            save = lambda model, path: torch.save(model.state_dict(), path / "model.pt")
            return [Route(config.getoption("route_name"), save, load, topologies="single")]
        """
    )
    (result,) = run("--ckpt-roundtrip", "--route-name", "plain, whole").results
    assert outcomes(run(*rerun_arguments(result)), "route") == {"plain, whole": "passed"}


def test_lambdas_are_named_after_their_test(ckpt_roundtrip):
    names = [ckpt_roundtrip(lambda: Net(), route="torch", check=False).case for _ in range(2)]
    assert names == [f"lambda-test_lambdas_are_named_after_their_test{end}" for end in ("", "-2")]


def test_a_script_is_found_in_the_baseline_though_its_topology_is_only_observed(tmp_path):
    job = Job("train", "script", "unknown", "resume", None, Placement())
    lost = Finding("resume-diverged", ["learning rate"])
    result = replace(Result.of(job, "failed"), nodeid="id", topology="ddp", findings=[lost])
    write_report(tmp_path / "old.json", {}, [result])
    accepted = Baseline.read(tmp_path / "old.json").given_to(job, "id").accepted
    assert accepted == {"resume-diverged": {"learning rate"}}


def test_a_baseline_accepts_an_exception_only_if_it_is_the_same_one(tmp_path):
    def raised(text):
        return Finding("load-raised", [], f"{text}\nTraceback")

    job = Job("case", "route", "ddp", "roundtrip", None, Placement())
    old = raised("rank 0: FileNotFoundError: no file /tmp/a1/model.pt")
    write_report(tmp_path / "old.json", {}, [replace(Result.of(job, "failed"), nodeid="id", findings=[old])])
    accepted = Baseline.read(tmp_path / "old.json").given_to(job, "id").accepted
    texts = "ranks 0, 1: FileNotFoundError: no file /tmp/b2/model.pt", "rank 0: KeyError: 'model'"
    verdicts = [decide([raised(text)], {}, (), built_in=False, accepted=accepted) for text in texts]
    assert [verdict.outcome for verdict in verdicts] == ["xfailed", "failed"]
