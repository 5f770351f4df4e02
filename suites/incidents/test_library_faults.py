"""Each fault of save and load code: present on the affected versions, and absent on the others.

The libraries alone save, load and compare. `ckpt_run` only starts processes, and lets FSDP run on CPU.
"""

import contextlib
import importlib.util
import os
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from hypothesis import find, settings
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from pytest_ckpt import strategies, tiny_model
from pytest_ckpt.compat.accelerate import FORGETS_THE_EPOCH
from pytest_ckpt.compat.transformers import allow_own_checkpoints
from pytest_ckpt.plan.faults.libraries import FAULTS
from pytest_ckpt.zoo.catalog import model_types
from pytest_ckpt.zoo.inputs import infer_inputs
from suites.incidents.trainers import trainer_for
from suites.incidents.versions import FSDP_VERSIONS, installed
from suites.subjects import codes, finding, llama, tied_llama

ROWS = {fault.key: fault for fault in FAULTS}
WITH_OTHER_TIES = ["bart", "bert", "mt5", "roberta", "t5", "xlm-roberta"]


def is_affected(key):
    return ROWS[key].is_installed()


def equal(first, second):
    return all(torch.equal(tensor, second.state_dict()[name]) for name, tensor in first.state_dict().items())


def test_every_row_of_the_table_is_reproduced_here():
    text = Path(__file__).read_text()
    assert [key for key in ROWS if key not in text] == []


@pytest.mark.parametrize("model_type", ["llava", "mixtral", "olmoe", "qwen3_moe", "vit", "llama", "gpt2"])
def test_trainer_resumes_without_the_weights_that_it_renamed(ckpt_run, tmp_path, model_type):
    if model_type not in model_types():
        pytest.skip("not in this transformers")

    def resumes_with_the_saved_weights():
        allow_own_checkpoints()
        saved, fresh = tiny_model(model_type), tiny_model(model_type)
        for model, checkpoint in ((saved, None), (fresh, str(tmp_path / "checkpoint-1"))):
            for parameter in model.parameters():
                torch.nn.init.normal_(parameter, std=0.1 if checkpoint else 0.2)
            trainer = trainer_for(
                model,
                output_dir=str(tmp_path),
                save_strategy="steps",
                save_steps=1,
                use_cpu=True,
                remove_unused_columns=False,
            )
            trainer.compute_loss = lambda model, *_, **__: sum(each.sum() for each in model.parameters())
            trainer.train(resume_from_checkpoint=checkpoint)
        return equal(saved, fresh)

    is_lost = is_affected("trainer-resume-loses-renamed") and model_type not in ("llama", "gpt2")
    if is_affected("trainer-resume-loses-renamed"):
        assert bool(ROWS["trainer-resume-loses-renamed"].probe(tiny_model(model_type))) == is_lost
    is_lost |= is_affected("trainer-resume-loses-llava") and model_type == "llava"
    assert ckpt_run(resumes_with_the_saved_weights).values == [not is_lost]


def test_the_resume_scenario_finds_it_in_mixtral(ckpt_roundtrip):
    result = ckpt_roundtrip(lambda: tiny_model("mixtral"), route="trainer", scenario="resume", check=False)
    assert ("resume-diverged" in codes(result)) == is_affected("trainer-resume-loses-renamed")


def test_load_state_leaves_the_random_state_unloaded(ckpt_run, tmp_path):
    def draws_alike():
        accelerator = Accelerator()
        accelerator.save_state(str(tmp_path))
        first = torch.rand(())
        accelerator.load_state(str(tmp_path))
        return bool(first == torch.rand(()))

    assert ckpt_run(draws_alike).values == [not is_affected("random-state-not-loaded")]


def prepared(model, version, state="FULL_STATE_DICT", **policy):
    options = {"fsdp_version": 2} if version == 2 else {"use_orig_params": True}
    plugin = FullyShardedDataParallelPlugin(state_dict_type=state, **options, **policy)
    accelerator = Accelerator(fsdp_plugin=plugin)
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))


