"""What a case's keywords and the fixture's arguments promise."""

import importlib
import os
import sys
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from pytest_ckpt import Case, Route, assert_bitwise_equal, tiny_model
from suites.subjects import Net, by, codes, finding, llama, load, load_pretrained, passed, save

PYTEST_PID = os.getpid()
SHARED = {}


def test_a_load_that_loads_nothing_fails_even_for_a_model_that_is_not_filled(ckpt_roundtrip):
    result = ckpt_roundtrip(nn.LayerNorm(3), route=by(load=lambda fresh, path: fresh), check=False)
    assert finding(result, "bits-changed").names == ["weight", "bias"]
    assert "never set it" in result.findings[0].cause


def test_weights_that_are_not_filled_must_be_in_the_files_even_if_the_load_rebuilds_them(ckpt_roundtrip):
    route = by(
        lambda model, path: torch.save({"weight": model.weight}, path / "model.pt"),
        lambda fresh, path: load(nn.LayerNorm(3), path, strict=False),
    )
    result = ckpt_roundtrip(nn.LayerNorm(3), route=route, check=False)
    assert finding(result, "tensor-missing").names == ["bias"]


def test_a_sharded_variant_beside_the_weights_is_no_finding(ckpt_roundtrip):
    def save_both(model, path):
        for variant in (None, "ema"):
            model.save_pretrained(path, variant=variant, max_shard_size=20_000)

    passed(ckpt_roundtrip(llama, route=by(save_both, load_pretrained), check=False))


def test_a_model_passed_as_an_instance_is_saved_as_it_is_and_left_alone(ckpt_roundtrip, tmp_path):
    model = Net()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    passed(
        ckpt_roundtrip(
            model,
            route=by(lambda m, path: [torch.save(m.state_dict(), p / "model.pt") for p in (path, tmp_path)]),
            check=False,
        )
    )
    assert_bitwise_equal(torch.load(tmp_path / "model.pt"), before)
    assert_bitwise_equal(model.state_dict(), before)


def test_build_save_and_load_run_in_other_processes(ckpt_roundtrip, tmp_path):
    def mark(name):
        assert os.getpid() != PYTEST_PID
        (tmp_path / name).write_text(str(os.getpid()))

    route = by(
        lambda model, path, ctx: mark("save") or save(model, path, ctx),
        lambda m, p: mark("load") or load(m, p),
    )
    passed(ckpt_roundtrip(lambda: mark("build") or Net(), route=route, check=False))
    assert (tmp_path / "save").read_text() != (tmp_path / "load").read_text()


def remember(model):
    SHARED["model"] = model
    return model


def test_a_lambda_shares_its_modules_globals_and_closures_their_variables(ckpt_roundtrip):
    seen = None

    def wrap(model):
        nonlocal seen
        seen = remember(model)

    route = by(lambda model, path, ctx: save(seen if seen is SHARED["model"] else None, path, ctx), wrap=wrap)
    passed(ckpt_roundtrip(Net, route=route, check=False))


def test_a_whole_model_can_be_pickled_by_its_class_name(ckpt_roundtrip):
    route = by(
        lambda model, path: torch.save(model, path / "m.pt"),
        lambda _, path: torch.load(path / "m.pt", weights_only=False),
    )
    assert passed(ckpt_roundtrip(Net, route=route, check=False)).outputs_compared


def test_outputs_that_cannot_be_compared_are_noted(ckpt_roundtrip):
    result = passed(ckpt_roundtrip(lambda: nn.Linear(2, 3), route="torch", check=False))
    assert not result.outputs_compared
    assert "outputs were not compared" in result.notes[0]


@pytest.mark.parametrize("inputs", [lambda model: (torch.ones(2),), lambda model: {"input": torch.randn(2)}])
@pytest.mark.parametrize("dtype", [None, "bf16"])
def test_inputs_are_a_tuple_or_a_dict(ckpt_roundtrip, inputs, dtype):
    result = passed(
        ckpt_roundtrip(
            Case("linear", lambda: nn.Linear(2, 3), inputs=inputs), route="torch", dtype=dtype, check=False
        )
    )
    assert result.outputs_compared
    assert result.dtype == ("bfloat16" if dtype else "float32")


