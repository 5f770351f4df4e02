"""Save once, and load in another process."""

from pytest_ckpt.core.result import Finding
from pytest_ckpt.scenarios.steps.verifying import round_trip
from pytest_ckpt.scenarios.trial import Scenario, Trial


def run(trial: Trial) -> list[Finding]:
    return round_trip(trial, trial.folder / "truth")


ROUNDTRIP = Scenario("roundtrip", run)
