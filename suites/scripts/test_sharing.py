"""The scenarios of one script share its runs, and get the verdicts that each gets alone."""

import pytest

from suites.scripts.test_cluster import ALONE, IN_PLACE

COMMAND = "--ckpt-script=python train.py {out}", "--ckpt-resume=auto"
STAMPED = ALONE.replace(*next(iter(IN_PLACE.items()))).replace(
    "step, warned = 0, []", "step, warned = 0, []\nprint('started as', os.getpid())"
)


def codes(results):
    return {result["scenario"]: [finding["code"] for finding in result["findings"]] for result in results}


@pytest.fixture
def in_place(pytester):
    pytester.makepyfile(train=STAMPED)


@pytest.mark.usefixtures("in_place")
def test_the_reference_is_made_once_and_is_in_the_log_of_each_test(run, pytester):
    logs = pytester.path / "logs"
    scenarios = "--ckpt-scenario=roundtrip,interrupt,disk-full"
    together = run(*COMMAND, scenarios, "--ckpt-jobs=1", f"--basetemp={logs}")
    references = {log.name: log.read_text().splitlines()[1] for log in logs.glob("ckpt[0-9]*/*.log")}
    assert len(references) == 3
    (stamp,) = set(references.values())
    assert stamp.startswith("started as")
    alone = run(*COMMAND, "--ckpt-scenario=disk-full")
    assert codes(together.results)["roundtrip"] == []
    assert codes(together.results)["disk-full"] == codes(alone.results)["disk-full"] != []


@pytest.mark.usefixtures("in_place")
def test_a_later_run_of_pytest_sees_the_script_as_it_is_then(run, pytester):
    options = *COMMAND, "--ckpt-scenario=roundtrip,resume", "--ckpt-jobs=1"
    run(*options, "-k", "roundtrip").assert_outcomes(passed=1, deselected=1)
    pytester.makepyfile(train=STAMPED.replace('optimizer.load_state_dict(saved["optimizer"])', "pass"))
    assert codes(run(*options, "-k", "resume").results) == {"resume": ["resume-diverged"]}


def test_what_a_restart_loses_is_reported_though_the_resume_test_is_deselected(run, pytester):
    pytester.makepyfile(train=ALONE.replace('optimizer.load_state_dict(saved["optimizer"])', "pass"))
    assert "resume-diverged" in codes(run(*COMMAND, "-k", "preempt").results)["preempt"]


def test_what_no_scenario_can_verify_fails_once_and_has_one_row_on_the_card(run, pytester):
    pytester.makepyfile(train=ALONE.replace("step % 2 == 0", "step == 6"))
    done = run(*COMMAND)
    done.assert_outcomes(passed=1, failed=1, skipped=3)
    assert codes(done.results)["resume"] == ["unverified"]
    assert done.text.count("UNVERIFIED") == 1
