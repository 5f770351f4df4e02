"""Faults of save and load code that is not an architecture's own."""

from pytest_ckpt.plan.faults.fault import PRETRAINED_ROUTES, Fault

_SHARDED = ("accelerate-sharded", "trainer-sharded")

FAULTS: tuple[Fault, ...] = (
    Fault(
        key="trainer-sharded-writes-nothing",
        reason="Trainer.save_model writes nothing under SHARDED_STATE_DICT",
        library="transformers",
        versions=">=4.44,<5.28",
        routes=("trainer-sharded",),
        scenarios=("roundtrip", "overwrite", "interrupt", "golden"),
        findings={"nothing-written": ""},
    ),
    Fault(
        key="trainer-resume-loses-renamed",
        reason="Trainer saves renamed weights under their old names and resumes without converting them back",
        library="transformers",
        versions=">=5,<5.28",
        models=("llava", "mixtral", "qwen3_moe", "vit"),
        routes=("trainer",),
        topologies=("single", "ddp"),
        scenarios=("resume",),
        findings={
            "resume-diverged": r"\.mlp\.(experts|gate)\.|^vit\.layers\.|^model\.(vision_tower|language_model|multi_modal_projector)\.|^lm_head\."
        },
    ),
    Fault(
        key="sharded-optimizer-dropped-fsdp1",
        reason="resuming from SHARDED_STATE_DICT under FSDP1 drops the optimizer's state",
        library="accelerate",
        versions=">=1.12,<1.17",
        routes=_SHARDED,
        topologies=("fsdp1",),
        scenarios=("resume",),
        findings={"resume-diverged": "^optimizer: "},
    ),
    Fault(
        key="sharded-optimizer-dropped-fsdp2",
        reason="resuming from SHARDED_STATE_DICT under FSDP2 drops the optimizer's state",
        library="accelerate",
        versions="==1.12.*",
        routes=_SHARDED,
        topologies=("fsdp2",),
        scenarios=("resume",),
        findings={"resume-diverged": "^optimizer: "},
    ),
    Fault(
        key="accelerate-fsdp2-unties",
        reason="under FSDP2, prepare shards the embeddings and the head by themselves, which breaks other ties",
        library="accelerate",
        versions="==1.16.*",
        models=("bart", "bert", "t5", "xlm-roberta"),
        form="tied",
        routes=("accelerate", "accelerate-sharded"),
        topologies=("fsdp2",),
        scenarios=("roundtrip", "overwrite", "reshard", "interrupt", "golden"),
        findings={
            "tie-lost": r"(predictions|lm_head)\.(decoder\.)?bias$|(shared|embed_tokens|lm_head)\.weight$"
        },
    ),
    Fault(
        key="stale-file-shadows-shards",
        reason="save_pretrained leaves an old model.safetensors beside new shards, and from_pretrained loads it",
        library="transformers",
        versions=">=4.44,<5.28",
        routes=("pretrained-sharded",),
        scenarios=("overwrite",),
        findings={"file-invalid": r"^model\.safetensors$", "bits-changed": ""},
    ),
    Fault(
        key="save-pretrained-in-place",
        reason="save_pretrained overwrites its files in place, one after another",
        library="transformers",
        versions=">=4.44,<5.28",
        routes=(*PRETRAINED_ROUTES, "peft"),
        scenarios=("interrupt",),
        findings={"torn-checkpoint": ""},
    ),
    Fault(
        key="torch-in-place",
        reason="torch.save and dcp.save overwrite their files in place",
        library="torch",
        versions=">=2.13",
        routes=("torch", "dcp", "accelerate-sharded"),
        scenarios=("interrupt",),
        findings={"torn-checkpoint": ""},
    ),
    Fault(
        key="safetensors-in-place",
        reason="safetensors overwrites its file in place",
        library="safetensors",
        versions="<0.8",
        routes=("safetensors",),
        scenarios=("interrupt",),
        findings={"torn-checkpoint": ""},
    ),
)