@pytest.mark.parametrize("version", FSDP_VERSIONS)
@pytest.mark.sampled
def test_resuming_from_a_sharded_state_dict_drops_the_optimizers_state(
    ckpt_run, ckpt_roundtrip, tmp_path, version
):
    def steps_known(resuming):
        accelerator, model, optimizer = prepared(llama(), version, "SHARDED_STATE_DICT")
        if resuming:
            accelerator.load_state(str(tmp_path))
        else:
            for _ in range(3):
                model(torch.ones(1, 2, dtype=torch.long)).logits.sum().backward()
                optimizer.step()
            accelerator.save_state(str(tmp_path))
        return max((int(state["step"]) for state in optimizer.state.values() if "step" in state), default=0)

    is_dropped = is_affected(
        {1: "sharded-optimizer-dropped-fsdp1", 2: "sharded-optimizer-dropped-fsdp2"}[version]
    )
    assert ckpt_run(steps_known, False, world_size=2).values == [3, 3]
    assert ckpt_run(steps_known, True, world_size=2).values == [0 if is_dropped else 3] * 2
    result = ckpt_roundtrip(
        llama, route="accelerate-sharded", topology=f"fsdp{version}", scenario="resume", check=False
    )
    assert any(each.names[0].startswith("optimizer: ") for each in result.findings) == is_dropped


@pytest.mark.parametrize("version", FSDP_VERSIONS)
def test_trainer_writes_nothing_under_a_sharded_state_dict(ckpt_run, tmp_path, version):
    def train_and_save():
        trainer = trainer_for(llama(), fsdp=version, state="SHARDED_STATE_DICT")
        trainer.train()
        trainer.save_model(str(tmp_path))

    ckpt_run(train_and_save, world_size=2)
    assert (os.listdir(tmp_path) == []) == is_affected("trainer-sharded-writes-nothing")


def test_get_state_dict_returns_flat_shards(ckpt_run):
    def dimensions():
        accelerator, model, _ = prepared(llama(), 1, auto_wrap_policy="TRANSFORMER_BASED_WRAP")
        return [
            each.dim() for name, each in accelerator.get_state_dict(model).items() if "embed_tokens" in name
        ]

    assert ckpt_run(dimensions, world_size=2).values[0] == [1 if is_affected("get-state-dict-flat") else 2]


@pytest.mark.parametrize("version", FSDP_VERSIONS[1:])
@pytest.mark.parametrize("model_type", [*WITH_OTHER_TIES, "llama", "gpt2"])
def test_accelerate_unties_parameters_under_fsdp2(ckpt_run, model_type, version):
    def untied():
        model = tiny_model(model_type, tied=True)
        before = dict(model.named_parameters(remove_duplicate=False))
        after = dict(prepared(model, version)[1].named_parameters(remove_duplicate=False))
        return {a for a in before for b in before if before[a] is before[b] and after[a] is not after[b]}

    lost = ckpt_run(untied, world_size=2).values[0]
    assert bool(lost) == (is_affected("accelerate-fsdp2-unties") and model_type in WITH_OTHER_TIES)
    if is_affected("accelerate-fsdp2-unties"):
        assert lost == ROWS["accelerate-fsdp2-unties"].probe(tiny_model(model_type, tied=True))


@pytest.mark.parametrize("version", FSDP_VERSIONS[1:])
@pytest.mark.parametrize("model_type", WITH_OTHER_TIES)
def test_fsdp2_then_refuses_the_forward_pass(ckpt_run, model_type, version):
    def forward():
        model = tiny_model(model_type, tied=True)
        inputs = infer_inputs(model)
        prepared(model, version)[1](**inputs)

    said = [each.message for each in ckpt_run(forward, world_size=2, check=False).findings]
    is_refused = is_affected("accelerate-fsdp2-cannot-train-ties")
    assert ["already managed by another FSDP group" in each for each in said] == [True] * is_refused


@pytest.mark.parametrize("version", FSDP_VERSIONS[1:])
@pytest.mark.parametrize("model_type", ["resnet", "wav2vec2", "vit"])
def test_accelerate_refuses_a_model_without_embeddings_under_fsdp2(ckpt_run, model_type, version):
    result = ckpt_run(lambda: prepared(tiny_model(model_type), version) and None, world_size=2, check=False)
    row = ROWS["accelerate-fsdp2-needs-embeddings"]
    is_refused = row.is_installed() and model_type != "vit"
    assert ["`get_input_embeddings`" in each.message for each in result.findings] == [True] * is_refused
    assert bool(row.is_installed() and row.probe(tiny_model(model_type))) == is_refused


