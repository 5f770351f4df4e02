"""`inspect` passes what the libraries write, and names the damage in a copy of each."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save, save_file

from pytest_ckpt import assert_bitwise_equal, inspect_checkpoint
from pytest_ckpt.__main__ import main
from pytest_ckpt.compat.hub import RemoteCodeRefused, no_remote_code
from pytest_ckpt.inspection.diff import diff_paths

WEIGHTS, NORM = "model.safetensors", "model.norm.weight"
LAST, ZERO = "checkpoint-12", "stage3/global_step1"


def only(folder, pattern):
    return sorted(folder.glob(pattern))[-1]


def cut(pattern, share=0.5):
    return lambda folder: os.truncate(file := only(folder, pattern), int(file.stat().st_size * share))


def remove(pattern):
    return lambda folder: shutil.rmtree(each) if (each := only(folder, pattern)).is_dir() else each.unlink()


def write(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def overwrite(pattern, share, data):
    def damage(folder):
        with open(file := only(folder, pattern), "r+b") as opened:
            opened.seek(int(file.stat().st_size * share))
            opened.write(data)

    return damage


def tensors(pattern, change):
    return lambda folder: save_file(change(load_file(file := only(folder, pattern))), file)


def without(pattern, part):
    return tensors(pattern, lambda state: {key: each for key, each in state.items() if part not in key})


def renamed(old, new, pattern=WEIGHTS):
    return tensors(pattern, lambda state: {key.replace(old, new, 1): each for key, each in state.items()})


def settings(name, **changes):
    return lambda folder: (folder / name).write_text(
        json.dumps(json.loads((folder / name).read_text()) | changes)
    )


def pickled(pattern, change):
    def damage(folder):
        change(state := torch.load(file := only(folder, pattern), weights_only=False))
        torch.save(state, file)

    return damage


def add_a_token(folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)


def leave_an_old_pickle(folder):
    torch.save(
        {key: each + 1 for key, each in load_file(folder / WEIGHTS).items()}, folder / "pytorch_model.bin"
    )


def break_a_link(folder):
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to("blobs/gone")


def zeroed(pattern, start, pages=None):
    """From a page on, as a share of the file. Without a number of pages, to its end."""

    def damage(folder):
        with open(file := only(folder, pattern), "r+b") as opened:
            first = opened.seek(int(file.stat().st_size * start) // 4096 * 4096)
            opened.write(bytes(pages * 4096 if pages else file.stat().st_size - first))

    return damage


def from_step_4(*names):
    return lambda run: [shutil.copy(run / "checkpoint-4" / name, run / LAST) for name in names]


def with_norm(value):
    return tensors(WEIGHTS, lambda state: state | {NORM: value(state[NORM])})


GALLERY = {
    "cut weights": ("pretrained", cut(WEIGHTS), "file-invalid", f"{WEIGHTS} is not a whole"),
    "no weights": ("pretrained", remove(WEIGHTS), "nothing-written", "no weights beside config.json"),
    "lfs pointer": (
        "pretrained",
        write(WEIGHTS, b"version https://git-lfs.github.com"),
        "file-invalid",
        "Git LFS",
    ),
    "broken link": ("pretrained", break_a_link, "file-invalid", "is a link to a file that does not exist"),
    "stale pickle": ("pretrained", leave_an_old_pickle, "file-invalid", "and pytorch_model.bin differ"),
    "cut config": ("pretrained", cut("config.json"), "file-invalid", "config.json is not valid JSON"),
    "mistyped value": (
        "pretrained",
        settings("config.json", hidden_act="SILU"),
        "file-invalid",
        "KeyError: 'SILU'",
    ),
    "number as text": (
        "pretrained",
        settings("config.json", vocab_size="99"),
        "file-invalid",
        "gives no model",
    ),
    "absurd depth": (
        "pretrained",
        settings("config.json", num_hidden_layers=10**9),
        "file-invalid",
        "claims more",
    ),
    "cut tokenizer": ("pretrained", cut("tokenizer.json"), "file-invalid", "tokenizer.json is not valid"),
    "cut pieces": (
        "pretrained",
        write("spiece.model", b"\n\x0e\n\x05<pad>"),
        "file-invalid",
        "SentencePiece",
    ),
    "added token": (
        "pretrained",
        add_a_token,
        "file-invalid",
        "100 ids, but model.embed_tokens.weight has only 99",
    ),
    "no norm": ("pretrained", without(WEIGHTS, NORM), "tensor-missing", f"{NORM} is not in {WEIGHTS}"),
    "untied head": ("pretrained", without(WEIGHTS, "lm_head"), "tensor-missing", "lm_head.weight is not in"),
    "other names": (
        "pretrained",
        renamed("", "net."),
        "tensor-missing",
        "the file has it as net.model.embed",
    ),
    "ddp": ("pretrained", renamed("", "module."), "tensor-unexpected", "the wrapper's prefix module."),
    "compiled": ("pretrained", renamed(".mlp", "._orig_mod.mlp"), "tensor-unexpected", "prefix _orig_mod."),
    "one rank's part": ("pretrained", with_norm(lambda norm: norm[:16]), "shape-changed", "is [16] in"),
    "fewer layers": (
        "pretrained",
        settings("config.json", num_hidden_layers=1),
        "tensor-unexpected",
        "layers.1",
    ),
    "nan": ("pretrained", with_norm(lambda norm: norm * torch.nan), "not-finite", "32 NaN of 32"),
    "overflow": ("pretrained", with_norm(lambda norm: (norm * 1e30).half()), "not-finite", "infinite of 32"),
    "zeroed tail": ("pretrained", zeroed(WEIGHTS, 0.33), "file-invalid", "has only zeros from byte"),
    "zeroed page": ("sharded", zeroed("model-00002*", 0.5, 1), "file-invalid", "has only zeros from byte"),
    "zeroed header": ("pretrained", zeroed(WEIGHTS, 0), "file-invalid", "begins with zeros"),
    "blank layers": (
        "pretrained",
        tensors(
            WEIGHTS, lambda state: {key: value * ("1.mlp" not in key) + 0 for key, value in state.items()}
        ),
        "unverified",
        "has only zeros in model.layers.1.mlp",
    ),
    "no vocabulary": ("pretrained", remove("tokenizer.json"), "file-invalid", "has no vocabulary"),
    "no pooling": ("embedder", remove("1_Pooling"), "file-invalid", "1_Pooling/ is missing"),
    "no dense weights": ("embedder", remove(f"2_Dense/{WEIGHTS}"), "file-invalid", f"2_Dense/{WEIGHTS} is"),
    "no modules": ("embedder", remove("modules.json"), "file-invalid", "modules.json is missing"),
    "old optimizer": ("trainer", from_step_4("optimizer.pt"), "file-invalid", "optimizer.pt is of step 4"),
    "old scheduler": ("trainer", from_step_4("scheduler.pt"), "file-invalid", "scheduler.pt is of step 4"),
    "old state": ("trainer", from_step_4("trainer_state.json"), "file-invalid", "json is of step 4, but"),
    "no optimizer": ("accelerate", remove("optimizer.bin"), "file-invalid", "optimizer.bin is missing"),
    "other schedule": (
        "accelerate",
        pickled("scheduler.bin", lambda state: state.update(last_epoch=4, _last_lr=[1e-7])),
        "file-invalid",
        "last set the learning rate to 1e-07",
    ),
    "other model's optimizer": (
        "accelerate",
        pickled("optimizer.bin", lambda state: state["state"][0].update(exp_avg=torch.ones(2, 4))),
        "shape-changed",
        "state.0 in optimizer.bin is for a weight of shape [2, 4]",
    ),
    "no pointer": ("zero", remove("stage3/latest"), "file-invalid", "latest is missing"),
    "lost parameter": ("zero", remove("universal3/*/zero/*ln_f.bias"), "file-invalid", "ln_f.bias/fp32.pt"),
    "rank of another step": (
        "zero",
        pickled(
            f"{ZERO}/*rank_1*optim_states.pt",
            lambda state: state["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"].add_(5),
        ),
        "file-invalid",
        "is of step 6",
    ),
    "lost expert": ("experts", without(WEIGHTS, "experts.1.w1"), "tensor-missing", "experts.1.w1.weight"),
    "lost shard": ("sharded", remove("model-00002*"), "file-invalid", "it lists model-00002-of"),
    "cut shard": ("sharded", cut("model-00002*"), "file-invalid", "is not a whole safetensors file"),
    "lost index": ("sharded", remove("*.index.json"), "file-invalid", "index is missing"),
    "lost factor": ("adapter", without("*.safetensors", "q_proj.lora_B"), "tensor-missing", "q_proj.lora_B"),
    "other rank": ("adapter", settings("adapter_config.json", r=4), "shape-changed", "says r=4"),
    "wrapped twice": (
        "adapter",
        renamed("", "base_model.model.", "*.safetensors"),
        "tensor-unexpected",
        "peft",
    ),
    "empty adapter": ("adapter", without("*.safetensors", ""), "nothing-written", "adapter_config.json"),
    "lost part": ("pipeline", remove("scheduler"), "file-invalid", "scheduler/ is missing"),
    "lost bias": (
        "pipeline",
        without("unet/*.safetensors", "conv_in.bias"),
        "tensor-missing",
        "conv_in.bias",
    ),
    "no metadata": ("distributed", remove(".metadata"), "file-invalid", ".metadata is missing"),
    "cut chunks": ("distributed", cut("*.distcp"), "file-invalid", "__0_0.distcp, which is missing or cut"),
    "hole": ("distributed", overwrite("*.distcp", 0.5, bytes(2000)), "file-invalid", "is damaged between"),
    "cut optimizer": ("trainer", cut(f"{LAST}/optimizer.pt"), "file-invalid", "optimizer.pt is not a whole"),
    "rotten optimizer": (
        "trainer",
        overwrite(f"{LAST}/optimizer.pt", 0.4, b"\1" * 600),
        "file-invalid",
        "optimizer.pt",
    ),
    "no scheduler": ("trainer", remove(f"{LAST}/scheduler.pt"), "file-invalid", "scheduler.pt is missing"),
    "cut generator": ("trainer", cut(f"{LAST}/rng_state_0.pth"), "file-invalid", "rng_state_0.pth is not"),
    "last rank": ("trainer", remove(f"{LAST}/rng_state_1.pth"), "file-invalid", "rank 1 of 2 left no file"),
    "cut state": ("trainer", cut(f"{LAST}/trainer_state.json"), "file-invalid", "trainer_state.json is not"),
    "unfinished": (
        "trainer",
        remove(f"{LAST}/trainer_state.json"),
        "file-invalid",
        "the save did not finish",
    ),
    "empty folder": (
        "trainer",
        lambda run: (run / "checkpoint-16" / "global_step16").mkdir(parents=True),
        "nothing-written",
        "checkpoint-16: the folder is empty",
    ),
    "lost config": ("trainer", remove(f"{LAST}/config.json"), "file-invalid", "though checkpoint-8 has it"),
    "first rank": (
        "accelerate",
        remove("random_states_0.pkl"),
        "file-invalid",
        "random_states_0.pkl is missing",
    ),
    "cut random state": (
        "accelerate",
        cut("random_states_1.pkl"),
        "file-invalid",
        "random_states_1.pkl is not",
    ),
    "empty optimizer": ("accelerate", cut("optimizer.bin", 0), "file-invalid", "optimizer.bin is empty"),
    "nan moment": (
        "accelerate",
        pickled("optimizer.bin", lambda state: state["state"][1]["exp_avg"][1].fill_(torch.nan)),
        "not-finite",
        "state.1.exp_avg in optimizer.bin: 1 NaN of 2 elements, the first at [1]",
    ),
    "cut ckpt": ("lightning", cut("*.ckpt"), "file-invalid", "epoch=1-step=8.ckpt is not a whole"),
    "zero rank": ("zero", remove(f"{ZERO}/*rank_1*optim_states.pt"), "file-invalid", "needs zero_pp_rank_1"),
    "zero pointer": ("zero", write("stage3/latest", b"global_step9"), "file-invalid", "names 'global_step9'"),
}


@pytest.mark.parametrize("kind", sorted({kind for kind, *_ in GALLERY.values()}))
def test_what_the_libraries_write_is_sound_and_is_left_alone(written, kind):
    folder = written(kind)
    before = {file: file.stat().st_mtime_ns for file in (folder, *folder.rglob("*"))}
    inspection = inspect_checkpoint(folder)
    assert inspection
    assert not [
        note for each in (inspection, *inspection.checkpoints) for note in each.notes if "built" in note
    ]
    assert {file: file.stat().st_mtime_ns for file in (folder, *folder.rglob("*"))} == before


@pytest.mark.parametrize("name", GALLERY)
def test_damage_is_named(written, name):
    kind, damage, code, said = GALLERY[name]
    damage(folder := written(kind))
    findings = inspect_checkpoint(folder).findings
    assert [finding.code for finding in findings] == [code]
    assert said in findings[0].message


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small", "openai/whisper-tiny"])
def test_published_checkpoints_are_sound(name):
    inspection = inspect_checkpoint(snapshot_download(name, allow_patterns=["*.json", "*.model", WEIGHTS]))
    assert inspection
    assert not [note for note in inspection.notes if note.startswith("not checked")]


def test_a_run_names_its_newest_whole_checkpoint(written, capsys):
    run = written("trainer")
    assert inspect_checkpoint(run).newest_whole == str(run / LAST)
    cut(f"{LAST}/{WEIGHTS}")(run)
    assert main(["inspect", str(run / "checkpoint-4")]) == 0
    assert main(["inspect", str(run)]) == 1
    assert capsys.readouterr().out.endswith(f"newest whole checkpoint: {run / 'checkpoint-8'}\n")
    assert main(["inspect", "--json", str(run)]) == 1
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert [len(each["findings"]) for each in result["checkpoints"]] == [0, 0, 1]


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("name", ["checkpoint-2.pth.tar", "epoch_2.tar", "model.th", "weights"])
def test_a_cut_torch_file_is_damage_under_any_name_but_a_temporary_one(tmp_path, name, is_zip):
    for each in ("checkpoint-1.pth.tar", name):
        torch.save({"weight": torch.ones(999)}, tmp_path / each, _use_new_zipfile_serialization=is_zip)
    cut(name)(tmp_path)
    for path in (tmp_path, tmp_path / name):
        assert [(each.code, each.names) for each in inspect_checkpoint(path).findings] == [
            ("file-invalid", [name])
        ]
    (tmp_path / name).rename(tmp_path / f"{name}.tmp")
    inspection = inspect_checkpoint(tmp_path)
    assert inspection
    assert [caution.names for caution in inspection.cautions] == [[f"{name}.tmp"]]


@pytest.mark.parametrize(
    "names",
    [
        ["val_loss=0.91-epoch=1.ckpt", "val_loss=0.40-epoch=2.ckpt", "val_loss=0.35-epoch=10.ckpt"],
        ["resnet50_acc70_iter_900.pt", "resnet50_acc65_iter_1000.pt"],
        ["epoch=0-step=90.ckpt", "epoch=0-step=100.ckpt", "last.ckpt"],
    ],
)
def test_a_run_is_ordered_by_its_steps_and_not_by_other_numbers(tmp_path, names):
    for name in names:
        torch.save({"weight": torch.ones(3)}, tmp_path / name)
    assert [each.path for each in inspect_checkpoint(tmp_path).checkpoints] == [
        str(tmp_path / name) for name in names
    ]


def test_what_has_a_step_in_its_name_and_cannot_be_read_is_named(tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "step_1.pt")
    shutil.make_archive(tmp_path / "step_2", "tar", tmp_path, "step_1.pt")
    (tmp_path / "samples" / "epoch_1").mkdir(parents=True)
    inspection = inspect_checkpoint(tmp_path)
    assert (inspection.findings, inspection.newest_whole) == ([], str(tmp_path / "step_1.pt"))
    assert inspection.notes == ["not checked, as no weights could be read in them: step_2.tar"]


def test_zeros_that_follow_a_tensor_s_shape_are_no_damage(tmp_path):
    torch.manual_seed(0)
    padded, pruned, wide = torch.randn(40, 1024), torch.randn(64, 2048), torch.randn(8, 3000)
    padded[[1, *range(30, 40)]] = 0
    pruned[torch.rand(64, 2048) < 0.999] = 0
    wide[:, 1500:], wide[5:] = 0, 0
    state = {
        "a.lora_A.weight": torch.randn(8, 512),
        "a.lora_B.weight": torch.zeros(512, 8),
        "a.bias": torch.zeros(2048),
    }
    state |= {"padded": padded, "pruned": pruned, "wide": wide, "z.bias": torch.zeros(4096)}
    save_file(state | {"triangle": torch.randn(1100, 1100).tril()}, tmp_path / WEIGHTS)
    assert inspect_checkpoint(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_any_lost_page_of_a_file_without_checksums_is_found(tmp_path, dtype):
    torch.manual_seed(0)
    state = {f"{layer}.weight": (torch.rand(70, 100) * 99 + 1).to(dtype) for layer in range(3)}
    save_file(state, tmp_path / WEIGHTS)
    torch.save(state, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    for file in (tmp_path / WEIGHTS, tmp_path / "legacy.pt"):
        whole = file.read_bytes()
        for at in range(4096, len(whole) - 512, 4096):
            file.write_bytes((whole[:at] + bytes(4096) + whole[at + 4096 :])[: len(whole)])
            assert not inspect_checkpoint(file), at


def test_shards_are_those_that_the_index_names(written):
    index = (folder := written("sharded")) / f"{WEIGHTS}.index.json"
    for number, shard in enumerate(sorted(folder.glob("model-*"))):
        index.write_text(index.read_text().replace(shard.name, f"part{number}.safetensors"))
        shard.rename(folder / f"part{number}.safetensors")
    assert inspect_checkpoint(folder)
    assert inspect_checkpoint(index).tensors == inspect_checkpoint(folder).tensors


def test_every_dtype_is_read_in_every_format_that_can_hold_it(tmp_path):
    """The safetensors header is made 0x4B50 bytes long, so that its file begins as a zip archive does."""
    dtypes = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    state = {
        f"{dtype}.weight": torch.ones(2, 16, dtype=torch.uint8).view(dtype)
        for dtype in dtypes
        if "q" not in str(dtype) and not re.fullmatch(r"torch\.u?int[1-7]", str(dtype))
    }
    torch.save(state, tmp_path / "all.pt")
    sized = {key: tensor for key, tensor in state.items() if not re.search("bits|float4", key)}
    dcp.save(sized, checkpoint_id=tmp_path / "dcp")
    known = {key: tensor for key, tensor in state.items() if not re.search("bits|complex(32|128)", key)}
    padding = 0x4B50 - int.from_bytes(save(known, {"": ""})[:8], "little")
    save_file(known, tmp_path / "weights.sft", {"": "x" * padding})
    assert (tmp_path / "weights.sft").read_bytes()[:2] == b"PK"
    for name, written in (("all.pt", state), ("dcp", sized), ("weights.sft", known)):
        inspection = inspect_checkpoint(tmp_path / name)
        assert (inspection.findings, inspection.tensors) == ([], len(written))
        assert_bitwise_equal(tmp_path / name, written)


def test_ranks_that_saved_without_collectives_have_metadata_of_their_own(ckpt_run, tmp_path):
    def save():
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        weight = distribute_tensor(torch.rand(4, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
        dcp.save({"weight": weight}, checkpoint_id=tmp_path, use_collectives=False)

    assert not ckpt_run(save, world_size=2).findings
    assert (inspect_checkpoint(tmp_path).findings, inspect_checkpoint(tmp_path).tensors) == ([], 2)
    cut("__1_0.distcp")(tmp_path)
    assert inspect_checkpoint(tmp_path).findings[0].names == ["__1.metadata"]


def test_offloaded_weights_have_to_be_there(written):
    """With NVMe offload, DeepSpeed leaves a group empty in the optimizer's file, and copies its swap file."""
    folder = written("zero") / ZERO
    for rank, file in enumerate(sorted(folder.glob("*optim_states.pt"))):
        state = torch.load(file, weights_only=False)
        groups = state["optimizer_state_dict"]["fp32_flat_groups"]
        (swap := folder / f"offloaded_tensors/rank{rank:02}/0_9.tensor.swp").parent.mkdir(parents=True)
        swap.write_bytes(groups[0].detach().numpy().tobytes())
        groups[0] = torch.Tensor()
        torch.save(state, file)
    assert inspect_checkpoint(folder).resumable
    swap.unlink()
    assert "offloaded_tensors/ have only" in repr(inspect_checkpoint(folder))


