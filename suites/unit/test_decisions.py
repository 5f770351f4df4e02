"""The pure functions that decide where a test runs and how it ends."""

import itertools
from dataclasses import replace

import pytest

from pytest_ckpt import Finding
from pytest_ckpt.core.errors import CannotRun
from pytest_ckpt.core.events import Collective, Position, is_deadlock
from pytest_ckpt.core.job import Job, Placement, place
from pytest_ckpt.plan.faults.fault import Fault
from pytest_ckpt.plan.verdict import applicable, decide, possible
from pytest_ckpt.plugin.calls import fewest
from pytest_ckpt.state.settings import differing_settings


@pytest.mark.parametrize("gpus", range(6))
def test_gpus_are_used_only_if_each_rank_gets_one(gpus):
    assert place("auto", gpus, 4, distributed=False) == Placement("cuda" if gpus else "cpu", None, 1)
    assert place("auto", gpus, 4, distributed=True) == (
        Placement("cuda", "nccl", 4) if gpus >= 4 else Placement("cpu", "gloo", 4)
    )
    assert place("cpu", gpus, 4, distributed=True) == Placement("cpu", "gloo", 4)


@pytest.mark.parametrize("gpus", range(4))
def test_cuda_never_falls_back(gpus):
    with pytest.raises(CannotRun, match=f"each of 4 ranks, and there are {gpus}"):
        place("cuda", gpus, 4, distributed=True)


def test_a_test_that_needs_a_rank_more_stays_on_one_kind_of_device():
    devices = [place("auto", gpus, 2, distributed=True, spare=1).device for gpus in range(5)]
    assert devices == ["cpu", "cpu", "cpu", "cuda", "cuda"]
    assert place("cuda", 2, 2, distributed=True, spare=1).device == "cuda"


def waiting(name, number):
    return Position(Collective(name, "0", number, (0, 1)), {"0": number})


@pytest.mark.parametrize(
    ("second", "done", "expected"),
    [
        (Position(None, {"0": 2}), [1], True),
        (waiting("barrier", 3), [], True),
        (Position(None, {"0": 2}), [], False),
        (Position(None, {"0": 3}), [1], False),
        (waiting("all_gather", 3), [], False),
        (waiting("all_reduce", 2), [], False),
    ],
    ids=["returned", "other collective", "still computing", "sent its part", "same collective", "one behind"],
)
def test_a_deadlock_needs_proof(second, done, expected):
    assert is_deadlock({0: waiting("all_gather", 3), 1: second}, done) is expected


FAULT = Fault(
    key="k",
    reason="why",
    library="torch",
    versions=">=2",
    models=("llama",),
    findings={"bits-changed": "^norm"},
)
JOB = Job("llama-tied", "torch", "single", "roundtrip", None, Placement())


@pytest.mark.parametrize(
    ("findings", "outcome"),
    [
        ([Finding("bits-changed", ["norm.weight"])], "xfailed"),
        ([Finding("bits-changed", ["norm.weight", "head.weight"])], "failed"),
        ([Finding("bits-changed", ["norm.weight"]), Finding("tie-lost", ["norm.weight"])], "failed"),
        ([], "xpassed"),
    ],
)
def test_a_known_fault_excuses_nothing_else(findings, outcome):
    assert decide(findings, {}, applicable([FAULT], {"type": "llama"}, {}), built_in=True).outcome == outcome


def test_a_known_fault_holds_only_for_its_models_and_versions():
    assert applicable([FAULT], {"type": "gpt2"}, {}) == []
    assert possible([FAULT, replace(FAULT, versions="<1"), replace(FAULT, routes=("dcp",))], JOB) == [FAULT]


@pytest.mark.parametrize(
    ("probed", "lost", "outcome"),
    [
        (["norm.a", "norm.b"], ["norm.a"], "xfailed"),
        (["norm.a"], ["norm.a", "norm.b"], "failed"),
        ([], ["norm.a"], "failed"),
        ([], [], "passed"),
    ],
)
def test_a_fault_with_a_probe_excuses_only_the_tensors_that_it_found(probed, lost, outcome):
    faults = applicable([replace(FAULT, models=(), probe=set)], {"type": "any"}, {"k": probed})
    assert decide([Finding("bits-changed", lost)] * bool(lost), {}, faults, built_in=True).outcome == outcome


@pytest.mark.parametrize("cause", list(itertools.combinations("abcdefghijkl", 2)), ids="".join)
def test_any_two_of_twelve_changes_are_found_within_the_budget(cause):
    runs = []

    def run(changes):
        runs.append(changes)
        return "same failure" if set(cause) <= changes else "works"

    assert fewest("abcdefghijkl", run) == list(cause)
    assert len(runs) + 2 <= 40  # And one run each of the good and the bad settings.


def test_of_two_independent_causes_the_smaller_is_returned():
    assert fewest(
        "abcdef", lambda changes: "same failure" if "a" in changes or {"e", "f"} <= changes else "works"
    ) == ["a"]


def test_a_part_of_a_flat_config_may_come_back_with_its_own_type():
    live = {"config.model_type": "vl", "config.text_config.model_type": "vl", "config.ear.model_type": "a"}
    loaded = live | {"config.text_config.model_type": "vl_text", "config.ear.model_type": "b"}
    assert differing_settings(loaded, live) == ["config.ear.model_type"]
