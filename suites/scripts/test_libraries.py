"""Sound scripts on the libraries that people train with, for models that no laptop could hold."""

import importlib.util
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import transformers

from pytest_ckpt import Script
from pytest_ckpt.reports.text import describe
from pytest_ckpt.scripts.tiny import _tiny
from suites.subjects import codes, finding, passed

LLAMA = {"model_type": "llama", "vocab_size": 1000, "hidden_size": 5120, "num_attention_heads": 40}
FSDP2 = (
    "accelerate launch --use_fsdp --fsdp_version 2 --fsdp_state_dict_type FULL_STATE_DICT --num_processes 8"
)
TRAINER = """
import sys, torch, transformers

transformers.set_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(
    "base", attn_implementation="flash_attention_2", attention_dropout=0.1
)
assert model.name_or_path == "base" and model.config.vocab_size == 1000
assert model.config.hidden_size == transformers.AutoConfig.from_pretrained("base").hidden_size < 100
data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(1000, (24, 200))]
args = transformers.TrainingArguments(
    sys.argv[1], max_steps=5, save_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2,
    gradient_checkpointing=True, bf16=True, dataloader_num_workers=1, save_total_limit=1,
)
trainer = transformers.Trainer(model, args, train_dataset=data)
trainer.train(resume_from_checkpoint=sys.argv[2] if sys.argv[2:] else None)
trainer.save_model(f"{sys.argv[1]}/final")
"""
LORA = {
    "data = [": "import peft\nconfig = peft.LoraConfig(task_type='CAUSAL_LM', modules_to_save=['norm'])\n"
    "model = peft.get_peft_model(model, config)\nmodel.enable_input_require_grads()\ndata = [",
}
EXPORT = 'trainer.save_model(f"{sys.argv[1]}/final")'
ACCELERATE = """
import sys, torch, transformers
from accelerate import Accelerator

accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16")
model = transformers.AutoModelForCausalLM.from_pretrained("base")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 20)
loader = torch.utils.data.DataLoader(torch.arange(160).view(20, 8))
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
done = 0
if sys.argv[2:]:
    accelerator.load_state(sys.argv[2])
    done = int(sys.argv[2].rpartition("_")[2])
for number, ids in enumerate(accelerator.skip_first_batches(loader, done), done + 1):
    with accelerator.accumulate(model):
        accelerator.backward(model(input_ids=ids, labels=ids).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if number % 4 == 0:
        accelerator.save_state(f"{sys.argv[1]}/batch_{number}")
"""
EXPORTING = """
import sys, tokenizers, torch, transformers
from safetensors.torch import save_file

def save_tokenizer(size):
    words = tokenizers.models.WordLevel({str(number): number for number in range(size)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(out)

out = f"{sys.argv[1]}/final"
model = transformers.AutoModelForCausalLM.from_pretrained("base")
config = model.config
config.save_pretrained(out)
ids = torch.arange(8).view(2, 4)
model(input_ids=ids, labels=ids).loss.backward()
torch.optim.AdamW(model.parameters()).step()
model.save_pretrained(out)
"""


@pytest.fixture(autouse=True)
def base(project):
    (project / "base").mkdir()
    (project / "base" / "config.json").write_text(json.dumps(LLAMA))
    return project / "base" / "config.json"


@pytest.mark.parametrize(
    ("source", "launcher", "edits", "topology"),
    [
        (TRAINER, FSDP2, {}, "fsdp2"),
        (TRAINER, "torchrun --nproc_per_node 2", LORA, "ddp"),
        (ACCELERATE, FSDP2.replace("FULL", "SHARDED"), {}, "fsdp2"),
    ],
    ids=["trainer", "peft", "accelerate"],
)
def test_a_sound_script_resumes(play, source, launcher, edits, topology):
    result = play(source, f"{launcher} train.py {{out}}", "resume", resume="{checkpoint}", edits=edits)
    assert (result.outcome, result.topology) == ("passed", topology), describe(result)
    assert result.checks["tensors"] == result.checks["training"] == "passed"
    assert not [note for note in result.notes if "{out}" in note]
    assert ("device", "pretend GPU") in [
        (row.topic, row.status) for row in result.card
    ] or result.device == "cuda"