def apply(advice, folder):
    """Run the shell command that a fix or a note gives."""
    subprocess.run(re.search(r"`(.+)`", advice)[1], shell=True, cwd=folder, check=True, capture_output=True)


def test_the_fix_for_a_lost_pointer_mends_it(written):
    remove("latest")(folder := written("zero") / "stage2")
    apply(inspect_checkpoint(folder).findings[0].fix, folder)
    assert inspect_checkpoint(folder)


def test_the_fixes_for_copied_links_and_stale_files_mend_them(written, tmp_path):
    folder, links = written("sharded"), tmp_path / "links"
    links.mkdir()
    for file in folder.iterdir():
        (links / file.name).symlink_to(f"../{folder.name}/{file.name}")
    copy = shutil.copytree(links, tmp_path / "deeper/copy", symlinks=True)
    (finding,) = inspect_checkpoint(copy).findings
    apply(finding.fix.replace("`.", " links deeper/again`"), tmp_path)
    folder = tmp_path / "deeper/again"
    assert inspect_checkpoint(folder)
    shutil.copy(only(folder, "model-*"), folder / "model-00009-of-00009.safetensors")
    (finding,) = inspect_checkpoint(folder).findings
    assert finding.fix.startswith("Remove")
    (folder / finding.names[0]).unlink()
    assert inspect_checkpoint(folder)


