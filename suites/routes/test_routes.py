"""Users' own save code, on every topology."""

import copy
import functools
import subprocess
import tempfile
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

from pytest_ckpt import Context, tiny_model
from pytest_ckpt.compat.transformers import fsdp_arguments
from pytest_ckpt.routes import ROUTES
from suites.routes.wrong_saves import MISTAKES
from suites.subjects import (
    Net,
    by,
    codes,
    finding,
    gathered,
    llama,
    load,
    load_pretrained,
    passed,
    save,
    tied_llama,
)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_wrong_save_gets_its_finding_first(ckpt_roundtrip, name):
    mistake = MISTAKES[name]
    result = ckpt_roundtrip(llama, route=mistake.wrong, topology=mistake.topology, timeout=60, check=False)
    found = finding(result, mistake.code)
    assert mistake.said in " ".join([found.message, found.cause, *found.names])
    assert not mistake.ranks or found.ranks == list(mistake.ranks)
    assert found.fix
    assert "no end after" not in found.message  # A deadlock is proved, not waited out.
    assert codes(result)[0] == mistake.code or name == "module prefix"


@pytest.mark.parametrize(
    ("topology", "right"), dict.fromkeys((each.topology, each.right) for each in MISTAKES.values())
)
def test_the_corrected_save_passes(ckpt_roundtrip, topology, right):
    passed(ckpt_roundtrip(llama, route=right, topology=topology, check=False))


def test_a_slow_rank_is_not_taken_for_a_deadlock(ckpt_roundtrip):
    def slow(model, path, ctx):
        time.sleep(2 * ctx.rank)
        save(model, path, ctx)

    passed(ckpt_roundtrip(Net, route=by(slow), topology="fsdp2", check=False))


def test_at_the_timeout_the_late_rank_is_blamed_and_the_other_shown_waiting(ckpt_run):
    def sleeps():
        time.sleep(600 * dist.get_rank())
        dist.barrier()

    found = finding(ckpt_run(sleeps, world_size=2, timeout=5, check=False), "hung")
    assert found.ranks == [1]
    assert "rank 0 waits in barrier" in found.message
    assert "rank 1 is still running" in found.message
    assert found.message.count("in sleeps") >= 2


def test_ranks_that_wait_in_different_groups_are_a_deadlock(ckpt_run):
    def crosses():
        groups = [dist.new_group(), dist.new_group()]
        dist.all_reduce(torch.ones(1), group=groups[dist.get_rank()])

    found = finding(ckpt_run(crosses, world_size=2, timeout=60, check=False), "hung")
    assert found.message.startswith("deadlock")
    assert found.ranks == [0, 1]


def test_ranks_that_each_write_their_own_shard_pass(ckpt_roundtrip):
    def save_shard(model, path, ctx):
        torch.save(
            {name: each.to_local().clone() for name, each in model.state_dict().items()},
            path / f"{ctx.rank}.pt",
        )

    def load_shards(fresh, path):
        shards = [torch.load(file) for file in sorted(path.iterdir())]
        fresh.load_state_dict({name: torch.cat([shard[name] for shard in shards]) for name in shards[0]})
        return fresh

    passed(
        ckpt_roundtrip(llama, route=by(save_shard, load_shards), topology="fsdp2", world_size=3, check=False)
    )


def test_a_subprocess_is_noted_and_a_shared_log_is_fine(ckpt_roundtrip):
    def save_and_upload(model, path, ctx):
        save(model, path, ctx)
        subprocess.run(["true"], check=True)
        with open(path / "train.log", "a") as log:
            print("saved", file=log)

    assert (
        "started a subprocess (true)"
        in passed(ckpt_roundtrip(Net, route=by(save_and_upload), topology="ddp", check=False)).notes[0]
    )


def test_an_asynchronous_save_is_waited_for(ckpt_roundtrip):
    def save_later(model, path):
        dcp.async_save(
            get_model_state_dict(model), checkpoint_id=path, process_group=dist.new_group(backend="gloo")
        )

    passed(ckpt_roundtrip(llama, route=by(save_later, load_dcp), topology="fsdp2", check=False))


