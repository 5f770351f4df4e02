"""Models of diffusers and sentence-transformers, compiled models, and the settings of any model's layers."""

import json
import time

import pytest
import torch
from torch import nn

from pytest_ckpt import Case, tiny_model
from pytest_ckpt.core.errors import BadInput
from pytest_ckpt.recording import outputs
from pytest_ckpt.state.settings import differing_layers, read_layers
from pytest_ckpt.zoo import libraries
from pytest_ckpt.zoo.builders import Configured
from pytest_ckpt.zoo.inputs import infer_inputs
from suites import bundles
from suites.projects import outcomes
from suites.subjects import by, finding, load, passed

BLOCKS = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}
CROSS = {"down_block_types": ("CrossAttnDownBlock2D",), "cross_attention_dim": 8, "attention_head_dim": 2}
HEADS = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
DIFFUSERS = {
    "UNet2DModel": BLOCKS | {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)},
    "UNet2DConditionModel": BLOCKS | CROSS | {"up_block_types": ("CrossAttnUpBlock2D",)},
    "ControlNetModel": BLOCKS | CROSS | {"conditioning_embedding_out_channels": (4, 8)},
    "AutoencoderKL": BLOCKS,
    "VQModel": BLOCKS,
    "AutoencoderKLWan": {"base_dim": 4, "num_res_blocks": 1},
    "DiTTransformer2DModel": HEADS,
    "PixArtTransformer2DModel": HEADS | {"cross_attention_dim": 16, "caption_channels": 8, "sample_size": 8},
    "SD3Transformer2DModel": HEADS | {"joint_attention_dim": 8, "caption_projection_dim": 16},
    "FluxTransformer2DModel": HEADS
    | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4), "guidance_embeds": True},
    "QwenImageTransformer2DModel": HEADS | {"axes_dims_rope": (2, 2, 4)},
    "WanTransformer3DModel": HEADS | {"ffn_dim": 8},
    "CogVideoXTransformer3DModel": HEADS | {"time_embed_dim": 8, "max_text_seq_length": 8},
}


def small(slope=0.01, p=0.0, activation=nn.LeakyReLU):
    model = nn.Sequential(nn.Linear(4, 4), activation(slope), nn.Dropout(p), nn.Linear(4, 2))
    model.built_at = time.perf_counter_ns()
    return model


def inputs(model):
    return (torch.randn(3, 4),)


def load_anew(fresh, path):
    return load(small(), path)


def test_a_layers_setting_that_is_lost_is_named_with_the_first_layer_that_computes_otherwise(ckpt_roundtrip):
    case = Case("small", lambda: small(slope=0.3, p=0.5), inputs=inputs)
    result = ckpt_roundtrip(case, route=by(load=load_anew), check=False)
    assert finding(result, "config-changed").names == ["1.negative_slope", "2.p"]
    assert "2.p: 0.5 became 0.0" in finding(result, "config-changed").message
    assert "the first layer whose output differs is 1" in finding(result, "output-changed").message
    passed(ckpt_roundtrip(Case("small", small, inputs=inputs), route=by(load=load_anew), check=False))


@pytest.mark.parametrize(
    ("saved", "loaded", "names"),
    [
        (nn.GELU(), nn.SiLU(), ["0.__class__"]),
        (nn.GELU("tanh"), nn.GELU(), ["0.approximate"]),
        (
            nn.TransformerEncoderLayer(2, 1, activation="gelu"),
            nn.TransformerEncoderLayer(2, 1),
            ["0.activation"],
        ),
        (nn.ReLU(inplace=True), nn.ReLU(), []),
        (nn.SyncBatchNorm(2), nn.BatchNorm2d(2), []),
        (nn.Dropout(), nn.Dropout().eval(), []),
    ],
)
def test_which_differences_between_layers_count(saved, loaded, names):
    found = differing_layers(read_layers(nn.Sequential(loaded)), read_layers(nn.Sequential(saved)))
    assert found[-1:] == names


