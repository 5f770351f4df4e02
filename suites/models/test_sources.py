"""Models that a user names: configs, folders, callables and Hub ids."""

import http.server
import json
import threading

import pytest
import transformers

from pytest_ckpt import tiny_model
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.core.job import Machine, Settings
from pytest_ckpt.runner import remote
from suites.projects import outcomes

SINGLE = ("--ckpt-roundtrip", "--ckpt-route=pretrained", "--ckpt-topology=single")
SEVENTY_B = {
    "architectures": ["LlamaForSequenceClassification"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "pad_token_id": 128004,
    "transformers_version": "4.31.0",
}
REMOTE = """
import pathlib, torch, transformers
pathlib.Path("remote code ran").touch()

class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"
    def __init__(self, hidden_size=4096, **settings):
        super().__init__(**settings)
        self.hidden_size = hidden_size

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(config.hidden_size, 2)
        self.post_init()
"""


def write_remote(folder):
    folder.mkdir()
    (folder / "own.py").write_text(REMOTE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "own", "architectures": ["OwnModel"], "auto_map": auto_map})
    )


def test_configs_folders_and_callables_become_cases(run, pytester):
    config = pytester.mkdir("très grand, modèle") / "config.json"
    config.write_text(json.dumps(SEVENTY_B, indent=1), encoding="utf-8-sig", newline="\r\n")
    tiny_model("gpt2").config.save_pretrained(pytester.path / "run-7")
    write_remote(pytester.path / "remote")
    pytester.makepyfile(
        mine="""
        from pytest_ckpt import Case, tiny_model
        def one(): return tiny_model("bert")
        def several(): return [Case(name, lambda name=name: tiny_model(name)) for name in ("t5", "bart")]
        def raises(): raise OSError("no weights today")
        """
    )
    done = run(
        *SINGLE,
        f"--ckpt-model={config}",
        "--ckpt-model=run-7, mine:one,mine:several,mine:raises,remote",
        "--ckpt-trust-remote-code",
    )
    passed = ["très grand, modèle", "run-7", "one", "t5", "bart", "remote"]
    assert outcomes(done) == {**dict.fromkeys(passed, "passed"), "raises": "failed"}
    assert all(result["model"]["parameters"] < 2e6 for result in done.results if result["model"])


def test_real_weights_are_the_folders_own_and_the_folder_is_left_alone(run, pytester):
    model = tiny_model("LlamaForSequenceClassification", config={"num_hidden_layers": 7})
    model.save_pretrained(folder := pytester.path / "trained")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    done = run("--ckpt-roundtrip", "--ckpt-model=trained", "--ckpt-real-weights")
    done.assert_outcomes(passed=7)
    assert done.results[0]["model"]["parameters"] == model.num_parameters()
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.slow
def test_published_checkpoints_pass_and_one_that_warns_is_reported(run):
    names = ["distilbert/distilgpt2", "google-t5/t5-small", "openai/whisper-tiny", "google/flan-t5-small"]
    done = run(*SINGLE, f"--ckpt-model={','.join(names)}", "--ckpt-real-weights")
    found = {result["case"]: [finding["code"] for finding in result["findings"]] for result in done.results}
    warns = transformers.__version__ >= "5"
    assert found == {**{name: [] for name in names[:3]}, names[3]: ["load-warned"] * warns}
    assert all(result["outputs_compared"] for result in done.results)


@pytest.fixture(scope="module")
def resolve(pytestconfig):
    """Resolve one value of --ckpt-model in the warm server, on a machine of 16 GB."""
    from pytest_ckpt.plugin.runtime import runtime_of

    server = runtime_of(pytestconfig).server

    def resolve(name, **settings):
        arguments = Settings(models=(name,), **settings), Machine({}, 0, 16 << 30), server.scratch
        return server.call(remote.resolve_models, *arguments)

    return resolve


