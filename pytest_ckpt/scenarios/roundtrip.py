"""Save once, and load in another process."""

from pytest_ckpt.scenarios.steps.trips import round_trip
from pytest_ckpt.scenarios.trial import Scenario

ROUNDTRIP = Scenario("roundtrip", round_trip, runs_on_nodes=True)
