"""Each failure names the side that is at fault, and the fix that it prints passes."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from pytest_ckpt import Route, assert_bitwise_equal
from suites.subjects import Net, by, finding, gathered, llama, load, load_pretrained, save


@dataclass(frozen=True)
class Fault:
    code: str
    said: str
    wrong: Route
    fixed: Route = by()  # noqa: RUF009
    build: object = Net
    fixed_build: object = None
    topology: str = "single"
    scenario: str = "roundtrip"


def untied():
    return Net(tied=False)


def edited(edit):
    """A load that edits the state on its way into the model."""

    def load_edited(fresh, path):
        fresh.load_state_dict(edit(torch.load(path / "model.pt")), strict=False)
        return fresh

    return load_edited


def saves_wrapper(model, path, ctx):
    if ctx.rank == 0:
        torch.save(model.state_dict(), path / "model.pt")


def saves_a_cached_state(model, path):
    torch.save(vars(model).setdefault("cached", copy.deepcopy(model.state_dict())), path / "model.pt")


def ties_on_load(fresh, path):
    load(fresh, path).head.weight = fresh.embed.weight
    return fresh


def save_pretrained(model, path):
    model.save_pretrained(path)


def edits_the_config(model, path):
    model.config.rms_norm_eps = 0.5
    model.save_pretrained(path)


def grown(keeps_config):
    model = llama()
    size = model.config.vocab_size
    model.resize_token_embeddings(size + 2, mean_resizing=False)
    model.config.vocab_size = size if keeps_config else size + 2
    return model


def dcp_route(key):
    def load_dcp(fresh, path):
        dcp.load(state := {key: fresh.state_dict()}, checkpoint_id=path)
        fresh.load_state_dict(state[key])
        return fresh

    return by(lambda model, path: dcp.save({"model": model.state_dict()}, checkpoint_id=path), load_dcp)


def with_lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))


def adapter_route(state_of):
    def save_adapter(model, path, ctx):
        state = state_of(model)
        if ctx.rank == 0:
            model.save_pretrained(path, state_dict=state)

    def load_adapter(fresh, path):
        fresh.load_adapter(path, "default")
        return fresh

    return by(save_adapter, load_adapter, saves=lambda name: "lora_" in name)


def local_shards(model):
    return {name: each.to_local().clone() for name, each in model.state_dict().items()}


def numbered(is_staged):
    def save_next(model, path):
        name = f"step-{len(list(path.glob('step-*')))}"
        folder = path / ("staging" if is_staged else name)
        folder.mkdir()
        torch.save(model.state_dict(), folder / "model.pt")
        folder.rename(path / name)

    return by(save_next, lambda fresh, path: load(fresh, max(path.glob("step-*"))))


PRETRAINED = by(save_pretrained, load_pretrained)
FAULTS = {
    "the load mangles a key": Fault(
        "tensor-missing",
        "model.pt holds the right values, but the load never set it",
        by(load=edited(lambda state: {key.replace("1.bias", "1.b"): each for key, each in state.items()})),
    ),
    "a wrapper's prefix": Fault(
        "tensor-missing", "prefixes every name", by(saves_wrapper, edited(dict)), topology="ddp"
    ),
    "the load rounds": Fault(
        "bits-changed",
        "In the load, the values are rounded through bfloat16",
        by(load=edited(lambda state: {key: each.bfloat16() for key, each in state.items()})),
    ),
    "the save writes stale weights": Fault(
        "bits-changed", "The save wrote stale values", by(saves_a_cached_state), scenario="overwrite"
    ),
    "the load adds a tie": Fault(
        "bits-changed", "The load tied weights", by(load=ties_on_load), build=untied
    ),
    "the save edits the config": Fault(
        "config-changed",
        "edits the setting in the live model",
        by(edits_the_config, load_pretrained),
        PRETRAINED,
        llama,
    ),
    "the load sets a setting": Fault(
        "config-changed",
        "config.json holds the right value",
        by(save_pretrained, lambda fresh, path: type(fresh).from_pretrained(path, rms_norm_eps=0.5)),
        PRETRAINED,
        llama,
    ),
    "a config of the old size": Fault(
        "load-raised",
        "lm_head.weight is [101, 32] in the checkpoint, and [99, 32] in the model",
        PRETRAINED,
        PRETRAINED,
        lambda: grown(keeps_config=True),
        lambda: grown(keeps_config=False),
    ),
    "DCP is asked for another key": Fault(
        "load-raised", "CheckpointException: RuntimeError: Missing key", dcp_route("net"), dcp_route("model")
    ),
    "the load opens another file": Fault(
        "load-raised", "The files hold every tensor", by(load=lambda fresh, path: load(fresh, path / "best"))
    ),
    "an adapter is not gathered": Fault(
        "shape-changed",
        "not gathered",
        adapter_route(local_shards),
        adapter_route(gathered),
        with_lora,
        topology="fsdp2",
    ),
    "the load picks an unfinished folder": Fault(
        "torn-checkpoint",
        "picks the unfinished new one",
        numbered(False),
        numbered(True),
        scenario="interrupt",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_true_and_the_fix_passes(ckpt_roundtrip, name):
    fault = FAULTS[name]
    how = {"topology": fault.topology, "scenario": fault.scenario}
    found = finding(ckpt_roundtrip(fault.build, route=fault.wrong, **how, check=False), fault.code)
    assert fault.said in f"{found.message.splitlines()[0]} {found.cause}"
    assert "left it out" not in found.cause
    assert found.fix
    assert ckpt_roundtrip(fault.fixed_build or fault.build, route=fault.fixed, **how).outcome == "passed"


def test_a_load_may_return_a_compiled_model(ckpt_roundtrip):
    route = by(save, lambda fresh, path: torch.compile(load(fresh, path), backend="eager"))
    assert ckpt_roundtrip(Net, route=route).outputs_compared


class Opaque(torch.Tensor):
    """It has no memory, and does not say what it is made of."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,))

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls()


def test_a_tensor_of_an_unknown_kind_is_refused_by_name():
    model = nn.Module()
    model.register_buffer("codes", Opaque())
    with pytest.raises(TypeError, match="codes is a Opaque"):
        assert_bitwise_equal(model, model)