def test_the_command_on_the_readmes_first_screen_passes(run, pytester, monkeypatch):
    monkeypatch.chdir(pytester.path)
    root = Path(__file__).parents[2]
    first_screen = "\n".join((root / "README.md").read_text().splitlines()[:25])
    command = re.search(r"^pytest (--ckpt-script=.*?)```", first_screen, re.S | re.M)[1]
    shutil.copy(root / "suites" / "incidents" / "scripts" / "fsdp.yaml", ".")
    pytester.makefile(".json", config=json.dumps(LLAMA))
    pytester.makepyfile(
        train="""
        import torch
        from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

        torch.manual_seed(0)
        (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
        data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(1000, (64, 4))]
        trainer = Trainer(AutoModelForCausalLM.from_pretrained("."), args, train_dataset=data)
        trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
        """
    )
    done = run(*shlex.split(command.replace("\\\n", "")), "--ckpt-scenario=roundtrip,resume")
    assert [(result["outcome"], result["topology"]) for result in done.results] == [("passed", "fsdp1")] * 2


def test_trainer_that_ignores_its_place_in_the_data_loses_it(play):
    edits = {"bf16=True": "ignore_data_skip=True", "dataloader_num_workers=1, ": ""}
    (finding,) = play(TRAINER, scenario="resume", resume="{checkpoint}", edits=edits).findings
    assert (finding.code, finding.names) == ("resume-diverged", ["data"])
    assert "ignore_data_skip" in finding.fix


@pytest.mark.slow
def test_trainers_unfinished_folder_is_named_with_its_fix(play):
    """The manual applies this fix, and passes."""
    edits = {"max_steps=5": "max_steps=3", "dataloader_num_workers=1, ": "", "(24, 200)": "(24, 4)"}
    edits |= {" save_total_limit=1,": ""}
    (caution,) = play(TRAINER, scenario="interrupt", resume="{checkpoint}", edits=edits).cautions
    assert caution.code == "torn-checkpoint"
    assert "on_save" in caution.fix


@pytest.mark.parametrize(("export", "found"), [("merge_and_unload", []), ("unload", ["bits-changed"])])
def test_a_merge_passes_and_the_bare_base_does_not(play, export, found):
    edits = {
        "data = [": LORA["data = ["].replace(", modules_to_save=['norm']", ""),
        "save_steps=2": "save_strategy='no'",
    }
    result = play(TRAINER, edits=edits | {EXPORT: f"model.{export}().save_pretrained(sys.argv[1])"})
    assert codes(result) == found, describe(result)


def test_a_rank_that_the_tiny_layers_cannot_have_is_no_fault(play):
    lora = LORA["data = ["].replace("modules_to_save=['norm']", "r=256, init_lora_weights='olora'")
    passed(play(TRAINER, edits={"data = [": lora, "max_steps=5": "max_steps=2"}))


def test_a_tiny_model_has_the_generation_config_of_the_real_one(play, project):
    (project / "base" / "generation_config.json").write_text('{"is_multilingual": true}')
    passed(play(EXPORTING + "assert model.generation_config.is_multilingual"))


@pytest.mark.parametrize(
    ("kind", "names"),
    [("whisper", ["num_mel_bins", "max_source_positions"]), ("vit", ["image_size", "patch_size"])],
)
def test_a_tiny_model_takes_the_inputs_of_the_real_one(kind, names):
    real = transformers.AutoConfig.for_model(kind)
    small = _tiny(real)
    assert small.hidden_size < real.hidden_size
    assert [getattr(small, name) for name in names] == [getattr(real, name) for name in names]


def test_a_tiny_model_generates_little_unless_more_is_demanded(play):
    generating = """
for least, length in ((0, 4 + 16), (30, 4 + 30)):
    text = model.generate(ids, max_new_tokens=512, min_new_tokens=least, suppress_tokens=[2])
    assert text.shape == (2, length), text.shape
"""
    assert any("ended after 16 tokens" in note for note in passed(play(EXPORTING + generating)).notes)


