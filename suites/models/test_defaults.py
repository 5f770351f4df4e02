"""State has to be in the checkpoint, even if a new model happens to have the same values."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from pytest_ckpt import Case
from suites.subjects import Net, by, codes, finding, gathered, load, passed, save


class Heads(nn.Module):
    def __init__(self, holder=list):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.heads = nn.Linear(4, 4), holder([nn.Linear(4, 4)])

    def forward(self, x):
        return self.heads[0](self.body(x))


def frozen(layers):
    return [layer.requires_grad_(False) for layer in layers]


def by_index(layers):
    return dict(enumerate(layers))


def load_shards(fresh, path):
    dcp.load(fresh.state_dict(), checkpoint_id=path)
    return fresh


SHARDED = by(
    lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path), load_shards, sharded_load=True
)


@pytest.mark.parametrize(
    ("holder", "outcome"),
    [(list, "failed"), (by_index, "failed"), (nn.ModuleList, "passed"), (frozen, "passed")],
)
@pytest.mark.parametrize("how", ["seeded", "instance", "rebuilt", "sharded"])
@pytest.mark.sampled
def test_a_trainable_layer_in_a_plain_container(ckpt_roundtrip, holder, outcome, how):
    seeded = Case("heads", lambda: Heads(holder), inputs=lambda model: (torch.ones(2, 4),))
    case, route = {
        "seeded": (seeded, "torch"),
        "instance": (Heads(holder), "torch"),
        "rebuilt": (Heads(holder), by(load=lambda fresh, path: load(Heads(holder), path))),
        "sharded": (seeded, SHARDED),
    }[how]
    result = ckpt_roundtrip(
        case, route=route, topology="fsdp2" if how == "sharded" else "single", check=False
    )
    assert result.outcome == outcome
    assert outcome == "passed" or finding(result, "tensor-missing").names == [
        "heads[0].weight",
        "heads[0].bias",
    ]


def test_a_hidden_layer_that_the_route_saves_by_hand_passes(ckpt_roundtrip):
    def save_both(model, path):
        torch.save([model.state_dict(), model.heads[0].state_dict()], path / "model.pt")

    def load_both(fresh, path):
        for part, state in zip((fresh, fresh.heads[0]), torch.load(path / "model.pt"), strict=True):
            part.load_state_dict(state)
        return fresh

    passed(ckpt_roundtrip(Heads, route=by(save_both, load_both), check=False))


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor(0))

    def get_extra_state(self):
        return {"phase": "warm-up"}

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize("dropped", ["seen", "_extra_state", None])
@pytest.mark.parametrize("rebuilds", [False, True])
def test_a_counter_or_extra_state_at_its_default(ckpt_roundtrip, dropped, rebuilds):
    route = by(
        lambda model, path: torch.save(
            {k: v for k, v in model.state_dict().items() if k != dropped}, path / "model.pt"
        ),
        lambda fresh, path: load(Counting() if rebuilds else fresh, path, strict=False),
    )
    result = ckpt_roundtrip(Counting, route=route, check=False)
    assert [(each.code, each.names) for each in result.findings] == [("tensor-missing", [dropped])] * bool(
        dropped
    )


def test_a_filter_that_matches_nothing_has_written_nothing(ckpt_roundtrip):
    result = ckpt_roundtrip(Net, route=by(saves=lambda name: "lora_" in name), check=False)
    assert codes(result) == ["nothing-written"]


@pytest.mark.parametrize(
    "statistic",
    [torch.Tensor.norm, lambda tensor: tensor.max().reshape(1), lambda tensor: tensor.abs().amax(-1)],
)
def test_statistics_under_the_tensors_names_are_no_shards(ckpt_roundtrip, statistic):
    def save_both(model, path, ctx):
        save(model, path, ctx)
        statistics = {name: statistic(each.float()) for name, each in gathered(model).items()}
        if ctx.rank == 0:
            torch.save(statistics, path / "statistics.pt")

    passed(ckpt_roundtrip(Net, route=by(save_both), topology="fsdp2", check=False))


class Centred(Net):
    def __init__(self):
        super().__init__()
        self.mean = torch.randn(11)

    def forward(self, input_ids):
        return super().forward(input_ids) - self.mean


@pytest.mark.parametrize("topology", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.parametrize("restoring", [{0}, {0, 1}])
@pytest.mark.sampled
def test_outputs_are_compared_on_every_rank(ckpt_roundtrip, topology, restoring):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    def save_all(model, path):
        dcp.save(
            {"model": get_model_state_dict(model), "mean": getattr(model, "module", model).mean},
            checkpoint_id=path,
        )

    def load_all(fresh, path, ctx):
        dcp.load(state := {"model": get_model_state_dict(fresh), "mean": torch.zeros(11)}, checkpoint_id=path)
        set_model_state_dict(fresh, state["model"])
        if ctx.rank in restoring:
            getattr(fresh, "module", fresh).mean = state["mean"]
        return fresh

    result = ckpt_roundtrip(
        Centred, route=by(save_all, load_all, sharded_load=True), topology=topology, check=False
    )
    assert result.outputs_compared
    assert [(each.code, each.ranks) for each in result.findings] == [("output-changed", [1])] * (
        1 not in restoring
    )


class Averaging(Net):
    def __init__(self):
        super().__init__()
        self.updates = 0

    def get_extra_state(self):
        return {"updates": self.updates}

    def set_extra_state(self, state):
        self.updates = state["updates"]


def test_extra_state_that_is_saved_and_never_loaded(ckpt_roundtrip):
    def load_tensors(fresh, path):
        saved = torch.load(path / "model.pt")
        fresh.load_state_dict(saved | {"_extra_state": fresh.get_extra_state()})
        return fresh

    assert codes(ckpt_roundtrip(Averaging, route=by(load=load_tensors), check=False)) == ["config-changed"]


class Calibrated(Averaging):
    def __init__(self):
        super().__init__()
        self.updates = torch.ones(3)


@pytest.mark.parametrize("build", [Averaging, Calibrated])
@pytest.mark.parametrize("scenario", ["roundtrip", "overwrite"])
def test_extra_state_with_numbers_is_missing_and_not_changed(ckpt_roundtrip, build, scenario):
    def save_tensors(model, path):
        torch.save({k: v for k, v in model.state_dict().items() if torch.is_tensor(v)}, path / "model.pt")

    route = by(save_tensors, lambda fresh, path: load(fresh, path, strict=False))
    result = ckpt_roundtrip(build, route=route, scenario=scenario, check=False)
    assert [(each.code, each.names) for each in result.findings] == [("tensor-missing", ["_extra_state"])]


def test_a_counter_that_a_file_of_an_unknown_format_lacks(ckpt_roundtrip):
    def save_arrays(model, path):
        np.savez(path / "model.npz", **nn.ModuleDict(model.named_children()).state_dict())

    def rebuild(fresh, path):
        arrays, model = np.load(path / "model.npz"), Counting()
        model.load_state_dict({name: torch.tensor(arrays[name]) for name in arrays}, strict=False)
        return model

    route = by(save_arrays, rebuild)
    assert "seen" in finding(ckpt_roundtrip(Counting, route=route, check=False), "tensor-missing").names


@pytest.mark.parametrize("model", [Averaging, Heads])
def test_a_pickled_module_holds_all_of_its_state(ckpt_roundtrip, model):
    route = by(
        lambda model, path: torch.save(model, path / "model.pt") or (path / "done.pt").touch(),
        lambda fresh, path: torch.load(path / "model.pt", weights_only=False),
    )
    passed(ckpt_roundtrip(model(), route=route, check=False))


class Task:
    def __init__(self, head):
        self.head = head


@pytest.mark.parametrize(
    ("hide", "name"),
    [
        (Task, "hidden.head.weight"),
        (lambda layer: SimpleNamespace(head=layer), "hidden.head.weight"),
        (lambda layer: deque([layer]), "hidden[0].weight"),
        (lambda layer: torch.ones(4, requires_grad=True), "hidden"),
        (lambda layer: Task(layer.requires_grad_(False)), None),
        (lambda layer: torch.optim.SGD(layer.parameters()), None),
    ],
    ids=["object", "namespace", "deque", "tensor", "frozen", "optimizer"],
)
def test_trainable_state_in_a_plain_object(ckpt_roundtrip, hide, name):
    def build():
        model = Heads(nn.ModuleList)
        model.hidden = hide(nn.Linear(4, 4, bias=False))
        return model

    result = ckpt_roundtrip(build, route="torch", check=False)
    assert [(each.code, each.names) for each in result.findings] == [("tensor-missing", [name])] * bool(name)


@pytest.mark.parametrize("change", [torch.zeros_like, torch.Tensor.float, torch.Tensor.short])
def test_a_counter_has_a_value_that_shows_a_lossy_save(ckpt_roundtrip, change):
    def save_lossy(model, path):
        torch.save(model.state_dict() | {"seen": change(model.seen)}, path / "model.pt")

    result = ckpt_roundtrip(Counting, route=by(save_lossy), check=False)
    assert finding(result, "bits-changed").names == ["seen"]


def test_a_counter_that_a_load_leaves_as_it_built_it(ckpt_roundtrip):
    def rebuild(fresh, path):
        model = Counting()
        model.load_state_dict(torch.load(path / "model.pt") | {"seen": model.seen})
        return model

    result = ckpt_roundtrip(Counting, route=by(load=rebuild), check=False)
    assert "the load never set it" in finding(result, "bits-changed").cause


class Queued(Net):
    """Its counter is a place in a queue, which a large value would be beyond."""

    def __init__(self):
        super().__init__()
        self.register_buffer("place", torch.tensor(0))
        self.register_buffer("queue", torch.ones(3))

    def forward(self, input_ids):
        return super().forward(input_ids) * self.queue[int(self.place)].clone()


def test_a_counter_that_is_an_index_falls_back(ckpt_roundtrip):
    assert any(
        "place got only tame" in note
        for note in passed(passed(ckpt_roundtrip(Queued, route=by(), check=False))).notes
    )


class Forgetful(Averaging):
    def set_extra_state(self, state):
        self.update = state["updates"]


@pytest.mark.parametrize(("model", "is_noted"), [(Averaging, False), (Forgetful, True)])
def test_extra_state_that_the_module_does_not_take_is_noted(ckpt_roundtrip, model, is_noted):
    notes = passed(passed(ckpt_roundtrip(model, route="torch", check=False))).notes
    assert any("ignores _extra_state.updates" in note for note in notes) == is_noted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("loads", "outcome"), [(load, "passed"), (lambda fresh, path: fresh, "failed")])
def test_the_packed_weights_of_a_seeded_model_have_to_be_loaded(ckpt_roundtrip, loads, outcome):
    def build():
        torch.manual_seed(0)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4, bias=False)))

    route = by(lambda model, path: torch.save(model.state_dict(), path / "model.pt"), loads)
    assert ckpt_roundtrip(build, route=route, check=False).outcome == outcome