@pytest.mark.parametrize(
    ("name", "real_weights", "said"),
    [
        ("cut.json", False, "cut.json is not valid JSON"),
        ("list.json", False, "has no model_type"),
        ("future.json", False, "unknown model type"),
        ("deep.json", False, "num_hidden_layers is 1,000,000,000"),
        ("classless.json", False, "`architectures` names no class.*Did you mean 'LlamaForCausalLM'"),
        ("unbuildable.json", False, "cannot be built"),
        ("absent.json", False, "no such file"),
        ("./empty", False, "has no config.json"),
        ("remote", False, "remote code"),
        ("json:nothing", False, "cannot be imported"),
        ("nowhere:build", False, "No module named 'nowhere'"),
        ("builtins:int", False, "must return a model"),
        ("big.json", True, r"too large.* 129\.\d GB.*limit is 6\.4 GB"),
        ("weightless", True, "weights cannot be loaded"),
        ("llama", True, "needs --ckpt-model=<folder or Hub id>"),
    ],
)
def test_a_bad_source_is_named_with_its_cause(resolve, tmp_path, monkeypatch, name, real_weights, said):
    monkeypatch.chdir(tmp_path)
    files = {
        "cut.json": json.dumps(SEVENTY_B)[:50],
        "list.json": "[]",
        "future.json": '{"model_type": "llama9"}',
        "deep.json": '{"model_type": "qwen2", "num_hidden_layers": 1000000000}',
        "classless.json": '{"model_type": "llama", "architectures": ["LlamaForCasualLM"]}',
        "unbuildable.json": '{"model_type": "llama", "hidden_act": "nothing"}',
        "big.json": json.dumps(SEVENTY_B),
    }
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    (tmp_path / "empty").mkdir()
    write_remote(tmp_path / "remote")
    transformers.GPT2Config(n_layer=1).save_pretrained(tmp_path / "weightless")
    with pytest.raises(BadInput, match=said):
        resolve(name, real_weights=real_weights)
    assert not (tmp_path / "remote code ran").exists()


@pytest.mark.parametrize(
    ("status", "code", "said"), [(403, "GatedRepo", "is gated"), (404, "RepoNotFound", "was not found")]
)
@pytest.mark.sampled
def test_a_hub_id_that_is_refused_is_a_usage_error(run, monkeypatch, status, code, said):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        done = run(*SINGLE, "--ckpt-model=someone/private", cold=True)
        hub.shutdown()
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert "someone/private: " in done.text
    assert said in done.text
    assert "Traceback" not in done.text


def test_an_adapter_folder_is_tested_on_its_base_shrunk_or_real(run, pytester, tiny_model):
    peft = pytest.importorskip("peft")
    tiny_model("llama").save_pretrained(pytester.path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(pytester.path / "base")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    peft.get_peft_model(base, lora).save_pretrained(pytester.path / "lora")
    for more in ([], ["--ckpt-real-weights"]):
        done = run("--ckpt-roundtrip", "--ckpt-model=./lora", "--ckpt-topology=single", *more)
        assert [(each["case"], each["route"], each["outcome"]) for each in done.results] == [
            ("lora", "peft", "passed")
        ]


def test_a_hub_id_takes_a_revision(run, monkeypatch, tmp_path):
    """From a Hub cache that holds two revisions."""
    for commit, revision, model_type in (("a" * 40, "main", "llama"), ("b" * 40, "refs/pr/1", "gpt2")):
        repository = tmp_path / "models--org--name"
        for file, text in (
            (repository / "refs" / revision, commit),
            (repository / "snapshots" / commit / "config.json", json.dumps({"model_type": model_type})),
        ):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = run(*SINGLE, "--ckpt-model=org/name,org/name@refs/pr/1", cold=True)
    assert {each["case"]: each["model"]["type"] for each in done.results} == {
        "org/name": "llama",
        "org/name@refs/pr/1": "gpt2",
    }
