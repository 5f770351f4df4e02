"""The same audit, of real weights before a round trip and of what a route writes beside its weights."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from pytest_ckpt import Route, tiny_model

NORM = "model.norm.weight"


def test_the_first_load_of_real_weights_is_judged_against_the_files(run, pytester):
    changes = {
        "legacy": lambda state: state | {"model.old_buffer": torch.ones(1)},
        "lacking": lambda state: {key: each for key, each in state.items() if key != NORM},
        "renamed": lambda state: {f"net.{key}": each for key, each in state.items()},
        "mixed": lambda state: state | {NORM: state[NORM].float()},
        "resized": lambda state: state | {NORM: state[NORM][1:]},
        "nan": lambda state: state | {NORM: state[NORM] * torch.nan},
        "integer": lambda state: state | {NORM: state[NORM].long()},
        "deeper": lambda state: state | {"model.layers.7.input_layernorm.weight": state[NORM].clone()},
        "cut": dict,
        "cut-config": dict,
    }
    for name, change in changes.items():
        tiny_model("llama", dtype=torch.bfloat16).save_pretrained(name)
        save_file(
            change(load_file(f"{name}/model.safetensors")), f"{name}/model.safetensors", {"format": "pt"}
        )
    for file in ("cut/model.safetensors", "cut-config/config.json"):
        (pytester.path / file).write_bytes((pytester.path / file).read_bytes()[:-9])
    options = "--ckpt-route=pretrained", "--ckpt-topology=single", "--ckpt-real-weights"
    done = run("--ckpt-roundtrip", f"--ckpt-model={','.join(changes)}", *options)
    assert {result["case"]: [each["code"] for each in result["findings"]] for result in done.results} == {
        "legacy": [],
        "lacking": ["tensor-missing"],
        "renamed": ["tensor-missing"],
        "mixed": ["dtype-changed"],
        "resized": ["build-raised", "shape-changed"],
        "nan": ["not-finite"],
        "integer": ["dtype-changed"],
        "deeper": ["tensor-unexpected"],
        "cut": ["build-raised", "file-invalid"],
        "cut-config": ["build-raised", "file-invalid"],
    }
    assert "the first load dropped model.old_buffer" in done.results[0]["notes"]
    assert "first load" in done.results[-2]["findings"][0]["cause"]


def test_the_first_load_of_an_adapter_is_judged_too(run, pytester):
    peft = pytest.importorskip("peft")
    tiny_model("llama", tied=False).save_pretrained(base := pytester.path / "base")

    def adapter(name, model=None, change=dict, task="CAUSAL_LM", **options):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type=task, **options)
        model = model or transformers.AutoModelForCausalLM.from_pretrained(base)
        peft.get_peft_model(model, config).save_pretrained(name)
        save_file(change(load_file(file := f"{name}/adapter_model.safetensors")), file)

    grown = transformers.AutoModelForCausalLM.from_pretrained(base)
    grown.resize_token_embeddings(130)
    adapter("grown", grown, modules_to_save=["embed_tokens", "lm_head"])
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    adapter("classifier", classifier, task="SEQ_CLS")
    adapter("half", change=lambda state: {key: each for key, each in state.items() if "layers.1" not in key})
    adapter("compiled", change=lambda state: {f"_orig_mod.{key}": each for key, each in state.items()})
    adapter("nan", change=lambda state: {key: each * torch.nan for key, each in state.items()})
    adapter("bare")
    (pytester.path / "bare/adapter_model.safetensors").unlink()
    expected = {
        "bare": ["build-raised", "file-invalid"],
        "grown": [],
        "classifier": [],
        "half": ["tensor-missing"],
        "compiled": ["tensor-missing"],
        "nan": ["not-finite"],
    }
    folders = ",".join(f"./{name}" for name in expected)
    done = run("--ckpt-roundtrip", f"--ckpt-model={folders}", "--ckpt-topology=single", "--ckpt-real-weights")
    found = {result["case"]: [each["code"] for each in result["findings"]] for result in done.results}
    assert found == expected
    done.assert_outcomes(passed=2, failed=4)


def load_weights(fresh, path):
    fresh.load_state_dict(load_file(path / "model.safetensors"))
    return fresh


@pytest.mark.parametrize(
    ("words", "resizes", "codes"),
    [(99, False, []), (100, False, ["file-invalid"]), (100, True, []), (5000, False, [])],
)
def test_a_saved_tokenizer_has_to_fit_unless_the_model_is_a_stand_in(ckpt_roundtrip, words, resizes, codes):
    def build():
        model = tiny_model("llama", tied=False)
        if resizes:
            model.resize_token_embeddings(words)
        return model

    def save(model, path):
        model.save_pretrained(path)
        tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(words)}, "w0"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)

    result = ckpt_roundtrip(build, route=Route("both", save, load_weights), check=False)
    assert [finding.code for finding in result.findings] == codes


@pytest.mark.parametrize(
    ("edit", "codes"),
    [
        (lambda text: text, []),
        (lambda text: text[:-9], ["file-invalid"]),
        (lambda text: json.dumps(json.loads(text) | {"vocab_size": 50}), ["shape-changed"]),
        (lambda text: json.dumps(json.loads(text) | {"num_hidden_layers": 32}), ["tensor-missing"]),
    ],
)
def test_a_saved_config_has_to_fit_though_the_load_does_not_read_it(ckpt_roundtrip, edit, codes):
    def save(model, path):
        model.save_pretrained(path)
        (path / "config.json").write_text(edit((path / "config.json").read_text()))

    route = Route("own", save, load_weights)
    result = ckpt_roundtrip(lambda: tiny_model("llama", tied=False), route=route, check=False)
    assert [finding.code for finding in result.findings] == codes