def test_save_pretrained_writes_though_it_is_not_the_main_process(tmp_path):
    llama().save_pretrained(tmp_path, is_main_process=False)
    assert (tmp_path / "model.safetensors").exists() == installed("transformers", "<5")


def test_a_conjugate_view_is_saved_with_the_wrong_sign(tmp_path):
    if installed("safetensors", "<0.7"):
        pytest.skip("this safetensors has no complex dtype")
    view = torch.tensor([1 + 2j]).conj()
    save_file({"view": view}, tmp_path / "file")
    assert load_file(tmp_path / "file")["view"].item() == (
        1 + 2j if installed("safetensors", "==0.8.0") else 1 - 2j
    )


@pytest.mark.skipif(not installed("safetensors", "==0.8.0"), reason="the fault is in safetensors 0.8.0")
@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
def test_the_strategies_rediscover_the_conjugate_fault_unaided(ckpt_roundtrip, tmp_path):
    def is_silently_changed(tensor):
        with contextlib.suppress(KeyError, ValueError, RuntimeError):  # A refusal loses nothing.
            save_file({"t": tensor}, tmp_path / "file")
            return (
                load_file(tmp_path / "file")["t"].flatten().view(torch.uint8).tolist()
                != tensor.flatten().clone().view(torch.uint8).tolist()
            )

    found = find(
        strategies.tensors(),
        is_silently_changed,
        settings=settings(derandomize=True, database=None, max_examples=3000),
    )
    assert (found.is_conj(), found.numel()) == (True, 1)
    model = torch.nn.Module()
    model.register_buffer("view", found)
    assert (
        "conjugate view"
        in finding(ckpt_roundtrip(model, route="safetensors", check=False), "bits-changed").cause
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("build", [llama, tied_llama])
def test_dcps_hugging_face_writer_raises_on_tied_weights(tmp_path, build):
    raises = build is tied_llama and installed("torch", "<2.15")
    with pytest.raises(dcp.CheckpointException, match="share memory") if raises else contextlib.nullcontext():
        dcp.save(build().state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    assert bool(list(tmp_path.glob("*.safetensors"))) or raises


def test_a_stale_file_shadows_new_shards(tmp_path):
    old, new = llama(), llama()
    torch.nn.init.ones_(new.lm_head.weight)
    old.save_pretrained(tmp_path)
    new.save_pretrained(tmp_path, max_shard_size=20_000)
    assert equal(
        type(old).from_pretrained(tmp_path), old if is_affected("stale-file-shadows-shards") else new
    )


IN_PLACE = {
    "torch.save": ("torch-in-place", lambda model, path: torch.save(model.state_dict(), path / "file")),
    "dcp.save": ("torch-in-place", lambda model, path: dcp.save(model.state_dict(), checkpoint_id=path)),
    "save_file": ("safetensors-in-place", lambda model, path: save_file(model.state_dict(), path / "file")),
    "save_pretrained": ("save-pretrained-in-place", lambda model, path: model.save_pretrained(path)),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_save_that_is_cut_short_destroys_the_old_files(ckpt_run, tmp_path, name):
    key, save = IN_PLACE[name]

    def save_on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        save(llama(), tmp_path)

    ckpt_run(lambda: save(llama(), tmp_path) and None)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert ckpt_run(save_on_a_full_disk, check=False).findings
    assert any(file.read_bytes() != data for file, data in before.items()) == is_affected(key)


@pytest.mark.parametrize("model_type", ["bart", "bert", "llama"])
def test_accelerate_takes_tied_keys_for_whole_names_under_fsdp1(ckpt_run, model_type):
    result = ckpt_run(lambda: prepared(tiny_model(model_type), 1) and None, world_size=2, check=False)
    row = ROWS["accelerate-fsdp1-tied-keys"]
    is_refused = row.is_installed() and bool(row.probe(tiny_model(model_type)))
    assert ["in ensure_weights_retied" in each.message for each in result.findings] == [True] * is_refused


def twice(shared=True):
    layer = torch.nn.Linear(4, 4)
    return torch.nn.Sequential(layer, layer if shared else torch.nn.Linear(4, 4))


misses_shared_modules = pytest.mark.skipif(
    not (is_affected("load-misses-shared-module") and is_affected("trainer-misses-shared-module")),
    reason="not seen on this torch",
)


@misses_shared_modules
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("broadcast", "error"), [(True, "KeyError: '1.weight'"), (False, "mixed torch.Tensor")]
)
def test_a_whole_state_dict_does_not_load_into_a_shared_module(ckpt_run, shared, broadcast, error):
    def load():
        state = {} if broadcast and torch.distributed.get_rank() else twice(shared).state_dict()
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast, cpu_offload=True)
        set_model_state_dict(
            fully_shard(twice(shared), mesh=init_device_mesh("cpu", (2,))), state, options=options
        )

    said = [each.message for each in ckpt_run(load, world_size=2, check=False).findings]
    assert [error in each for each in said] == [True] * shared


@misses_shared_modules
@pytest.mark.parametrize("version", FSDP_VERSIONS[1:])
def test_a_shared_module_gets_its_cause_and_fixes_that_work(ckpt_roundtrip, version):
    result = ckpt_roundtrip(twice, route="accelerate", topology="fsdp2", check=False)
    assert "SHARDED_STATE_DICT" in finding(result, "load-raised").fix
    assert "second name of a shared module" in result.notes[0]
    for route in ("accelerate-sharded", "dcp"):
        assert ckpt_roundtrip(twice, route=route, topology="fsdp2").outcome == "passed"


@pytest.mark.parametrize("is_frozen", [False, True])
def test_dcp_cannot_load_an_optimizer_with_an_unused_parameter(ckpt_run, tmp_path, is_frozen):
    """`dcp-needs-state-of-unused` and `fsdp2-needs-state-of-unused`. Freezing the parameter mends it."""

    def state_after(steps):
        model = torch.nn.ModuleList(
            [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2).requires_grad_(not is_frozen)]
        )
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(steps):
            model[0](torch.ones(2)).sum().backward()
            optimizer.step()
        return {"optimizer": get_optimizer_state_dict(model, optimizer)}

    def resume():
        dcp.save(state_after(1), checkpoint_id=tmp_path)
        dcp.load(state_after(0), checkpoint_id=tmp_path)

    findings = ckpt_run(resume, check=False).findings
    assert ["optimizer.state.1.weight.step" in each.message for each in findings] == [True] * (not is_frozen)


