"""The `peft` route, on adapters that each need something of their own. A benchmark sweeps them all."""

import copy
import json
from pathlib import Path

import pytest
import torch

from pytest_ckpt import Case, tiny_model
from suites import bundles
from suites.subjects import by, codes, finding, passed

peft = pytest.importorskip("peft")
adapters = pytest.importorskip("suites.adapters")

QUICK = [
    *("adalora", "adaption_prompt", "cpt", "p_tuning", "trainable_tokens", "xlora"),
    *("by-transformers", "lora-replicated", "merged", "named", "pissa", "weighted"),
]


@pytest.mark.parametrize(
    ("name", "topology", "scenario"),
    [
        *((name, "single", "roundtrip") for name in QUICK),
        ("p_tuning", "fsdp1", "roundtrip"),
        ("several-prompts", "fsdp2", "roundtrip"),
        ("named-adalora", "single", "overwrite"),
    ],
)
def test_an_adapter_comes_back(ckpt_roundtrip, name, topology, scenario):
    result = ckpt_roundtrip(
        adapters.case(name), route="peft", topology=topology, scenario=scenario, check=False
    )
    assert (result.outcome, result.findings, result.notes) == ("passed", [], [])
    assert result.outputs_compared


def test_an_adapter_comes_back_with_its_tokenizer(ckpt_roundtrip):
    def build():
        return {"model": adapters.adapted("lora"), "tokenizer": bundles.tokenizer()}

    result = ckpt_roundtrip(build, route="peft", topology="fsdp2", check=False)
    assert (result.findings, result.checks["parts"], result.outputs_compared) == ([], "passed", True)


def test_the_sweep_accounts_for_every_kind_and_use():
    page = (Path(__file__).parents[2] / "docs" / "adapter-coverage.md").read_text()
    swept = adapters.USES | (adapters.KINDS if f"peft {peft.__version__}," in page else {})
    assert [name for name in swept if f"| `{name}` |" not in page] == []


def test_a_trained_layer_that_is_no_part_of_the_adapter_is_lost(ckpt_roundtrip):
    def unfrozen():
        model = adapters.adapted("lora")
        model.get_base_model().model.norm.requires_grad_(True)
        return model

    lost = finding(ckpt_roundtrip(unfrozen, route="peft", check=False), "tensor-missing")
    assert lost.names == ["base_model.model.model.norm.weight"]
    assert "modules_to_save" in lost.fix
    passed(
        ckpt_roundtrip(
            lambda: adapters.adapted("lora", modules_to_save=["model.norm"]), route="peft", check=False
        )
    )


def load_both(fresh, path):
    fresh.load_adapter(path, "default")
    fresh.load_adapter(path / "second", "second")
    return fresh


def load_the_first(fresh, path):
    fresh.load_adapter(path, "default")
    return fresh


def test_a_second_adapter_that_is_not_loaded_is_named_with_its_file(ckpt_roundtrip):
    def run(load):
        route = by(lambda model, path: model.save_pretrained(path), load, saves=lambda name: "lora_" in name)
        return ckpt_roundtrip(adapters.case("several"), route=route, check=False)

    assert (run(load_both).outcome, codes(result := run(load_the_first))) == ("passed", ["tensor-missing"])
    assert all(".second." in name for name in result.findings[0].names)
    assert result.findings[0].cause.startswith("second/adapter_model.safetensors holds the right values")


def test_an_adapter_config_that_is_edited_on_disk_is_found(ckpt_roundtrip):
    def save(model, path):
        model.save_pretrained(path)
        config = json.loads((file := path / "adapter_config.json").read_text())
        file.write_text(json.dumps(config | {"lora_alpha": 1}))

    def load(fresh, path):
        return peft.PeftModel.from_pretrained(fresh.unload(), path)

    route = by(save, load, saves=lambda name, tensor: tensor.requires_grad)
    result = ckpt_roundtrip(adapters.case("lora"), route=route, check=False)
    assert finding(result, "config-changed").names == ["peft_config.default.lora_alpha"]
    assert finding(result, "config-changed").cause == "The save wrote another value to adapter_config.json."


def test_a_merged_export_is_held_against_the_merged_model(ckpt_roundtrip):
    def route(merge):
        return by(
            lambda model, path: merge(copy.deepcopy(model)).save_pretrained(path),
            lambda fresh, path: type(fresh.get_base_model()).from_pretrained(path),
            expect=lambda model: model.merge_and_unload(),
        )

    case = Case("lora", adapters.KINDS["lora"])
    passed(ckpt_roundtrip(case, route=route(lambda model: model.merge_and_unload()), check=False))
    assert codes(ckpt_roundtrip(case, route=route(lambda model: model.unload()), check=False)) == [
        "bits-changed"
    ]


@pytest.mark.parametrize("trains_the_table", [False, True])
def test_an_adapter_as_peft_makes_it_by_default_on_a_bfloat16_base(ckpt_roundtrip, trains_the_table):
    def build():
        base = tiny_model("llama", tied=False, dtype=torch.bfloat16)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["embed_tokens", "q_proj"]))
        model.get_input_embeddings().base_layer.requires_grad_(trains_the_table)
        return model

    assert passed(ckpt_roundtrip(build, route="peft", check=False)).outputs_compared


def with_a_batch_norm():
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)
    return torch.nn.Sequential(*layers)


class KeptInEval(torch.nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def test_the_statistics_that_training_moves_have_to_be_saved_with_the_adapter(ckpt_roundtrip):
    def run(build=with_a_batch_norm, **settings):
        def adapted():
            return peft.get_peft_model(build(), peft.LoraConfig(target_modules=["0"], **settings))

        return ckpt_roundtrip(adapted, route="peft", check=False)

    lost = finding(run(), "tensor-missing")
    assert lost.names == ["base_model.model.1.running_mean", "base_model.model.1.running_var"]
    assert "modules_to_save" in lost.fix
    passed(run(modules_to_save=["1"]))
    passed(run(lambda: KeptInEval(*with_a_batch_norm())))
    passed(ckpt_roundtrip(with_a_batch_norm, route="peft", check=False))
