"""What `Route` accepts."""

import pytest

from pytest_ckpt import Route
from suites.subjects import Net, load, save


@pytest.mark.parametrize(
    "options",
    [
        {"sharded_load": "yes"},
        {"resumable": "no"},
        {"topologies": [2]},
        {"needs": 3},
        {"earlier": save},
        {"load": None},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_wrong_value_is_refused_by_its_name(options):
    with pytest.raises(ValueError, match=f"route 'mine': {next(iter(options))} must be"):
        Route("mine", **{"save": save, "load": load, **options})


def test_a_route_with_only_a_training_loop_suits_only_resume(ckpt_roundtrip):
    route = Route("mine", train=lambda model, path, ctx: None)
    assert (route.save, route.resumable) == (None, True)
    assert "--ckpt-scenario=resume" in ckpt_roundtrip(Net, route=route, check=False).reason
