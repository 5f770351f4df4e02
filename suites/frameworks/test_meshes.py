"""Tensor parallelism and two-dimensional meshes: DCP on them, and mistakes that people have reported."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pytest_ckpt import Case, tiny_model
from suites.subjects import Net, by, codes, finding, llama, load_pretrained, passed, tied_llama


@pytest.mark.parametrize(
    ("route", "topology", "scenario", "build", "ranks"),
    [
        ("dcp", "tp", "roundtrip", llama, 2),
        ("dcp", "tp", "resume", tied_llama, 2),
        ("dcp", "hsdp", "resume", tied_llama, 4),
        ("dcp", "fsdp2-tp", "roundtrip", tied_llama, 4),
        ("dcp", "fsdp2-tp", "resume", llama, 4),
        ("dcp-async", "fsdp2", "roundtrip", tied_llama, 2),
        ("dcp-async", "fsdp2", "resume", llama, 2),
        ("pretrained", "tp", "roundtrip", tied_llama, 2),
    ],
)
@pytest.mark.sampled
def test_the_built_in_routes_pass(ckpt_roundtrip, route, topology, scenario, build, ranks):
    result = ckpt_roundtrip(build, route=route, topology=topology, scenario=scenario, check=False)
    assert (result.outcome, result.world_size) == ("passed", ranks), result.findings or result.notes


def test_a_model_without_a_plan_is_a_skip(ckpt_roundtrip):
    result = ckpt_roundtrip(Net, route="dcp", topology="tp", check=False)
    assert result.outcome == "skipped"
    assert "Net has no tensor-parallel plan" in result.reason


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, hidden):
        return self.down(self.up(self.norm(hidden)).tanh())


class PlannedBlock(Block):
    @property
    def tp_plan(self):
        return {"up": ColwiseParallel(), "down": RowwiseParallel()}


def case_of(build):
    return Case("block", build, inputs=lambda model: {"hidden": torch.randn(3, 6)})


def cut(model, ctx):
    return parallelize_module(model, ctx.mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})


def test_a_plain_module_is_cut_by_its_own_plan(ckpt_roundtrip):
    result = ckpt_roundtrip(case_of(PlannedBlock), route="dcp", topology="tp", scenario="resume", check=False)
    passed(result)


def test_a_wrap_may_cut_the_model_and_must(ckpt_roundtrip):
    assert ckpt_roundtrip(case_of(Block), route=by(wrap=cut), topology="tp", check=False).outcome == "passed"
    result = ckpt_roundtrip(case_of(Block), route=by(wrap=lambda model: model), topology="tp", check=False)
    assert codes(result) == ["not-sharded"]
    assert "parallelize_module" in result.findings[0].fix


@pytest.mark.parametrize(
    ("topology", "sizes"),
    [("ddp", {"replicate": 2}), ("hsdp", {"replicate": 2, "shard": 2}), ("fsdp2-tp", {"shard": 2, "tp": 2})],
)
def test_the_mesh_names_its_dimensions(ckpt_roundtrip, topology, sizes):
    def wrap(model, ctx):
        pytest.skip(str(dict(zip(ctx.mesh.mesh_dim_names, ctx.mesh.shape, strict=True))))

    assert ckpt_roundtrip(Net, route=by(wrap=wrap), topology=topology, check=False).reason == str(sizes)


def locals_of(model):
    return {
        name: each.to_local() if isinstance(each, DTensor) else each
        for name, each in model.state_dict().items()
    }


def test_safetensors_is_handed_dtensors(ckpt_roundtrip):
    """huggingface/transformers#36436"""
    from safetensors.torch import load_file, save_file

    def save(model, path, ctx, gather=lambda each: each):
        state = {name: gather(each) for name, each in model.state_dict().items()}
        if ctx.rank == 0:
            save_file(state, path / "model.safetensors")

    def save_whole(model, path, ctx):
        save(model, path, ctx, lambda each: each.full_tensor() if isinstance(each, DTensor) else each)

    def load(fresh, path):
        fresh.load_state_dict(load_file(path / "model.safetensors"))
        return fresh

    found = finding(ckpt_roundtrip(llama, route=by(save, load), topology="tp", check=False), "save-raised")
    assert "this rank's shards" in found.cause
    ckpt_roundtrip(llama, route=by(save_whole, load), topology="tp")


def test_save_pretrained_on_rank_0_alone_hangs(ckpt_roundtrip):
    """huggingface/transformers#48569"""

    def save(model, path, ctx):
        if ctx.rank == 0:
            model.save_pretrained(path)

    assert codes(ckpt_roundtrip(llama, route=by(save, load_pretrained), topology="tp", check=False)) == [
        "hung"
    ]
    fixed = by(lambda model, path: model.save_pretrained(path), load_pretrained)
    ckpt_roundtrip(llama, route=fixed, topology="tp")


@pytest.mark.parametrize("state_of", [locals_of, lambda model: model.state_dict()], ids=["local", "dtensors"])
def test_dcp_keeps_one_of_the_ranks_local_tensors(ckpt_roundtrip, state_of):
    """pytorch/pytorch#156002 and #120356: DCP takes plain tensors of one name for copies."""

    def save(model, path):
        dcp.save(state_of(model), checkpoint_id=path)

    def load(fresh, path):
        dcp.load(state_of(fresh), checkpoint_id=path)
        return fresh

    route = by(save, load, wrap=cut, sharded_load=True)
    result = ckpt_roundtrip(case_of(Block), route=route, topology="tp", check=False)
    if state_of is locals_of:
        assert "up.weight" in result.findings[0].names
        assert "DTensor" in result.findings[0].fix
    else:
        assert result.outcome == "passed"


def test_the_ranks_of_one_group_train_on_the_same_batch(ckpt_roundtrip):
    """Otherwise their copies of the norms drift apart, and the one that rank 0 saves suits no other."""
    result = ckpt_roundtrip(
        lambda: tiny_model("qwen2"), route="torch", topology="tp", scenario="resume", check=False
    )
    passed(result)