@pytest.mark.parametrize("flattens", [True, False])
def test_dcp_cannot_load_an_optimizer_where_a_rank_has_no_row_of_a_tensor(ckpt_run, tmp_path, flattens):
    """The `dcp` route does not flatten, as the advice on this error says."""

    def resume():
        model = FullyShardedDataParallel(torch.nn.Linear(8, 1), use_orig_params=True)
        state = {"optimizer": get_optimizer_state_dict(model, torch.optim.AdamW(model.parameters()))}
        dcp.save(state, checkpoint_id=tmp_path)
        dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(True, flattens))

    findings = ckpt_run(resume, world_size=2, check=False).findings
    assert ["flatten_sharded_tensors=False" in each.fix for each in findings] == [True] * flattens


@pytest.mark.skipif(not installed("torch", ">=2.13"), reason="tried on torch 2.13 and later only")
@pytest.mark.parametrize("has_mesh", [False, True])
def test_async_save_cannot_copy_the_sharded_tensors_of_fsdp1(ckpt_run, tmp_path, has_mesh):
    def save():
        mesh = init_device_mesh("cpu", (2,)) if has_mesh else None
        model = FullyShardedDataParallel(torch.nn.Linear(8, 8), device_mesh=mesh, use_orig_params=True)
        dcp.async_save(get_model_state_dict(model), checkpoint_id=tmp_path).result()

    findings = ckpt_run(save, world_size=2, check=False).findings
    fails = is_affected("async-save-of-sharded-tensors") and not has_mesh
    assert ["device_mesh=" in each.fix for each in findings] == [True] * fails


def test_diffusers_loads_the_old_safetensors_beside_a_new_bin(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ("DownBlock2D",),
        "up_block_types": ("UpBlock2D",),
        "block_out_channels": (8,),
    }
    old, new = (diffusers.UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **blocks) for _ in range(2))
    old.save_pretrained(tmp_path)
    new.save_pretrained(tmp_path, safe_serialization=False)
    assert equal(diffusers.UNet2DModel.from_pretrained(tmp_path), old)