def test_the_fix_for_a_clone_without_git_lfs_mends_it(written, tmp_path, monkeypatch):
    if not shutil.which("git-lfs"):
        pytest.skip("needs git-lfs")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
    steps = "git init && git lfs install --local && git lfs track '*.safetensors' && git add ."
    steps += f" && git -c user.name=a -c user.email=a commit -m a && git clone file://$PWD {tmp_path}/clone"
    apply(f"`{steps}`", written("pretrained"))
    apply(inspect_checkpoint(tmp_path / "clone").findings[0].fix, tmp_path / "clone")
    assert inspect_checkpoint(tmp_path / "clone")


@pytest.mark.parametrize(
    ("kind", "part", "made"), [("distributed", "", "merged.pt"), ("zero", "stage3/global_step1", "../merged")]
)
def test_the_command_to_consolidate_gives_the_same_weights(written, ckpt_run, kind, part, made):
    folder = written(kind) / part
    (note,) = (note for note in inspect_checkpoint(folder).notes if "sharded" in note)
    _, *words = shlex.split(note.partition(": ")[2])

    def consolidate():
        os.chdir(folder)
        sys.argv = words[words[0] == "-m" :]
        (runpy.run_module if words[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")

    assert not ckpt_run(consolidate).findings
    # DeepSpeed's script also widens the frozen weights, of which the checkpoint has no float32 copy.
    assert all("is exactly" in finding.message for finding in diff_paths(folder, folder / made).findings)


def test_accelerates_hooks_may_write_the_model_into_a_folder_of_its_own(written):
    folder = written("accelerate")
    (folder / WEIGHTS).unlink()
    assert [each.code for each in inspect_checkpoint(folder).findings] == ["nothing-written"]
    (written("pipeline") / "unet").rename(folder / "unet")
    pickled("optimizer.bin", lambda state: state["state"].clear())(folder)  # It was another model's.
    assert inspect_checkpoint(folder)


def test_infinity_is_no_damage_in_a_mask_a_bound_or_a_best_score(tmp_path):
    buffers = {
        "future": torch.full((3, 3), -torch.inf).triu(1),
        "edges": torch.tensor([-torch.inf, 0.5, torch.inf]),
        "lowest": torch.full((2,), torch.inf),
    }
    state = {
        "model": {"weight": torch.ones(3), **buffers},
        "record": torch.tensor(torch.inf),
        "f1": torch.tensor(torch.nan),
    }
    torch.save(state, tmp_path / "model.pt")
    (tmp_path / "log.json").write_text('{"step": 1}\n{"step": 2}\n')
    (tmp_path / "model.onnx").write_bytes(b"\x08")
    inspection = inspect_checkpoint(tmp_path)
    assert inspection
    assert "not checked, as the format is not known: model.onnx" in inspection.notes


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
        {"hidden_act": "new", "transformers_version": "99.0"},
    ],
)
def test_a_config_that_needs_other_code_is_not_built(written, changes):
    folder = written("pretrained")
    settings("config.json", **changes)(folder)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert any("cannot be built here" in note for note in inspect_checkpoint(folder).notes)
    assert not (folder / "ran").exists()