def test_a_new_padding_token_leaves_stale_copies_in_the_layers_which_are_no_finding(ckpt_roundtrip):
    def build():
        model = tiny_model("llama")
        model.resize_token_embeddings(101, mean_resizing=False)
        model.config.pad_token_id = 100
        return model

    passed(ckpt_roundtrip(build, check=False))


def compiled_whole():
    return torch.compile(tiny_model("llama"))


def compiled_by_layer():
    model = tiny_model("llama")
    model.model.layers[0] = torch.compile(model.model.layers[0])
    return model


@pytest.mark.parametrize(
    ("build", "route", "topology", "scenario"),
    [
        (compiled_whole, "pretrained", "single", "roundtrip"),
        (compiled_whole, "safetensors", "single", "roundtrip"),
        (compiled_whole, "torch", "single", "resume"),
        (compiled_whole, "trainer", "single", "roundtrip"),
        (compiled_by_layer, "pretrained", "single", "roundtrip"),
        (compiled_by_layer, "torch", "fsdp2", "roundtrip"),
    ],
)
def test_a_compiled_model_passes(ckpt_roundtrip, build, route, topology, scenario):
    passed(ckpt_roundtrip(build, route=route, topology=topology, scenario=scenario, check=False))


def diffusers_model(name="UNet2DConditionModel", **settings):
    import diffusers

    return getattr(diffusers, name)(**DIFFUSERS[name], **settings)


def test_each_kind_of_diffusers_model_accepts_its_inferred_inputs(ckpt_run):
    def shapes():
        sdxl = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
        models = [
            *map(diffusers_model, DIFFUSERS),
            diffusers_model(**sdxl, projection_class_embeddings_input_dim=20),
        ]
        return [len(outputs.compute(model, infer_inputs(model), torch.device("cpu"))) for model in models]

    (counts,) = ckpt_run(shapes).values
    assert len(counts) == len(DIFFUSERS) + 1
    assert all(counts)


def with_lora(model, targets=("to_q", "to_v")):
    from peft import LoraConfig

    model.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules=list(targets)))
    return model


def lora_unet():
    return with_lora(diffusers_model())


def lora_pipeline():
    import diffusers
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = diffusers_model("AutoencoderKL"), with_lora(text, ["q_proj"]), bundles.tokenizer(), lora_unet()
    return diffusers.StableDiffusionPipeline(*parts, scheduler, None, None, requires_safety_checker=False)


@pytest.mark.parametrize(("build", "topology"), [(lora_unet, "fsdp2"), (lora_pipeline, "single")])
def test_diffusers_lora_files_come_back(ckpt_roundtrip, build, topology):
    assert passed(ckpt_roundtrip(build, route="peft", topology=topology, check=False)).outputs_compared


def test_save_pretrained_loses_what_a_diffusers_adapter_wraps(ckpt_roundtrip):
    assert ckpt_roundtrip(lora_unet, check=False).outcome == "failed"


@pytest.mark.parametrize("alpha", [2, 6])
def test_a_lora_file_without_its_config_passes_only_if_it_scales_alike(ckpt_roundtrip, alpha):
    def build():
        from peft import LoraConfig

        (model := diffusers_model()).add_adapter(LoraConfig(r=2, lora_alpha=alpha, target_modules=["to_q"]))
        return model

    def save(model, path):
        from diffusers import StableDiffusionPipeline
        from peft import get_peft_model_state_dict

        StableDiffusionPipeline.save_lora_weights(path, unet_lora_layers=get_peft_model_state_dict(model))

    def load(fresh, path):
        fresh.delete_adapters("default")
        fresh.load_lora_adapter(
            path, "unet", weight_name="pytorch_lora_weights.safetensors", adapter_name="default"
        )
        return fresh

    result = ckpt_roundtrip(build, route=by(save, load, saves=lambda name: "lora_" in name), check=False)
    if alpha == 2:
        passed(result)
    else:
        assert finding(result, "config-changed").names == ["peft_config.default.lora_alpha"]


