"""Code that was written for a GPU does on CPU what it does there."""

import os
import socket
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullStateDictConfig,
    LocalStateDictConfig,
    ShardedStateDictConfig,
    StateDictType,
    fully_shard,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.utils import _pytree

from pytest_ckpt import Case
from pytest_ckpt.state.wrappers import clean_name
from pytest_ckpt.workers.client import Server
from pytest_ckpt.workers.scratch import shortest
from suites.projects import outcomes
from suites.subjects import by, finding, llama, load_pretrained, save

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="concerns runs on CPU")


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def linear():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def summoning(take, **options):
    def save_summoned(model, path, ctx):
        with FSDP.summon_full_params(model, **options):
            state = {clean_name(name): take(each.detach()) for name, each in model.named_parameters()}
        if ctx.rank == 0:
            torch.save(state, path / "model.pt")

    return by(save_summoned)


@pytest.mark.parametrize(
    "route",
    [
        summoning(lambda tensor: tensor, offload_to_cpu=True, rank0_only=True, writeback=False),
        summoning(lambda tensor: tensor, offload_to_cpu=True),
        summoning(lambda tensor: tensor.cpu()),
        summoning(lambda tensor: tensor.to("cpu", non_blocking=True)),
        summoning(lambda tensor: tensor.to(device="cpu")),
    ],
)
def test_what_is_offloaded_outlives_the_gathered_parameters(ckpt_roundtrip, route):
    assert ckpt_roundtrip(linear, route=route, topology="fsdp1").outcome == "passed"


def test_what_is_not_offloaded_does_not(ckpt_roundtrip):
    route = summoning(lambda tensor: tensor.to(tensor.device))
    assert ckpt_roundtrip(linear, route=route, topology="fsdp1", check=False).outcome == "failed"


def test_a_save_that_keeps_what_it_offloaded_goes_stale(ckpt_roundtrip):
    def save_cached(model, path):
        state = vars(model).setdefault(
            "cached", {name: each.cpu() for name, each in model.state_dict().items()}
        )
        torch.save(state, path / "model.pt")

    finding(ckpt_roundtrip(linear, route=by(save_cached), scenario="overwrite", check=False), "bits-changed")


def test_a_save_can_still_trace_and_export(ckpt_roundtrip):
    class Moves(nn.Linear):
        def forward(self, x):
            return super().forward(x).cpu()

    def save_programs(model, path, ctx):
        x = torch.ones(1, 4)
        assert torch.jit.trace(model, x)(x).equal(torch.export.export(model, (x,)).module()(x))
        save(model, path, ctx)

    assert ckpt_roundtrip(lambda: Moves(4, 4), route=by(save_programs)).outcome == "passed"


def sharded(**options):
    return fully_shard(layers(), mesh=init_device_mesh("cpu", (2,)), **options)


def by_type(kind, config):
    def take(model, optimizer):
        with FSDP.state_dict_type(model, kind, config(offload_to_cpu=True)):
            return model.state_dict()

    return take


def by_options(**options):
    def take(model, optimizer):
        return get_state_dict(model, optimizer, options=StateDictOptions(cpu_offload=True, **options))

    return take


