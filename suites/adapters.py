"""Every kind of adapter in the installed peft, and the other ways to use one, on a tiny model."""

import tempfile
from functools import partial

import peft
import torch

from pytest_ckpt import Case, tiny_model

CAUSAL = {"task_type": "CAUSAL_LM"}
LINEAR = {"target_modules": ["q_proj", "v_proj"], **CAUSAL}
PROMPT = {"num_virtual_tokens": 3, **CAUSAL}
RANKED = {"r": 2, **LINEAR}

# A kind that is not listed, such as one that a later peft adds, gets `LINEAR`.
ARGUMENTS = {
    "adalora": {"total_step": 10, "init_r": 4, "target_r": 2, **LINEAR},
    "adamss": {"r": 4, "num_subspaces": 2, **LINEAR},
    "adaption_prompt": {"adapter_len": 3, "adapter_layers": 1, **CAUSAL},
    "c3a": {"block_size": 2, **LINEAR},
    "cartridge": PROMPT,
    "cpt": {"cpt_token_ids": [3, 4, 5], **CAUSAL},
    "fourierft": {"n_frequency": 8, **LINEAR},
    "ia3": {"feedforward_modules": [], **LINEAR},
    "ln_tuning": {"target_modules": ["input_layernorm"], **CAUSAL},
    "multitask_prompt_tuning": {"num_tasks": 2, **PROMPT},
    "oft": {"oft_block_size": 4, **LINEAR},
    "p_tuning": {"encoder_hidden_size": 8, **PROMPT},
    "prefix_tuning": PROMPT,
    "prompt_tuning": PROMPT,
    "road": {"group_size": 4, **LINEAR},
    "shadow": {"r": 2, **CAUSAL},
    "supertuning": {"sparsity": 0.5, **LINEAR},
    "trainable_tokens": {"token_indices": [3, 5], **CAUSAL},
    "unilora": {"theta_d_length": 16, **RANKED},
    "vblora": {"num_vectors": 8, "vector_length": 4, **RANKED},
    "waveft": {"n_frequency": 8, **LINEAR},
    **dict.fromkeys(["gralora", "hira", "lily", "miss", "peanut", "psoft", "randlora", "shira"], RANKED),
}
NEEDS_TASK_IDS = ("multitask_prompt_tuning", "poly")


def config(kind, **changes):
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(kind.upper())](
        **ARGUMENTS.get(kind, LINEAR) | changes
    )


def adapted(kind, architecture="llama", tied=False, name="default", **changes):
    return peft.get_peft_model(tiny_model(architecture, tied=tied), config(kind, **changes), name)


def several(kind, active):
    model = adapted(kind)
    model.add_adapter("second", config(kind))
    model.set_adapter(active[0]) if len(active) == 1 else model.base_model.set_adapter(active)
    return model


def merged():
    model = adapted("lora", init_lora_weights=False)
    model.merge_adapter()
    return model


def weighted():
    model = several("lora", ["default"])
    model.add_weighted_adapter(["default", "second"], [0.5, 0.5], "blend", combination_type="cat")
    model.set_adapter("blend")
    return model


def classifier(kind, **changes):
    from transformers import AutoModelForSequenceClassification

    base = AutoModelForSequenceClassification.from_config(tiny_model("bert").config)
    return peft.get_peft_model(base, config(kind, task_type="SEQ_CLS", **changes))


def by_transformers():
    model = tiny_model("llama")
    model.add_adapter(config("lora"))
    return model


def experts():
    """X-LoRA's config names the folders of its experts, so they have to outlast this process."""
    adapters = {name: tempfile.mkdtemp() for name in "01"}
    for folder in adapters.values():
        adapted("lora", init_lora_weights=False).save_pretrained(folder)
    base = tiny_model("llama", config={"use_cache": False})
    return peft.get_peft_model(
        base, peft.XLoraConfig(hidden_size=base.config.hidden_size, adapters=adapters, **CAUSAL)
    )


def with_task_ids(model):
    ids = torch.tensor([[3, 4, 5, 6]])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "task_ids": torch.tensor([0])}


KINDS = {kind.value.lower(): partial(adapted, kind.value.lower()) for kind in peft.PeftType} | {
    "xlora": experts
}
USES = {
    "named": partial(adapted, "lora", name="mine"),
    "named-prompt": partial(adapted, "prompt_tuning", name="mine"),
    "several": partial(several, "lora", ["second"]),
    "several-active": partial(several, "lora", ["default", "second"]),
    "named-adalora": partial(adapted, "adalora", name="mine"),
    "several-prompts": partial(several, "prompt_tuning", ["second"]),
    "merged": merged,
    "merged-and-unloaded": lambda: merged().merge_and_unload(),
    "weighted": weighted,
    "frozen": partial(adapted, "lora", inference_mode=True),
    "dora": partial(adapted, "lora", use_dora=True),
    "pissa": partial(adapted, "lora", init_lora_weights="pissa"),
    "olora": partial(adapted, "lora", init_lora_weights="olora"),
    "lora-all-linear": partial(adapted, "lora", target_modules="all-linear"),
    "lora-biases": partial(adapted, "lora", "opt", bias="all"),
    "lora-embedding": partial(adapted, "lora", target_modules=["embed_tokens"]),
    "lora-head": partial(adapted, "lora", modules_to_save=["lm_head"]),
    "lora-tied-head": partial(adapted, "lora", tied=True, modules_to_save=["lm_head", "embed_tokens"]),
    "lora-tokens": partial(adapted, "lora", trainable_token_indices=[3, 5]),
    "lora-tied-tokens": partial(adapted, "lora", tied=True, trainable_token_indices=[3, 5]),
    "lora-replicated": partial(adapted, "lora", layer_replication=[(0, 1), (0, 2)]),
    "lora-classifier": partial(classifier, "lora", target_modules=["query"]),
    "prompt-classifier": partial(classifier, "prompt_tuning"),
    "prompt-seq2seq": partial(adapted, "prompt_tuning", "t5", tied=True, task_type="SEQ_2_SEQ_LM"),
    "p-tuning-lstm": partial(adapted, "p_tuning", encoder_reparameterization_type="LSTM"),
    "prefix-projection": partial(adapted, "prefix_tuning", prefix_projection=True, encoder_hidden_size=8),
    "by-transformers": by_transformers,
}


def case(name):
    return Case(name, (KINDS | USES)[name], inputs=with_task_ids if name in NEEDS_TASK_IDS else None)