def test_only_the_tests_that_apply_are_generated(run, pytester):
    pytester.makeconftest(
        """
        import torch
        from pytest_ckpt import Case
        from suites import bundles
        from suites.models import test_libraries

        def with_a_scalar():
            model = torch.nn.Linear(2, 2)
            model.temperature = torch.nn.Parameter(torch.tensor(1.0))
            return model

        def pytest_ckpt_cases():
            return [
                Case("plain", test_libraries.small),
                Case("scalar", with_a_scalar),
                Case("lora", test_libraries.lora_unet),
                Case("sentences", bundles.sentence_model),
                Case("nothing-suits", lambda: {"model": torch.nn.Linear(2, 2)}),
            ]
        """
    )
    planned = {}
    for line in run("--ckpt-roundtrip", "--collect-only", "-q").outlines:
        if "::ckpt[" in line:
            case, route, *_ = line.partition("[")[2].split("/")
            planned.setdefault(case, set()).add(route)
    assert planned.pop("nothing-suits")  # Its skips say why.
    assert planned == {
        "plain": {"safetensors", "torch", "dcp"},
        "scalar": {"safetensors", "torch"},
        "lora": {"peft", "safetensors", "torch", "dcp"},
        "sentences": {"pretrained", "safetensors", "torch", "dcp"},
    }


@pytest.mark.slow
def test_the_folders_of_diffusers_and_sentence_transformers_are_tested_whole(run, pytester, ckpt_run):
    def write(root):
        bundles.pipeline().save_pretrained(root / "pipeline")
        bundles.sentence_model().save_pretrained(str(root / "sentences"))

    ckpt_run(write, pytester.path)
    options = "--ckpt-roundtrip", "--ckpt-route=pretrained", "--ckpt-topology=single"
    for more in ([], ["--ckpt-real-weights"]):
        done = run(*options, "--ckpt-model=./pipeline,./pipeline/unet,./sentences", *more)
        assert outcomes(done) == dict.fromkeys(["pipeline", "unet", "sentences"], "passed")
        assert [result["outputs_compared"] for result in done.results] == [True] * 3
        assert [result["checks"]["parts"] == "passed" for result in done.results] == [True, False, True]
    for more in ([], ["--ckpt-real-weights"]):  # A golden of the encoder alone has the same name.
        golden = *options, *more, "--ckpt-golden=goldens"
        run(*golden, "--ckpt-model=./sentences/config.json", "--ckpt-golden-update")
        assert outcomes(run(*golden, "--ckpt-model=./sentences")) == {"sentences": "passed"}


@pytest.mark.parametrize(
    "files",
    [
        {"modules.json": [{"type": "own.Module"}]},
        {"modules.json": [], "1_Dense/config.json": {"activation_function": "own.Activation"}},
        {"modules.json": [], "router_config.json": {"types": {"query": "own.Module"}}},
        {"modules.json": [], "config.json": {"_attn_implementation_internal": "someone/kernel"}},
        {"adapter_config.json": {"megatron_config": {"size": 1}, "megatron_core": "own"}},
    ],
)
def test_a_folder_that_names_code_of_its_own_is_refused(tmp_path, files):
    for name, settings in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(settings))
    with pytest.raises(BadInput, match=r"needs remote code.*--ckpt-trust-remote-code"):
        libraries.refuse_foreign_code(tmp_path / next(iter(files)))


def test_a_pipelines_own_code_runs_only_if_it_is_trusted(ckpt_run, tmp_path):
    def attempts():
        bundles.pipeline().save_pretrained(tmp_path)
        code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\nfrom diffusers import UNet2DModel as Own\n"
        (tmp_path / "unet" / "own.py").write_text(code)
        index = json.loads((file := tmp_path / "model_index.json").read_text())
        file.write_text(json.dumps(index | {"unet": ["own", "Own"]}))
        with pytest.raises(BadInput, match="needs remote code"):
            Configured(str(file), library="diffusers")()
        assert not (tmp_path / "ran").exists()
        Configured(str(file), code_from=str(tmp_path), library="diffusers")()

    ckpt_run(attempts)
    assert (tmp_path / "ran").exists()