@pytest.mark.parametrize(("folder", "found"), [("final", ["bits-changed"]), ("base", [])])
def test_the_bare_base_is_no_export_though_a_checkpoint_has_the_adapter(play, folder, found):
    edits = {
        "data = [": LORA["data = ["].replace(", modules_to_save=['norm']", ""),
        "max_steps=5": "max_steps=2",
        EXPORT: f"model.unload().save_pretrained(sys.argv[1] + '/{folder}')",
    }
    result = play(TRAINER, edits=edits, derived=["base"])
    assert codes(result) == found, describe(result)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("afterwards", "code", "words"),
    [
        ("save_tokenizer(1000)", None, ""),
        ("save_tokenizer(1001)", "file-invalid", "has 1001 ids"),
        (
            "config.num_hidden_layers += 1; config.save_pretrained(out)",
            "tensor-missing",
            "needs it",
        ),
        ("config.vocab_size += 8; config.save_pretrained(out)", "shape-changed", "needs [1008"),
        (
            "save_file(torch.compile(model).state_dict(), f'{out}/model.safetensors')",
            "tensor-unexpected",
            "prefix _orig_mod.",
        ),
        ("torch.save(torch.compile(model).state_dict(), f'{out}/for-my-own-loader.pt')", None, ""),
    ],
)
def test_an_export_has_to_fit_its_tokenizer_and_config(play, afterwards, code, words):
    result = play(EXPORTING + afterwards)
    refused = ["load-raised"] * (code == "shape-changed")  # from_pretrained raises on this one alone.
    assert codes(result) == ([code, *refused] if code else []), describe(result)
    assert result.checks["tokenizer and config"] == ("failed" if code else "passed")
    assert all(words in each.message and "in {out}/final" in each.message for each in result.findings[:1])


def test_tensors_that_a_library_splits_on_saving_are_found(play, base):
    base.write_text(json.dumps(LLAMA | {"model_type": "mixtral"}))
    result = play(TRAINER, edits={"max_steps=5": "max_steps=1", "dataloader_num_workers=1, ": ""})
    assert result.outcome == "passed", describe(result)
    assert not [note for note in result.notes if "{out}" in note]


def test_trls_own_script_and_launcher_file_run_unchanged(ckpt_roundtrip, project, base):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("trl is not installed")
    words = {"<unk>": 0, "</s>": 1} | {str(number): number for number in range(2, 99)}
    tokenizer = {"model": {"type": "WordLevel", "vocab": words, "unk_token": "<unk>"}, "added_tokens": []}
    base.write_text(json.dumps(LLAMA | {"architectures": ["LlamaForCausalLM"]}))
    base.with_name("tokenizer.json").write_text(
        json.dumps(tokenizer | {"pre_tokenizer": {"type": "Whitespace"}})
    )
    base.with_name("tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"})
    )
    (project / "data").mkdir()
    (project / "data" / "train.jsonl").write_text(
        "".join(f'{{"text": "{n} {n + 1} 7"}}\n' for n in range(2, 50))
    )
    command = (
        f"accelerate launch --config_file {Path(trl.origin).parent}/accelerate_configs/fsdp2.yaml "
        "-m trl.scripts.sft --model_name_or_path base --dataset_name data --output_dir {out} "
        "--max_steps 4 --save_steps 2"
    )
    script = Script("sft", command, resume="--resume_from_checkpoint {checkpoint}")
    assert ckpt_roundtrip(script, scenario="resume").topology == "fsdp2"
    command = f"{Path(sys.executable).with_name('trl')} sft {command.partition('.sft ')[2]}"
    assert ckpt_roundtrip(Script("trl", command)).outcome == "passed"