def test_inputs_that_the_model_refuses_are_a_finding(ckpt_roundtrip):
    case = Case("linear", lambda: nn.Linear(2, 3), inputs=lambda model: (torch.ones(5),))
    assert codes(ckpt_roundtrip(case, route="torch", check=False)) == ["raised"]


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, input_ids):
        self.calls += 1
        return super().forward(input_ids) * self.calls


class Noisy(Net):
    def forward(self, input_ids):
        return super().forward(input_ids) + int.from_bytes(os.urandom(2))


def test_a_forward_pass_that_changes_the_model_is_no_finding(ckpt_roundtrip):
    assert passed(ckpt_roundtrip(Counting, route="torch", check=False)).outputs_compared


def test_a_forward_pass_that_is_not_deterministic_is_noted(ckpt_roundtrip):
    assert "two forward passes" in passed(ckpt_roundtrip(Noisy, route="torch", check=False)).notes[0]


def test_a_load_that_makes_the_forward_pass_vary_is_not_excused_by_that(ckpt_roundtrip):
    result = ckpt_roundtrip(Net, route=by(load=lambda fresh, path: load(Noisy(), path)), check=False)
    assert codes(result) == ["output-changed"]


class Listed(nn.Module):
    def __init__(self, holder):
        super().__init__()
        self.first, self.rest = nn.Linear(4, 4), holder([nn.Linear(4, 4)])
        self.shortcuts = {"first": [self.first], "owner": self}

    def forward(self, batch):
        return self.first(batch["features"])


@pytest.mark.parametrize(("route", "topology"), [("torch", "single"), ("accelerate", "fsdp1")])
def test_layers_in_a_plain_list_are_missed_even_without_inputs(ckpt_roundtrip, route, topology):
    how = {"route": route, "topology": topology}
    result = ckpt_roundtrip(lambda: Listed(list), **how, check=False)
    assert finding(result, "tensor-missing").names == ["rest[0].weight", "rest[0].bias"]
    passed(ckpt_roundtrip(lambda: Listed(nn.ModuleList), **how, check=False))


def test_eager_attention_and_channels_last_are_no_finding(ckpt_roundtrip):
    def build():
        model = tiny_model("vit")
        model.config._attn_implementation = "eager"
        return type(model)(model.config).to(memory_format=torch.channels_last)

    assert passed(ckpt_roundtrip(build, check=False)).outputs_compared


def test_a_declared_upcast_is_a_note(ckpt_roundtrip):
    result = passed(ckpt_roundtrip(lambda: tiny_model("t5"), dtype="float16", check=False))
    assert result.outputs_compared or "float32 on purpose" in result.notes[0]


def warning_load(fresh, path):
    warnings.warn("harmless remark", stacklevel=1)
    return load(fresh, path)


def test_an_allowed_warning_passes_and_any_other_fails(ckpt_roundtrip):
    passed(
        ckpt_roundtrip(
            Case("net", Net, allow_warnings=["harmless"]), route=by(load=warning_load), check=False
        )
    )
    passed(ckpt_roundtrip(Net, route=by(load=warning_load, allow_warnings="remark$"), check=False))
    assert codes(ckpt_roundtrip(Net, route=by(load=warning_load, allow_warnings=["other"]), check=False)) == [
        "load-warned"
    ]


def test_what_a_module_says_as_the_load_imports_it_is_no_load_warning(ckpt_roundtrip, tmp_path):
    (tmp_path / "talkative.py").write_text(
        "import logging, warnings\n"
        "warnings.warn('no GPU found'); logging.getLogger('talkative').warning('no kernels found')\n"
        "def later(): warnings.warn('a key is odd')\n"
    )

    def importing(fresh, path):
        sys.path.append(str(tmp_path))
        importlib.import_module("talkative").later()
        return load(fresh, path)

    result = ckpt_roundtrip(Net, route=by(load=importing), check=False)
    assert finding(result, "load-warned").message == "UserWarning: a key is odd"