@pytest.mark.parametrize("topology", ["single", "ddp", "fsdp1", "fsdp2"])
def test_ctx_says_where_the_function_runs(ckpt_roundtrip, topology):
    def check_and_save(model, path, *, ctx):
        assert (ctx.topology, ctx.world_size) == (topology, 1 if topology == "single" else 3)
        assert ctx.rank == (dist.get_rank() if dist.is_initialized() else 0)
        assert next(model.parameters()).device == ctx.device
        save(model, path, ctx)

    passed(ckpt_roundtrip(Net, route=by(check_and_save), topology=topology, world_size=3, check=False))


def by_size(model):
    policy = functools.partial(size_based_auto_wrap_policy, min_num_params=2000)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, sync_module_states=True)


@pytest.mark.parametrize(
    ("topology", "wrap"), [("fsdp1", by_size), ("fsdp2", lambda model: fully_shard(model))]
)
def test_an_own_wrapping_policy(ckpt_roundtrip, topology, wrap):
    assert passed(ckpt_roundtrip(llama, route=by(wrap=wrap), topology=topology, check=False)).notes == []


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: Accelerator().prepare(model)])
def test_a_wrap_that_does_not_shard_cannot_pass(ckpt_roundtrip, wrap):
    assert codes(ckpt_roundtrip(llama, route=by(wrap=wrap), topology="fsdp2", check=False)) == ["not-sharded"]


def test_an_own_accelerator(ckpt_roundtrip):
    def wrap(model):
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(sync_module_states=True))
        return {"accelerator": accelerator, "model": accelerator.prepare(model)}

    def save_state(run, path):
        run["accelerator"].save_state(path)

    def load_state(run, path):
        run["accelerator"].load_state(path)
        return run["model"]

    route = by(save_state, load_state, wrap=wrap, sharded_load=True)
    passed(ckpt_roundtrip(tied_llama, route=route, topology="fsdp1", check=False))


class SaveAtTheEnd(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        self.trainer.save_model(self.trainer.target)


class OwnTrainer(transformers.Trainer):
    def __init__(self, model, ctx):
        version = {"fsdp1": 1, "fsdp2": 2}.get(ctx.topology)
        fsdp = fsdp_arguments(version, "FULL_STATE_DICT", ["LlamaDecoderLayer"]) if version else {}
        args = transformers.TrainingArguments(
            tempfile.mkdtemp(), learning_rate=0, max_steps=1, save_strategy="no", report_to=[], **fsdp
        )
        callback = SaveAtTheEnd()
        callback.trainer = self
        super().__init__(
            model, args, train_dataset=[{"input_ids": [3, 4], "labels": [3, 4]}] * 16, callbacks=[callback]
        )


@pytest.mark.parametrize("topology", ["single", "ddp", "fsdp1", "fsdp2"])
def test_a_trainer_subclass_with_a_saving_callback(ckpt_roundtrip, topology):
    def train(trainer, path):
        trainer.target = path
        trainer.train()

    assert passed(
        ckpt_roundtrip(
            tied_llama, route=by(train, load_pretrained, wrap=OwnTrainer), topology=topology, check=False
        )
    ).outputs_compared


def with_lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))


@pytest.mark.parametrize(("kept", "expected"), [("lora_", []), ("lora_A", ["tensor-missing"])])
def test_an_adapter_only_save(ckpt_roundtrip, kept, expected):
    def save_adapter(model, path, ctx):
        state = {name: tensor for name, tensor in gathered(model).items() if kept in name}
        if ctx.rank == 0:
            torch.save(state, path / "model.pt")

    route = by(
        save_adapter, lambda fresh, path: load(fresh, path, strict=False), saves=lambda name: "lora_" in name
    )
    result = ckpt_roundtrip(with_lora, route=route, topology="fsdp2", check=False)
    assert codes(result) == expected
    assert all("lora_B" in name for each in result.findings for name in each.names)