def test_no_offloaded_state_dict_follows_the_live_model(ckpt_run):
    wraps = {"plain": layers, "fsdp1": lambda: FSDP(layers(), use_orig_params=True), "fsdp2": sharded}
    ways = {
        **{(name, "shards"): (wrap, by_options()) for name, wrap in wraps.items()},
        **{(name, "whole"): (wrap, by_options(full_state_dict=True)) for name, wrap in wraps.items()},
        "full": (lambda: FSDP(layers()), by_type(StateDictType.FULL_STATE_DICT, FullStateDictConfig)),
        "sharded": (
            lambda: FSDP(layers()),
            by_type(StateDictType.SHARDED_STATE_DICT, ShardedStateDictConfig),
        ),
        "local": (lambda: FSDP(linear()), by_type(StateDictType.LOCAL_STATE_DICT, LocalStateDictConfig)),
    }

    def values(state):
        found = []
        for each in _pytree.tree_leaves(state):
            if hasattr(each, "local_shards"):
                found += [shard.tensor.tolist() for shard in each.local_shards()]
            elif isinstance(each, torch.Tensor):
                found.append(getattr(each, "_local_tensor", each).tolist())
        return found

    def follows(wrap, take):
        model = wrap()
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            model(torch.randn(3, 4)).exp().sum().backward()
            optimizer.step()

        step()
        before = values(state := take(model, optimizer))
        step()
        return values(state) != before

    found = ckpt_run(lambda: [key for key, way in ways.items() if follows(*way)], world_size=2)
    assert found.values == [[], []]


@pytest.mark.parametrize(
    ("topology", "wrap"),
    [
        ("fsdp1", lambda model: FSDP(model, cpu_offload=CPUOffload(True), use_orig_params=True)),
        ("fsdp2", lambda model: fully_shard(model, offload_policy=CPUOffloadPolicy())),
    ],
)
def test_parameters_may_be_kept_on_the_cpu(ckpt_roundtrip, topology, wrap):
    def save_offloaded(model, path, ctx):
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if ctx.rank == 0:
            torch.save(state, path / "model.pt")

    case = Case("linear", linear, inputs=lambda model: torch.randn(2, 4))
    assert ckpt_roundtrip(case, route=by(save_offloaded, wrap=wrap), topology=topology).outcome == "passed"


@pytest.mark.parametrize("arguments", [{"bf16": True, "tf32": True}, {"bf16_full_eval": True}], ids=str)
@pytest.mark.parametrize("topology", ["single", "ddp"])
def test_a_trainer_may_ask_for_a_gpus_precision(ckpt_roundtrip, topology, arguments):
    def wrap(model):
        from transformers import Trainer, TrainingArguments

        return Trainer(model, TrainingArguments(tempfile.mkdtemp(), report_to=[], **arguments))

    route = by(lambda trainer, path: trainer.save_model(path), load_pretrained, wrap=wrap)
    assert ckpt_roundtrip(llama, route=route, topology=topology).outcome == "passed"


WITH_WORKERS = """
import os, tempfile, torch
from pytest_ckpt import Case, Route

def save(model, path):
    assert os.path.realpath(tempfile.mkdtemp()).startswith(LONG)
    assert len(list(torch.utils.data.DataLoader(torch.ones(4), num_workers=1, timeout=60))) == 4
    torch.save(model.state_dict(), path / "model.pt")

def load(fresh, path):
    fresh.load_state_dict(torch.load(path / "model.pt"))
    return fresh

LONG = {!r}

def pytest_ckpt_cases():
    return [Case("linear", lambda: torch.nn.Linear(2, 3))]

def pytest_ckpt_routes():
    return [Route("workers", save, load, topologies=["single"])]
"""


@pytest.fixture
def long_folder(tmp_path, monkeypatch):
    (folder := tmp_path.resolve() / ("long" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def test_dataloader_workers_run_under_a_long_tmpdir(run, pytester, long_folder):
    pytester.makeconftest(WITH_WORKERS.format(str(long_folder)))
    assert outcomes(run("--ckpt-roundtrip", "--ckpt-route=workers", cold=True)) == {"linear": "passed"}
    assert not list(long_folder.glob("pytest-ckpt-*"))


def test_the_short_path_is_private_and_goes_with_its_server(long_folder):
    server = Server("os:getpid")
    try:
        (server.scratch / "test").mkdir()
        short = shortest(server.scratch / "test")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(short / "socket"))
        assert (server.scratch / "test" / "socket").exists()
        assert Path(short.parent).stat().st_mode & 0o077 == 0
    finally:
        server.close()
    assert not os.path.lexists(short.parent)
