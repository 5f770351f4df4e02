"""`reshard` across layouts, and with the optimizer's state."""

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

from suites.subjects import Net, by, codes, llama, passed, tied_llama


@pytest.mark.parametrize(
    ("build", "topology", "loaded_on"),
    [
        (tied_llama, "fsdp2", "1 and 3 and 2 as tp"),
        (llama, "tp", "1 and 2 as fsdp2"),
        (Net, "fsdp1", "1 and 3"),
    ],
)
@pytest.mark.sampled
def test_dcp_carries_weights_and_optimizer_to_other_layouts(ckpt_roundtrip, build, topology, loaded_on):
    result = ckpt_roundtrip(build, route="dcp", topology=topology, scenario="reshard")
    assert f"saved on 2 ranks, loaded on {loaded_on}" in result.notes
    assert result.checks["optimizer"] == "passed"


def state_of(model, ctx):
    optimizer = states.get_optimizer_state_dict(model, ctx.optimizer) if ctx.optimizer else {}
    return {"model": states.get_model_state_dict(model), "optimizer": optimizer}


def save(model, path, ctx):
    dcp.save(state_of(model, ctx), checkpoint_id=path)


@pytest.mark.parametrize("always", [True, False])
@pytest.mark.sampled
def test_an_optimizer_that_is_left_behind_on_other_ranks_is_found(ckpt_roundtrip, always):
    def load(fresh, path, ctx):
        with_optimizer = ctx.optimizer and (always or ctx.world_size == 2)
        state = state_of(fresh, ctx) if with_optimizer else {"model": states.get_model_state_dict(fresh)}
        dcp.load(state, checkpoint_id=path)
        states.set_model_state_dict(fresh, state["model"])
        if with_optimizer:
            states.set_optimizer_state_dict(fresh, ctx.optimizer, state["optimizer"])
        return fresh

    route = by(save, load, sharded_load=True, resumable=True)
    result = ckpt_roundtrip(Net, route=route, topology="fsdp2", scenario="reshard", check=False)
    assert codes(result) == ([] if always else ["resume-diverged"])
    assert not any(" as tp" in note for note in result.notes), "the route does not list that topology"
    assert always or "The optimizer has no state" in result.findings[0].cause


@pytest.mark.parametrize(("route", "topology"), [("accelerate", "fsdp1"), ("accelerate-sharded", "fsdp2")])
@pytest.mark.sampled
def test_accelerate_carries_its_optimizer(ckpt_roundtrip, route, topology):
    result = passed(ckpt_roundtrip(llama, route=route, topology=topology, scenario="reshard", check=False))
    assert result.checks["optimizer"] == "passed"
