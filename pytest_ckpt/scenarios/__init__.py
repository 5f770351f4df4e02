"""What happens between build and compare. A new scenario is one file and one entry here.

A scenario runs in a conductor. The steps that it launches on ranks are in `steps`.
"""

from pytest_ckpt.scenarios.golden import GOLDEN
from pytest_ckpt.scenarios.interrupt import INTERRUPT
from pytest_ckpt.scenarios.overwrite import OVERWRITE
from pytest_ckpt.scenarios.reshard import RESHARD
from pytest_ckpt.scenarios.resume import RESUME
from pytest_ckpt.scenarios.steps.trips import round_trip
from pytest_ckpt.scenarios.trial import Scenario

ROUNDTRIP = Scenario("roundtrip", round_trip, runs_on_nodes=True)
"""Save once, and load in another process."""
SCENARIOS = {each.name: each for each in (ROUNDTRIP, OVERWRITE, RESUME, RESHARD, INTERRUPT, GOLDEN)}
