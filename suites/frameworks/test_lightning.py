"""Lightning: the built-in route, and mistakes from its issue tracker."""

import pytest

from suites.subjects import Net, llama, passed, tied_llama


@pytest.mark.parametrize(
    ("topology", "scenario", "build"),
    [
        ("single", "roundtrip", tied_llama),
        ("ddp", "resume", Net),
        ("fsdp1", "roundtrip", tied_llama),
        ("fsdp1", "resume", llama),
        ("fsdp2", "roundtrip", llama),
        ("fsdp2", "resume", tied_llama),
    ],
)
@pytest.mark.sampled
def test_the_built_in_route_passes(ckpt_roundtrip, topology, scenario, build):
    result = ckpt_roundtrip(build, route="lightning", topology=topology, scenario=scenario, check=False)
    passed(result)