MERGED_BY_HAND = """
import sys, torch
from torch import nn

class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.requires_grad_(False)
        self.a, self.b = nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)
    def forward(self, x):
        return super().forward(x) + self.b(self.a(x))

def layer():
    attention = nn.ModuleDict({"q_proj": Adapted(), "v_proj": Adapted()})
    return nn.ModuleDict({"attn": attention, "mlp": nn.Linear(4, 8).requires_grad_(False)})

model = nn.ModuleDict({"layers": nn.ModuleList([layer(), layer()])})
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
adapted = {name: module for name, module in model.named_modules() if isinstance(module, Adapted)}
sum(module(torch.ones(4)).sum() for module in adapted.values()).backward()
optimizer.step()
state = {name: value for name, value in model.state_dict().items() if ".mlp." in name}
state |= {f"{name}.weight": m.weight + m.b.weight @ m.a.weight for name, m in adapted.items()}
state = {"model." + name.replace("attn", "self_attn"): value.detach() for name, value in state.items()}
torch.save(state, sys.argv[1] + "/merged.pt")
torch.save({name: p for name, p in model.named_parameters() if p.requires_grad}, sys.argv[1] + "/adapter.pt")
"""


@pytest.mark.parametrize(("derived", "found"), [([], {"unverified"}), (["merged.pt"], set())])
def test_a_merge_by_hand_under_other_names_is_not_said_to_lack_tensors(play, derived, found):
    result = play(MERGED_BY_HAND, derived=derived)
    assert set(codes(result)) == found, describe(result)


OWN_HEAD = """
import sys, torch, transformers
body = transformers.AutoModel.from_pretrained("base")
model = torch.nn.ModuleList([body, torch.nn.Linear(WIDTH, 2)])
states = body(torch.arange(8).view(2, 4), output_hidden_states=True).hidden_states
model[1](states[-4]).sum().backward()
torch.optim.AdamW(model.parameters()).step()
torch.save(model.state_dict(), "model.pt")
"""


@pytest.mark.parametrize(
    ("width", "vocabulary", "found"),
    [
        (96, 1000, []),
        pytest.param(95, 1000, ["raised"], marks=pytest.mark.slow),
        pytest.param(96, 3_000_000, ["unverified"], marks=pytest.mark.slow),
    ],
)
def test_a_tiny_model_keeps_the_sizes_that_the_script_has_written_into_it(
    play, base, width, vocabulary, found
):
    sizes = {"hidden_size": 96, "num_attention_heads": 12, "num_hidden_layers": 4, "vocab_size": vocabulary}
    base.write_text(json.dumps({"model_type": "bert"} | sizes))
    assert codes(result := play(OWN_HEAD, edits={"WIDTH": str(width)})) == found, describe(result)


@pytest.mark.slow
def test_a_twin_from_the_same_config_has_the_sizes_of_the_pretrained_model(play, base):
    sizes = {"hidden_size": 96, "num_attention_heads": 12, "num_hidden_layers": 4, "vocab_size": 100}
    base.write_text(json.dumps({"model_type": "bert"} | sizes))
    twin = """config = transformers.BertConfig.from_json_file("base/config.json")
body = transformers.BertModel.from_pretrained("base", config=config)
transformers.BertModel(config).load_state_dict(body.state_dict())"""
    edits = {'body = transformers.AutoModel.from_pretrained("base")': twin, "WIDTH": "96"}
    assert any("replaced by a seeded BertModel" in note for note in passed(play(OWN_HEAD, edits=edits)).notes)


PIPELINE = """
import sys, diffusers, torch, transformers
text = transformers.CLIPTextModel.from_pretrained("base", subfolder="text_encoder")
vae = diffusers.AutoencoderKL.from_pretrained("base", subfolder="vae", variant="fp16")
unet = diffusers.UNet2DConditionModel.from_pretrained("base/unet")
assert unet.num_parameters() < 10**6 and unet.config._name_or_path == "base/unet"
with torch.no_grad():
    latents, words = vae.encode(torch.rand(1, 3, 128, 128)).latent_dist.mean, text(torch.arange(7)[None])[0]
unet(latents, 5, words).sample.square().mean().backward()
torch.optim.AdamW(unet.parameters()).step()
unet.save_pretrained(sys.argv[1])
assert torch.equal(type(unet).from_pretrained(sys.argv[1]).conv_out.bias, unet.conv_out.bias)
"""


