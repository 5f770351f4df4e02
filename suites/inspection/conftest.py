"""Sound checkpoints of each kind, written once by the real libraries."""

import shutil
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from tokenizers import Tokenizer, models
from torch.optim.lr_scheduler import StepLR

from pytest_ckpt import tiny_model

BATCH = {"input_ids": torch.arange(8), "labels": torch.arange(8)}


def pretrained(path):
    model = tiny_model("llama", tied=False)
    model.save_pretrained(path)
    words = {f"w{index}": index for index in range(model.config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)


def sharded(path):
    tiny_model("llama", tied=False).save_pretrained(path, max_shard_size="30KB")


def experts(path):
    tiny_model("mixtral", tied=False).save_pretrained(path)


def adapter(path):
    import peft

    peft.get_peft_model(
        tiny_model("llama"), peft.LoraConfig(target_modules=["q_proj", "v_proj"])
    ).save_pretrained(path)


def pipeline(path):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {
        "block_out_channels": (8,),
        "down_block_types": ("DownBlock2D",),
        "up_block_types": ("UpBlock2D",),
    }
    unet = UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=4, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(path)


def embedder(path):
    from sentence_transformers import SentenceTransformer, models

    pretrained(path / "base")
    parts = [
        models.Transformer(str(path / "base")),
        models.Pooling(32),
        models.Dense(32, 4),
        models.Normalize(),
    ]
    SentenceTransformer(modules=parts, device="cpu").save(str(path), create_model_card=False)
    shutil.rmtree(path / "base")


def distributed(path):
    dcp.save({"model": tiny_model("llama", tied=False).state_dict()}, checkpoint_id=path)


def trainer(path):
    arguments = transformers.TrainingArguments(
        path, max_steps=12, save_steps=4, use_cpu=True, report_to=[], per_device_train_batch_size=1
    )
    transformers.Trainer(tiny_model("llama"), arguments, train_dataset=[BATCH] * 24).train()


def accelerate(path):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, StepLR(optimizer, 1))
    accelerator.backward(model(torch.ones(3)).sum())
    optimizer.step()
    scheduler.step()
    accelerator.save_state(path)


def lightning(path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(3, 2)

        def training_step(self, batch):
            return self.model(batch).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(path, save_top_k=-1)
    fit = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, callbacks=[saver]).fit
    fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 3)))


def zero(path):
    """Stages 2 and 3 in bfloat16, each beside what DeepSpeed itself makes of it."""
    import deepspeed
    from deepspeed.checkpoint import ds_to_universal
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    for stage in (2, 3):
        model = tiny_model("gpt2", tied=True)
        model.transformer.wpe.requires_grad_(False)
        model.register_buffer("counts", torch.arange(3))
        groups = [
            {"params": [each for each in model.parameters() if each.requires_grad and each.dim() == dim]}
            for dim in (1, 2)
        ]
        sizes = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "sub_group_size"], 4000)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": stage, **sizes},
        }
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]
        engine.backward(engine(**{key: each[None] for key, each in BATCH.items()}).loss)
        engine.step()
        engine.save_checkpoint(path / f"stage{stage}")
        live = engine._zero3_consolidated_16bit_state_dict() if stage == 3 else model.state_dict()
        if torch.distributed.get_rank() == 0:
            torch.save(live, path / f"live{stage}.pt")
            torch.save(
                get_fp32_state_dict_from_zero_checkpoint(path / f"stage{stage}"), path / f"float{stage}.pt"
            )
            sys.argv[1:] = [
                f"--input_folder={path}/stage{stage}/global_step1",
                f"--output_folder={path}/universal{stage}/global_step1_universal",
                "--num_extract_workers=1",
                "--num_merge_workers=1",
            ]
            ds_to_universal.main(ds_to_universal.parse_arguments())


WRITERS = {
    each.__name__: each
    for each in (
        pretrained,
        sharded,
        experts,
        adapter,
        pipeline,
        embedder,
        distributed,
        trainer,
        accelerate,
        lightning,
        zero,
    )
}
RANKS = {"trainer": 2, "accelerate": 2, "zero": 2, "lightning": 1}


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def written(originals, ckpt_run, tmp_path):
    """A fresh copy of a checkpoint. Training runs in workers, as it leaves global state behind."""

    def written(kind):
        path, write = originals / kind, WRITERS[kind]
        if not path.exists():
            path.mkdir()
            if kind in RANKS:
                assert not ckpt_run(lambda: write(path), world_size=RANKS[kind]).findings
            else:
                write(path)
        return shutil.copytree(path, tmp_path / f"{kind}{len(list(tmp_path.iterdir()))}")

    return written
