"""Machines that share no disk."""

import os
import tempfile
from functools import partial

import pytest
import torch
import torch.distributed as dist

from suites.incidents.versions import installed
from suites.subjects import Net, by, codes, finding, llama, load, load_pretrained, passed


def save_where(writes, model, path, ctx):
    if writes(ctx):
        torch.save(model.module.state_dict(), path / "model.pt")


def load_on_every_rank(fresh, path):
    return load(fresh.module, path)


once_a_node = partial(save_where, lambda ctx: ctx.local_rank == 0)
once_in_all = partial(save_where, lambda ctx: ctx.rank == 0)


@pytest.fixture
def on_nodes(ckpt_roundtrip):
    return partial(ckpt_roundtrip, topology="ddp", nodes=2, check=False)


def test_each_rank_has_torchruns_environment_and_its_nodes_folder(on_nodes):
    def save(model, path, ctx):
        names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "WORLD_SIZE")
        assert [int(os.environ[name]) for name in names] == [ctx.rank, ctx.rank % 2, ctx.rank // 2, 2, 2, 4]
        assert (ctx.node, ctx.local_rank) == divmod(ctx.rank, 2)
        assert int(os.environ["MASTER_PORT"]) > 0
        assert dist.is_torchelastic_launched()
        once_a_node(model, path, ctx)
        (path / f"seen-{ctx.rank}").touch()
        dist.barrier()
        assert sorted(each.name for each in path.glob("seen-*")) == [
            f"seen-{2 * ctx.node + k}" for k in (0, 1)
        ]

    result = on_nodes(Net, route=by(save, load_on_every_rank, sharded_load=True), world_size=4)
    passed(result)


def test_one_writer_a_node_is_not_one_writer_a_rank(on_nodes):
    result = on_nodes(Net, route=by(partial(save_where, lambda ctx: True)), world_size=4)
    assert codes(result) == ["many-writers"]


def test_a_checkpoint_that_only_node_0_has_fails(on_nodes):
    """axolotl-ai-cloud/axolotl#884"""
    first = on_nodes(Net, route=by(once_in_all, load_on_every_rank, sharded_load=True)).findings[0]
    assert (first.code, first.names, first.ranks) == ("not-portable", ["model.pt"], [1])
    assert "node 1 lacks model.pt" in first.message
    assert "local_rank == 0" in first.fix
    assert on_nodes(Net, route=by(once_a_node, load_on_every_rank, sharded_load=True)).outcome == "passed"


def test_a_node_that_quietly_starts_anew_fails(on_nodes):
    """hiyouga/LlamaFactory#655"""

    def load_if_there(fresh, path):
        return load_on_every_rank(fresh, path) if (path / "model.pt").exists() else fresh

    first = on_nodes(Net, route=by(once_in_all, load_if_there, sharded_load=True)).findings[0]
    assert (first.code, first.names) == ("not-portable", ["model.pt"])
    assert on_nodes(Net, route=by(once_a_node, load_if_there, sharded_load=True)).outcome == "passed"


def test_one_node_may_load_for_all(on_nodes):
    def load_and_broadcast(fresh, path, ctx):
        state = [torch.load(path / "model.pt") if ctx.rank == 0 else None]
        dist.broadcast_object_list(state)
        fresh.module.load_state_dict(state[0])
        return fresh

    assert on_nodes(Net, route=by(once_in_all, load_and_broadcast, sharded_load=True)).outcome == "passed"


def test_a_broadcast_path_does_not_lead_to_another_nodes_disk(on_nodes):
    def load_from_rank_0s_path(fresh, path):
        paths = [path]
        dist.broadcast_object_list(paths)
        return load_on_every_rank(fresh, paths[0])

    assert (
        codes(on_nodes(Net, route=by(once_in_all, load_from_rank_0s_path, sharded_load=True)))[0]
        == "not-portable"
    )


def test_an_export_may_stay_on_node_0(on_nodes):
    result = on_nodes(Net, route=by(once_in_all))
    assert result.outcome == "passed"
    assert any("node 1" in note for note in result.notes)


@pytest.mark.slow
def test_dcp_needs_a_shared_disk(on_nodes):
    """NVIDIA/Megatron-LM#1530"""
    result = on_nodes(llama, route="dcp", topology="fsdp2", scenario="resume")
    assert ".metadata" in finding(result, "not-portable").names
    assert on_nodes(llama, route="torch", topology="fsdp2", scenario="resume").outcome == "passed"


@pytest.mark.parametrize("by_hand", [False, True])
def test_save_on_each_node_leaves_the_second_node_without_weights(on_nodes, by_hand):
    """huggingface/transformers#17990, and again in transformers 5.27"""

    def wrap(model):
        from transformers import Trainer, TrainingArguments

        return Trainer(model, TrainingArguments(tempfile.mkdtemp(), save_on_each_node=True))

    def save(trainer, path, ctx):
        trainer.save_model(str(path))
        if by_hand and ctx.node:
            trainer.model.config.save_pretrained(path)
            trainer.model.generation_config.save_pretrained(path)
            torch.save(trainer.model.state_dict(), path / "pytorch_model.bin")

    result = on_nodes(llama, route=by(save, load_pretrained, wrap=wrap))
    if by_hand:
        passed(result)
    else:
        assert "model.safetensors" in finding(result, "not-portable").names


@pytest.mark.skipif(not installed("transformers", "==5.27.*"), reason="the fault is of transformers 5.27")
def test_the_trainer_route_expects_that_fault(run):
    options = "--ckpt-model=qwen2", "--ckpt-route=trainer", "--ckpt-topology=ddp", "--ckpt-nodes=2"
    done = run("--ckpt-roundtrip", *options, "-k", "untied")
    assert [(each["outcome"], each["nodes"]) for each in done.results] == [("xfailed", 2)]
    assert "--ckpt-nodes=2" in done.results[0]["rerun"]