@pytest.fixture
def pipeline(base):
    pytest.importorskip("diffusers")
    vae = {"block_out_channels": [128, 256, 512], "norm_num_groups": 32}
    vae |= {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    unet = {"block_out_channels": [320, 1280], "norm_num_groups": 32, "cross_attention_dim": 768}
    unet |= {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
    text = {"model_type": "clip_text_model", "hidden_size": 768, "vocab_size": 1000}
    for name, settings in {"vae": vae, "unet": unet, "text_encoder": text}.items():
        (base.parent / name).mkdir()
        (base.parent / name / "config.json").write_text(json.dumps(settings))


def test_the_parts_of_a_diffusers_pipeline_are_tiny_and_still_fit_each_other(play, pipeline):
    passed(play(PIPELINE))


@pytest.mark.slow
def test_a_script_is_not_blamed_for_the_width_of_a_tiny_unet(play, pipeline):
    edits = {"unet(latents, 5": "unet.conv_in(latents) + torch.ones(320, 1, 1)\nunet(latents, 5"}
    (finding,) = play(PIPELINE, edits=edits).findings
    assert (finding.code, "the tiny one is smaller" in finding.cause) == ("unverified", True)


@pytest.mark.slow
def test_a_long_run_of_trainer_accumulates_less_and_still_resumes(play):
    edits = {
        "max_steps=5, save_steps=2": "max_steps=900",
        "steps=2,\n": "steps=16,\n",
        "(24, 200)": "(640, 8)",
    }
    result = passed(play(TRAINER, scenario="resume", resume="{checkpoint}", edits=edits))
    assert "Trainer accumulated 2 batches in place of 16 (see --ckpt-steps)" in result.notes


@pytest.mark.slow
def test_a_large_diffusers_model_that_cannot_be_shrunk_is_not_built(play, base):
    pytest.importorskip("diffusers")
    base.write_text("{}")
    result = play("import diffusers\ndiffusers.AuraFlowTransformer2DModel.from_pretrained('base')")
    assert (codes(result), "no file named" in describe(result)) == (["unverified"], True), describe(result)


@pytest.mark.slow
def test_the_older_flag_of_bitsandbytes_quantizes_nothing(play):
    result = passed(play(TRAINER, edits={"attention_dropout=0.1": "load_in_8bit=True"}))
    assert "the model was not quantized by bitsandbytes" in result.notes


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "dtype"), [("'auto'", "bfloat16"), ("torch.float32", "float32")])
def test_a_models_own_class_loads_it_in_the_dtype_that_is_asked_for(play, base, asked, dtype):
    base.write_text(json.dumps(LLAMA | {"torch_dtype": "bfloat16"}))
    edits = {
        "AutoModelForCausalLM": "LlamaForCausalLM",
        "attention_dropout=0.1": f"torch_dtype={asked}",
        "data = [": f"assert model.dtype == torch.{dtype}\ndata = [",
    }
    passed(play(TRAINER, edits=edits))


@pytest.mark.slow
def test_a_model_that_builds_its_parts_from_configs_is_made_tiny_under_zero3(play, base, project):
    pytest.importorskip("deepspeed")
    base.write_text(json.dumps({"model_type": "gemma3", "text_config": {"vocab_size": 1000}}))
    zero = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
    (project / "zero3.json").write_text(json.dumps({"train_batch_size": "auto", "zero_optimization": zero}))
    source = """
import sys, torch, transformers
args = transformers.TrainingArguments(sys.argv[1], max_steps=2, deepspeed="zero3.json")
model = transformers.Gemma3ForConditionalGeneration.from_pretrained("base")
data = [dict(input_ids=ids, labels=ids, token_type_ids=0 * ids) for ids in torch.randint(900, (32, 8))]
transformers.Trainer(model, args, train_dataset=data).train()
"""
    assert passed(play(source, "torchrun --nproc_per_node 2 train.py {out}")).topology == "zero3"