class Chatty(Net):
    def __init__(self):
        super().__init__()
        warnings.warn("experimental", stacklevel=1)


def test_what_the_constructor_says_is_no_load_warning(ckpt_roundtrip):
    passed(ckpt_roundtrip(Chatty, route=by(load=lambda fresh, path: load(Chatty(), path)), check=False))


@pytest.mark.parametrize("reads", ["nothing", "buffer", "parameter"])
def test_nor_is_it_if_the_constructor_cannot_run_on_the_meta_device(ckpt_roundtrip, reads):
    from transformers import LlamaForCausalLM

    class Reading(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            tensors = {"buffer": self.model.rotary_emb.inv_freq, "parameter": self.lm_head.weight}
            tensors.get(reads, torch.ones(1, device="cpu")).sum().item()
            warnings.warn("experimental", stacklevel=1)

    route = by(load=lambda fresh, path: load(Reading(fresh.config), path))
    passed(ckpt_roundtrip(lambda: Reading(llama().config), route=route, check=False))


def test_nor_is_it_for_a_plain_module_around_a_transformers_model(ckpt_roundtrip):
    def build():
        return nn.ModuleDict({"text": llama(), "head": Chatty()})

    passed(ckpt_roundtrip(build, route=by(load=lambda fresh, path: load(build(), path)), check=False))


def test_a_missing_key_that_a_tie_explains_is_no_finding(ckpt_roundtrip):
    def save_once(model, path):
        torch.save({k: v for k, v in model.state_dict().items() if k != "head.weight"}, path / "model.pt")

    passed(
        ckpt_roundtrip(
            Net, route=by(save_once, lambda fresh, path: load(fresh, path, strict=False)), check=False
        )
    )


@pytest.mark.parametrize(
    ("loader", "xfail", "outcome"),
    [
        (warning_load, "load-warned", "xfailed"),
        (warning_load, "tie-lost", "failed"),
        (load, "tie-lost", "xpassed"),
    ],
)
def test_xfail_excuses_only_its_own_code(ckpt_roundtrip, loader, xfail, outcome):
    assert (
        ckpt_roundtrip(Case("net", Net, xfail={xfail: "known"}), route=by(load=loader), check=False).outcome
        == outcome
    )


def test_a_known_fault_fails_a_users_case_with_its_reason_as_a_hint(ckpt_roundtrip):
    result = ckpt_roundtrip(llama, route="trainer-sharded", topology="fsdp1", check=False)
    assert result.outcome == "failed"
    assert "Trainer.save_model writes nothing" in result.notes[0]


@pytest.mark.parametrize(
    ("build", "said", "fix"),
    [
        (lambda: 1 / 0, "ZeroDivisionError", "Mend the error"),
        (lambda: "model", "not str", "return an nn.Module"),
    ],
)
def test_a_builder_that_fails_is_build_raised(ckpt_roundtrip, build, said, fix):
    result = ckpt_roundtrip(build, route="torch", topology="fsdp2", check=False)
    assert (codes(result), result.model) == (["build-raised"], None)
    assert said in result.findings[0].message
    assert fix in result.findings[0].fix


def in_two_dtypes():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).bfloat16())


def test_an_exception_inside_fsdp_is_a_finding_unless_the_refusal_is_a_known_one(ckpt_roundtrip):
    def wrapped_already():
        inner = nn.Linear(2, 2)
        return nn.Sequential(FullyShardedDataParallel(inner, device_id=torch.device("cpu")), nn.Linear(2, 2))

    case = Case("twice", wrapped_already, fill=False)
    result = ckpt_roundtrip(case, route="torch", topology="fsdp1", check=False)
    assert "already have FSDP applied" in finding(result, "build-raised").message