@pytest.mark.skipif(not installed("transformers", ">=5"), reason="tried on transformers 5 only")
def test_save_on_each_node_gives_the_second_node_no_weights(ckpt_run, tmp_path):
    def files_of_own_node():
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=os.environ["RANK"])
        trainer_for(llama(), save_on_each_node=True).save_model(str(own := tmp_path / os.environ["RANK"]))
        return os.listdir(own)

    first, second = ckpt_run(files_of_own_node, world_size=2).values
    assert "model.safetensors" in first
    assert "training_args.bin" in second
    assert ("model.safetensors" not in second) == is_affected("only-rank-0-saves-pretrained")


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
def test_lightning_renews_its_last_checkpoint_only_with_a_better_one(ckpt_run, tmp_path):
    def epoch_of_last():
        import lightning

        class Model(lightning.LightningModule):
            def training_step(self, batch):
                self.log("score", float(self.current_epoch))

            def configure_optimizers(self):
                return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="score", save_last=True)
        lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], logger=False).fit(Model(), [0])
        return torch.load(tmp_path / "last.ckpt")["epoch"]

    assert ckpt_run(epoch_of_last).values == [0]


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
def test_lightning_with_max_steps_resumes_by_one_more_batch_of_a_finished_epoch(ckpt_run, tmp_path):
    def batches_of_a_restart(**limit):
        import lightning

        class Model(lightning.LightningModule):
            def training_step(self, batch):
                seen.append(batch)
                return weight.sum()

            def configure_optimizers(self):
                return torch.optim.SGD([weight])

        weight, folder = torch.zeros(1, requires_grad=True), tmp_path / str(limit)
        for checkpoint in (None, folder / "epoch=0-step=3.ckpt"):
            seen, saver = [], lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=-1)
            trainer = lightning.Trainer(accelerator="cpu", callbacks=[saver], logger=False, **limit)
            trainer.fit(Model(), torch.utils.data.DataLoader([0, 1, 2], None), ckpt_path=checkpoint)
        return seen

    both = ckpt_run(lambda: (batches_of_a_restart(max_epochs=2), batches_of_a_restart(max_steps=6)))
    assert both.values == [([0, 1, 2], [0, 0, 1])]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
def test_lightning_repeats_an_epoch_after_two_restarts_from_a_last_batch(ckpt_run, tmp_path):
    def last_steps():
        import lightning

        class Model(lightning.LightningModule):
            def training_step(self, batch):
                return weight.sum()

            def configure_optimizers(self):
                return torch.optim.SGD([weight])

        weight, ends = torch.zeros(1, requires_grad=True), []
        for run, checkpoint in enumerate([None, tmp_path / "0/step=3.ckpt", tmp_path / "1/step=6.ckpt"]):
            saver = lightning.pytorch.callbacks.ModelCheckpoint(
                tmp_path / str(run), "{step}", every_n_train_steps=3, save_top_k=-1
            )
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], logger=False)
            trainer.fit(Model(), torch.utils.data.DataLoader([0, 1, 2], None), ckpt_path=checkpoint)
            ends.append(trainer.global_step)
        return ends

    assert ckpt_run(last_steps).values == [[9, 9, 12]]


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs Lightning")
def test_lightning_saves_before_it_steps_a_scheduler_that_follows_a_score(ckpt_run, tmp_path):
    def epochs_of_the_scheduler():
        import lightning

        class Model(lightning.LightningModule):
            def training_step(self, batch):
                self.log("score", 0.0)

            def configure_optimizers(self):
                return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "score"}

        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], logger=False)
        trainer.fit(Model(), [0])
        return scheduler.last_epoch, torch.load(saver.best_model_path)["lr_schedulers"][0]["last_epoch"]

    assert ckpt_run(epochs_of_the_scheduler).values == [(2, 1)]


def order_after_a_skip():
    from accelerate import PartialState, skip_first_batches
    from accelerate.data_loader import prepare_data_loader

    PartialState(cpu=True)
    whole = torch.utils.data.DataLoader(range(40), 2, shuffle=True)
    loader = prepare_data_loader(whole, num_processes=2, process_index=0, use_seedable_sampler=True)

    def second_epoch(skipped):
        loader.set_epoch(1)
        return [batch.tolist() for batch in (skip_first_batches(loader, skipped) if skipped else loader)]

    return second_epoch(0)[3:], second_epoch(3)


def test_an_older_accelerate_forgets_the_epoch_as_it_skips_batches(ckpt_run):
    expected, got = ckpt_run(order_after_a_skip).values[0]
    assert (got != expected) == FORGETS_THE_EPOCH