@pytest.mark.slow
def test_a_model_of_the_users_gets_its_own_arguments_and_no_flash_attention(play):
    own = """class Own(transformers.LlamaForCausalLM):
    def __init__(self, config, *, labels, **more):
        super().__init__(config)
        self.register_buffer("weights", torch.ones(labels, more["columns"]))
config = transformers.AutoConfig.from_pretrained("base")
transformers.AutoModel.from_config(config, attn_implementation="flash_attention_2")
model = Own.from_pretrained("""
    edits = {
        "model = transformers.AutoModelForCausalLM.from_pretrained(": own,
        "attention_dropout=0.1": "labels=3, columns=2",
    }
    passed(play(TRAINER, edits=edits))


@pytest.mark.slow
@pytest.mark.parametrize(
    "needs",
    [
        "torch.optim.SGD([each for name, each in model.named_parameters() if 'layers.11.' in name])",
        "model = peft.get_peft_model(model, peft.LoraConfig('CAUSAL_LM', layers_to_transform=[11]))",
        "torch.nn.MultiheadAttention(model.config.hidden_size, 12)",
    ],
)
def test_a_late_layer_or_a_count_of_heads_keeps_its_size(play, base, needs):
    base.write_text(
        json.dumps(LLAMA | {"hidden_size": 96, "num_attention_heads": 12, "num_hidden_layers": 12})
    )
    passed(play(TRAINER, edits={"data = [": f"import peft\n{needs}\ndata = ["}))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs wandb")
def test_a_script_may_save_into_the_folder_of_its_wandb_run(play):
    edits = {
        "data = [": "import wandb\nsys.argv[1] = wandb.init().dir\n"
        "int(wandb.run.name.split('-')[-1])\ndata = ["
    }
    passed(play(TRAINER, scenario="resume", resume="{checkpoint}", edits=edits))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_a_paged_optimizer_does_not_abort(play):
    paged = (
        "weight = torch.nn.Parameter(torch.ones(400, 400).cuda())\nweight.grad = torch.ones_like(weight)\n"
    )
    paged = f"import bitsandbytes\n{paged}bitsandbytes.optim.PagedAdamW8bit([weight]).step()\n"
    passed(play(TRAINER, edits={"data = [": f"{paged}data = ["}))


@pytest.mark.slow
def test_an_adapter_that_is_saved_in_place_is_named_by_its_folder(play):
    source = """
import sys, peft, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("base")
if sys.argv[2:]:
    model = peft.PeftModel.from_pretrained(model, sys.argv[2], is_trainable=True)
else:
    model = peft.get_peft_model(model, peft.LoraConfig())
optimizer = torch.optim.AdamW(model.parameters())
for ids in torch.arange(24).view(3, 1, 8):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    model.save_pretrained("adapter")
"""
    result = play(source, scenario="resume", resume="{checkpoint}")
    assert (result.restored["weights"], result.restored["optimizer"]) == ("restored", "lost"), describe(
        result
    )


@pytest.mark.slow
def test_every_rank_may_write_accelerates_scaler(play):
    passed(play(ACCELERATE, "torchrun --nproc_per_node 2 train.py {out}", edits={'"bf16"': '"fp16"'}))


@pytest.mark.slow
def test_an_empty_export_is_found_beside_whole_checkpoints(play):
    export = "model.save_pretrained(sys.argv[1], state_dict={'other': torch.ones(1)})"
    edits = {old: new.replace(", modules_to_save=['norm']", "") for old, new in LORA.items()}
    result = play(TRAINER, edits=edits | {EXPORT: export, "max_steps=5": "max_steps=5000"})
    assert "adapter_model.safetensors holds no weights" in finding(result, "nothing-written").message


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_a_script_finds_the_layers_that_would_be_quantized(play):
    targets = """import bitsandbytes as bnb, peft
names = {name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, bnb.nn.Linear4bit)}
assert len(names) == 7 and not isinstance(model.lm_head, bnb.nn.Linear4bit)
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=sorted(names)))
data = ["""
    config = "quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True)"
    passed(play(TRAINER, edits={"attention_dropout=0.1": config, "data = [": targets}))