def with_a_scalar():
    model = Net()
    model.temperature = nn.Parameter(torch.tensor(1.0))
    return model


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (Net, {}, "needs save_pretrained"),
        (with_a_scalar, {"route": "dcp", "topology": "fsdp2"}, "scalar parameter temperature"),
        (with_a_scalar, {"route": "torch", "topology": "fsdp1"}, "scalar parameter temperature"),
        (in_two_dtypes, {"route": "torch", "topology": "fsdp1"}, "parameters are bfloat16 and float32"),
        (lambda: nn.ModuleList([Net()]), {"route": "dcp", "topology": "fsdp2"}, "which has no forward"),
        (Net, {"route": "dcp", "topology": "fsdp2", "world_size": 1}, "shards nothing"),
        (Net, {"route": "safetensors", "topology": "fsdp2"}, "runs only on single, ddp"),
        (nn.ReLU, {"route": "torch"}, "no parameter or buffer"),
    ],
)
def test_what_cannot_be_checked_is_a_skip_with_its_reason(ckpt_roundtrip, build, options, reason):
    result = ckpt_roundtrip(build, **options, check=False)
    assert result.outcome == "skipped"
    assert reason in result.reason


def test_check_fails_the_test_with_the_findings(ckpt_roundtrip):
    with pytest.raises(AssertionError, match="nothing-written"):
        ckpt_roundtrip(Net, route=by(lambda model, path: None))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"route": "pretraind"}, "Did you mean 'pretrained'"),
        ({"topology": "fsdp3"}, "unknown topology"),
        ({"scenario": "golden"}, "--ckpt-golden=DIR"),
        ({"dtype": "int8"}, "unknown dtype"),
        ({"world_size": 0}, "at least 1"),
        ({"world_size": 10**6}, "the limit for this machine"),
    ],
)
def test_a_bad_argument_is_named(ckpt_roundtrip, options, said):
    with pytest.raises(ValueError, match=said):
        ckpt_roundtrip(Net, **options)


def test_what_cannot_be_sent_to_a_worker_is_named(ckpt_roundtrip):
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"'locked' cannot be sent.*lock"):
        ckpt_roundtrip(Case("locked", lambda: lock and Net()))


@pytest.mark.parametrize(
    ("declare", "said"),
    [
        (lambda: Route("r", lambda model: None, load), r"Write save\(model, path\)"),
        (lambda: Route("r", save, lambda path: None), r"Write load\(fresh, path\)"),
        (lambda: Case("c", Net()), r"must be a function, build\(\)"),
        (lambda: Case("c", Net, xfail={"tie-los": ""}), "Did you mean 'tie-lost'"),
        (lambda: Case("c", Net, allow_warnings=["("]), "not a regular expression"),
        (lambda: Case("", Net), "one line of text"),
    ],
)
def test_a_wrong_declaration_shows_the_right_form(declare, said):
    with pytest.raises(ValueError, match=said):
        declare()


@pytest.mark.parametrize(
    "loader",
    [lambda fresh, path: None, lambda fresh, path: fresh.load_state_dict(torch.load(path / "model.pt"))],
)
def test_a_load_that_returns_no_model_is_shown_the_right_form(ckpt_roundtrip, loader):
    found = finding(ckpt_roundtrip(Net, route=by(load=loader), check=False), "load-raised")
    assert "load(fresh, path) must return the loaded model" in found.message


def test_a_model_with_an_adapter_is_for_the_peft_route(ckpt_roundtrip):
    peft = pytest.importorskip("peft")

    def build():
        return peft.get_peft_model(llama(), peft.IA3Config())

    assert "the peft route" in ckpt_roundtrip(build, check=False).reason
    assert passed(ckpt_roundtrip(build, route="peft", check=False)).outputs_compared


def test_a_diffusers_model_goes_through_pretrained(ckpt_roundtrip):
    diffusers = pytest.importorskip("diffusers")

    def build():
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        return diffusers.UNet2DModel(
            sample_size=8, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **blocks
        )

    case = Case("unet", build, inputs=lambda model: (torch.randn(1, 3, 8, 8), 5))
    for route, topology in (
        ("pretrained", "single"),
        ("pretrained-sharded", "single"),
        ("pretrained", "fsdp2"),
    ):
        assert passed(ckpt_roundtrip(case, route=route, topology=topology, check=False)).outputs_compared