@pytest.mark.parametrize(
    ("export", "expected"),
    [
        (lambda model: copy.deepcopy(model).merge_and_unload(), []),
        (lambda model: copy.deepcopy(model).unload(), ["bits-changed"]),
        (lambda model: model.merge_and_unload(), ["source-changed"]),
    ],
)
def test_a_merged_lora(ckpt_roundtrip, export, expected):
    route = by(
        lambda model, path: export(model).save_pretrained(path),
        lambda fresh, path: transformers.LlamaForCausalLM.from_pretrained(path),
        expect=lambda model: model.merge_and_unload(),
    )
    assert codes(ckpt_roundtrip(with_lora, route=route, check=False)) == expected


@pytest.mark.parametrize(
    ("expect", "expected"), [(lambda model: model.bfloat16(), []), (None, ["dtype-changed"])]
)
def test_a_bf16_export(ckpt_roundtrip, expect, expected):
    route = by(
        lambda model, path: copy.deepcopy(model).bfloat16().save_pretrained(path),
        lambda fresh, path: type(fresh).from_pretrained(path, torch_dtype=torch.bfloat16),
        expect=expect,
    )
    assert codes(ckpt_roundtrip(tied_llama, route=route, check=False)) == expected


@pytest.mark.parametrize(("ranks", "expected"), [({0}, []), ({0, 1}, ["many-writers"])])
def test_a_tokenizer_beside_the_model(ckpt_roundtrip, ranks, expected):
    def save_both(model, path, ctx):
        save(model, path, ctx)
        if ctx.rank in ranks:
            transformers.ByT5Tokenizer().save_pretrained(path)

    assert codes(ckpt_roundtrip(llama, route=by(save_both), topology="ddp", check=False)) == expected


def save_dcp(model, path):
    dcp.save(get_model_state_dict(model), checkpoint_id=path)


def load_dcp(fresh, path):
    state = get_model_state_dict(fresh)
    dcp.load(state, checkpoint_id=path)
    set_model_state_dict(fresh, state)
    return fresh


def uneven():
    """Five rows over three ranks, and one row."""
    return nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 1))


@pytest.mark.parametrize("topology", ["fsdp1", "fsdp2"])
@pytest.mark.parametrize("route", ["dcp", by(save_dcp, load_dcp, sharded_load=True)], ids=["built-in", "own"])
@pytest.mark.sampled
def test_reshard_loads_on_fewer_on_more_and_on_one(ckpt_roundtrip, route, topology):
    result = passed(
        ckpt_roundtrip(uneven, route=route, topology=topology, scenario="reshard", world_size=3, check=False)
    )
    assert "saved on 3 ranks, loaded on 1 and 2 and 4" in result.notes


def test_reshard_finds_a_format_that_is_tied_to_its_world_size(ckpt_roundtrip):
    def save_shard(model, path, ctx):
        torch.save([each.to_local() for each in model.parameters()], path / f"{ctx.rank}.pt")

    def load_shard(fresh, path, ctx):
        for parameter, shard in zip(fresh.parameters(), torch.load(path / f"{ctx.rank}.pt"), strict=True):
            parameter.detach().to_local().copy_(shard.detach())
        return fresh

    route = by(save_shard, load_shard, sharded_load=True)
    passed(ckpt_roundtrip(uneven, route=route, topology="fsdp2", check=False))
    result = ckpt_roundtrip(uneven, route=route, topology="fsdp2", scenario="reshard", check=False)
    assert "saved on 2 ranks, loaded on 1" in finding(result, "load-raised").message


@pytest.mark.parametrize("topology", ["single", "ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("route", ["trainer", "accelerate", "peft"])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.sampled
def test_the_training_routes_pass_outside_the_core(ckpt_roundtrip, route, topology, tied):
    assert passed(
        ckpt_roundtrip(lambda: tiny_model("phi", tied=tied), route=route, topology=topology, check=False)
    ).outputs_compared


def test_the_sharded_route_writes_several_shards(tmp_path):
    Context(0, 1, "single", torch.device("cpu")).call(
        ROUTES["pretrained-sharded"].save, tiny_model("gpt2"), tmp_path
    )
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) >= 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_accelerate_route_leaves_half_precision_weights_alone(ckpt_roundtrip, dtype):
    passed(ckpt_roundtrip(tied_llama, route="accelerate", topology="fsdp2", dtype=dtype, check=False))