def test_no_config_can_grant_itself_the_right_to_run_code(tmp_path):
    """transformers 4.57 obeys this config. The block must also hold against a caller who asks outright."""
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "own.Own"}}))
    (folder := tmp_path / "outer").mkdir()
    save_file({"weight": torch.ones(1)}, folder / WEIGHTS)
    config = {
        "model_type": "lightglue",
        "trust_remote_code": True,
        "keypoint_detector_config": {"model_type": "own", "_name_or_path": str(tmp_path)},
    }
    (folder / "config.json").write_text(json.dumps(config))
    torch.save({"other": torch.ones(1)}, tmp_path / "other.pt")
    inspect_checkpoint(folder)
    assert main(["diff", str(folder), str(tmp_path / "other.pt")]) == 1
    with no_remote_code(), pytest.raises(RemoteCodeRefused, match=r"own\.py"):
        transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["absent", "empty", "notes", "notes/a.txt", "notes/a.pt", "pipe"])
@pytest.mark.parametrize("command", ["inspect", "diff"])
def test_what_is_no_checkpoint_is_refused_in_one_line(tmp_path, capsys, command, name):
    for folder in ("empty", "notes"):
        (tmp_path / folder).mkdir()
    for file in ("a.txt", "a.pt"):
        (tmp_path / "notes" / file).write_text("hello")
    os.mkfifo(tmp_path / "pipe")
    assert main([command, *[str(tmp_path / name)] * (1 + (command == "diff"))]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith(f"error: {tmp_path / name}: ")
